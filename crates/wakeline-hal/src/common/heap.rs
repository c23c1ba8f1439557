//! Memory on the host's heap.

use std::any::Any;
use std::ptr::NonNull;

use crate::{Error, ErrorKind, Memory, Result, SLICE_ALIGN};

pub(crate) struct Heap(NonNull<[u8]>);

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
