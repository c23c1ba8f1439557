//! Buffers that are made of memory that is already there: parts of another buffer, the same memory
//! with no ordering, and another library's.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use wakeline_hal::{Backing, Error, Keep, Memory, RawBuffer, Result, SLICE_ALIGN, Type};

use super::{Allocation, DeviceRef, Placeholder, Span};

/// The most parts that one call makes. Each takes about 200 bytes of the host's memory.
const MOST_PARTS: usize = 1 << 24;

/// The range of a block that belongs to one part.
struct SubBlock {
    whole: Arc<dyn Backing>,
    own: Range<usize>,
}

impl Backing for SubBlock {
    #[inline]
    fn memory(&self) -> Result<&dyn Memory> {
        self.whole.memory()
    }

    fn own_range(&self) -> Option<Range<usize>> {
        Some(self.own.clone())
    }
}

/// The `own` bytes of the allocation that `block` is in, unless there are none.
fn sub_block(block: &Arc<dyn Backing>, own: Range<usize>) -> Option<Arc<dyn Backing>> {
    // A part of a part refers to the whole too, so that no chain of parts can grow long.
    let whole = (&**block as &dyn Any).downcast_ref().map_or(block, |it: &SubBlock| &it.whole);
    (!own.is_empty()).then(|| Arc::new(SubBlock { whole: whole.clone(), own }) as _)
}

/// Checks that a part may start `offset` bytes into a buffer of `device`.
fn check_part_start(offset: usize, device: &DeviceRef) -> Result<()> {
    let (info, align) = (&device.info, device.info.slice_align);
    if offset.is_multiple_of(align) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "it would start at byte {offset}, and on {info} that must be a multiple of {align}"
    )))
}

/// Where an element of `size` bytes may start. A device aligns a vector to its size, as do its fills, so that
/// counts and not the alignment that Rust gives the type.
pub(super) fn natural_align(size: usize) -> usize {
    1 << (size | SLICE_ALIGN).trailing_zeros()
}

/// Checks that elements of the type `to` may start `offset` bytes into an allocation.
fn check_element_start(offset: usize, to: Type) -> Result<()> {
    let align = natural_align(to.size());
    if offset.is_multiple_of(align) {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "it starts at byte {offset} of its memory, and a {to:?} must start at a multiple of {align}"
    )))
}

impl Span<'_> {
    /// Checks that the bytes can be seen as elements of the type `to`, which has a size.
    pub fn check_cast(&self, to: Type) -> Result<()> {
        let (bytes, size) = (self.bytes, to.size());
        if !bytes.is_multiple_of(size) {
            return Err(Error::invalid(format_args!(
                "it has {bytes} bytes, which is no multiple of the {size} of a {to:?}"
            )));
        }
        if bytes == 0 { Ok(()) } else { check_element_start(self.start(), to) }
    }
}

impl Allocation {
    /// Fails if the buffer cannot be consumed.
    pub fn check_consumable(&self) -> Result<()> {
        self.device.0.get()?;
        if self.is_in_a_graph() {
            return Err(Error::invalid("a graph or a graph's builder names it; drop that first"));
        }
        Ok(())
    }

    /// The parts before and from byte `mid`, which is within it.
    pub fn split_at(&self, mid: usize) -> Result<[Arc<Self>; 2]> {
        self.check_split(mid)?;
        Ok([self.part(0..mid), self.part(mid..self.bytes)])
    }

    /// Parts of `bytes` each, which is above 0. The last may be shorter.
    pub fn chunks(&self, bytes: usize) -> Result<impl Iterator<Item = Arc<Self>>> {
        self.check_split(bytes)?;
        let count = self.bytes.div_ceil(bytes);
        if count > MOST_PARTS {
            return Err(Error::invalid(format_args!(
                "that makes {count} parts, and the limit is {MOST_PARTS}"
            )));
        }
        let starts = (0..self.bytes).step_by(bytes);
        Ok(starts.map(move |start| self.part(start..start + bytes.min(self.bytes - start))))
    }

    /// Checks that it can be cut at the multiples of `step`.
    fn check_split(&self, step: usize) -> Result<()> {
        self.check_consumable()?;
        if self.placeholder.is_some() {
            return Err(Error::invalid("it is a placeholder of a graph; use slices of it"));
        }
        if step < self.bytes {
            check_part_start(step, &self.device)
                .map_err(|why| why.then("a part cannot be made"))?;
        }
        Ok(())
    }

    /// A buffer of the bytes in `range`, which comes after all the work on this one.
    fn part(&self, range: Range<usize>) -> Arc<Self> {
        let own = self.start + range.start..self.start + range.end;
        let block = self.block.as_ref().and_then(|block| sub_block(block, own));
        let mut part = Self::unshared(&self.device, block, range.len(), self.ready.clone());
        part.inherit_uses(self);
        Arc::new(part)
    }

    /// The same memory with uses of its own. Those all count as reads, so that none waits for another.
    /// They are noted all the same, which is how the memory comes back when nobody waits for the work.
    pub fn untracked(self: &Arc<Self>) -> Arc<Self> {
        if self.placeholder.is_some() {
            // It is what a replay gives for a placeholder that decides whether that is ordered.
            return self.clone();
        }
        let mut twin =
            Self::unshared(&self.device, self.block.clone(), self.bytes, self.ready.clone());
        twin.is_untracked = true;
        Arc::new(twin)
    }

    /// A buffer of the first `bytes` of `raw`, which holds `element`s.
    ///
    /// # Safety
    /// `raw` is memory of `device` while `owner` lives.
    pub unsafe fn import(
        device: &DeviceRef,
        raw: RawBuffer,
        (element, bytes): (Type, usize),
        owner: Keep,
    ) -> Result<Arc<Self>> {
        let state = device.usable()?;
        if bytes > raw.bytes {
            return Err(Error::invalid(format_args!("the elements take {bytes} bytes")));
        }
        if bytes == 0 {
            return Ok(Self::new(device, None, 0, None));
        }
        if raw.handle.is_null() {
            return Err(Error::invalid("its handle is null"));
        }
        // SAFETY: by this function's terms, and the owner is kept with the memory.
        let (memory, start) = unsafe { state.backend.import(raw) }?;
        let block = state.memory.wrap(Box::new(Imported { memory, _owner: owner }));
        check_part_start(start, device).and(check_element_start(start, element))?;
        let end = start.checked_add(bytes).ok_or_else(|| Error::invalid("its end overflows"))?;
        Ok(Self::new(device, sub_block(&block, start..end), bytes, None))
    }

    /// The driver's name for the memory, whose allocation is over. May block.
    pub fn export(self: &Arc<Self>) -> Result<RawBuffer> {
        let device = self.device.usable()?;
        if self.placeholder.is_some() {
            return Err(Placeholder::misplaced("the buffer"));
        }
        let Some(region) = Span::whole(self).region() else {
            return Ok(RawBuffer::new(std::ptr::null_mut(), 0, 0));
        };
        region.block.memory()?;
        device.backend.export(&region).inspect_err(|error| device.note(error))
    }
}

/// Another library's memory, with what keeps it valid.
struct Imported {
    memory: Box<dyn Memory>,
    _owner: Keep,
}

impl Memory for Imported {
    fn as_any(&self) -> &dyn Any {
        self.memory.as_any()
    }

    fn host(&self) -> *mut u8 {
        self.memory.host()
    }
}
