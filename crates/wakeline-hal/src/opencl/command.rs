//! Turns one command into the driver's calls.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, PoisonError};

use cl3::command_queue::*;
use cl3::kernel::set_kernel_arg;
use cl3::memory::CL_MEM_ALLOC_HOST_PTR;
use cl3::types::CL_NON_BLOCKING;
use smallvec::SmallVec;

use super::Context;

use super::handle::{Call, Owned};
use super::kernel::{ClKernel, KernelState};
use super::memory::{self, ClMemory};
use super::view::{Location, View, export, locate, view};
use crate::common::exit::Busy;
use crate::{Argument, Command, DeviceKind, ErrorKind, Launch, Raw, RawStream, Region, Result};

/// The longest pattern that the driver repeats.
pub(super) const MAX_PATTERN: usize = 128;

/// Queues the calls of one command, and keeps what they leave behind.
pub(super) struct Encoder<'a> {
    context: &'a Context,
    queue: *mut c_void,
    /// An event for the first call to wait for, which only a transfer or a launch heeds.
    pub after: Option<*mut c_void>,
    /// One for each call that was queued.
    pub events: SmallVec<[Owned; 1]>,
    /// Objects made for this command, to be released once it is done.
    pub temporaries: Vec<Arc<Owned>>,
    /// The bytes of those that are copies of slices.
    pub copied: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(context: &'a Context, queue: &Owned) -> Self {
        Self {
            context,
            queue: queue.raw(),
            after: None,
            events: SmallVec::new(),
            temporaries: Vec::new(),
            copied: 0,
        }
    }

    /// The length and the address of the next call's wait list.
    fn wait_list(&self) -> (u32, *const *mut c_void) {
        let after = self.after.as_ref().filter(|_| self.events.is_empty());
        after.map_or((0, ptr::null()), |event| (1, event))
    }

    #[inline]
    fn queued(&mut self, call: &'static str, event: Result<*mut c_void, i32>) -> Result<()> {
        event.call(call).map(|event| self.events.push(Owned::event(event)))
    }

    /// # Safety
    /// The terms of [`Queue::submit`](crate::Queue::submit), which are also why every
    /// pointer and range in this file is good.
    pub unsafe fn encode(&mut self, command: &mut Command) -> Result<()> {
        let queue = self.queue;
        match command {
            Command::Write { from, to } => {
                // SAFETY: by this function's terms.
                unsafe { self.write(from.host(), to, to.bytes) }
            }
            Command::Read { from, to } => {
                let ((source, offset), host) = (locate(from)?, to.host().cast());
                let (waits, list) = self.wait_list();
                // SAFETY: by this function's terms.
                let event = unsafe {
                    enqueue_read_buffer(
                        queue,
                        source,
                        CL_NON_BLOCKING,
                        offset,
                        from.bytes,
                        host,
                        waits,
                        list,
                    )
                };
                self.queued("clEnqueueReadBuffer", event)
            }
            Command::Copy { from, to } => self.copy(locate(from)?, locate(to)?, to.bytes),
            Command::Copy2d { from, from_pitch, to, to_pitch, width, rows } => {
                self.copy_2d((from, *from_pitch), (to, *to_pitch), *width, *rows)
            }
            Command::Fill { to, pattern } => self.fill(to, pattern),
            Command::Repeat { from, to } => {
                // SAFETY: by this function's terms.
                unsafe { self.write(from.host(), to, from.bytes) }?;
                let (buffer, start) = locate(to)?;
                to.doublings(from.bytes).try_for_each(|(offset, bytes)| {
                    self.copy((buffer, start), (buffer, start + (offset - to.offset)), bytes)
                })
            }
            // SAFETY: by this function's terms.
            Command::Launch(launch) => unsafe { self.launch(launch) },
            Command::Record => unreachable!("the queue makes the records"),
            Command::Stamp(_) | Command::Foreign { closure: None, .. } => self.marker(),
            Command::Foreign { args, closure, .. } => {
                let regions = args.iter().filter_map(Argument::region);
                let mut buffers = regions.map(export).collect::<Result<Vec<_>>>()?.into_iter();
                // This first marker makes a failure below count as halfway, and not as a refusal: the
                // closure may have queued work that uses the buffers.
                self.marker()?;
                // rusticl ends the commands of a flush together, and the closure's may be held.
                // The flush that follows every batch reports a failure that lasts.
                _ = flush(queue);
                let next = |_: &_| buffers.next().expect("each region has been located");
                let raw = Raw::new(RawStream::OpenCl { queue }, args, next);
                let result = closure.take().map_or(Ok(()), |closure| closure(&raw));
                let adopted = raw.events.into_inner().unwrap_or_else(PoisonError::into_inner);
                let adopted = adopted.into_iter().map(ptr::with_exposed_provenance_mut);
                self.events.extend(adopted.map(Owned::event));
                // Without this second marker, nothing would tell when the closure's work is done.
                self.marker().map_err(|error| {
                    error.then_as(ErrorKind::DeviceLost, "foreign work cannot be followed")
                })?;
                result
            }
        }
    }

    fn marker(&mut self) -> Result<()> {
        // SAFETY: the queue is alive, and the wait list is empty.
        let event = unsafe { enqueue_marker_with_wait_list(self.queue, 0, ptr::null()) };
        self.queued("clEnqueueMarkerWithWaitList", event)
    }

    /// # Safety
    /// `from` has `bytes` bytes, which stay as they are until the command is done.
    unsafe fn write(&mut self, from: *const u8, to: &Region, bytes: usize) -> Result<()> {
        let ((buffer, offset), (waits, list)) = (locate(to)?, self.wait_list());
        // SAFETY: by this function's terms.
        let event = unsafe {
            enqueue_write_buffer(
                self.queue,
                buffer,
                CL_NON_BLOCKING,
                offset,
                bytes,
                from.cast(),
                waits,
                list,
            )
        };
        self.queued("clEnqueueWriteBuffer", event)
    }

    fn copy(&mut self, from: Location, to: Location, bytes: usize) -> Result<()> {
        // SAFETY: both buffers are alive, and the driver checks the ranges.
        let event = unsafe {
            enqueue_copy_buffer(self.queue, from.0, to.0, from.1, to.1, bytes, 0, ptr::null())
        };
        self.queued("clEnqueueCopyBuffer", event)
    }

    /// Each side comes with its pitch.
    fn copy_2d(
        &mut self,
        from: (&Region, usize),
        to: (&Region, usize),
        width: usize,
        rows: usize,
    ) -> Result<()> {
        let find = |region: &Region| match self.context.copies_rects_of_views {
            true => locate(region),
            // That driver turns every sub-buffer into its parent anyway, so other parts come to no harm.
            false => Ok(region.native::<ClMemory>().outermost(region.offset)),
        };
        let (mut read, written) = (find(from.0)?, find(to.0)?);
        // Within one buffer, OpenCL copies only between rectangles of one pitch. And if a row crosses
        // a multiple of the pitch, PoCL may take rectangles that are merely close for overlapping.
        let crosses = |at: usize| at % from.1 + width > from.1;
        if from.0.native::<ClMemory>().id == to.0.native::<ClMemory>().id
            && (from.1 != to.1 || crosses(read.1) || crosses(written.1))
        {
            read = (self.copy_of(from.0)?, 0);
        }
        let [source, target] =
            [(read.1, from.1), (written.1, to.1)].map(|(at, pitch)| [at % pitch, at / pitch, 0]);
        let size = [width, rows, 1];
        // SAFETY: both buffers are alive, each array has three sizes, and the driver checks them.
        let event = unsafe {
            let (source, target, size) = (source.as_ptr(), target.as_ptr(), size.as_ptr());
            enqueue_copy_buffer_rect(
                self.queue,
                read.0,
                written.0,
                source,
                target,
                size,
                from.1,
                0,
                to.1,
                0,
                0,
                ptr::null(),
            )
        };
        self.queued("clEnqueueCopyBufferRect", event)
    }

    fn fill(&mut self, to: &Region, pattern: &[u8]) -> Result<()> {
        #[repr(align(128))]
        struct Wide([u8; MAX_PATTERN]);
        let wide = Wide(std::array::from_fn(|index| pattern[index % pattern.len()]));
        let (buffer, offset) = locate(to)?;
        // The driver is faster with wider patterns.
        let size = pattern.len().max(1 << (offset | to.bytes | 16).trailing_zeros());
        // SAFETY: the driver copies `size` bytes of the pattern before it returns.
        let event = unsafe {
            let (pattern, none) = (wide.0.as_ptr().cast(), ptr::null());
            enqueue_fill_buffer(self.queue, buffer, pattern, size, offset, to.bytes, 0, none)
        };
        self.queued("clEnqueueFillBuffer", event)
    }

    /// Keeps an object that was made for this command until it is done.
    fn temporary(&mut self, made: Owned) -> *mut c_void {
        let raw = made.raw();
        self.temporaries.push(Arc::new(made));
        raw
    }

    /// A temporary buffer that holds what `region` does.
    fn copy_of(&mut self, region: &Region) -> Result<*mut c_void> {
        let mut attempt = |flags| -> Result<Owned> {
            let copy = memory::create(self.context, flags, region.bytes)?;
            self.copy(locate(region)?, (copy.raw(), 0), region.bytes)?;
            Ok(copy)
        };
        // Emptying the pool could block, so host memory stands in where the device has none.
        let copy = attempt(0).or_else(|error| match error.kind() {
            ErrorKind::OutOfMemory => attempt(CL_MEM_ALLOC_HOST_PTR),
            _ => Err(error),
        })?;
        self.copied += region.bytes;
        Ok(self.temporary(copy))
    }

    /// A `cl_mem` that starts where `region` does, and whether that is a copy.
    #[inline]
    fn argument(&mut self, region: &Region) -> Result<(*mut c_void, bool)> {
        Ok(match view(self.context, region)? {
            View::Kept(raw) => (raw, false),
            View::Temporary(slice) => (self.temporary(slice), false),
            View::None => (self.copy_of(region)?, true),
        })
    }

    /// # Safety
    /// The terms of `Stream::launch`.
    unsafe fn launch(&mut self, launch: &Launch) -> Result<()> {
        let ClKernel { state, locals, .. } = launch.native();
        let mut state = state.lock();
        let KernelState { kernel, set: known, shapes } = &mut *state;
        let set = |index, size, value: *const c_void| {
            // SAFETY: we hold the kernel's lock, and `value` has `size` bytes or is a null `local`.
            unsafe { set_kernel_arg(kernel.raw(), index, size, value) }.call("clSetKernelArg")
        };
        known.resize_with(launch.args.len(), SmallVec::new);
        let (places, mut copied) = ((0..).filter(|index| !locals.contains(index)), Vec::new());
        for ((index, arg), known) in places.zip(&launch.args).zip(known) {
            let (temporaries, mut buffer) = (self.temporaries.len(), [0u64; 2]);
            let mut raw = ptr::null_mut();
            if let Argument::Buffer { region: Some(region), written, .. } = arg {
                let is_copy;
                (raw, is_copy) = self.argument(region)?;
                buffer = [region.native::<ClMemory>().id, raw.addr() as u64];
                copied.extend((*written && is_copy).then_some((raw, region)));
            }
            let (name, size, value) = match arg {
                Argument::Scalar { bytes, .. } => (&bytes[..], bytes.len(), bytes.as_ptr().cast()),
                Argument::Buffer { .. } => {
                    (bytemuck::cast_slice(&buffer), size_of_val(&raw), (&raw const raw).cast())
                }
            };
            if name.is_empty() || **known != *name {
                known.clear();
                set(index, size, value)?;
                // An object that was made for this launch alone cannot serve the next.
                if self.temporaries.len() == temporaries {
                    known.extend_from_slice(name);
                }
            }
        }
        for (index, bytes) in locals.iter().zip(launch.shared_sizes()) {
            set(*index, bytes, ptr::null())?;
        }
        let global = [0, 1, 2].map(|side| launch.blocks[side] * launch.block[side]);
        let dimensions =
            global.iter().rposition(|side| *side > 1).map_or(1, |last| last as u32 + 1);
        let shape = (launch.block, (global[0] | global[1] | global[2]).ilog2());
        // A GPU's driver compiles in the build, and not again for a first launch.
        let compiles = self.context.kind != DeviceKind::Gpu && shapes.insert(shape);
        let first = compiles.then(Busy::enter).transpose()?;
        let (waits, list) = self.wait_list();
        // SAFETY: by this function's terms; both arrays have three sizes.
        let event = unsafe {
            let (global, block) = (global.as_ptr(), launch.block.as_ptr());
            enqueue_nd_range_kernel(
                self.queue,
                kernel.raw(),
                dimensions,
                ptr::null(),
                global,
                block,
                waits,
                list,
            )
        };
        drop(state);
        self.queued("clEnqueueNDRangeKernel", event)?;
        if let Some((busy, event)) = first.zip(self.events.last()) {
            let event = Arc::new(event.share_event()?);
            busy.until_started(&event);
            self.temporaries.push(event);
        }
        copied
            .into_iter()
            .try_for_each(|(copy, region)| self.copy((copy, 0), locate(region)?, region.bytes))
    }
}
