//! Makes sure that a counter's waiters get woken: by a notification where one can be armed, and otherwise
//! by a *visit*, a query from the reactor's thread. None of it depends on a future being polled again.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::Duration;

use wakeline_core::{Backoff, Bell, Time};

use super::counter::{Counter, Link, wake};
use super::now;
use super::timers::{Timer, TimerKey};
use wakeline_hal::support::role::{Role, may_call_driver};
use wakeline_hal::support::sync::{AtomicBool, AtomicU32, Mutex};

/// How often an awaited counter is queried for a fault that signals nothing.
const BACKSTOP: Duration = Duration::from_millis(100);
const _: () = assert!(BACKSTOP.as_millis() <= 250, "a fault must show well within a second");
/// While completions come faster than wakes, they share one visit in each such period.
const SHARED_WAKE: Duration = Duration::from_micros(100);

/// A driver's thread wakes at most this many waiters itself.
const DIRECT_WAKES: usize = 2;
/// Wakers that take longer are kept off the driver's thread, where they would slow the device.
const SLOW_WAKE: Duration = Duration::from_micros(250);

#[derive(Default)]
pub(super) struct Visits {
    state: Mutex<State>,
    slow_wakers: AtomicBool,
    /// The source's last request for a notification failed.
    pub polled: AtomicBool,
    pub backstop_queries: AtomicU32,
}

#[derive(Default)]
struct State {
    /// The one visit that is due, and whether it is only the backstop.
    next: Option<(TimerKey, bool)>,
    /// When a source that cannot notify last showed progress or got a new waiter.
    polling_since: Time,
}

impl Counter {
    /// The bell that the counter's source rings.
    pub fn bell(self: &Arc<Self>) -> Bell {
        let (counter, listening) = (Arc::downgrade(self), self.waiters.listening.clone());
        Bell::new(move |value| {
            // Nobody relies on this notification, so it leaves the counter's cache lines and locks alone: a
            // spinning waiter is about to need them.
            if listening.load(Relaxed) == 0 {
                return;
            }
            Role::Callback.during(|| {
                if let Some(counter) = counter.upgrade() {
                    counter.ring(value);
                }
            });
        })
    }

    /// Wakes waiters to query for themselves. A notification proves nothing about the outcome.
    fn ring(self: &Arc<Self>, value: u64) {
        let Some(link) = &self.link else { return };
        let rung = now();
        link.anchor.lock().ring(value, rung);
        let most = if link.visits.slow_wakers.load(Relaxed) { 0 } else { DIRECT_WAKES };
        let (wakers, unattended) = self.waiters.ring(value, most);
        if !wakers.is_empty() {
            wake(wakers);
            link.visits.slow_wakers.store(now() - rung > SLOW_WAKE, Relaxed);
        }
        if unattended {
            self.schedule(link, Time::ZERO, false);
        }
    }

    /// Attends to a new waiter, arming a notification at `arm`.
    pub(super) fn attend(self: &Arc<Self>, link: &Link, arm: Option<u64>) {
        match arm {
            Some(value) if !may_call_driver() => {
                self.waiters.disarm(value);
                self.schedule(link, Time::ZERO, false);
            }
            Some(value) if !self.notify(link, value) => {
                link.visits.state.lock().polling_since = now();
                self.poll_for(value);
            }
            // The oldest waiter may be asleep on a timer of its own (`doze`), with no poll arranged that
            // would serve this one.
            None if link.visits.polled.load(Relaxed) => {
                self.schedule(link, now() + Backoff::SHORTEST, false)
            }
            _ => self.backstop(link),
        }
    }

    pub(super) fn backstop(self: &Arc<Self>, link: &Link) {
        self.schedule(link, now() + BACKSTOP, true);
    }

    fn notify(&self, link: &Link, value: u64) -> bool {
        link.visits.polled.store(false, Relaxed);
        self.source().is_none_or(|source| source.notify(value))
    }

    /// Stands in for a notification at `value` that could not be armed.
    pub fn poll_for(self: &Arc<Self>, value: u64) {
        let Some(link) = &self.link else { return };
        self.waiters.disarm(value);
        link.visits.polled.store(true, Relaxed);
        let now = now();
        let waited = now - link.visits.state.lock().polling_since;
        self.schedule(link, now + Backoff::after(waited), false);
    }

    /// Makes sure of a visit at or before `time`.
    fn schedule(self: &Arc<Self>, link: &Link, time: Time, backstop: bool) {
        let mut state = link.visits.state.lock();
        if state.next.is_some_and(|(key, _)| key.0 <= time) {
            return;
        }
        let key = link.timers.insert(time, Timer::Visit(Arc::downgrade(self)));
        if let Some((later, _)) = state.next.replace((key, backstop)) {
            link.timers.remove(later);
        }
    }

    /// Queries the source, wakes the waiters that are done, and arranges a notification or another visit
    /// for the rest. Runs on the reactor's thread.
    pub(super) fn visit(counter: &Weak<Self>, key: TimerKey) {
        let Some(this) = counter.upgrade() else { return };
        let Some(link) = &this.link else { return };
        // Cleared first: whoever needs a visit from here on gets a new one.
        let Some((_, backstop)) = link.visits.state.lock().next.take_if(|next| next.0 == key)
        else {
            return;
        };
        let before = this.waiters.len();
        if before == 0 {
            return;
        }
        link.visits.backstop_queries.fetch_add(backstop.into(), Relaxed);
        let (began, retired) = (now(), this.retired());
        // The waiters are woken below, once the time of the finish has been noted for them.
        Role::Runtime.during(|| this.refresh());
        if link.visits.polled.load(Relaxed) && this.retired() > retired {
            link.anchor.lock().ring(this.retired(), began - Backoff::SHORTEST / 2);
        }
        this.advance(0);
        let (ended, left) = (now(), this.waiters.len());
        let woken = before.saturating_sub(left);
        if woken > 0 {
            let each = (ended - began) / woken.try_into().unwrap_or(u32::MAX);
            link.visits.slow_wakers.store(each > SLOW_WAKE, Relaxed);
            link.visits.state.lock().polling_since = ended;
        }
        if left == 0 {
            return;
        }
        if woken > DIRECT_WAKES {
            return this.schedule(link, began + SHARED_WAKE, false);
        }
        match this.waiters.attend() {
            Some(value) if !this.notify(link, value) => this.poll_for(value),
            _ => this.backstop(link),
        }
    }
}
