//! Copies, fills, and stream writes and waits.

use std::ptr;

use super::{Action, Api, Call, Handle, NOT_SUPPORTED, Region, Result, Work, device, valid};
use crate::rules::FOREIGN;
use crate::settings::Writes;

/// Where the caller says that an address is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Host,
    Device,
    /// The driver works it out.
    Unified,
    /// The device of this context.
    Peer(Handle),
}

/// The source or the target of a copy.
#[derive(Clone, Copy)]
pub struct Side {
    pub space: Space,
    pub address: usize,
    /// Bytes from one row to the next, and from one layer to the next.
    pub steps: [usize; 2],
}

impl Side {
    pub fn linear(space: Space, address: usize) -> Self {
        Self { space, address, steps: [0; 2] }
    }

    /// From its first byte to its last.
    fn span(&self, [width, height, depth]: [usize; 3]) -> usize {
        let rows = (height - 1).saturating_mul(self.steps[0]);
        (depth - 1).saturating_mul(self.steps[1]).saturating_add(rows).saturating_add(width)
    }
}

/// Sets `height` rows, a `pitch` apart, of `width` elements of `element` bytes.
#[derive(Clone, Copy)]
pub struct Fill {
    pub address: usize,
    pub pitch: usize,
    pub value: u32,
    pub element: usize,
    pub width: usize,
    pub height: usize,
}

impl Fill {
    /// All but its address and its value. One row has no pitch.
    pub(super) fn shape(&self) -> [usize; 4] {
        [self.element, self.width, self.height, if self.height == 1 { 0 } else { self.pitch }]
    }
}

/// # Safety
/// Each pointer is valid for its side's span.
unsafe fn copy_rows(to: (*mut u8, Side), from: (*const u8, Side), size: [usize; 3]) {
    for (z, y) in (0..size[2]).flat_map(|z| (0..size[1]).map(move |y| (z, y))) {
        let offset = |side: Side| z * side.steps[1] + y * side.steps[0];
        // SAFETY: the row is within both spans.
        unsafe { ptr::copy(from.0.add(offset(from.1)), to.0.add(offset(to.1)), size[0]) };
    }
}

impl Call {
    /// Gives `None` for pageable memory.
    fn locate(&mut self, side: Side, size: [usize; 3]) -> Option<Region> {
        let may_be_host = matches!(side.space, Space::Host | Space::Unified);
        let is_inside = |address| self.region(address).zip(self.region(address + 1)).is_some();
        if may_be_host && side.address >> 56 == 0 && !is_inside(side.address) {
            let allowed = self.settings.pageable || FOREIGN.get();
            require!(allowed, "an asynchronous copy of pageable host memory may block");
            return None;
        }
        let context = if let Space::Peer(context) = side.space { context } else { self.current() };
        let region = self.reach(side.address, context);
        let is_pinned = self.allocations[&region.base].pinned.is_some();
        let is_as_said = side.space == Space::Unified || is_pinned == may_be_host;
        require!(is_as_said, "the copy's direction does not match {:#x}", side.address);
        region.require_room(side.span(size), 1);
        Some(region)
    }

    /// Copies `size` bytes, rows and layers.
    ///
    /// # Safety
    /// Pageable memory is valid for its span.
    pub unsafe fn copy(
        &mut self,
        to: Side,
        from: Side,
        size: [usize; 3],
        stream: Handle,
    ) -> Result {
        let stream = self.stream_with_room(stream)?;
        if size.contains(&0) {
            return Ok(());
        }
        let source = match self.locate(from, size) {
            Some(region) => region,
            None => {
                let staged = Region::staging(from.span(size))?;
                let host = ptr::with_exposed_provenance(from.address);
                // SAFETY: the caller's promise, and the staging copy has the same span.
                unsafe { copy_rows((staged.start(), from), (host, from), size) };
                staged
            }
        };
        let target = self.locate(to, size);
        let bases = [source.base, target.as_ref().map_or(0, |target| target.base)];
        let is_linear_overlap = size[1..] == [1, 1] && to.address.abs_diff(from.address) < size[0];
        require!(!is_linear_overlap, "the source and the target overlap");
        let copy = move || {
            let host = ptr::with_exposed_provenance_mut(to.address);
            let start = target.as_ref().map_or(host, Region::start);
            // SAFETY: regions were checked, and the call waits while pageable memory is written.
            unsafe { copy_rows((start, to), (source.start(), from), size) };
        };
        let done = self.submit_using(stream, Work::Transfer(Box::new(copy)), &bases);
        if !bases.contains(&0) {
            self.capture_node(stream, || Action::Copy { to, from, size });
        }
        if bases[1] == 0 { self.wait(&done, true).map(|()| done.reveal()) } else { Ok(()) }
    }

    /// As [`copy`](Self::copy), with the limits on a pitch.
    ///
    /// # Safety
    /// As for `copy`.
    pub unsafe fn copy_pitched(
        &mut self,
        to: Side,
        from: Side,
        size: [usize; 3],
        stream: Handle,
    ) -> Result {
        let fits = |side: &Side| (size[0]..=device::MAX_PITCH).contains(&side.steps[0]);
        valid(fits(&to) && fits(&from))?;
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from, size, stream) }
    }

    pub fn fill<T: Into<u32>>(
        &mut self,
        address: usize,
        value: T,
        width: usize,
        stream: Handle,
    ) -> Result {
        let (value, element) = (value.into(), size_of::<T>());
        self.fill_rows(Fill { address, pitch: 0, value, element, width, height: 1 }, stream)
    }

    pub(super) fn fill_rows(&mut self, fill: Fill, stream: Handle) -> Result {
        let (stream, context) = (self.stream_with_room(stream)?, self.current());
        let Fill { address, pitch, value, element, width, height } = fill;
        if width == 0 {
            return Ok(());
        }
        let (region, row) = (self.reach(address, context), width.saturating_mul(element));
        region.require_room(pitch.saturating_mul(height - 1).saturating_add(row), element);
        let base = region.base;
        let work = move || {
            for start in (0..height).map(|y| region.start().wrapping_add(y * pitch)) {
                // SAFETY: the region has the room.
                let row = unsafe { std::slice::from_raw_parts_mut(start, row) };
                row[..element].copy_from_slice(&value.to_le_bytes()[..element]);
                // By doubling, which is quick in an unoptimised build too.
                let mut filled = element;
                while filled < row.len() {
                    row.copy_within(..filled.min(row.len() - filled), filled);
                    filled *= 2;
                }
            }
        };
        self.submit_using(stream, Work::Transfer(Box::new(work)), &[base]);
        self.capture_node(stream, || Action::Fill(fill));
        Ok(())
    }

    /// Only the comparison "at least" is simulated, which is flag 0 of both APIs.
    pub fn wait_value(&mut self, stream: Handle, address: usize, value: u32, flags: u32) -> Result {
        let (stream, context) = (self.stream_with_room(stream)?, self.current());
        valid(flags == 0)?;
        let word = self.reach(address, context);
        word.require_room(4, 4);
        self.require_coherent(&word);
        let base = word.base;
        self.submit_using(stream, Work::Wait(word, value), &[base]);
        Ok(())
    }

    pub fn write(&mut self, stream: Handle, address: usize, value: u64, flags: u32) -> Result {
        let (stream, context) = (self.stream_with_room(stream)?, self.current());
        valid(flags == 0 || self.api == Api::Hip)?;
        let word = self.reach(address, context);
        word.require_room(8, 8);
        self.require_coherent(&word);
        let (base, work) = match self.settings.writes {
            Writes::Work => (word.base, Work::Write(word, value)),
            Writes::Lost => (0, Work::Nothing),
            Writes::Absent | Writes::Refused => return Err(NOT_SUPPORTED),
        };
        // HIP's write passes a capture by, and runs.
        let passed = (self.api == Api::Hip).then(|| self.captures.remove_entry(&stream)).flatten();
        self.submit_using(stream, work, &[base]);
        self.capture_node(stream, || Action::Write { address, value });
        self.captures.extend(passed);
        Ok(())
    }
}
