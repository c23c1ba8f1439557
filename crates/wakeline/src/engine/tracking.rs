//! A buffer's last write and its reads since.
//!
//! An operation first gathers what it needs from these, and once it has its value, notes its own use.
//! A call borrows its buffers throughout, and a write borrows exclusively, so as a rule no lock has to
//! span the two steps. A graph borrows nothing, so for the buffers that it names the lock does.

use std::ops::{Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};

use smallvec::SmallVec;

use wakeline_hal::support::within;
use wakeline_hal::{Backing, ErrorKind, Region, Result};

use super::op::Need;
use super::{DeviceRef, Placeholder, release_after};
use crate::reactor::{Counter, Point, Until};
use wakeline_hal::support::sync::{Mutex, MutexGuard};

/// What an operation does to a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    /// Writes, but leaves or reads some of the old contents.
    Update,
    /// Replaces every byte, so the old contents may have failed.
    Overwrite,
}

impl Access {
    /// What two uses of a buffer come to, if `later` follows this one.
    pub fn then(self, later: Self) -> Self {
        if self == Self::Read && later != Self::Read { Self::Update } else { self }
    }
}

/// Buffers with what one operation does to each.
pub(super) type Accesses<'a> = SmallVec<[(&'a Allocation, Access); 8]>;

/// Leaves each buffer once, in the order of their addresses, which is the order of locking.
pub(super) fn merge(uses: &mut Accesses<'_>) {
    uses.sort_unstable_by_key(|(allocation, _)| std::ptr::from_ref(*allocation));
    uses.dedup_by(|(again, more), (kept, access)| {
        let is_same = std::ptr::eq(*again, *kept);
        if is_same && access != more {
            *access = Access::Update;
        }
        is_same
    });
}

/// A range of bytes in an allocation.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    pub allocation: &'a Arc<Allocation>,
    pub offset: usize,
    pub bytes: usize,
}

/// What an operation does to a span.
pub(crate) type Use<'a> = (Span<'a>, Access);

impl<'a> Span<'a> {
    pub fn whole(allocation: &'a Arc<Allocation>) -> Self {
        Self { allocation, offset: 0, bytes: allocation.bytes }
    }

    /// Where it starts in its block.
    pub fn start(&self) -> usize {
        self.allocation.start + self.offset
    }

    /// The memory, unless the span is empty.
    pub fn region(&self) -> Option<Region> {
        let block = self.allocation.block.as_ref().filter(|_| self.bytes > 0)?;
        Some(Region { block: block.clone(), offset: self.start(), bytes: self.bytes })
    }

    /// The access of an operation that replaces every byte of the span.
    pub fn replaced(&self) -> Access {
        if self.bytes == self.allocation.bytes { Access::Overwrite } else { Access::Update }
    }

    /// The access of an untracked argument. A graph's placeholder has no twin that orders nothing, and
    /// so counts as written.
    pub fn untracked_access(&self) -> Access {
        if self.allocation.is_untracked { Access::Read } else { Access::Update }
    }

    /// The elements in `range`, of `size` bytes each.
    pub fn part(self, range: impl RangeBounds<usize>, size: usize) -> Result<Self> {
        let Range { start, end } = within(range, self.bytes / size)?;
        let (offset, bytes) = (self.offset + start * size, (end - start) * size);
        Ok(Self { offset, bytes, ..self })
    }
}

/// The memory of one buffer, and who has used it.
pub(crate) struct Allocation {
    /// `None` if there are no bytes.
    pub block: Option<Arc<dyn Backing>>,
    /// Where it starts in the block, which is above 0 only for a part.
    pub(super) start: usize,
    pub bytes: usize,
    /// When the block will have its memory, if a worker allocates that.
    pub ready: Option<Point>,
    /// Whether every use counts as a read, and so orders nothing.
    pub is_untracked: bool,
    /// Set if it has no memory, and only stands for a buffer in a graph.
    pub placeholder: Option<Placeholder>,
    /// How many graphs name it.
    graphs: AtomicUsize,
    uses: Mutex<Uses>,
    pub device: DeviceRef,
}

#[derive(Clone, Default)]
pub(super) struct Uses {
    write: Option<Point>,
    /// The last read on each stream, in the order of their counters' addresses.
    reads: SmallVec<[Point; 1]>,
}

impl Allocation {
    /// `ready` is when the block will have its memory.
    pub fn new(
        device: &DeviceRef,
        block: Option<Arc<dyn Backing>>,
        bytes: usize,
        ready: Option<Point>,
    ) -> Arc<Self> {
        Arc::new(Self::unshared(device, block, bytes, ready))
    }

    pub(super) fn unshared(
        device: &DeviceRef,
        block: Option<Arc<dyn Backing>>,
        bytes: usize,
        ready: Option<Point>,
    ) -> Self {
        Self {
            start: block.as_ref().and_then(|block| block.own_range()).map_or(0, |own| own.start),
            block,
            bytes,
            is_untracked: false,
            placeholder: None,
            graphs: AtomicUsize::new(0),
            uses: Mutex::new(Uses { write: ready.clone(), reads: SmallVec::new() }),
            ready,
            device: device.clone(),
        }
    }

    pub(super) fn standing_for(
        placeholder: Placeholder,
        device: &DeviceRef,
        bytes: usize,
    ) -> Arc<Self> {
        let mut allocation = Self::unshared(device, Some(Arc::new(placeholder)), bytes, None);
        allocation.placeholder = Some(placeholder);
        Arc::new(allocation)
    }

    pub(super) fn inherit_uses(&mut self, whole: &Self) {
        self.uses = Mutex::new(whole.uses().clone());
    }

    /// Whether any graph names this buffer. A graph begins to name one only while it borrows it, so a call
    /// that finds this false cannot overlap a replay, unless both only read.
    #[inline]
    pub(super) fn is_in_a_graph(&self) -> bool {
        self.graphs.load(Acquire) > 0
    }

    #[inline]
    pub(super) fn uses(&self) -> MutexGuard<'_, Uses> {
        self.uses.lock()
    }
}

/// A buffer that a graph names, and keeps alive.
pub(super) struct Named(pub Arc<Allocation>);

impl Named {
    pub fn new(allocation: &Arc<Allocation>) -> Self {
        allocation.graphs.fetch_add(1, Release);
        Self(allocation.clone())
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        self.0.graphs.fetch_sub(1, Release);
    }
}

impl Uses {
    /// Adds what an operation on `stream` must wait for. Fails if it would read a failed write.
    pub fn gather(
        &self,
        access: Access,
        stream: &Arc<Counter>,
        needs: &mut Vec<Need>,
    ) -> Result<()> {
        let elsewhere = |point: &&Point| !Arc::ptr_eq(&point.counter, stream);
        let order = |point: &Point, needs: &mut Vec<Need>| {
            if point.outcome(Until::Retired) != Some(true) {
                Need::Order(point.clone()).add_to(needs);
            }
        };
        if access != Access::Read {
            self.reads.iter().filter(elsewhere).for_each(|read| order(read, needs));
        }
        let Some(write) = self.write.as_ref().filter(elsewhere) else { return Ok(()) };
        match write.status(Until::Resolved) {
            Some(Ok(())) => {}
            _ if access == Access::Overwrite => order(write, needs),
            // The buffer remembers that write past a read, so a read that is skipped need not wait for it.
            None if access == Access::Read => Need::Outcome(write.clone()).add_to(needs),
            None => Need::Data(write.clone()).add_to(needs),
            Some(Err(error)) => {
                let why = "the buffer is poisoned until it is wholly overwritten, as its last write failed";
                return Err(error.then_as(ErrorKind::Poisoned, why));
            }
        }
        Ok(())
    }

    /// Notes that the operation at `value` of `stream` uses the buffer.
    pub fn note(&mut self, access: Access, stream: &Arc<Counter>, value: u64) {
        let here = |point: &&mut Point| Arc::ptr_eq(&point.counter, stream);
        if access != Access::Read {
            self.reads.clear();
            match self.write.as_mut().filter(here) {
                Some(write) => write.value = value,
                None => self.write = Some(stream.at(value)),
            }
        } else {
            self.note_read(stream, value);
        }
    }

    /// Notes a read. Thousands of streams may read one buffer, so this avoids scanning all their reads.
    fn note_read(&mut self, stream: &Arc<Counter>, value: u64) {
        let reads = &mut self.reads;
        let find = |reads: &[Point]| {
            reads.binary_search_by_key(&Arc::as_ptr(stream), |read| Arc::as_ptr(&read.counter))
        };
        match find(reads) {
            Ok(at) => reads[at].value = reads[at].value.max(value),
            Err(at) if reads.len() < reads.capacity() => reads.insert(at, stream.at(value)),
            Err(_) => {
                reads.retain(|read| read.outcome(Until::Retired) != Some(true));
                // Leaves room for as many reads again, so that pruning costs a constant for each read.
                reads.reserve(reads.len());
                let (Ok(at) | Err(at)) = find(reads);
                reads.insert(at, stream.at(value));
            }
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.block = None;
        let (write, reads) = {
            let mut uses = self.uses.lock();
            (uses.write.take(), std::mem::take(&mut uses.reads))
        };
        write.iter().chain(&reads).for_each(release_after);
    }
}
