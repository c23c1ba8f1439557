//! Completion words in host memory that the device can write.
//!
//! Pinning memory may wait for the device, and making a stream may not. So all the words are
//! allocated as the device is opened, and streams beyond that many go without.

use wakeline_core::Line;

use super::sys::{self, Address, Bound, fetch};
use crate::support::sync::Mutex;
use crate::{Error, ErrorKind, Result};

const COUNT: usize = 1024;
/// Uses both halves, so that a 32-bit write would not pass.
const PROBE: u64 = 0x0123_4567_89ab_cdef;

pub(super) struct Words {
    host: Address,
    device: Address,
    free: Mutex<Vec<usize>>,
    /// Whether the probe's write arrived. If not, no word is handed out, but the memory is kept, as freeing
    /// it would wait for the device.
    writes_arrive: bool,
}

/// One stream's word, valid while the context is. Only the device writes it.
pub(super) struct Word {
    index: usize,
    host: Address,
    pub device: Address,
}

impl Word {
    #[inline]
    pub fn line(&self) -> &Line {
        // SAFETY: `next` put a line there, and a word's holder also holds the context.
        unsafe { &*self.host.0.cast() }
    }
}

impl Words {
    /// Allocates them. None is handed out before a [`probe`](Self::probe) has passed. Blocks.
    pub fn new(driver: &Bound) -> Result<Self> {
        let flags = sys::HOST_PORTABLE.flag(driver.api) | sys::HOST_MAPPED.flag(driver.api);
        let bytes = (COUNT + 1) * size_of::<Line>();
        // SAFETY: the call only writes the address.
        let host = Address(fetch(|host| unsafe { driver.host_alloc(host, bytes, flags) })?);
        let free = Mutex::new((0..COUNT).rev().collect());
        Ok(Self { host, device: Address::default(), free, writes_arrive: false })
    }

    /// Fails unless a write from the idle stream `service` really arrives. Blocks.
    pub fn probe(&mut self, driver: &Bound, service: sys::Stream) -> Result<()> {
        // SAFETY: the memory is mapped, and the call only writes the address.
        self.device = fetch(|device| unsafe { driver.host_address(device, self.host.0, 0) })?;
        let word = self.next().expect("all are free");
        // SAFETY: the stream is valid, and the word is mapped.
        let written = unsafe { driver.stream_write(service, word.device, PROBE, 0) }.ok();
        if written.is_ok() {
            // SAFETY: the stream is valid. If this fails the write may still come, so all leaks.
            unsafe { driver.stream_synchronize(service) }.ok()?;
        }
        self.writes_arrive = word.line().load() == PROBE;
        self.put(word);
        let lost = || Error::new(ErrorKind::Unsupported, "a stream write did not arrive");
        written.and_then(|()| self.writes_arrive.then_some(()).ok_or_else(lost))
    }

    /// A word that reads 0, if one is free.
    pub fn take(&self) -> Option<Word> {
        self.writes_arrive.then(|| self.next())?
    }

    fn next(&self) -> Option<Word> {
        let index = self.free.lock().pop()?;
        let offset =
            self.host.0.addr().wrapping_neg() % align_of::<Line>() + index * size_of::<Line>();
        let word = Word { index, host: self.host.plus(offset), device: self.device.plus(offset) };
        // SAFETY: the place is aligned and within the memory, and nobody else has it.
        unsafe { word.host.0.cast::<Line>().write(Line::new(0)) };
        Some(word)
    }

    /// Takes back a word that no queued write names.
    pub fn put(&self, word: Word) {
        self.free.lock().push(word.index);
    }

    /// Frees them, unless a stream that was given up on may still write to one.
    ///
    /// # Safety
    /// No word is used again.
    pub unsafe fn destroy(self, driver: &Bound) -> Result<()> {
        if self.free.lock().len() < COUNT {
            return Ok(());
        }
        // SAFETY: by this function's terms.
        unsafe { driver.host_free(self.host.0) }.ok()
    }
}
