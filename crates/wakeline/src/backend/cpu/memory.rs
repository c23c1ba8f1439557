//! Memory on the heap, and the copies and fills that work on it.

use std::any::Any;
use std::ptr::NonNull;

use crate::backend::{Memory, Region};
use crate::{Error, ErrorKind, Result, SLICE_ALIGN};

pub(in crate::backend) struct Heap(NonNull<[u8]>);

// SAFETY: it owns the bytes, and the runtime orders all access to them.
unsafe impl Send for Heap {}
// SAFETY: as above.
unsafe impl Sync for Heap {}

impl Heap {
    /// Zeroed, because a kernel may run on a buffer whose first write failed. It is aligned by
    /// hand: the system zeroes lazily only at its default alignment.
    pub fn new(bytes: usize) -> Result<Self> {
        let bytes = bytemuck::try_zeroed_slice_box(bytes.saturating_add(SLICE_ALIGN));
        let bytes = bytes
            .map_err(|()| Error::new(ErrorKind::OutOfMemory, "the system has no more memory"))?;
        Ok(Self(NonNull::from(Box::leak(bytes))))
    }
}

impl Memory for Heap {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        self.0.as_ptr().cast::<u8>().map_addr(|address| address.next_multiple_of(SLICE_ALIGN))
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and nothing uses the memory any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Bytes that the runtime keeps alive until the work that names them is done.
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    pub start: *mut u8,
    pub len: usize,
}

// SAFETY: the runtime orders all access to the bytes, from whichever thread.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl From<&Region> for Bytes {
    fn from(region: &Region) -> Self {
        Self { start: region.host(), len: region.bytes }
    }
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
