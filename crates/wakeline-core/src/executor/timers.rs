//! Timers.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::fmt;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use super::handle::Shared;
use crate::Time;

#[derive(Default)]
pub(super) struct Timers {
    /// By deadline, and a number that tells equal deadlines apart.
    wakers: BTreeMap<(Time, u64), Waker>,
    inserted: u64,
}

impl Timers {
    pub fn earliest(&self) -> Option<Time> {
        self.wakers.first_key_value().map(|(key, _)| key.0)
    }

    pub fn take_due(&mut self, now: Time, due: &mut Vec<Waker>) {
        while let Some(timer) = self.wakers.first_entry().filter(|timer| timer.key().0 <= now) {
            due.push(timer.remove());
        }
    }
}

/// A place among the timers, given up when dropped.
pub(super) struct Timer {
    shared: Rc<Shared>,
    key: (Time, u64),
}

impl Timer {
    pub fn set(shared: &Rc<Shared>, deadline: Time, waker: Waker) -> Self {
        let mut timers = shared.timers.borrow_mut();
        timers.inserted += 1;
        let key = (deadline, timers.inserted);
        timers.wakers.insert(key, waker);
        Self { shared: shared.clone(), key }
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let waker = self.shared.timers.borrow_mut().wakers.remove(&self.key);
        drop(waker);
    }
}

/// The future of [`Handle::sleep`](super::Handle::sleep). Dropping it cancels the timer.
#[must_use = "a sleep does nothing unless it is awaited"]
pub struct Sleep {
    shared: Rc<Shared>,
    deadline: Time,
    timer: Option<Timer>,
}

impl Sleep {
    pub(super) fn new(shared: Rc<Shared>, deadline: Time) -> Self {
        Self { shared, deadline, timer: None }
    }
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.shared.host.now() >= self.deadline {
            self.timer = None;
            return Poll::Ready(());
        }
        self.timer = Some(Timer::set(&self.shared, self.deadline, cx.waker().clone()));
        Poll::Pending
    }
}

impl fmt::Debug for Sleep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sleep").field("deadline", &self.deadline).finish_non_exhaustive()
    }
}
