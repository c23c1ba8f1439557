//! Adopts the contexts and streams of the `cudarc` crate.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

use wakeline_hal::cuda::SafeOwner;

use crate::{Device, RawDevice, RawStream, Result, Stream};

impl Stream {
    /// Wraps a stream of the `cudarc` crate, as [`adopt`](Self::adopt) does. This may block.
    ///
    /// ```no_run
    /// # async fn wait(theirs: &std::sync::Arc<cudarc::driver::CudaStream>) -> wakeline::Result<()> {
    /// let stream = wakeline::Stream::from_cudarc(theirs)?;
    /// stream.record().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// It needs the `cudarc` feature.
    ///
    /// Begin a graph capture on the stream only once our work on it has been awaited, as a capture
    /// takes in any thread's calls. A call that finds one under way fails. A `record` names no
    /// memory, so a graph that takes it is harmless. If a capture begins during any other call, the
    /// stream fails, and that call's buffers and kernel are leaked, as the graph may use them.
    ///
    /// The driver cannot show a capture that both begins and ends on another thread within one
    /// call of ours. Its graph must not be launched once that call's buffers are dropped, which
    /// cudarc does not enforce for its own buffers either.
    ///
    /// # Errors
    /// The stream is capturing a graph, or is the per-thread default stream.
    pub fn from_cudarc(stream: &Arc<CudaStream>) -> Result<Self> {
        Device::from_cudarc(stream.context())?.stream_from_cudarc(stream)
    }
}

impl Device {
    /// Opens a device in a context of the `cudarc` crate. This may block.
    ///
    /// It needs the `cudarc` feature.
    ///
    /// # Errors
    /// The driver is older than CUDA 12, or refuses a call.
    pub fn from_cudarc(context: &Arc<CudaContext>) -> Result<Self> {
        let owner = SafeOwner::new(context.clone());
        // SAFETY: cudarc keeps the handle valid while its context lives.
        unsafe { Self::adopt(RawDevice::cuda(context.cu_ctx().cast()), owner) }
    }

    /// Wraps one of cudarc's streams in this device's context, without opening another device.
    /// What [`Stream::from_cudarc`] says of graph captures holds here too.
    ///
    /// It needs the `cudarc` feature.
    ///
    /// # Errors
    /// As for [`Stream::from_cudarc`], or the stream is of another context.
    pub fn stream_from_cudarc(&self, stream: &Arc<CudaStream>) -> Result<Stream> {
        let raw = RawStream::cuda(stream.context().cu_ctx().cast(), stream.cu_stream().cast());
        // SAFETY: cudarc keeps both handles valid while its stream lives. Safe code may begin a capture at
        // any time. A `SafeOwner` tells the queue so, which then lets no capture take a write to the
        // completion word, and reuses nothing that a capture has taken.
        unsafe { self.adopt_stream(raw, SafeOwner::new(stream.clone())) }
    }
}
