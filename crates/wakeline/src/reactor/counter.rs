//! A counter that can be waited on.

use std::any::Any;
use std::future::poll_fn;
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use smallvec::SmallVec;
use wakeline_core::Line;

use super::deadlock::InClosure;
use super::host::Reactor;
use super::marker::Marker;
use super::pace::{Anchor, Pacer};
use super::timers::Timers;
use super::visit::Visits;
use super::waiters::{Key, Until, Waiters};
use crate::trace::Progress;
use wakeline_hal::support::fork::{Local, Process};
use wakeline_hal::support::role::{Role, Stall, may_call_driver};
use wakeline_hal::support::sync::{Mutex, thread};
use wakeline_hal::support::unwind::contain;
use wakeline_hal::{Error, Result};

/// The queue that a counter follows. Nothing here is called on a driver's callback thread.
pub(crate) trait Followed: Any + Send + Sync {
    /// Queries the queue, and publishes to `counter` what it has done up to `limit`. If the
    /// outcome of some of that hangs on a point of another counter, stops there and gives it.
    fn settle(&self, counter: &Counter, limit: u64) -> Option<Point>;

    /// Goes through the motions of `settle` with no effect, to bring its code and data into the cache.
    fn rehearse(&self) {}

    /// Has the counter's bell rung at `value`. False if that cannot be arranged.
    fn notify(&self, value: u64) -> bool;

    /// The completion word, and what it reads when the counter reads 0.
    fn word(&self) -> Option<(&Line, u64)>;

    /// Whether `value` can be reached with no help from the feeder.
    fn is_submitted(&self, value: u64) -> bool;

    /// What holds up the queue just now, if that keeps it from `value`.
    fn hold_before(&self, _value: u64) -> Option<(Point, Until)> {
        None
    }
}

/// Ties a counter to the queue that it follows, its *source*. A counter that the host signals has no link.
pub(crate) struct Link {
    /// Weak, so that an old event keeps no thread. A source stays while it has work.
    pub source: Weak<dyn Followed>,
    /// Keeps alive a source that nothing else does: a watched port, of which we do not know when its work
    /// ends.
    pub kept: Option<Arc<dyn Followed>>,
    pub pacer: Arc<Pacer>,
    /// Only a stream has marks.
    pub marker: Option<Marker>,
    pub(super) timers: Arc<Timers>,
    /// The timers for predicted sleeps, if the user's executor fires those in place of the reactor's
    /// thread.
    pub(super) sleeps: Option<Arc<Timers>>,
    pub(super) anchor: Mutex<Anchor>,
    pub(super) visits: Visits,
}

impl Link {
    pub fn new(source: Weak<dyn Followed>, pacer: Arc<Pacer>, reactor: &Reactor) -> Self {
        let (timers, sleeps) = (reactor.timers.clone(), reactor.sleeps.clone());
        let (anchor, visits) = Default::default();
        Self { source, kept: None, pacer, marker: None, timers, sleeps, anchor, visits }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let kept = self.kept.take();
        if kept.is_some() && !may_call_driver() {
            // A user's port may release driver objects, or join the very thread that is ringing.
            let kept = ManuallyDrop::new(kept);
            _ = thread::Builder::new().spawn(move || drop(ManuallyDrop::into_inner(kept)));
        }
    }
}

/// What advances a counter. The search for deadlocks uses it to tell what a wait depends on.
pub(crate) enum Owner {
    Other,
    /// A worker that allocates memory.
    Allocation,
    Stream {
        device: u64,
        stream: u64,
    },
    /// Room in the backlog of the stream that has this counter.
    Backlog(Weak<Counter>),
    /// A closure given to `Device::run`.
    Run {
        device: u64,
    },
}

pub(crate) struct Counter {
    pub(super) waiters: Waiters<Error>,
    /// Boxed, as it is several times the size of the rest, and most counters have none.
    pub link: Option<Box<Link>>,
    pub owner: Owner,
    pub process: Process,
    /// Whether a search for a deadlock has ever come here.
    pub(super) searched: AtomicBool,
}

/// One value of one counter.
#[derive(Clone)]
pub(crate) struct Point {
    pub counter: Arc<Counter>,
    pub value: u64,
}

/// A place in a counter's table, given up on drop.
pub(crate) struct Waiter {
    counter: Arc<Counter>,
    key: Key,
}

pub(super) fn wake(wakers: impl IntoIterator<Item = Waker>) {
    for waker in wakers {
        // A waker may poll in place, and that poll does not block the closure around it.
        contain(|| Stall::Nothing.during(|| waker.wake()));
    }
}

impl Counter {
    pub fn new(owner: Owner, link: Option<Link>) -> Arc<Self> {
        let (process, searched) = (Process::current(), AtomicBool::new(false));
        Arc::new(Self {
            waiters: Waiters::new(),
            link: link.map(Box::new),
            owner,
            process,
            searched,
        })
    }

    pub fn at(self: &Arc<Self>, value: u64) -> Point {
        Point { counter: self.clone(), value }
    }

    pub fn source(&self) -> Option<Arc<dyn Followed>> {
        self.link.as_ref()?.source.upgrade()
    }

    #[inline]
    pub fn retired(&self) -> u64 {
        self.waiters.retired()
    }

    /// What is known of `value`, with no query.
    #[inline]
    pub fn status(&self, value: u64, until: Until) -> Option<Result<()>> {
        self.waiters.status(value, until)
    }

    /// Whether a wait for `value` is known to be over, and if so whether it went well.
    #[inline]
    pub fn outcome(&self, value: u64, until: Until) -> Option<bool> {
        self.waiters.outcome(value, until)
    }

    /// `value`, or the last value whose retirement can still be known if that is less.
    pub fn knowable(&self, value: u64) -> u64 {
        value.min(self.waiters.last_good(Until::Retired))
    }

    /// The first value that has failed, and the first cause.
    #[inline]
    pub fn failure(&self) -> Option<(u64, Error)> {
        self.waiters.failure()
    }

    /// Publishes that all up to `value` has retired.
    pub fn advance(&self, value: u64) {
        // A device's counter always has a notification or a reactor visit due, which wakes its waiters,
        // so this thread need not.
        let leave = self.link.is_some() && Role::current() == Role::Runtime;
        wake(self.waiters.advance(value, if leave { 0 } else { usize::MAX }));
    }

    /// Fails `from` and all later values. With [`Until::Retired`], gives up on their retirement.
    pub fn fail(&self, from: u64, error: &Error, until: Until) {
        wake(self.waiters.fail(from, error, until));
    }

    /// Brings the counter up to date with its source, if this thread may query it.
    pub fn refresh(&self) {
        if let Some(source) = self.source().filter(|_| may_call_driver()) {
            self.refresh_from(&*source);
        }
    }

    #[inline]
    pub(super) fn refresh_from(&self, source: &dyn Followed) {
        while let Some(point) = source.settle(self, u64::MAX) {
            if !point.settle() {
                return;
            }
        }
    }

    /// Has `waker` woken once a wait for `value` may be over. Gives `None` if it already is.
    pub fn wait(self: &Arc<Self>, value: u64, until: Until, waker: Waker) -> Option<Waiter> {
        self.enter(value, until, waker).map(|key| Waiter { counter: self.clone(), key })
    }

    /// Like [`wait`](Self::wait), for a waiter with a timer of its own: nothing is armed for it.
    pub(super) fn doze(self: &Arc<Self>, link: &Link, value: u64, waker: Waker) -> Option<Waiter> {
        let (key, arm) = self.waiters.enter(value, Until::Resolved, waker).ok()?;
        if arm {
            self.waiters.disarm(value);
        }
        self.backstop(link);
        Some(Waiter { counter: self.clone(), key })
    }

    /// Like [`wait`](Self::wait), but returns no guard: the waiter stays in the table until it is woken.
    pub fn enter(self: &Arc<Self>, value: u64, until: Until, waker: Waker) -> Option<Key> {
        let (key, arm) = self.waiters.enter(value, until, waker).ok()?;
        if let Some(link) = &self.link {
            self.attend(link, arm.then_some(value));
        }
        Some(key)
    }
}

impl Progress for Counter {
    fn refresh(&self) {
        Self::refresh(self);
    }

    fn has_retired(&self, value: u64) -> Option<bool> {
        self.outcome(value, Until::Retired)
    }
}

impl Point {
    #[inline]
    pub fn outcome(&self, until: Until) -> Option<bool> {
        self.counter.outcome(self.value, until)
    }

    #[inline]
    pub fn status(&self, until: Until) -> Option<Result<()>> {
        self.counter.status(self.value, until)
    }

    /// Whether it has resolved, and if so whether it went well. Asks the driver if that is not yet known.
    pub fn query(&self) -> Option<bool> {
        self.outcome(Until::Resolved).or_else(|| {
            self.counter.refresh();
            self.outcome(Until::Resolved)
        })
    }

    /// Learns the outcome of a point that the device has passed, and of all that it hangs on.
    /// A chain of streams may be any length, so this keeps a stack of its own.
    fn settle(self) -> bool {
        let mut stack: SmallVec<[Point; 4]> = smallvec::smallvec![self];
        while let Some(top) = stack.last() {
            let source = top.counter.source();
            match source.and_then(|source| source.settle(&top.counter, top.value)) {
                _ if top.outcome(Until::Resolved).is_some() => drop(stack.pop()),
                Some(next) => stack.push(next),
                None => return false,
            }
        }
        true
    }

    /// Waits until the device has finished with the work up to here, whether or not that has failed.
    pub async fn retired(self) -> Result<()> {
        let mut wait = Local::new((None, InClosure::default()));
        poll_fn(move |cx| {
            self.counter.process.check()?;
            let (waiter, inside) = &mut *wait;
            drop(waiter.take());
            self.counter.refresh();
            inside.check(|| vec![self.clone()], Until::Retired, cx.waker())?;
            *waiter = self.counter.wait(self.value, Until::Retired, cx.waker().clone());
            self.status(Until::Retired).map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

impl Waiter {
    pub fn point(&self) -> Point {
        self.counter.at(self.key.0)
    }
}

impl Drop for Waiter {
    fn drop(&mut self) {
        let waker = self.counter.waiters.leave(self.key);
        contain(|| drop(waker));
    }
}
