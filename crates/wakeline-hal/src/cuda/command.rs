//! Turns one command into the driver's calls.

use std::ffi::{c_uint, c_void};
use std::ptr;

use smallvec::SmallVec;

use super::context::Context;
use super::kernel::CudaKernel;
use super::memory::{CudaMemory, address, base, export};
use super::sys::{self, Address, Api, Bound, Scope, Status};
use crate::{Argument, Command, Launch, Raw, Region, Result};

/// The largest pitch that the drivers take. Few rows of a larger one fit in memory.
pub(super) const MAX_PITCH: usize = i32::MAX as usize;

/// Queues the calls of one command. Every method has the terms of
/// [`Queue::submit`](crate::Queue::submit), which are why its addresses are good.
pub(super) struct Encoder<'a> {
    pub context: &'a Context,
    pub driver: &'a Bound,
    pub stream: sys::Stream,
    /// How many calls have been queued.
    pub calls: u64,
}

#[expect(clippy::undocumented_unsafe_blocks, reason = "all hold by the terms above")]
impl Encoder<'_> {
    #[inline]
    fn queued(&mut self, status: Status<'_>) -> Result<()> {
        status.ok().map(|()| self.calls += 1)
    }

    pub unsafe fn encode(&mut self, command: &mut Command) -> Result<()> {
        let Self { driver, stream, .. } = *self;
        match command {
            Command::Write { from, to } | Command::Repeat { from, to } => {
                self.queued(unsafe {
                    driver.write(address(to), from.host().cast(), from.bytes, stream)
                })?;
                to.doublings(from.bytes).try_for_each(|(offset, bytes)| {
                    self.queued(unsafe {
                        driver.copy(base(to).plus(offset), address(to), bytes, stream)
                    })
                })
            }
            Command::Read { from, to } => self
                .queued(unsafe { driver.read(to.host().cast(), address(from), to.bytes, stream) }),
            Command::Copy { from, to } => unsafe { self.copy(from, to) },
            Command::Copy2d { from, from_pitch, to, to_pitch, width, rows } => unsafe {
                self.copy_2d((address(from), *from_pitch), (address(to), *to_pitch), *width, *rows)
            },
            Command::Fill { to, pattern } => {
                let (count, to) = (to.bytes / pattern.len(), address(to));
                self.queued(match **pattern {
                    [a] => unsafe { driver.fill_8(to, a, count, stream) },
                    [a, b] => unsafe {
                        driver.fill_16(to, u16::from_ne_bytes([a, b]), count, stream)
                    },
                    [a, b, c, d] => unsafe {
                        driver.fill_32(to, u32::from_ne_bytes([a, b, c, d]), count, stream)
                    },
                    _ => unreachable!("other patterns come as a repeat"),
                })
            }
            Command::Launch(launch) => unsafe { self.launch(launch) },
            Command::Foreign { args, closure, .. } => {
                let raw = Raw::new(self.context.scope.raw_stream(stream), args, export);
                let lent = self.context.bind()?;
                // Whatever it returns, it may have queued work that uses the buffers.
                self.calls += 1;
                closure.take().map_or(Ok(()), |closure| lent.lend(|| closure(&raw)))
            }
            Command::Stamp(_) | Command::Record => unreachable!("the queue makes these as marks"),
        }
    }

    unsafe fn copy(&mut self, from: &Region, to: &Region) -> Result<()> {
        let (driver, stream, bytes) = (self.driver, self.stream, to.bytes);
        let scopes = (from.native::<CudaMemory>().context.scope, self.context.scope);
        let (from, to) = (address(from), address(to));
        self.queued(match scopes {
            (Scope::Cuda(theirs), Scope::Cuda(ours)) if theirs != ours => unsafe {
                driver.cuda_copy_peer(to, ours, from, theirs, bytes, stream)
            },
            (Scope::Hip(theirs), Scope::Hip(ours)) if theirs != ours => unsafe {
                driver.hip_copy_peer(to, ours, from, theirs, bytes, stream)
            },
            _ => unsafe { driver.copy(to, from, bytes, stream) },
        })
    }

    unsafe fn copy_2d(
        &mut self,
        (from, from_pitch): (Address, usize),
        (to, to_pitch): (Address, usize),
        width: usize,
        rows: usize,
    ) -> Result<()> {
        let (driver, stream, api) = (self.driver, self.stream, self.context.api());
        if from_pitch.max(to_pitch) > MAX_PITCH {
            return (0..rows).try_for_each(|row| {
                let (from, to) = (from.plus(row * from_pitch), to.plus(row * to_pitch));
                self.queued(unsafe { driver.copy(to, from, width, stream) })
            });
        }
        if api == Api::Hip {
            let kind = sys::DEVICE_TO_DEVICE.of(api);
            return self.queued(unsafe {
                driver.hip_copy_2d(to, to_pitch, from, from_pitch, width, rows, kind, stream)
            });
        }
        // CUDA's 2-D copy may refuse a pitch that it did not choose. Its 3-D copy has no such term.
        let copy = copy_3d((from, from_pitch), (to, to_pitch), width, rows);
        self.queued(unsafe { driver.cuda_copy_3d(&copy, stream) })
    }

    unsafe fn launch(&mut self, launch: &Launch) -> Result<()> {
        let Self { driver, stream, .. } = *self;
        self.queued(with_kernel_params(launch, |params| {
            let sys::KernelParams { function, x, y, z, shared, args, extra, .. } = *params;
            let (a, b, c) = (params.blocks_x, params.blocks_y, params.blocks_z);
            unsafe { driver.launch(function, a, b, c, x, y, z, shared, stream, args, extra) }
        }))
    }

    /// Launches a graph that has this many nodes.
    pub unsafe fn launch_graph(&mut self, graph: sys::Executable, nodes: usize) -> Result<()> {
        unsafe { self.driver.graph_launch(graph, self.stream) }.ok()?;
        self.calls += nodes as u64;
        Ok(())
    }
}

/// CUDA's description of a copy of rows within the device. Each side has its pitch.
pub(super) fn copy_3d(
    (from, from_pitch): (Address, usize),
    (to, to_pitch): (Address, usize),
    width: usize,
    rows: usize,
) -> sys::Copy3d {
    let kind = sys::DEVICE_MEMORY.of(Api::Cuda);
    sys::Copy3d {
        from_kind: kind,
        from,
        from_pitch,
        from_height: rows,
        to_kind: kind,
        to,
        to_pitch,
        to_height: rows,
        width,
        height: rows,
        depth: 1,
        ..Default::default()
    }
}

/// Lends `call` the driver's description of a launch, which points into this function's frame.
#[inline]
pub(super) fn with_kernel_params<R>(
    launch: &Launch,
    call: impl FnOnce(&sys::KernelParams) -> R,
) -> R {
    let buffer = |arg: &Argument| arg.region().map(address).unwrap_or_default();
    let addresses: SmallVec<[Address; 8]> = launch.args.iter().map(buffer).collect();
    let place = |(arg, address): (&Argument, &Address)| match arg {
        Argument::Scalar { bytes, .. } => bytes.as_ptr().cast_mut().cast(),
        Argument::Buffer { .. } => ptr::from_ref(address).cast_mut().cast(),
    };
    // The driver only reads them, and has copied them when it returns.
    let mut args: SmallVec<[*mut c_void; 8]> =
        launch.args.iter().zip(&addresses).map(place).collect();
    // All are within the kernel's limits, which the driver gave as 32-bit numbers.
    let [[blocks_x, blocks_y, blocks_z], [x, y, z]] =
        [launch.blocks, launch.block].map(|sides| sides.map(|side| side as c_uint));
    call(&sys::KernelParams {
        function: launch.native::<CudaKernel>().function,
        blocks_x,
        blocks_y,
        blocks_z,
        x,
        y,
        z,
        shared: launch.shared as c_uint,
        args: args.as_mut_ptr(),
        ..Default::default()
    })
}
