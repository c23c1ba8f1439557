//! The copies and fills of the CPU device, and the memory that it shares with other libraries.

use std::any::Any;

use crate::contract::Bytes;
use crate::{Memory, RawBuffer, Region};

/// Another library's memory, by its address.
pub(super) struct Imported(pub *mut u8);

// SAFETY: the runtime orders all access to the bytes.
unsafe impl Send for Imported {}
// SAFETY: as above.
unsafe impl Sync for Imported {}

impl Memory for Imported {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        self.0
    }
}

pub(super) fn export(region: &Region) -> RawBuffer {
    RawBuffer::addressed(region.host().wrapping_sub(region.offset).cast(), region)
}

/// Copies `rows` runs of `width` bytes. Each side comes with its pitch.
///
/// # Safety
/// The runs are within both sides, which are alive, apart, and not otherwise being written.
pub(super) unsafe fn copy(from: (Bytes, usize), to: (Bytes, usize), width: usize, rows: usize) {
    for row in 0..rows {
        // SAFETY: by the caller's terms.
        unsafe {
            to.0.start
                .add(row * to.1)
                .copy_from_nonoverlapping(from.0.start.add(row * from.1), width)
        };
    }
}

/// Repeats `pattern`, whose length divides that of `to`.
///
/// # Safety
/// `to` is alive, and nothing else uses it.
pub(super) unsafe fn fill(to: Bytes, pattern: &[u8]) {
    /// Repeats come from a prefix of about this size, which stays in the cache.
    const PREFIX: usize = 16 << 10;
    // SAFETY: by the caller's terms; the memory was initialised when it was allocated.
    let to = unsafe { std::slice::from_raw_parts_mut(to.start, to.len) };
    if pattern.iter().all(|byte| *byte == pattern[0]) {
        return to.fill(pattern[0]);
    }
    to[..pattern.len()].copy_from_slice(pattern);
    let (mut filled, most) = (pattern.len(), PREFIX.next_multiple_of(pattern.len()));
    while filled < to.len() {
        let more = filled.min(most).min(to.len() - filled);
        to.copy_within(..more, filled);
        filled += more;
    }
}
