//! Drives the core's wait machine from a future's polls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use wakeline_core::{Ending, Report, Signature, SpinBudget, Step, Time, Wait, WaitPlan};

use super::counter::{Link, Point, Source, Waiter};
use super::pace::{Anchor, Ended};
use super::timers::{Timer, TimerKey, Timers};
use super::waiters::Until::Resolved;
use super::{Haste, now, word};
use crate::role::may_call_driver;
use crate::sync::Mutex;

/// All `auto` waits of the process together spin at most one core.
static BUDGET: SpinBudget = SpinBudget::new();

/// Behind this many waiters on one counter, `auto` has nothing to gain from a query or a forecast.
const CROWD: u64 = 64;

/// What is known about the work behind a point.
#[derive(Clone, Default)]
pub(crate) struct Hints {
    /// The sum of the signatures of all work up to the point.
    pub total: Signature,
    pub key: u64,
    pub rows: u64,
    /// In place of the device's.
    pub plan: Option<Arc<WaitPlan>>,
}

impl Hints {
    fn plan<'a>(&'a self, link: &'a Link) -> &'a WaitPlan {
        self.plan.as_deref().unwrap_or(&link.pacer.plan)
    }
}

/// The state of one future between polls. Dropping it cancels the wait.
#[derive(Default)]
pub(crate) struct Waiting {
    machine: Option<Wait>,
    waiter: Option<Waiter>,
    sleep: Option<Sleep>,
    /// The counter's count of backstop queries when the wait began.
    backstops: u32,
}

struct Sleep {
    timers: Arc<Timers>,
    key: TimerKey,
}

impl Drop for Sleep {
    fn drop(&mut self) {
        self.timers.remove(self.key);
    }
}

impl Waiting {
    /// Is ready once `point` has resolved.
    pub fn poll(&mut self, point: &Point, hints: &Hints, waker: &Waker) -> Poll<Report> {
        // Left before any query, which would otherwise wake this very task.
        (self.waiter, self.sleep) = (None, None);
        match &point.counter.link {
            Some(link) => {
                let haste = if self.machine.is_none() { Haste::of(waker) } else { Haste::Plan };
                if haste == Haste::PutOff && point.outcome(Resolved).is_none() {
                    Haste::put_off(point);
                    return Poll::Pending;
                }
                let crowded = || {
                    (haste == Haste::Park || point.counter.waiters.listening.load(Relaxed) >= CROWD)
                        && *hints.plan(link) == WaitPlan::auto()
                };
                if self.machine.is_none() && crowded() && self.park_at_once(point, waker) {
                    self.backstops = link.visits.backstop_queries.load(Relaxed);
                    return Poll::Pending;
                }
                self.poll_device(point, link, hints, waker)
            }
            None => self.poll_host(point, waker),
        }
    }

    /// Joins the waiters. False if the point has resolved meanwhile.
    fn park(&mut self, point: &Point, waker: &Waker) -> bool {
        self.waiter = point.counter.wait(point.value, Resolved, waker.clone());
        self.waiter.is_some()
    }

    /// Parks with no query and no forecast. False if the point has resolved.
    fn park_at_once(&mut self, point: &Point, waker: &Waker) -> bool {
        let parked = point.outcome(Resolved).is_none() && self.park(point, waker);
        if parked {
            let now = now();
            self.machine.get_or_insert_with(|| Wait::parked(now)).step(now, false, &BUDGET);
        }
        parked
    }

    /// The host's own counters have nothing to predict or watch, so they always block.
    fn poll_host(&mut self, point: &Point, waker: &Waker) -> Poll<Report> {
        if self.park_at_once(point, waker) {
            return Poll::Pending;
        }
        Poll::Ready(self.machine.take().map_or_else(Report::default, |mut machine| {
            machine.step(now(), true, &BUDGET);
            machine.report()
        }))
    }

    fn poll_device(
        &mut self,
        point: &Point,
        link: &Link,
        hints: &Hints,
        waker: &Waker,
    ) -> Poll<Report> {
        let source = link.source.upgrade().filter(|_| may_call_driver());
        if let Some(source) = source.as_deref().filter(|_| point.outcome(Resolved).is_none()) {
            let due = |machine: &mut Wait| machine.should_query(now());
            if may_have_reached(source, point) || self.machine.as_mut().is_some_and(due) {
                point.counter.refresh_from(source);
            }
        }
        let time = now();
        if point.outcome(Resolved).is_some() {
            return Poll::Ready(self.end(point, link, hints, time));
        }
        let machine = self.machine.get_or_insert_with(|| {
            self.backstops = link.visits.backstop_queries.load(Relaxed);
            link.book();
            let mut work = link.anchor.lock().work(hints.total);
            work.signature = work.signature + Signature::of(&[hints.key, hints.rows]);
            work.rows = hints.rows;
            link.pacer.begin(hints.plan(link), work, time)
        });
        let was = machine.report().ending;
        match (machine.step(time, false, &BUDGET), source) {
            (Step::Spin(until), Some(source)) => {
                if was != Ending::Spin {
                    point.counter.waiters.stand_down();
                }
                if was != Ending::Immediate {
                    rehearse(point, link, &*source, hints, time);
                }
                if let Some(seen) = spin(point, &*source, until) {
                    return Poll::Ready(self.end(point, link, hints, seen));
                }
                waker.wake_by_ref();
                return Poll::Pending;
            }
            (Step::Sleep(until), _) => {
                // Polling all through a sleep would cost more than the sleep saves. It is done only
                // after an oversleep, to learn when the work really ends.
                let alone = link.visits.polled.load(Relaxed) && !link.anchor.lock().overslept;
                // An executor may stop, so it gets no timer that a wait depends on.
                let local = link.sleeps.as_ref().filter(|timers| !alone && !timers.is_closed());
                let timers = local.unwrap_or(&link.timers).clone();
                self.sleep =
                    Some(Sleep { key: timers.insert(until, Timer::Wake(waker.clone())), timers });
                if alone {
                    self.waiter = point.counter.doze(link, point.value, waker.clone());
                }
            }
            _ => {}
        }
        if self.waiter.is_some() || self.park(point, waker) {
            return Poll::Pending;
        }
        self.sleep = None;
        Poll::Ready(self.end(point, link, hints, now()))
    }

    fn end(&mut self, point: &Point, link: &Link, hints: &Hints, now: Time) -> Report {
        let (report, earlier) = self.close(point, link, &link.anchor, hints, now);
        earlier.inspect(|ended| link.pacer.book(ended));
        if link.source.strong_count() == 0 {
            // The stream has gone, so `stats` would not find it.
            link.book();
        }
        tracing::trace!(value = point.value, ?report, "wait");
        report
    }

    /// The waiter is in a hurry, so its wait is left in `anchor` to be booked during the next one's
    /// work. Gives the wait that was still there, if any.
    #[inline(never)]
    fn close(
        &mut self,
        point: &Point,
        link: &Link,
        anchor: &Mutex<Anchor>,
        hints: &Hints,
        now: Time,
    ) -> (Report, Option<Ended>) {
        let mut report = Report::default();
        if let Some(machine) = &mut self.machine {
            machine.step(now, true, &BUDGET);
            report = machine.report();
            let visits = link.visits.backstop_queries.load(Relaxed).wrapping_sub(self.backstops);
            report.backstop_queries = report.backstop_queries.saturating_add(visits);
        }
        let mut anchor = anchor.lock();
        anchor.overslept = report.ending == Ending::Sleep;
        let finish = anchor.finished(point.value, hints.total, now, report.ending == Ending::Spin);
        let lesson = self.machine.take().filter(|_| point.outcome(Resolved) == Some(true));
        (report, anchor.unbooked.replace(Ended { report, lesson, finish }))
    }
}

/// Goes through the motions of finishing, with no effect. A long wait leaves that code and data cold,
/// and fetching them after the finish would take longer than all the rest of the way out.
fn rehearse(point: &Point, link: &Link, source: &dyn Source, hints: &Hints, now: Time) {
    source.rehearse();
    let mut stand_in = Waiting::default();
    stand_in.machine = Some(Wait::parked(now));
    std::hint::black_box(stand_in.close(point, link, &Mutex::default(), hints, now));
    drop(link.anchor.lock());
}

/// False if the source's word shows that a query would be in vain.
#[inline]
fn may_have_reached(source: &dyn Source, point: &Point) -> bool {
    source.word().is_none_or(|(word, zero)| word.has_reached(zero.wrapping_add(point.value)))
}

/// Watches for `point` until `until`, and gives the time at which it was seen resolved.
fn spin(point: &Point, source: &dyn Source, until: Time) -> Option<Time> {
    loop {
        let time = now();
        if may_have_reached(source, point) {
            point.counter.refresh_from(source);
        }
        if point.outcome(Resolved).is_some() {
            return Some(time);
        }
        if time >= until {
            return None;
        }
        match source.word() {
            Some((line, zero)) => word::pause(line, zero.wrapping_add(point.value), until - time),
            None => std::hint::spin_loop(),
        }
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        if let Some(machine) = &mut self.machine {
            machine.cancel(&BUDGET);
        }
    }
}
