//! Adopts the contexts and streams of the `cudarc` crate.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream};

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
    /// Begin a graph capture on the stream only once our work on it has been awaited. A capture
    /// takes in any thread's calls, and cudarc's graphs do not keep their memory alive, whether
    /// that is cudarc's or ours. A call that finds a capture under way fails the stream.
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
        // SAFETY: cudarc keeps the handle valid while its context lives.
        unsafe { Self::adopt(RawDevice::cuda(context.cu_ctx().cast()), context.clone()) }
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
        // SAFETY: cudarc keeps both handles valid while its stream lives. A graph of cudarc's that
        // outlives its memory is no more sound without us.
        unsafe { self.adopt_stream(raw, stream.clone()) }
    }
}
