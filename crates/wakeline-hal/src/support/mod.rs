//! What both the back ends and the runtime above them need of the process: its clock, threads and
//! locks, and guards against forks and panics.

mod deferred;
pub(crate) mod error;
pub mod fork;
#[cfg(all(test, loom))]
mod models;
pub mod role;
pub mod run_queue;
#[cfg(not(loom))]
pub mod sync;
pub mod threads;
pub mod unwind;

use std::ops::{Bound, Range, RangeBounds};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use deferred::{Deferred, release_orphan};
use wakeline_core::Time;
#[cfg(loom)]
pub use wakeline_core::loom::{clock::now, sync};

use crate::{Error, ErrorKind, Result};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time on the process's monotonic clock.
#[cfg(not(loom))]
#[inline]
pub fn now() -> Time {
    Time::ZERO + ORIGIN.elapsed()
}

/// A time that [`now`] gave, as users know it.
pub fn instant(time: Time) -> Instant {
    *ORIGIN + (time - Time::ZERO)
}

/// A number that nothing else in this process has.
pub fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The memory that this process may use: the machine's, or its container's if that is less.
pub fn host_total() -> usize {
    static TOTAL: LazyLock<u64> = LazyLock::new(|| {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        match system.total_memory() {
            0 => u64::MAX,
            total => system.cgroup_limits().map_or(total, |limits| limits.total_memory.min(total)),
        }
    });
    (*TOTAL).min(isize::MAX as u64) as usize
}

/// A copy of `data`, or an error where `to_vec` would abort the process.
pub fn try_to_vec<T: Copy>(data: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(data.len()).map_err(|why| Error::new(ErrorKind::OutOfMemory, why))?;
    copy.extend_from_slice(data);
    Ok(copy)
}

/// The ends of `range`, if it is within `len` elements.
#[inline]
pub fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::invalid(format_args!(
            "{start}..{end} is not a range within {len} elements"
        )));
    }
    Ok(start..end)
}
