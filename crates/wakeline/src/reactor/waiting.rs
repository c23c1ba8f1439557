//! Drives `wakeline-core`'s wait machine from a future's polls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use wakeline_core::{
    Ending, Finish, ParkReason, Report, SpinCore, Step, Tally, Time, Wait, WaitPlan,
};

use super::counter::{Followed, Link, Owner, Point, Waiter};
use super::haste::Orders;
use super::marker::Placed;
use super::pace::{Anchor, Ended};
use super::timers::{Timer, TimerKey, Timers};
use super::waiters::Until::Resolved;
use super::{Haste, now, word};
use crate::trace::Note;
use wakeline_hal::support::role::may_call_driver;
use wakeline_hal::support::sync::Mutex;
use wakeline_trace::WaitRecord;

/// All `auto` waits of the process together spin at most one core.
static CORE: SpinCore = SpinCore::new();

/// Behind this many waiters on one counter, `auto` has nothing to gain from a query or a forecast.
const CROWD: u64 = 64;

/// The most phases of one wait in a trace. The last then stands for the rest.
const MOST_PHASES: usize = 32;

/// What is known about the work behind a point.
#[derive(Clone, Default)]
pub(crate) struct Hints {
    /// The totals of all work up to the point.
    pub total: Tally,
    pub marks: Placed,
    pub key: u64,
    pub rows: u64,
    /// The plan to wait with in place of the device's, if any.
    pub plan: Option<Arc<WaitPlan>>,
}

impl Hints {
    fn plan<'a>(&'a self, link: &'a Link) -> &'a WaitPlan {
        self.plan.as_deref().unwrap_or(&link.pacer.plan)
    }
}

/// The state of one future between polls. Dropping it cancels the wait.
///
/// It is kept small, as it is copied into a task with its event, and thousands may be in flight.
#[derive(Default)]
pub(crate) struct Waiting {
    stage: Stage,
    waiter: Option<Waiter>,
    /// The counter's count of backstop queries when the wait began.
    backstops: u32,
    /// Whether the poller sets a timer of its own for a predicted sleep. See [`Self::lent_sleep`].
    pub lends_timer: bool,
}

#[derive(Default)]
enum Stage {
    #[default]
    New,
    /// It has been parked since this time, and makes no plan.
    Parked(ParkReason, Time),
    Planned(Box<Planned>),
}

/// A wait that follows a plan. A counter uses the box of its last one again, so a wait allocates nothing.
pub(super) struct Planned {
    pub machine: Wait,
    /// A second waiter on the counter, at the next mark. The waiter at the awaited point stays too, as a
    /// failure of work after the mark would not wake this one.
    at_mark: Option<Waiter>,
    sleep: Option<Sleep>,
    /// The end of a sleep that is left to the poller's timer.
    lent_sleep: Option<Time>,
    /// While a trace is taken, what the wait has done, and from when.
    phases: Vec<(Ending, Time)>,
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
        // Leaves the table of waiters before any query, which would otherwise wake this very task.
        self.leave();
        // The host's own counters have nothing to predict or watch, so they always park.
        let Some(link) = &point.counter.link else {
            if self.park_with_no_plan(point, ParkReason::Plan, waker) {
                return Poll::Pending;
            }
            return Poll::Ready(std::mem::take(&mut self.stage).report_with_no_plan(now));
        };
        if let Stage::New = self.stage {
            let orders = Orders::of(waker);
            let haste = orders.map_or(Haste::Plan, Orders::haste);
            // Queries even in haste, as a timeout around this wait takes `Pending` to mean that the work is
            // unfinished.
            if matches!(haste, Haste::PutOff | Haste::Park) {
                point.query();
            }
            if orders.is_some_and(|it| point.outcome(Resolved).is_none() && it.put_off(point)) {
                return Poll::Pending;
            }
            self.backstops = link.visits.backstop_queries.load(Relaxed);
            let is_crowded =
                haste == Haste::Park || point.counter.waiters.listening.load(Relaxed) >= CROWD;
            if is_crowded
                && hints.plan(link).is_auto(hints.rows)
                && self.park_with_no_plan(point, ParkReason::Crowd, waker)
            {
                return Poll::Pending;
            }
        }
        self.poll_device(point, link, hints, waker)
    }

    /// When the poller, which has lent its timer, is to poll again.
    pub fn lent_sleep(&self) -> Option<Time> {
        if let Stage::Planned(planned) = &self.stage { planned.lent_sleep } else { None }
    }

    /// Gives up its places among the waiters, and its timer.
    #[inline]
    fn leave(&mut self) {
        self.waiter = None;
        if let Stage::Planned(planned) = &mut self.stage {
            (planned.at_mark, planned.sleep, planned.lent_sleep) = (None, None, None);
        }
    }

    /// Joins the waiters. False if the point has resolved meanwhile.
    fn park(&mut self, point: &Point, waker: &Waker) -> bool {
        self.waiter = point.counter.wait(point.value, Resolved, waker.clone());
        self.waiter.is_some()
    }

    /// Parks with no query and no forecast. False if the point has resolved.
    fn park_with_no_plan(&mut self, point: &Point, reason: ParkReason, waker: &Waker) -> bool {
        let parked = point.outcome(Resolved).is_none() && self.park(point, waker);
        if parked && let Stage::New = self.stage {
            self.stage = Stage::Parked(reason, now());
        }
        parked
    }

    fn poll_device(
        &mut self,
        point: &Point,
        link: &Link,
        hints: &Hints,
        waker: &Waker,
    ) -> Poll<Report> {
        let is_open = || point.outcome(Resolved).is_none();
        let source =
            is_open().then(|| link.source.upgrade()).flatten().filter(|_| may_call_driver());
        if let Some(source) = source.as_deref() {
            let is_due = |stage: &mut Stage| match stage {
                Stage::New => false,
                Stage::Parked(..) => true,
                Stage::Planned(planned) => planned.machine.should_query(now()),
            };
            if may_have_reached(source, point.value) || is_due(&mut self.stage) {
                point.counter.refresh_from(source);
            }
        }
        let time = now();
        if !is_open() {
            return Poll::Ready(self.end(point, link, hints, time));
        }
        if let Stage::New = self.stage {
            self.stage = Stage::Planned(begin(point, link, hints, time));
        }
        if let Stage::Planned(planned) = &mut self.stage {
            let Planned { machine, at_mark, sleep, lent_sleep, phases } = &mut **planned;
            if pass_marks(machine, point, &link.anchor, time) {
                link.pacer.forecast_tail(machine, time);
            }
            let was = machine.report().ending;
            let step = machine.step(time, false, &CORE);
            if link.pacer.tracer.is_on() && machine.report().ending != was {
                phases.truncate(MOST_PHASES - 1);
                phases.push((machine.report().ending, time));
            }
            match (step, source) {
                (Step::Spin(until), Some(source)) => {
                    if was != Ending::Spin {
                        point.counter.waiters.stand_down();
                    }
                    if was != Ending::Immediate {
                        rehearse(point, link, &*source, hints, time);
                    }
                    if let Some(seen) = spin(machine, point, &*source, until) {
                        return Poll::Ready(self.end(point, link, hints, seen));
                    }
                    waker.wake_by_ref();
                    return Poll::Pending;
                }
                (Step::Sleep(until), _) => {
                    // Where the source cannot notify, the sleep relies on its timer alone, as polling all
                    // through it would cost more than it saves. Only after an oversleep is the source
                    // polled, to learn when the work really ends.
                    let alone = link.visits.polled.load(Relaxed) && !link.anchor.lock().overslept;
                    // An executor may stop, so it gets no timer that a wait depends on.
                    if self.lends_timer && !alone {
                        *lent_sleep = Some(until);
                    } else {
                        let local = link.sleeps.as_ref().filter(|it| !alone && !it.is_closed());
                        let timers = local.unwrap_or(&link.timers).clone();
                        let key = timers.insert(until, Timer::Wake(waker.clone()));
                        *sleep = Some(Sleep { key, timers });
                    }
                    if alone {
                        self.waiter = point.counter.doze(link, point.value, waker.clone());
                    }
                }
                _ => {}
            }
            if self.waiter.is_some() {
                return Poll::Pending;
            }
            if let Some(behind) = machine.next_mark() {
                *at_mark = point.counter.wait(point.value - behind, Resolved, waker.clone());
                if at_mark.is_none() {
                    // The mark has been passed meanwhile, so the task must be polled again.
                    waker.wake_by_ref();
                }
            }
        }
        if self.park(point, waker) {
            return Poll::Pending;
        }
        self.leave();
        Poll::Ready(self.end(point, link, hints, now()))
    }

    fn end(&mut self, point: &Point, link: &Link, hints: &Hints, now: Time) -> Report {
        let traced = link.pacer.tracer.is_on().then(|| self.stage.record(point, &link.anchor, now));
        let (report, earlier) = self.close(point, link, &link.anchor, hints, now);
        if let Some(mut wait) = traced {
            (wait.ending, wait.parked_because) = (report.ending, report.parked_because);
            link.pacer.tracer.note(Note::Waited(wait));
        }
        earlier.into_iter().for_each(|ended| link.book_ended(ended));
        if link.source.strong_count() == 0 {
            // The stream has gone, so `stats` would not find it.
            link.book();
        }
        tracing::trace!(value = point.value, ?report, "wait");
        report
    }

    /// Ends the wait and makes its report. Learning from it would delay the task, so it is left in `anchor`
    /// to be booked during the next wait's work. Also returns the earlier wait that was still there, if
    /// any.
    #[inline(never)]
    fn close(
        &mut self,
        point: &Point,
        link: &Link,
        anchor: &Mutex<Anchor>,
        hints: &Hints,
        now: Time,
    ) -> (Report, Option<Ended>) {
        let (mut report, planned) = match std::mem::take(&mut self.stage) {
            Stage::Planned(mut planned) => {
                (finish(&mut planned.machine, point, anchor, now), Some(planned))
            }
            stage => (stage.report_with_no_plan(|| now), None),
        };
        let visits = link.visits.backstop_queries.load(Relaxed).wrapping_sub(self.backstops);
        report.backstop_queries = report.backstop_queries.saturating_add(visits);
        let mut anchor = anchor.lock();
        anchor.overslept = report.ending == Ending::Sleep;
        let rung = anchor.rung(point.value..point.value.saturating_add(1));
        let watched = (report.ending == Ending::Spin).then_some(now);
        anchor.finished(point.value, hints.total, now, rung.or(watched));
        let finish = match rung.map(Finish::Notified).or(watched.map(Finish::Seen)) {
            Some(finish) => finish,
            None if link.visits.polled.load(Relaxed) => Finish::Unknown,
            None => Finish::Unnotified,
        };
        let lesson = planned.filter(|_| point.outcome(Resolved) == Some(true));
        (report, anchor.unbooked.replace(Ended { report, lesson, finish }))
    }
}

impl Stage {
    /// What a trace has of a wait that ends `now`, but for how it ends.
    #[cold]
    fn record(&mut self, point: &Point, anchor: &Mutex<Anchor>, now: Time) -> Box<WaitRecord> {
        let (phases, (began, forecast, marks)) = match self {
            Self::New => (Vec::new(), (now, None, [None; 2])),
            Self::Parked(_, since) => (vec![(Ending::Park, *since)], (*since, None, [None; 2])),
            Self::Planned(planned) => {
                pass_marks(&mut planned.machine, point, anchor, now);
                (std::mem::take(&mut planned.phases), planned.machine.times())
            }
        };
        Box::new(WaitRecord {
            stream: if let Owner::Stream { stream, .. } = point.counter.owner { stream } else { 0 },
            value: point.value,
            during: began..now,
            phases,
            ending: Ending::Immediate,
            parked_because: None,
            forecast,
            marks,
            finish: None,
            was_held: false,
        })
    }

    /// How a wait that made no plan has gone, if it has ended `now`.
    fn report_with_no_plan(&self, now: impl FnOnce() -> Time) -> Report {
        let mut report = Report::default();
        if let Self::Parked(reason, since) = *self {
            (report.ending, report.parked_because) = (Ending::Park, Some(reason));
            (report.parks, report.parked) = (1, now() - since);
        }
        report
    }
}

/// Takes the last step of a wait whose work was seen finished `now`.
#[inline(never)]
fn finish(machine: &mut Wait, point: &Point, anchor: &Mutex<Anchor>, now: Time) -> Report {
    pass_marks(machine, point, anchor, now);
    machine.step(now, true, &CORE);
    machine.report()
}

/// Plans the wait for `point`, and with it the marks of the step that is likely to follow.
fn begin(point: &Point, link: &Link, hints: &Hints, now: Time) -> Box<Planned> {
    link.book();
    let mut anchor = link.anchor.lock();
    let (mut work, spare) = (anchor.work(&hints.total, hints.key), anchor.spare.take());
    drop(anchor);
    work.rows = hints.rows;
    // The totals mean nothing if another wait has moved the anchor past this point.
    let marker = link.marker.as_ref().filter(|_| work.ops <= point.value);
    work.marks = marker.map(|it| it.marks(hints.marks, work.ops, point.value)).unwrap_or_default();
    let wait = link.pacer.begin(hints.plan(link), work, now);
    // A wait under another plan must not take away the marks that `auto` has asked for.
    if let Some(marker) = marker.filter(|_| wait.is_auto()) {
        marker.foresee(&work, point.value, wait.wanted());
    }
    let Some(mut planned) = spare else {
        let (at_mark, sleep, lent_sleep, phases) = Default::default();
        return Box::new(Planned { machine: wait, at_mark, sleep, lent_sleep, phases });
    };
    planned.machine = wait;
    planned.phases.clear();
    planned
}

/// The value of the wait's next mark, if the counter has passed it.
#[inline]
fn passed_mark(machine: &Wait, point: &Point) -> Option<u64> {
    let mark = point.value - machine.next_mark()?;
    (point.counter.retired() >= mark).then_some(mark)
}

/// Tells the wait of the marks that have been passed. True if it needs a forecast of the rest.
#[inline]
fn pass_marks(machine: &mut Wait, point: &Point, anchor: &Mutex<Anchor>, now: Time) -> bool {
    let mut far = false;
    while let Some(mark) = passed_mark(machine, point) {
        let rung = anchor.lock().rung(mark..point.value);
        far |= machine.pass_mark(rung, now);
    }
    far
}

/// Goes through the motions of finishing, with no effect. A long wait leaves that code and data cold,
/// and fetching them after the finish would take longer than all the rest of the way out.
fn rehearse(point: &Point, link: &Link, source: &dyn Followed, hints: &Hints, now: Time) {
    source.rehearse();
    let anchor = Mutex::default();
    std::hint::black_box(finish(&mut Wait::parked(ParkReason::Plan, now), point, &anchor, now));
    std::hint::black_box(Waiting::default().close(point, link, &anchor, hints, now));
    drop(link.anchor.lock());
}

/// False if the source's word shows that it has not reached `value`, so a query would be in vain.
#[inline]
fn may_have_reached(source: &dyn Followed, value: u64) -> bool {
    source.word().is_none_or(|(word, zero)| word.has_reached(zero.wrapping_add(value)))
}

/// Watches for `point` until `until`, and gives the time at which it was seen resolved.
fn spin(machine: &mut Wait, point: &Point, source: &dyn Followed, until: Time) -> Option<Time> {
    loop {
        let time = now();
        // `auto` queries whenever the counter may have moved. That way it sees its marks pass, and leaves
        // little memory to release at the end.
        let next = if machine.is_auto() { point.counter.retired() + 1 } else { point.value };
        if may_have_reached(source, next) {
            point.counter.refresh_from(source);
        }
        if point.outcome(Resolved).is_some() {
            return Some(time);
        }
        if passed_mark(machine, point).is_some() {
            machine.pass_mark(None, time);
        }
        if time >= until {
            return None;
        }
        match source.word() {
            Some((line, zero)) => word::pause(line, zero.wrapping_add(next), until - time),
            None => std::hint::spin_loop(),
        }
    }
}

impl Drop for Planned {
    fn drop(&mut self) {
        self.machine.cancel(&CORE);
    }
}
