//! Calls CUDA and HIP directly, as another library would.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::{Arc, mpsc};

use wakeline::{Device, ErrorKind, Event, HostBuffer, Raw, RawStream, Result, block_on};
use wakeline_hal::cuda::sys::{Address, Bound, Driver, Scope, Stream};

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

    /// Lets the stream go on, and does not wait for that.
    pub fn set(&mut self) {
        // SAFETY: the word is aligned, and only the device reads it meanwhile.
        unsafe { AtomicU32::from_ptr(self.memory.as_mut_ptr()) }.store(1, Release);
    }

    pub fn open(mut self) {
        self.set();
        if self.passed.wait().is_ok() {
            drop(ManuallyDrop::into_inner(self.memory));
        }
    }
}

/// Words for many holds, which unlike a [`Word`] neither block nor queue anything but their wait.
pub struct Words {
    /// Leaked unless it is [freed](Self::free).
    memory: ManuallyDrop<HostBuffer<u32>>,
    start: usize,
    turns: AtomicU32,
}

/// One hold. A word serves again after [`Words::COUNT`] turns, and opening it opens its older holds.
pub struct Turn(Arc<Words>, u32);

impl Words {
    const COUNT: u32 = 256;

    pub fn new(device: &Device) -> Result<Arc<Self>> {
        let mut memory = ManuallyDrop::new(block_on(device.pinned(Self::COUNT as usize))?);
        let start = <[u32]>::as_mut_ptr(&mut memory).expose_provenance();
        Ok(Arc::new(Self { memory, start, turns: AtomicU32::new(1) }))
    }

    fn word(&self, turn: u32) -> *mut u32 {
        std::ptr::with_exposed_provenance_mut::<u32>(self.start)
            .wrapping_add((turn % Self::COUNT) as usize)
    }

    /// Holds nothing if the driver's streams cannot wait for a word.
    pub fn hold(self: &Arc<Self>, stream: &wakeline::Stream) -> Result<Turn> {
        let turn = self.turns.fetch_add(1, Relaxed);
        let word = Address(self.word(turn).cast());
        let wait = move |raw: &Raw| {
            // SAFETY: the stream is valid in the closure, and the word outlives the wait.
            match unsafe { bind(raw.stream).and_then(|(it, on)| it.wait_for_word(on, word, turn)) }
            {
                Err(error) if error.kind() == ErrorKind::Unsupported => Ok(()),
                queued => queued,
            }
        };
        // SAFETY: the closure queues one wait on the given stream.
        unsafe { stream.enqueue((), wait) }.map(|()| Turn(self.clone(), turn))
    }

    /// # Safety
    /// Every wait has ended.
    pub unsafe fn free(self: Arc<Self>) {
        drop(Arc::into_inner(self).map(|words| ManuallyDrop::into_inner(words.memory)));
    }
}

impl Turn {
    pub fn open(self) {
        // SAFETY: the word is aligned and alive, and the host uses it only through atomics.
        unsafe { AtomicU32::from_ptr(self.0.word(self.1)) }.fetch_max(self.1, Release);
    }
}
