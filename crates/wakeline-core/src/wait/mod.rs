//! The wait state machine.
//!
//! A wait sleeps, spins across the likely finish, and parks if the work outlasts that. A wait with a
//! far mark first parks until the work has passed it, and plans those phases from there. A near mark
//! starts a short spin, whatever the phase.

mod learn;
mod marks;
mod schedule;
mod window;

use core::time::Duration;

pub use learn::Finish;
use marks::Marking;
use schedule::{Budget, QUERY_PERIOD, SHORT, Schedule, Stretch};

use crate::estimate::{Traits, duration};
use crate::lease::Lease;
use crate::plan::{Flag, Share, Strategy};
use crate::{Ending, Estimator, ParkReason, Report, Signature, SpinCore, Time, WaitPlan, Work};

/// The longest that a spin keeps other tasks from running.
const SLICE: Duration = Duration::from_micros(25);
/// How long a lease outlives its slice, to cover the yield before the next.
const LEASE_SLACK: Duration = Duration::from_micros(25);
/// Unknown work gets a spin that costs about as much as the wake-up that it may save.
const BLIND_SPIN: Duration = Duration::from_micros(20);

/// What the driver of a [`Wait`] does next. It steps again afterwards, and may do so early.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Step {
    /// The work has finished.
    Ready,
    /// Give up the core until this time, or until notified.
    Sleep(Time),
    /// Watch the port until this time, then let other tasks run.
    Spin(Time),
    /// Give up the core until notified.
    Park,
}

/// One wait, as a pure state machine.
///
/// ```
/// use core::time::Duration;
/// use wakeline_core::*;
///
/// let (mut estimator, core) = (Estimator::new(), SpinCore::new());
/// let (kernel, took) = (Signature::of(&[7]), Duration::from_millis(2));
///
/// // The first run of a kernel teaches its duration.
/// let work = Work::new(kernel, Time::ZERO);
/// let mut wait = Wait::new(&WaitPlan::auto(), work, Time::ZERO, &estimator);
/// let end = Time::ZERO + took;
/// assert_eq!(wait.step(end, true, &core), Step::Ready);
/// wait.learn(Finish::Notified(end), &mut estimator);
///
/// // The second sleeps through most of it.
/// let mut wait = Wait::new(&WaitPlan::auto(), Work::new(kernel, end), end, &estimator);
/// let Step::Sleep(until) = wait.step(end, false, &core) else { panic!() };
/// assert!(end + took / 2 < until && until < end + took);
/// ```
#[derive(Debug)]
pub struct Wait {
    work: Work,
    strategy: Strategy,
    /// Only `auto` has one.
    budget: Option<Budget>,
    schedule: Schedule,
    marking: Marking,
    /// Until this time it spins, whatever the schedule says.
    burst: Time,
    /// If notifications come late, when to query next without one.
    next_query: Option<Time>,
    began: Time,
    /// When the work was thought likeliest to finish, as of then.
    forecast: Option<Time>,
    /// When the last step was taken. The phase since then is `report.ending`.
    stepped: Time,
    /// When the last slice of spinning was to end.
    slice_end: Time,
    /// When the timer that the last step asked for is due.
    timer: Option<Time>,
    /// Whether that timer was due at the step after it.
    by_timer: bool,
    /// How often a timer or a mark has woken it.
    wakes: u8,
    /// When a `flag` plan last queried.
    queried: Time,
    lease: Option<Lease>,
    oversleep: Option<Duration>,
    report: Report,
}

/// What the duration of `work` may depend on. For a tail, `pace` tells how the rest has gone.
fn traits(work: &Work, pace: f32) -> Traits {
    [work.size as f32, work.rows as f32, work.ops as f32, pace]
}

impl Wait {
    /// Plans a wait for `work` that begins `now`.
    pub fn new(plan: &WaitPlan, work: Work, now: Time, estimator: &Estimator) -> Self {
        let strategy = plan.strategy(work.rows);
        let mut wait = Self { work, strategy, ..Self::parked(ParkReason::Plan, now) };
        match strategy {
            Strategy::Auto(share) => wait.plan_auto(share, estimator),
            Strategy::Block => {}
            Strategy::Watch { predict, .. } => {
                let tuned = predict.and_then(|it| Schedule::tuned(it, &work, now, estimator));
                wait.forecast = tuned.map(|tuned| now + tuned.horizon);
                wait.schedule = tuned.unwrap_or(Schedule::SPIN);
            }
        }
        wait
    }

    /// A wait that only parks, and learns nothing.
    #[inline]
    pub fn parked(reason: ParkReason, now: Time) -> Self {
        Self {
            work: Work::new(Signature::default(), now),
            strategy: Strategy::Block,
            budget: None,
            schedule: Schedule::park(reason),
            marking: Marking::default(),
            burst: Time::ZERO,
            next_query: None,
            began: now,
            forecast: None,
            stepped: now,
            slice_end: now,
            timer: None,
            by_timer: false,
            wakes: 0,
            queried: now,
            lease: None,
            oversleep: None,
            report: Report::default(),
        }
    }

    fn plan_auto(&mut self, share: Share, estimator: &Estimator) {
        let (work, now, wakes) = (&self.work, self.began, &estimator.wakes);
        let lessons = estimator.find(work.kind);
        let debt = lessons.map_or(0.0, |lessons| lessons.debt);
        let budget = self.budget.insert(Budget { share, wake: wakes.cost(), debt });
        let whole = lessons.and_then(|lessons| {
            let (history, traits, started) = (&lessons.history, traits(work, 0.0), work.started);
            Stretch { history, traits, started, began: now, wakes: 0 }.outlook(budget, wakes, now)
        });
        self.forecast = whole.as_ref().map(|whole| now + duration(whole.likeliest));
        let late = wakes.notifications_are_late();
        if late {
            let earliest = now + duration(whole.as_ref().map_or(0.0, |whole| whole.earliest));
            self.next_query = Some((earliest - QUERY_PERIOD).max(now + QUERY_PERIOD / 2));
        }
        // A spin for short work takes no more of the core than a wake would.
        let is_long = whole.as_ref().is_some_and(|whole| whole.likeliest > SHORT);
        let crowded = is_long && now < estimator.crowded_until;
        let is_resting = lessons.is_some_and(|lessons| lessons.score.is_resting(now));
        if (crowded || is_resting) && !estimator.assumes_a_spare_core {
            self.schedule = Schedule::park(ParkReason::NoSpareCore);
            return;
        }
        // A mark's notification would be just as late.
        if !late {
            self.marking = Marking::new(work, whole.as_ref(), budget, estimator);
        }
        let blind = Schedule::spin_until(work.started + BLIND_SPIN, ParkReason::Unknown);
        self.schedule = whole.map_or(blind, |whole| whole.schedule);
    }

    fn flag(&self) -> Option<Flag> {
        match self.strategy {
            Strategy::Watch { flag, .. } => flag,
            _ => None,
        }
    }

    /// Whether its plan is `auto`.
    #[inline]
    pub const fn is_auto(&self) -> bool {
        self.budget.is_some()
    }

    /// Whether to query a port whose word shows no progress before the next step. A `flag` plan
    /// does so once in each backstop period, and the other plans always.
    pub fn should_query(&mut self, now: Time) -> bool {
        let Some(flag) = self.flag() else { return true };
        let due = now >= self.queried + flag.backstop;
        if due {
            self.queried = now;
            self.report.backstop_queries = self.report.backstop_queries.saturating_add(1);
        }
        due
    }

    /// Says what to do `now`, given whether the work has `finished` (or failed).
    pub fn step(&mut self, now: Time, finished: bool, core: &SpinCore) -> Step {
        self.account(now);
        if finished {
            self.cancel(core);
            if self.report.ending == Ending::Park && self.marking.woken == Some(now) {
                self.report.parked_because = Some(ParkReason::LateMark);
            }
            return Step::Ready;
        }
        let (held, sleeps) = (self.marking.awaits_far(), now < self.schedule.wake);
        if (now < self.burst || !(held || sleeps))
            && let Some(until) = self.slice(now, core)
        {
            (self.report.ending, self.report.parked_because) = (Ending::Spin, None);
            self.slice_end = until;
            return Step::Spin(until);
        }
        self.cancel(core);
        if let Some(query) = self.next_query.as_mut().filter(|query| **query <= now) {
            *query = now + QUERY_PERIOD.max((now - self.began) / 16);
        }
        if now < self.schedule.wake && !held {
            (self.report.ending, self.report.parked_because) = (Ending::Sleep, None);
            self.timer =
                Some(self.next_query.map_or(self.schedule.wake, |at| at.min(self.schedule.wake)));
        } else {
            if self.report.ending != Ending::Park {
                self.report.parks = self.report.parks.saturating_add(1);
            }
            let reason = if held { ParkReason::LateMark } else { self.schedule.reason };
            (self.report.ending, self.report.parked_because) = (Ending::Park, Some(reason));
            self.timer = self.next_query;
        }
        self.timer.map_or(Step::Park, Step::Sleep)
    }

    /// Books the time since the last step to the phase that it was spent in.
    fn account(&mut self, now: Time) {
        let since = core::mem::replace(&mut self.stepped, now);
        let (spent, timer) = (now - since, self.timer.take().filter(|timer| *timer <= now));
        self.by_timer = timer.is_some();
        self.wakes = self.wakes.saturating_add(self.by_timer.into());
        match self.report.ending {
            Ending::Immediate => {}
            Ending::Spin => self.report.spun += now.min(self.slice_end) - since,
            Ending::Park => self.report.parked += spent,
            Ending::Sleep => {
                self.report.slept += spent;
                if timer == Some(self.schedule.wake) {
                    self.oversleep = Some(now - self.schedule.wake);
                }
            }
        }
    }

    /// The end of the next slice of spinning, if there is to be one.
    fn slice(&mut self, now: Time, core: &SpinCore) -> Option<Time> {
        if let Some(flag) = self.flag() {
            self.report.parks = self.report.parks.saturating_add(1);
            return Some((now + flag.park).min(self.queried + flag.backstop).max(now));
        }
        let Some(park) = self.schedule.park else { return Some(now + SLICE) };
        let end = if now < self.burst { self.burst } else { park };
        if now >= end {
            return None;
        }
        let until = end.min(now + SLICE);
        self.lease = core.lease(self.lease.take(), now, until + LEASE_SLACK);
        if self.lease.is_none() {
            let horizon = self.schedule.horizon;
            self.schedule = Schedule { horizon, ..Schedule::park(ParkReason::OtherSpinner) };
            self.burst = Time::ZERO;
        }
        self.lease.as_ref().map(|_| until)
    }

    /// Gives back the right to spin, for a wait that is abandoned.
    pub fn cancel(&mut self, core: &SpinCore) {
        if let Some(lease) = self.lease.take() {
            core.release(lease);
        }
    }

    /// When the wait began, when its work was then expected to finish, and when that has passed its marks.
    #[doc(hidden)]
    pub fn times(&self) -> (Time, Option<Time>, [Option<Time>; 2]) {
        (self.began, self.forecast, self.marking.passed())
    }

    /// How the wait has gone, up to its last step.
    pub const fn report(&self) -> Report {
        self.report
    }
}
