//! The mistakes that people make in a launch, and that each error names the cause.

use wakeline::{Args, Buffer, Kernel, Value};

use super::prelude::*;

cases! {
    Backend("cpu") => [a_closure_names_the_argument_that_it_cannot_use],
    Backend("opencl") => [opencl_names_the_parameter_as_it_is_declared],
    Backend("vulkan") => [wgsl_names_the_argument_and_what_it_must_be],
}

/// A kernel of `(pos, &w, &mut y)` that sets `y[0] = w[0] + pos`, with buffers for it.
struct Lookup {
    kernel: Kernel,
    w: Buffer<f32>,
    /// The bytes of four floats, each 1.
    arena: Buffer<u8>,
}

impl Lookup {
    fn new(cx: &Context) -> Outcome<(Self, Buffer<f32>)> {
        let source = Source::new()
            .cpu("k", |_, args| {
                let sum = args.scalar::<u32>(0) as f32 + args.read::<f32>(1, ..)[0];
                // SAFETY: there is one block.
                unsafe { args.write::<f32>(2, ..)[0] = sum };
            })
            .opencl("kernel void k(uint pos, global const float *w, global float *y) { *y = *w + pos; }")
            .wgsl(
                "@group(0) @binding(0) var<storage> w: array<f32>;
                @group(0) @binding(1) var<storage, read_write> y: array<f32>;
                @group(0) @binding(2) var<uniform> pos: u32;
                @compute @workgroup_size(1) fn k() { y[0] = w[0] + f32(pos); }",
            );
        let (device, stream) = cx.open()?;
        let kernel = block_on(device.build(source))?.kernel("k")?;
        let (w, arena) =
            (stream.upload(&[1.0; 64])?, stream.upload(&1f32.to_ne_bytes().repeat(4))?);
        Ok((Self { kernel, w, arena }, stream.zeros(1)?))
    }

    /// Launches on a stream of its own, as a mistake on the CPU fails the stream.
    fn run<'a>(&self, args: impl Args<'a>) -> wakeline::Result<()> {
        let stream = self.kernel.device().stream()?;
        // SAFETY: whatever a back end lets through has at least four bytes for each buffer.
        unsafe { stream.launch(&self.kernel, Grid::new(1, 1), args) }?;
        stream.record().wait()
    }

    /// A GPU's kernel reads a buffer as its own source says, and takes bits and either sign.
    fn takes_what_is_no_mistake(&self, y: &mut Buffer<f32>) -> Outcome {
        let stream = self.kernel.device().stream()?;
        self.run((3i32, &self.arena, &mut *y))?;
        assert_eq!(read(&stream, &*y)?, [4.0]);
        self.run((Value(f32::from_bits(5)), &self.w, &mut *y))?;
        assert_eq!(read(&stream, &*y)?, [6.0]);
        Ok(())
    }
}

fn a_closure_names_the_argument_that_it_cannot_use(cx: &Context) -> Outcome {
    let (k, y) = &Lookup::new(cx)?;
    // A failed launch poisons what it was to write.
    let fresh = || k.kernel.device().stream()?.zeros::<f32>(1);
    let failed = |result, words| fails::<()>(result, Panic, &["kernel \"k\"", words]);
    k.run((3u32, k.w.slice(16..)?, &mut fresh()?))?;
    failed(k.run((3f32, &k.w, &mut fresh()?)), "argument 0 is a f32, not a u32");
    failed(k.run((3u64, &k.w, &mut fresh()?)), "argument 0 is a u64, not a u32");
    failed(k.run((3u32, &k.arena, &mut fresh()?)), "argument 1 holds u8, not f32");
    failed(k.run((3u32, &k.w, y)), "argument 2 was passed as &, so it cannot be written");
    failed(k.run((&k.w, &mut fresh()?)), "argument 0 is a buffer, not a scalar u32");
    failed(k.run((3u32, &k.w)), "argument 2 is missing: the launch gave 2");
    let for_others = k.kernel.device().build(Source::new().opencl("").wgsl(""));
    fails(block_on(for_others), Build, &["[OpenCl, Wgsl] has no form", ".cpu("]);
    Ok(())
}

fn opencl_names_the_parameter_as_it_is_declared(cx: &Context) -> Outcome {
    let (k, mut y) = Lookup::new(cx)?;
    let refused = |result, words| fails::<()>(result, InvalidInput, &["kernel \"k\"", words]);
    refused(k.run((3u32, k.w.slice(1..)?, &mut y)), "is a slice at byte 4");
    refused(k.run((3f32, &k.w, &mut y)), "(`uint pos`) must be an integer, not f32");
    refused(k.run((3u64, &k.w, &mut y)), "(`uint pos`) must have 4 bytes, but u64 has 8");
    refused(k.run((&k.w, &k.w, &mut y)), "(`uint pos`) must be a scalar, not a buffer");
    refused(k.run((3u32, 1f32, &mut y)), "(`global const float* w`) must be a buffer");
    refused(
        k.run((&k.w, &mut y)),
        "takes 3 arguments, not 2: `uint pos, global const float* w, global float* y`",
    );
    k.takes_what_is_no_mistake(&mut y)
}

fn wgsl_names_the_argument_and_what_it_must_be(cx: &Context) -> Outcome {
    let (k, mut y) = Lookup::new(cx)?;
    let refused = |result, words: &[&str]| fails::<()>(result, InvalidInput, words);
    refused(k.run((3f32, &k.w, &mut y)), &["argument 0", "\"pos\"", "must be an integer, not f32"]);
    refused(k.run((3u64, &k.w, &mut y)), &["argument 0", "must have 4 bytes, but u64 has 8"]);
    refused(k.run((3u32, &k.w, &y)), &["argument 2", "is written by the kernel", "&mut"]);
    refused(k.run((&k.w, &mut y)), &["takes 3 arguments, not 2"]);
    k.takes_what_is_no_mistake(&mut y)
}
