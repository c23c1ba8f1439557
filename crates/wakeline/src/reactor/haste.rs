//! Lets a task that polls many futures share its waiting among them.
//!
//! A wait's first poll queries, forecasts, and then spins or arms a notification. In a pipeline
//! that is wasted on work that will be done by the time its turn comes, and a spin keeps the next
//! item from starting. So the pipeline says how the waits under one of its wakers are to begin.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::task::Waker;

use super::Point;

/// How a wait begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Haste {
    /// It only queries, and arranges no wake. The poller has to poll again before it sleeps.
    PutOff,
    /// The same with no query, for work that has only just been queued.
    Fresh,
    /// Nobody is in a hurry for it, so `auto` parks at once.
    Park,
    /// As the plan says.
    Plan,
}

thread_local! {
    // Neither has a destructor, so both still work while other thread-locals are dropped.
    static CURRENT: Cell<(Haste, *const ())> = const { Cell::new((Haste::Plan, std::ptr::null())) };
    static PUT_OFF: Cell<Option<ManuallyDrop<Point>>> = const { Cell::new(None) };
}

impl Haste {
    /// Applies to the waits that `poll`, which must not unwind, makes with this very `waker`. Those
    /// of a nested executor or combinator have another. Gives the first point that was put off.
    pub fn during<R>(self, waker: &Waker, poll: impl FnOnce() -> R) -> (R, Option<Point>) {
        let outer = (CURRENT.replace((self, waker.data())), PUT_OFF.take());
        let output = poll();
        CURRENT.set(outer.0);
        (output, PUT_OFF.replace(outer.1).map(ManuallyDrop::into_inner))
    }

    #[inline]
    pub(super) fn of(waker: &Waker) -> Self {
        let (haste, whose) = CURRENT.get();
        if whose == waker.data() { haste } else { Self::Plan }
    }

    pub(super) fn put_off(point: &Point) {
        PUT_OFF.set(PUT_OFF.take().or_else(|| Some(ManuallyDrop::new(point.clone()))));
    }
}
