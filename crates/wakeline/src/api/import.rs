//! Memory that is shared with another library.

use std::any::Any;

use wakeline_hal::{Type, keep};

use super::buffer::bytes_of;
use super::task::Task;
use crate::engine::Allocation;
use crate::reactor::Owner;
use crate::{Buffer, Device, Element, Error, Event, RawBuffer, Result, block_on};

impl Device {
    /// Wraps the first `len` elements of another library's device memory. Nothing is copied, and
    /// [`memory`](Self::memory) does not count it. `owner` is dropped, on a worker, once the buffer is gone
    /// and the work on it is done, and never if the device is lost meanwhile. If the call fails or `len`
    /// is 0, `owner` is not kept, and this thread may drop it.
    ///
    /// ```
    /// use wakeline::{Device, RawBuffer, block_on};
    ///
    /// let device = Device::open("cpu")?;
    /// let mut theirs = vec![1u32, 2, 3];
    /// let raw = RawBuffer::new(theirs.as_mut_ptr().cast(), 0, 12);
    /// // SAFETY: on the CPU device the handle is an address, and nothing else uses the vector.
    /// let buffer = unsafe { device.import::<u32>(raw, 3, theirs) }?;
    /// assert_eq!(block_on(device.stream()?.download(&buffer))?, [1, 2, 3]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Safety
    /// `raw` is initialised memory in this device's context, and stays valid while `owner` lives. No other
    /// work writes it while ours uses it, or uses it while ours writes it: order them with
    /// [`enqueue`](crate::Stream::enqueue), an [adopted](crate::Stream::adopt) stream or an await. That holds
    /// for another buffer of ours over the same memory too.
    ///
    /// On Vulkan and Metal the memory goes on to the end of its last 4-byte word, which a shader may write.
    /// A `VkBuffer` is usable for storage, uniforms and transfers by the device's queue family, and an
    /// `MTLBuffer` has its hazards tracked. On PoCL 7.1, nothing uses the `cl_mem` once the buffer is gone, as that
    /// driver may crash when a sub-buffer has been released before its parent.
    ///
    /// # Errors
    /// The handle is null, `raw` is too short, or it does not start aligned as a [part](Buffer::split_at) of
    /// [this type](Buffer::cast) does. OpenCL and Metal also tell if it reaches past the end of its memory.
    pub unsafe fn import<T: Element>(
        &self,
        raw: RawBuffer,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer<T>> {
        let (of, bytes) = (Type::of::<T>(), bytes_of::<T>(len)?);
        // SAFETY: by this function's terms.
        let imported = unsafe { Allocation::import(&self.0, raw, (of, bytes), keep(owner)) };
        imported.map(Buffer::new).map_err(|why| match why.kind() {
            crate::ErrorKind::InvalidInput => {
                Error::invalid(format_args!("cannot import {len} {of:?} from {raw:?}: {why}"))
            }
            _ => why,
        })
    }
}

impl<T: Element> Buffer<T> {
    /// The driver's name for its memory, which is valid while the buffer is. This blocks until a worker has
    /// made sure that the memory is there, so keep the result. It waits for none of the work on the buffer.
    ///
    /// Nothing orders what another library does with it. Await our work first, or queue theirs with
    /// [`enqueue`](crate::Stream::enqueue) and [track](crate::ArgList::track) the buffer.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let buffer = stream.upload(&[7u8])?;
    /// stream.synchronize().wait()?;
    /// let raw = buffer.raw()?;
    /// // SAFETY: on the CPU device the handle is an address, and no work uses the buffer.
    /// assert_eq!(unsafe { *raw.handle.cast::<u8>().add(raw.offset) }, 7);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The memory could not be allocated, the device has failed, or it is a graph's placeholder.
    pub fn raw(&self) -> Result<RawBuffer> {
        let allocation = self.allocation.get()?.clone();
        allocation.ready.clone().map_or(Ok(()), |ready| Event::at(ready).wait())?;
        // The driver may block, and this may be a thread on which it must not even be called.
        let workers = self.allocation.device.usable().map(|state| &*state.workers);
        block_on(Task::spawn(workers, Owner::Other, "the export", move || allocation.export()))
    }
}
