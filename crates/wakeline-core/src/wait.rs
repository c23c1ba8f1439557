//! The wait state machine.
//!
//! A wait passes through up to three phases, in order and never back: sleep, spin, park.

use core::time::Duration;

use crate::budget::Lease;
use crate::plan::{Flag, Strategy};
use crate::schedule::Schedule;
use crate::{Ending, Estimator, Report, Signature, SpinBudget, Time, WaitPlan};

/// The longest that a spin keeps other tasks from running.
const SLICE: Duration = Duration::from_micros(25);
/// How long a lease outlives its slice, to cover the yield before the next.
const LEASE_SLACK: Duration = Duration::from_micros(25);
/// Work that outlasts a spin by more than this was not held up by the spin: it has changed.
const NEAR_MISS: Duration = Duration::from_micros(250);

/// The work that a [`Wait`] is for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Work {
    /// What the queue has to do from `started` on.
    pub signature: Signature,
    /// When the queue began on it.
    pub started: Time,
    /// Whether `started` was observed. If it is only a bound, the duration is not learnt from.
    pub exact: bool,
    /// The batch size, which picks the plan's band.
    pub rows: u64,
}

impl Work {
    /// Work of no rows that began exactly at `started`.
    pub const fn new(signature: Signature, started: Time) -> Self {
        Self { signature, started, exact: true, rows: 0 }
    }
}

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
/// let (mut estimator, budget) = (Estimator::new(), SpinBudget::new());
/// let (kernel, took) = (Signature::of(&[7]), Duration::from_millis(2));
///
/// // The first run of a kernel teaches its duration.
/// let work = Work::new(kernel, Time::ZERO);
/// let mut wait = Wait::new(&WaitPlan::auto(), work, Time::ZERO, &estimator);
/// let end = Time::ZERO + took;
/// assert_eq!(wait.step(end, true, &budget), Step::Ready);
/// wait.learn(Some(end), &mut estimator);
///
/// // The second sleeps through most of it.
/// let mut wait = Wait::new(&WaitPlan::auto(), Work::new(kernel, end), end, &estimator);
/// let Step::Sleep(until) = wait.step(end, false, &budget) else { panic!() };
/// assert!(end + took / 2 < until && until < end + took);
/// ```
#[derive(Debug)]
pub struct Wait {
    work: Work,
    strategy: Strategy,
    schedule: Schedule,
    /// When the last step was taken. The phase since then is `report.ending`.
    stepped: Time,
    /// When the last slice of spinning was to end.
    slice_end: Time,
    queried: Time,
    lease: Option<Lease>,
    oversleep: Option<Duration>,
    /// Whether the spin ran out, once there has been one.
    missed: Option<bool>,
    report: Report,
}

impl Wait {
    /// Plans a wait for `work` that begins `now`.
    pub fn new(plan: &WaitPlan, work: Work, now: Time, estimator: &Estimator) -> Self {
        let strategy = plan.strategy(work.rows);
        Self::scheduled(work, strategy, Schedule::new(strategy, &work, now, estimator), now)
    }

    /// A wait that only parks, for a counter with no work to predict.
    pub fn parked(now: Time) -> Self {
        Self::scheduled(Work::new(Signature::default(), now), Strategy::Block, Schedule::PARK, now)
    }

    fn scheduled(work: Work, strategy: Strategy, schedule: Schedule, now: Time) -> Self {
        Self {
            work,
            strategy,
            schedule,
            stepped: now,
            slice_end: now,
            queried: now,
            lease: None,
            oversleep: None,
            missed: None,
            report: Report::default(),
        }
    }

    fn flag(&self) -> Option<Flag> {
        match self.strategy {
            Strategy::Watch { flag, .. } => flag,
            _ => None,
        }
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
    pub fn step(&mut self, now: Time, finished: bool, budget: &SpinBudget) -> Step {
        self.account(now);
        if finished {
            self.cancel(budget);
            return Step::Ready;
        }
        if now < self.schedule.wake {
            self.report.ending = Ending::Sleep;
            return Step::Sleep(self.schedule.wake);
        }
        if let Some(until) = self.slice(now, budget) {
            (self.report.ending, self.slice_end) = (Ending::Spin, until);
            return Step::Spin(until);
        }
        self.cancel(budget);
        self.schedule.park = Some(Time::ZERO);
        if self.report.ending != Ending::Park {
            self.report.ending = Ending::Park;
            self.report.parks += 1;
        }
        Step::Park
    }

    /// Books the time since the last step to the phase that it was spent in.
    fn account(&mut self, now: Time) {
        let since = core::mem::replace(&mut self.stepped, now);
        let spent = now - since;
        match self.report.ending {
            Ending::Immediate => {}
            Ending::Spin => self.report.spun += now.min(self.slice_end) - since,
            Ending::Park => self.report.parked += spent,
            Ending::Sleep => {
                self.report.slept += spent;
                self.oversleep = (now >= self.schedule.wake).then(|| now - self.schedule.wake);
            }
        }
    }

    /// The end of the next slice of spinning, if there is to be one.
    fn slice(&mut self, now: Time, budget: &SpinBudget) -> Option<Time> {
        if let Some(flag) = self.flag() {
            self.report.parks = self.report.parks.saturating_add(1);
            return Some((now + flag.park).min(self.queried + flag.backstop).max(now));
        }
        let Some(park) = self.schedule.park else { return Some(now + SLICE) };
        if now >= park {
            self.missed = self.missed.map(|_| true);
            return None;
        }
        let until = park.min(now + SLICE);
        self.lease = budget.lease(self.lease.take(), now, until + LEASE_SLACK);
        self.missed = self.lease.as_ref().map(|_| false);
        self.lease.as_ref().map(|_| until)
    }

    /// Gives back the right to spin, for a wait that is abandoned.
    pub fn cancel(&mut self, budget: &SpinBudget) {
        if let Some(lease) = self.lease.take() {
            budget.release(lease);
        }
    }

    /// Teaches `estimator` what this wait saw, after work that succeeded. `finish` is when the
    /// work ended, if that was observed by a spin or a notification.
    pub fn learn(&self, finish: Option<Time>, estimator: &mut Estimator) {
        let signature = self.work.signature;
        let mut took = finish.filter(|_| self.work.exact).map(|finish| finish - self.work.started);
        match self.strategy {
            Strategy::Block | Strategy::Watch { predict: None, .. } => return,
            Strategy::Auto => {}
            Strategy::Watch { predict: Some(predict), .. } => {
                if self.report.ending == Ending::Sleep {
                    let lowered = estimator.least(signature, predict.window).map(|d| d - d / 8);
                    took = took.into_iter().chain(lowered).min();
                }
            }
        }
        let missed = self.missed.filter(|_| self.report.parked < NEAR_MISS);
        estimator.observe(signature, took, missed);
        if let Some(late) = self.oversleep {
            estimator.observe_oversleep(self.schedule.horizon, late);
        }
    }

    /// How the wait has gone, up to its last step.
    pub const fn report(&self) -> Report {
        self.report
    }
}
