//! The driver's own handles, for calls into other libraries.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use bytemuck::Pod;

use crate::{Argument, Error, Region, Result, SLICE_ALIGN, Type, VulkanHandles};

/// A device as its driver knows it. The handles are valid while the `Device` is.
///
/// ```
/// # use wakeline_hal::RawDevice;
/// fn cuda_context(raw: RawDevice) -> Option<*mut std::ffi::c_void> {
///     if let RawDevice::Cuda { context, .. } = raw { Some(context) } else { None }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RawDevice {
    /// The CPU device, which has no handles.
    Cpu,
    /// An OpenCL device.
    #[non_exhaustive]
    OpenCl {
        /// A `cl_context`.
        context: *mut c_void,
        /// A `cl_device_id`.
        device: *mut c_void,
    },
    /// A CUDA device.
    #[non_exhaustive]
    Cuda {
        /// A `CUcontext`.
        context: *mut c_void,
    },
    /// A HIP device.
    #[non_exhaustive]
    Hip {
        /// Its number, as for `hipSetDevice`.
        device: i32,
    },
    /// A Metal device.
    #[non_exhaustive]
    Metal {
        /// An `id<MTLDevice>`.
        device: *mut c_void,
    },
    /// A Vulkan device.
    #[non_exhaustive]
    Vulkan {
        /// The device, with its first queue.
        handles: VulkanHandles,
    },
}

/// A stream as its driver knows it.
///
/// `Stream::enqueue` lends one, and `Stream::adopt` takes one that a constructor here has made.
///
/// ```
/// # use wakeline_hal as wakeline;
/// use wakeline::{Error, ErrorKind, Raw, RawStream};
///
/// fn cuda_stream(raw: &Raw) -> wakeline::Result<*mut std::ffi::c_void> {
///     match raw.stream {
///         RawStream::Cuda { stream, .. } => Ok(stream),
///         _ => Err(Error::new(ErrorKind::Unsupported, "this library needs CUDA")),
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RawStream {
    /// A stream of the CPU device. The closure runs in the stream's order and does the work itself.
    Cpu,
    /// An OpenCL stream.
    #[non_exhaustive]
    OpenCl {
        /// An in-order `cl_command_queue`.
        queue: *mut c_void,
    },
    /// A CUDA stream.
    #[non_exhaustive]
    Cuda {
        /// The `CUcontext` that it is in.
        context: *mut c_void,
        /// A `CUstream`, which is also a `cudaStream_t`.
        stream: *mut c_void,
    },
    /// A HIP stream.
    #[non_exhaustive]
    Hip {
        /// The number of the device that it is on.
        device: i32,
        /// A `hipStream_t`.
        stream: *mut c_void,
    },
    /// A Metal stream.
    #[non_exhaustive]
    Metal {
        /// An `id<MTLCommandQueue>`.
        queue: *mut c_void,
        /// In `enqueue`, an `id<MTLCommandBuffer>` of that queue, whose failure is the stream's. The
        /// closure may encode into it. It must end its encoders, and neither enqueue nor commit the buffer.
        /// Command buffers that it commits itself run first.
        command_buffer: *mut c_void,
        /// The most unfinished command buffers that the stream holds of the queue.
        limit: usize,
    },
    /// A Vulkan stream.
    #[non_exhaustive]
    Vulkan {
        /// The device, with the queue that the stream submits to. Earlier work has been submitted,
        /// so what a closure submits [itself](VulkanHandles::with_queue) comes next in order.
        handles: VulkanHandles,
        /// A `VkCommandBuffer` that is being recorded, between two full barriers. The stream ends
        /// and submits it. Null outside `Stream::enqueue`.
        command_buffer: *mut c_void,
    },
}

impl RawDevice {
    /// A `CUcontext`.
    pub const fn cuda(context: *mut c_void) -> Self {
        Self::Cuda { context }
    }

    /// A HIP device's number.
    pub const fn hip(device: i32) -> Self {
        Self::Hip { device }
    }

    /// A `cl_context` and one of its `cl_device_id`s.
    pub const fn opencl(context: *mut c_void, device: *mut c_void) -> Self {
        Self::OpenCl { context, device }
    }

    /// An `id<MTLDevice>`.
    pub const fn metal(device: *mut c_void) -> Self {
        Self::Metal { device }
    }

    /// A `VkDevice`, with the queue that all its new streams share.
    pub const fn vulkan(handles: VulkanHandles) -> Self {
        Self::Vulkan { handles }
    }
}

impl RawStream {
    /// A `CUstream` of a `CUcontext`. Null is the context's default stream.
    pub const fn cuda(context: *mut c_void, stream: *mut c_void) -> Self {
        Self::Cuda { context, stream }
    }

    /// A `hipStream_t` on the device with this number. Null is the device's default stream.
    pub const fn hip(device: i32, stream: *mut c_void) -> Self {
        Self::Hip { device, stream }
    }

    /// An in-order `cl_command_queue`. Timed records need one with profiling enabled.
    pub const fn opencl(queue: *mut c_void) -> Self {
        Self::OpenCl { queue }
    }

    /// An `id<MTLCommandQueue>`, of which the stream holds at most `limit` unfinished command
    /// buffers. Metal blocks a thread that asks a full queue for another, and does not tell a
    /// queue's size, which is 64 by default. So leave room for what the queue's other users hold.
    pub const fn metal(queue: *mut c_void, limit: usize) -> Self {
        Self::Metal { queue, command_buffer: std::ptr::null_mut(), limit }
    }

    /// A `VkQueue`. Each call on the stream is submitted to it at once.
    pub const fn vulkan(handles: VulkanHandles) -> Self {
        Self::Vulkan { handles, command_buffer: std::ptr::null_mut() }
    }
}

/// A buffer or a slice of one, as the driver knows it.
///
/// One that `Stream::enqueue` lends is valid only for the work that its closure queues. `Buffer::raw`
/// gives one that lasts, and `Device::import` takes one.
///
/// ```
/// # use wakeline_hal as wakeline;
/// /// The address of the first element, on the CPU device, CUDA and HIP.
/// fn address(buffer: &wakeline::RawBuffer) -> *mut f32 {
///     buffer.handle.wrapping_byte_add(buffer.offset).cast()
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RawBuffer {
    /// The memory: a host address on the CPU device, a device address on CUDA and HIP, a
    /// `cl_mem` on OpenCL, a `VkBuffer` on Vulkan, an `id<MTLBuffer>` on Metal. Null if empty.
    pub handle: *mut c_void,
    /// Where the slice starts in that memory, in bytes. It may be above 0 for a whole buffer too.
    pub offset: usize,
    /// The slice's length in bytes.
    pub bytes: usize,
}

impl RawBuffer {
    /// The `bytes` that start `offset` bytes into the memory of `handle`.
    pub const fn new(handle: *mut c_void, offset: usize, bytes: usize) -> Self {
        Self { handle, offset, bytes }
    }

    /// Fails if it reaches past the end of memory that has `length` bytes.
    #[allow(dead_code, reason = "only some back ends can tell a length")]
    pub(crate) fn check_within(self, length: usize) -> Result<()> {
        if self.offset.checked_add(self.bytes).is_some_and(|end| end <= length) {
            return Ok(());
        }
        Err(Error::invalid(format_args!("the driver says that the memory has only {length} bytes")))
    }

    /// A region of an allocation at `base`. The handle is the address of its buffer, which may be a part.
    pub(crate) fn addressed(base: *mut c_void, region: &Region) -> Self {
        let start = region.block.own_range().map_or(0, |own| own.start);
        Self::new(base.wrapping_byte_add(start), region.offset - start, region.bytes)
    }

    /// Where the handle is an address: the nearest multiple of [`SLICE_ALIGN`] at or below the first byte,
    /// and how far below it is. That stands for the allocation, so that an offset tells the true alignment.
    pub(crate) fn aligned_base(self) -> (*mut c_void, usize) {
        let start = self.handle.wrapping_byte_add(self.offset);
        let offset = start.addr() % SLICE_ALIGN;
        (start.wrapping_byte_sub(offset), offset)
    }
}

// SAFETY: these only carry addresses, and the drivers' objects may be used from any thread.
unsafe impl Send for RawDevice {}
// SAFETY: as above.
unsafe impl Sync for RawDevice {}
// SAFETY: as above.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}
// SAFETY: as above.
unsafe impl Send for RawBuffer {}
// SAFETY: as above.
unsafe impl Sync for RawBuffer {}

/// What the closure of `Stream::enqueue` works with. That call has an example.
#[derive(Debug)]
#[non_exhaustive]
pub struct Raw {
    /// The stream to queue work on.
    pub stream: RawStream,
    /// The buffers, in the order given.
    pub buffers: Vec<RawBuffer>,
    scalars: Vec<(Vec<u8>, Type)>,
    /// The addresses that [`adopt_event`](Self::adopt_event) was given.
    pub(crate) events: Mutex<Vec<usize>>,
}

impl Raw {
    /// In a graph, this replay's value of a scalar argument. `index` counts the scalars alone.
    ///
    /// ```
    /// # use wakeline_hal::{Raw, Result};
    /// // For the arguments (&weights, position, &mut cache).
    /// fn position(raw: &Raw) -> Result<u32> {
    ///     raw.scalar(0)
    /// }
    /// ```
    ///
    /// # Errors
    /// There is no such scalar, or it is not a `T`.
    pub fn scalar<T: Pod>(&self, index: usize) -> Result<T> {
        let why = match self.scalars.get(index) {
            Some((bytes, of)) if of.is::<T>() => return Ok(bytemuck::pod_read_unaligned(bytes)),
            Some((_, of)) => format!("is a {of:?}, not a {:?}", Type::of::<T>()),
            None => format!("is missing: there are {}", self.scalars.len()),
        };
        Err(Error::invalid(format_args!("scalar {index} of enqueue {why}")))
    }

    /// On OpenCL, takes over a `cl_event` of the closure's work, whose failure is then the stream's.
    /// Other back ends need no events, and ignore it.
    ///
    /// PoCL fails all commands after one that has failed. rusticl and Intel's runtime for the CPU
    /// do not, so there only the event shows a failure.
    ///
    /// ```
    /// use std::ffi::c_void;
    /// # use wakeline_hal as wakeline;
    /// use wakeline::{Raw, RawStream};
    ///
    /// fn multiply(raw: &Raw, sgemm: fn(queue: *mut c_void) -> *mut c_void) -> wakeline::Result<()> {
    ///     let RawStream::OpenCl { queue, .. } = raw.stream else { unreachable!() };
    ///     // SAFETY: the library gives its command's event to its caller.
    ///     unsafe { raw.adopt_event(sgemm(queue)) };
    ///     Ok(())
    /// }
    /// ```
    ///
    /// # Safety
    /// `event` is null, which is ignored, or the event of a command that the closure has queued, or
    /// one that such a command waits for. The caller gives up one reference to it.
    pub unsafe fn adopt_event(&self, event: *mut c_void) {
        let mut events = self.events.lock().unwrap_or_else(PoisonError::into_inner);
        events.extend((!event.is_null()).then(|| event.expose_provenance()));
    }

    /// `export` gives the driver's name for each region in turn.
    pub(crate) fn new(
        stream: RawStream,
        args: &[Argument],
        mut export: impl FnMut(&Region) -> RawBuffer,
    ) -> Self {
        let (mut buffers, mut scalars) = (Vec::new(), Vec::new());
        for arg in args {
            match arg {
                Argument::Scalar { bytes, of } => scalars.push((bytes.to_vec(), *of)),
                Argument::Buffer { region: Some(region), .. } => buffers.push(export(region)),
                Argument::Buffer { region: None, .. } => {
                    buffers.push(RawBuffer::new(std::ptr::null_mut(), 0, 0));
                }
            }
        }
        Self { stream, buffers, scalars, events: Mutex::default() }
    }
}
