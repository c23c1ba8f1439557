//! Streams that another library made.

use std::any::Any;
use std::sync::Arc;

use wakeline_hal::{Origin, keep};

use crate::{Device, RawStream, Result, Stream};

impl Stream {
    /// Wraps another library's stream, on a device opened in that stream's context. This may block.
    /// For several streams of one context, adopt the first and use [`Device::adopt_stream`].
    ///
    /// [`record`](Self::record), [`call`](Self::call) and [`Device::synchronize`] then also cover
    /// the work that the other library has queued, and each counts as an operation. The reverse
    /// needs care: a call of ours may wait in the backlog, where the other library's later calls
    /// overtake it. Make those through [`enqueue`](Self::enqueue) when they depend on ours.
    ///
    /// `owner` is dropped, on a worker, once the handles are gone and the work is done.
    ///
    /// ```
    /// use wakeline::{RawStream, Stream};
    ///
    /// # async fn wait(queue: *mut std::ffi::c_void) -> wakeline::Result<()> {
    /// // SAFETY: `queue` is an in-order `cl_command_queue`, which is never released.
    /// let stream = unsafe { Stream::adopt(RawStream::opencl(queue), ()) }?;
    /// stream.record().await
    /// # }
    /// ```
    ///
    /// # Safety
    /// The handles in `raw` are valid, belong together, and stay valid while `owner` lives. They
    /// may be used from any thread. A graph capture on the stream does not begin during one of our
    /// calls on it, or while one is in the backlog. Vulkan's handles keep to the terms of
    /// [`VulkanHandles`](crate::VulkanHandles).
    ///
    /// # Errors
    /// The back end is absent or has no handles, or the stream is capturing a graph, is out of
    /// order, or is the per-thread default stream.
    pub unsafe fn adopt(raw: RawStream, owner: impl Any + Send + Sync) -> Result<Self> {
        let owner = Arc::new(owner);
        // SAFETY: by this function's terms; a live stream keeps its context alive.
        unsafe {
            Device::adopt(wakeline_hal::device_of(raw)?, owner.clone())?.adopt_stream(raw, owner)
        }
    }
}

impl Device {
    /// Wraps another library's stream of this device's context, as [`Stream::adopt`] does.
    ///
    /// # Safety
    /// As for [`Stream::adopt`].
    ///
    /// # Errors
    /// As for [`Stream::adopt`], or the stream is of another context.
    pub unsafe fn adopt_stream(
        &self,
        raw: RawStream,
        owner: impl Any + Send + Sync,
    ) -> Result<Stream> {
        Stream::new(self, Some(Origin::Adopted(raw, keep(owner))))
    }
}
