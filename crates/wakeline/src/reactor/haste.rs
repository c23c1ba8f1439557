//! Lets a task that polls many futures share its waiting among them.
//!
//! A wait's first poll queries, forecasts, and then spins or arms a notification. In a pipeline
//! that is wasted on work that will be done by the time its turn comes, and a spin keeps the next
//! item from starting. So the pipeline polls each item with a waker that says how its waits are to begin.
//! The waits under a nested executor or combinator have another waker, and begin as usual.

use std::sync::Arc;
use std::task::{RawWaker, RawWakerVTable, Waker};

use wakeline_hal::support::sync::Mutex;

use super::Point;

/// How a wait begins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Haste {
    /// It only queries, and arranges no wake. The poller has to poll again before it sleeps.
    PutOff,
    /// The same with no query, for work that has only just been queued.
    Fresh,
    /// Nobody is in a hurry for the result, so the `auto` plan parks at once and does not spin.
    Park,
    /// As the plan says.
    Plan,
}

/// A waker that carries a [`Haste`] to the waits that are polled with it.
pub(crate) struct HastyWaker(Waker);

/// What a `HastyWaker` points to: the pipeline's instructions to the waits that it polls.
pub(super) struct Orders {
    /// The haste of the poll under way, and the first point that it has put off.
    poll: Mutex<(Haste, Option<Point>)>,
    inner: Waker,
}

/// A wait recognises a `HastyWaker` by this table's address.
// SAFETY: in each, the data is a pointer from `Arc::<Orders>::into_raw`, whose count the waker holds.
static TABLE: RawWakerVTable = unsafe {
    RawWakerVTable::new(
        |data| {
            Arc::increment_strong_count(data.cast::<Orders>());
            RawWaker::new(data, &TABLE)
        },
        |data| Arc::from_raw(data.cast::<Orders>()).inner.wake_by_ref(),
        |data| (*data.cast::<Orders>()).inner.wake_by_ref(),
        |data| Arc::decrement_strong_count(data.cast::<Orders>()),
    )
};

impl HastyWaker {
    /// Makes a waker that passes its wakes on to `inner`.
    pub fn new(inner: Waker) -> Self {
        let orders = Arc::new(Orders { poll: Mutex::new((Haste::Plan, None)), inner });
        // SAFETY: the data is what the table expects, and may be shared between threads.
        Self(unsafe { Waker::new(Arc::into_raw(orders).cast(), &TABLE) })
    }

    /// Applies `haste` to the waits of `poll`, which must not unwind. Gives the first point that was put off.
    pub fn poll<R>(&self, haste: Haste, poll: impl FnOnce(&Waker) -> R) -> (R, Option<Point>) {
        let orders = Orders::of(&self.0).expect("it was made with the table");
        orders.poll.lock().0 = haste;
        let output = poll(&self.0);
        (output, std::mem::replace(&mut *orders.poll.lock(), (Haste::Plan, None)).1)
    }
}

impl Orders {
    #[inline]
    pub fn of(waker: &Waker) -> Option<&Self> {
        // SAFETY: a waker with our table holds a count of the orders that it points to.
        std::ptr::eq(waker.vtable(), &TABLE).then(|| unsafe { &*waker.data().cast() })
    }

    pub fn haste(&self) -> Haste {
        self.poll.lock().0
    }

    /// Leaves `point` to the poller. False if its poll has ended, as it may have if this is another thread.
    pub fn put_off(&self, point: &Point) -> bool {
        let (haste, first) = &mut *self.poll.lock();
        let is_due = matches!(haste, Haste::PutOff | Haste::Fresh);
        if is_due && first.is_none() {
            *first = Some(point.clone());
        }
        is_due
    }
}
