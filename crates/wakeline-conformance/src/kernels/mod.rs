//! The suite's kernels in every form. A new back end adds its form to each source here.

use wakeline::{
    Arg, Args, CpuArgs, CpuBlock, Device, GraphBuilder, Grid, Kernel, Program, Result, Slice,
    SliceMut, Source, Stream, block_on,
};
use wakeline_hal::cuda::sys::{Api, find_compiler};

use crate::context::{Outcome, skip};

/// What `unpack` takes as a struct.
pub type Triple = [u32; 3];

/// Why the device of this process's trial cannot compile source, if it is one whose compiler is
/// installed apart from its driver.
pub fn missing_compiler() -> Option<String> {
    let mut apis = [(Api::Cuda, "NVRTC"), (Api::Hip, "hiprtc")].into_iter();
    let (api, compiler) = apis.find(|(api, _)| crate::child::is_on(api.name()))?;
    find_compiler(api).err().map(|why| format!("it needs {compiler}: {why}"))
}

pub(crate) fn needs_compiler() -> Outcome {
    missing_compiler().map_or(Ok(()), |why| skip(&why))
}

/// PTX is among the forms only where there is no NVRTC, as a device would always prefer it.
pub fn source() -> Source {
    let source = match missing_compiler() {
        // SAFETY: it is what NVRTC makes of the CUDA source.
        Some(_) => unsafe { Source::new().ptx(include_str!("suite.ptx")) },
        None => Source::new(),
    };
    source
        .cuda(include_str!("suite.cu"))
        .hip(include_str!("suite.cu"))
        .opencl(include_str!("suite.cl"))
        .msl(include_str!("suite.metal"))
        .wgsl(include_str!("suite.wgsl"))
        .cpu("nothing", |_, _| {})
        .cpu("add", add)
        .cpu("bump", bump)
        .cpu("unpack", unpack)
        .cpu("locate", locate)
        .cpu("mirror", mirror)
}

/// In each form that is compiled at run time, line 3 uses the unknown name `no_such_name`.
pub fn broken_source() -> Source {
    let cuda = "__global__ void broken(unsigned *y) {\n\n    y[0] = no_such_name;\n}";
    Source::new()
        .cuda(cuda)
        .hip(cuda)
        .msl("kernel void broken(device float *y [[buffer(0)]]) {\n\n    y[0] = no_such_name;\n}")
        .opencl("kernel void broken(global uint *y) {\n\n    y[0] = no_such_name;\n}")
        .wgsl("@compute @workgroup_size(1) fn broken() {\n\n    let y = no_such_name;\n}")
}

/// `(n, a, &x, &mut y)`: `y = x + a`.
fn add(block: &CpuBlock, args: &CpuArgs) {
    let (range, a) = (block.range_within(args.scalar::<u32>(0) as usize), args.scalar::<u32>(1));
    let x = args.read::<u32>(2, range.clone());
    // SAFETY: blocks write disjoint ranges.
    unsafe { args.write::<u32>(3, range) }.iter_mut().zip(x).for_each(|(y, x)| *y = x + a);
}

/// `(n, &mut y)`: `y += 1`.
fn bump(block: &CpuBlock, args: &CpuArgs) {
    let range = block.range_within(args.scalar::<u32>(0) as usize);
    // SAFETY: blocks write disjoint ranges.
    unsafe { args.write::<u32>(1, range) }.iter_mut().for_each(|y| *y += 1);
}

/// `(Value(triple), u8, i16, u64, f32, &mut y)`: one thread writes them out as seven words.
fn unpack(_: &CpuBlock, args: &CpuArgs) {
    let [a, b, c] = args.scalar::<Triple>(0);
    let (byte, short) = (args.scalar::<u8>(1).into(), args.scalar::<i16>(2) as u32);
    let (high, bits) = ((args.scalar::<u64>(3) >> 32) as u32, args.scalar::<f32>(4).to_bits());
    // SAFETY: there is one block.
    unsafe { args.write(5, ..) }.copy_from_slice(&[a, b, c, byte, short, high, bits]);
}

/// `(&mut y)`: each thread adds 1, and its block's z, y and x as decimal digits, to its element.
fn locate(block: &CpuBlock, args: &CpuArgs) {
    let ([xs, ys, zs], [x, y, z]) = (block.ranges(), block.index());
    let [width, height, _] = [0, 1, 2].map(|side| block.blocks()[side] * block.size()[side]);
    for row in zs.flat_map(|z| ys.clone().map(move |y| (z * height + y) * width)) {
        // SAFETY: blocks write disjoint parts of each row.
        let part = unsafe { args.write::<u32>(0, row + xs.start..row + xs.end) };
        part.iter_mut().for_each(|cell| *cell += (1 + x + 10 * y + 100 * z) as u32);
    }
}

/// `(&mut y)`: reverses each block's elements, through a word of shared memory for each.
fn mirror(block: &CpuBlock, args: &CpuArgs) {
    let mut tile = vec![0u32; block.shared() / 4];
    // SAFETY: blocks write disjoint ranges.
    let y = unsafe { args.write::<u32>(0, block.range()) };
    tile.copy_from_slice(y);
    y.iter_mut().zip(tile.iter().rev()).for_each(|(y, held)| *y = *held);
}

/// The kernels, built for one device.
#[derive(Clone)]
pub struct Kernels(pub Program);

impl Kernels {
    pub fn build(device: &Device) -> Result<Self> {
        block_on(device.build(source())).map(Self)
    }

    pub fn get(&self, name: &str) -> Kernel {
        self.0.kernel(name).expect("each form has every kernel")
    }

    /// Whether they were built from WGSL, which fixes each block's size and has no narrow integers.
    pub fn are_wgsl(&self) -> bool {
        self.0.kernel("locate_2_3_2").is_ok()
    }

    pub fn nothing(&self, stream: &Stream) -> Result<()> {
        self.nothing_over(stream, Grid::new(1, 1), ())
    }

    pub fn nothing_over<'a>(&self, stream: &Stream, grid: Grid, args: impl Args<'a>) -> Result<()> {
        // SAFETY: the kernel touches nothing.
        unsafe { stream.launch(&self.get("nothing"), grid, args) }
    }

    pub fn add<'a>(
        &self,
        stream: &Stream,
        a: u32,
        x: impl Into<Slice<'a, u32>>,
        y: impl Into<SliceMut<'a, u32>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let n = x.len().min(y.len());
        // SAFETY: the types match, and the kernel writes only `y`, within `n`.
        unsafe { stream.launch(&self.get("add"), Grid::linear(n), (n as u32, a, x, y)) }
    }

    pub fn bump<'a>(&self, stream: &Stream, y: impl Into<SliceMut<'a, u32>>) -> Result<()> {
        let y = y.into();
        // SAFETY: the types match, and the kernel stays within `y`.
        unsafe { stream.launch(&self.get("bump"), Grid::linear(y.len()), (y.len() as u32, y)) }
    }

    /// Adds [`add`](Self::add) to a graph. `a` is a `u32`, or a placeholder for one.
    pub fn add_in<'a>(
        &self,
        graph: &mut GraphBuilder,
        a: impl Arg<'a>,
        x: impl Into<Slice<'a, u32>>,
        y: impl Into<SliceMut<'a, u32>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let n = x.len().min(y.len());
        // SAFETY: as for `add`.
        unsafe { graph.launch(&self.get("add"), Grid::linear(n), (n as u32, a, x, y)) }
    }

    pub fn bump_in<'a>(
        &self,
        graph: &mut GraphBuilder,
        y: impl Into<SliceMut<'a, u32>>,
    ) -> Result<()> {
        let y = y.into();
        // SAFETY: as for `bump`.
        unsafe { graph.launch(&self.get("bump"), Grid::linear(y.len()), (y.len() as u32, y)) }
    }
}
