//! Calls CUDA and HIP directly, as another library would.

use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering::Release};
use std::sync::mpsc;

use wakeline::backend::cuda::sys::{Address, Bound, Driver, Scope, Stream};
use wakeline::{ErrorKind, Event, HostBuffer, Raw, RawStream, Result, block_on};

use crate::context::{Outcome, skip};

/// The driver with the stream's context current, and the stream, if it is CUDA's or HIP's.
///
/// # Safety
/// The stream stays valid while the result lives.
pub unsafe fn bind(raw: RawStream) -> Result<(Bound, Stream)> {
    let (scope, stream) = Scope::of_stream(raw).expect("a CUDA or HIP stream");
    // SAFETY: by this function's terms.
    Ok((unsafe { Driver::get(scope.api())?.bind(scope) }?, stream))
}

/// A word of pinned memory that a stream waits for.
pub struct Word {
    /// Leaked unless the wait is seen to end.
    memory: ManuallyDrop<HostBuffer<u32>>,
    passed: Event,
}

impl Word {
    pub fn hold(stream: &wakeline::Stream) -> Outcome<Self> {
        let mut memory = ManuallyDrop::new(block_on(stream.device().pinned::<u32>(1))?);
        let (word, (sender, queued)) = (Address(memory.as_mut_ptr().cast()), mpsc::channel());
        let wait = move |raw: &Raw| {
            // SAFETY: the stream is valid in the closure, and the word outlives the wait.
            let result = unsafe {
                bind(raw.stream).and_then(|(driver, stream)| driver.wait_for_word(stream, word, 1))
            };
            _ = sender.send(result);
            Ok(())
        };
        // SAFETY: the closure queues one wait on the given stream.
        unsafe { stream.enqueue((), wait) }?;
        match queued.recv()? {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                skip("the driver's streams cannot wait for a word of memory")
            }
            result => Ok(result.map(|()| Self { memory, passed: stream.record() })?),
        }
    }

    pub fn open(mut self) {
        // SAFETY: the word is aligned, and only the device reads it meanwhile.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr()) }.store(1, Release);
        if self.passed.wait().is_ok() {
            drop(ManuallyDrop::into_inner(self.memory));
        }
    }
}
