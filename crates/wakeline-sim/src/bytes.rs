//! The host memory that stands behind the simulated devices' addresses.

use std::ptr;
use std::sync::{Arc, Once};

use crate::vendor::{OUT_OF_MEMORY, Result};

/// What new memory holds.
const GARBAGE: u8 = 0xa5;

/// The bytes behind an allocation, which queued work keeps alive.
pub struct Block {
    start: usize,
    pub len: usize,
    is_pinned: bool,
    scrambled: Once,
}

impl Block {
    pub fn new(len: usize, is_pinned: bool) -> Result<Arc<Self>> {
        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(OUT_OF_MEMORY);
        }
        let start = start.expose_provenance();
        Ok(Arc::new(Self { start, len, is_pinned, scrambled: Once::new() }))
    }

    pub fn start(&self) -> *mut u8 {
        let start = ptr::with_exposed_provenance_mut::<u8>(self.start);
        // SAFETY: the mapping has this length, and nobody has had its address yet.
        self.scrambled.call_once(|| unsafe { start.write_bytes(GARBAGE, self.len) });
        start
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.start);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANON | libc::MAP_FIXED | libc::MAP_NORESERVE;
        // SAFETY: the mapping is ours. A pinned address stays reserved, so that a late use crashes.
        unsafe {
            match self.is_pinned {
                true => _ = libc::mmap(start, self.len, libc::PROT_NONE, flags, -1, 0),
                false => _ = libc::munmap(start, self.len),
            }
        }
    }
}

/// An allocation from some address to its end.
pub struct Region {
    pub block: Arc<Block>,
    pub offset: usize,
    /// The allocation's address, or 0 for a staging copy.
    pub base: usize,
}

impl Region {
    pub fn staging(len: usize) -> Result<Self> {
        Ok(Self { block: Block::new(len, false)?, offset: 0, base: 0 })
    }

    pub fn start(&self) -> *mut u8 {
        self.block.start().wrapping_add(self.offset)
    }

    pub fn require_room(&self, bytes: usize, alignment: usize) {
        let (offset, len) = (self.offset, self.block.len);
        require!(
            bytes <= len - offset,
            "{bytes} bytes at offset {offset} are out of range of an allocation of {len}"
        );
        require!(offset.is_multiple_of(alignment), "offset {offset} is not aligned to {alignment}");
    }
}
