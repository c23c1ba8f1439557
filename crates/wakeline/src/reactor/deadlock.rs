//! Finds the waits that can never end, as they need the closure that makes them to return.
//!
//! The closures are those of `Stream::call` and `Device::run`. A search goes from the awaited point along
//! two kinds of edge: from a held stream to the point that it is held for, and from work behind a closure
//! to the points that the closure is blocked on. An edge may appear after the wait has begun. Whoever adds
//! one searches from it, and wakes the waits in the closures that it comes to, which then look again. A
//! stream that no search has reached skips this, as no such wait depends on it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Waker;

use super::counter::{Counter, Owner, Point, wake};
use super::waiters::Until;
use wakeline_hal::support::role::Stall;
use wakeline_hal::support::unwind::contain;
use wakeline_hal::{Error, ErrorKind, Result};

/// The id of the closure's stream or device, and a number to tell its waits apart.
type Key = (u64, u64);

/// A wait inside a closure.
struct Pending {
    stall: Stall,
    waker: Waker,
    /// What the closure is sure to stay blocked on.
    edges: Vec<Point>,
}

/// The waits that are inside closures. One table serves all devices, as a cycle may cross them.
static PENDING: Mutex<BTreeMap<Key, Arc<Pending>>> = Mutex::new(BTreeMap::new());

fn pending() -> MutexGuard<'static, BTreeMap<Key, Arc<Pending>>> {
    PENDING.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A wait's place in the table, if it was last polled inside a closure.
#[derive(Default)]
pub(crate) struct InClosure {
    key: Option<Key>,
    /// Whether the thread does nothing else until the wait ends. A future may yet be given up, or
    /// be put aside, so it makes no edge.
    blocks: bool,
}

impl InClosure {
    pub fn blocking() -> Self {
        Self { key: None, blocks: true }
    }

    /// Fails if any of `points` needs the closure that this thread is in. Has `waker` woken when
    /// that may have become so.
    #[inline]
    pub fn check(
        &mut self,
        points: impl FnOnce() -> Vec<Point>,
        until: Until,
        waker: &Waker,
    ) -> Result<()> {
        match Stall::current() {
            Stall::Nothing => Ok(()),
            stall @ (Stall::Call { stream: id, .. } | Stall::Run { device: id, .. }) => {
                self.check_inside(stall, id, points(), until, waker)
            }
        }
    }

    fn check_inside(
        &mut self,
        stall: Stall,
        id: u64,
        points: Vec<Point>,
        until: Until,
        waker: &Waker,
    ) -> Result<()> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let adds_edges = self.blocks && self.key.is_none();
        let edges = if self.blocks { points.clone() } else { Vec::new() };
        let (key, entry) =
            ((id, NEXT.fetch_add(1, Relaxed)), Pending { stall, waker: waker.clone(), edges });
        pending().insert(key, Arc::new(entry));
        // The earlier place goes only now, so that no search misses both.
        drop(Self { key: self.key.replace(key), blocks: false });
        let Some(met) = search(points.into_iter().map(|point| (point, until)).collect(), stall)
        else {
            self.leave();
            let why = "this wait would deadlock: the work needs the closure that waits to return";
            return Err(Error::new(ErrorKind::Deadlock, why));
        };
        if adds_edges {
            wake(met);
        }
        Ok(())
    }

    #[inline]
    pub fn leave(&mut self) {
        if let Some(key) = self.key.take() {
            let entry = pending().remove(&key);
            contain(|| drop(entry));
        }
    }
}

impl Drop for InClosure {
    #[inline]
    fn drop(&mut self) {
        self.leave();
    }
}

/// Says that the stream with this `counter` has just been held for `point`.
pub(crate) fn note_hold(counter: &Counter, point: &Point, until: Until) {
    // A search sets `searched` before it reads the hold, and the hold was set before this read of
    // `searched`. The hold is under the stream's lock, so one of the two threads sees the other's write.
    if counter.searched.load(Relaxed) {
        contain(|| {
            wake(search(vec![(point.clone(), until)], Stall::Nothing).into_iter().flatten())
        });
    }
}

/// Follows what the points need. Gives `None` if that is the closure `ours`, and otherwise the
/// wakers of the waits in the closures on the way.
fn search(mut open: Vec<(Point, Until)>, ours: Stall) -> Option<Vec<Waker>> {
    let (mut seen, mut met) = (BTreeSet::new(), Vec::new());
    while let Some((point, until)) = open.pop() {
        if point.outcome(until).is_some()
            || !seen.insert((Arc::as_ptr(&point.counter), point.value))
        {
            continue;
        }
        if holds_up(ours, &point) {
            return None;
        }
        let ids = match point.counter.owner {
            Owner::Other | Owner::Allocation => continue,
            // A backlog gets room once its stream moves on, so a wait for room is treated as a wait for all
            // of that stream's work.
            Owner::Backlog(ref stream) => {
                open.extend(stream.upgrade().map(|it| (it.at(u64::MAX), Until::Resolved)));
                continue;
            }
            Owner::Stream { device, stream } => vec![device, stream],
            Owner::Run { device } => vec![device],
        };
        point.counter.searched.store(true, Relaxed);
        open.extend(point.counter.source().and_then(|source| source.hold_before(point.value)));
        let mut waits = Vec::new();
        for id in ids {
            waits.extend(pending().range((id, 0)..=(id, u64::MAX)).map(|(_, wait)| wait.clone()));
        }
        // If the point has been reached meanwhile, these could be the waits of a later closure.
        if point.outcome(until).is_some() {
            continue;
        }
        for wait in waits.iter().filter(|wait| holds_up(wait.stall, &point)) {
            open.extend(wait.edges.iter().map(|point| (point.clone(), Until::Resolved)));
            met.push(wait.waker.clone());
        }
    }
    Some(met)
}

/// Whether `point` is queued directly behind the closure.
fn holds_up(closure: Stall, point: &Point) -> bool {
    match (closure, &point.counter.owner) {
        (Stall::Call { stream: ours, value }, Owner::Stream { stream, .. }) => {
            ours == *stream && point.value >= value
        }
        (Stall::Run { device: ours, feeds: true }, Owner::Stream { device, .. }) => {
            ours == *device && point.counter.source().is_some_and(|s| !s.is_submitted(point.value))
        }
        (Stall::Run { device: ours, .. }, Owner::Run { device }) => ours == *device,
        _ => false,
    }
}
