//! What a wait teaches once it has ended.

use core::time::Duration;

use super::schedule::{Budget, QUERY_PERIOD, SHORT};
use super::{Wait, traits};
use crate::estimate::{MICRO, Nanos, nanos};
use crate::plan::{Predict, Strategy};
use crate::{Ending, Estimator, Time};

/// Work that outlasts a spin by more than this and the spin's own length was not held up by it.
const NEAR_MISS: Nanos = 250.0 * MICRO;

const HELD_UP: Duration = Duration::from_micros(500);

/// What the driver of a [`Wait`] knows of when the work ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// A spin, or one of many looks, saw it end at this time.
    Seen(Time),
    /// Its notification came at this time.
    Notified(Time),
    /// A notification was asked for, but has not come.
    Unnotified,
    /// Nothing.
    Unknown,
}

impl Wait {
    /// Teaches `estimator` what this wait saw, after work that succeeded.
    pub fn learn(&self, finish: Finish, estimator: &mut Estimator) {
        match (self.strategy, &self.budget) {
            (Strategy::Watch { predict: Some(predict), .. }, _) => {
                self.learn_tuned(predict, finish, estimator);
            }
            (Strategy::Auto(_), Some(budget)) => self.learn_auto(budget, finish, estimator),
            _ => {}
        }
    }

    /// Whether this `auto` wait resumed far later than a wake takes.
    pub fn was_held_up(&self, finish: Finish) -> bool {
        let late = match finish {
            Finish::Notified(time) => self.stepped - time,
            _ if self.report.ending == Ending::Spin => self.stepped - self.slice_end,
            _ => Duration::ZERO,
        };
        self.is_auto() && late > HELD_UP
    }

    /// The duration of work that ended at `finish`, if its start is known.
    fn took(&self, finish: Option<Time>) -> Option<Duration> {
        finish.filter(|_| self.work.timed).map(|finish| finish - self.work.started)
    }

    fn learn_tuned(&self, predict: Predict, finish: Finish, estimator: &mut Estimator) {
        let work = self.work.exact.with(self.work.rows);
        let mut took = match finish {
            Finish::Seen(time) | Finish::Notified(time) => self.took(Some(time)),
            Finish::Unnotified | Finish::Unknown => None,
        };
        if self.report.ending == Ending::Sleep {
            let least = estimator.find(work).and_then(|it| it.history.least(predict.window));
            took = took.into_iter().chain(least.map(|least| least - least / 8)).min();
        }
        if let Some(took) = took {
            estimator.entry(work).history.keep(took, traits(&self.work, 0.0));
        }
    }

    fn learn_auto(&self, budget: &Budget, finish: Finish, estimator: &mut Estimator) {
        let (work, ended) = (&self.work, self.stepped);
        let by_mark = self.marking.woken == Some(ended);
        let silent = finish == Finish::Unnotified && self.by_timer && !by_mark;
        let time = match finish {
            Finish::Seen(time) | Finish::Notified(time) => Some(time),
            _ if by_mark => Some(ended),
            // It ended some time before the timer. Guessing early moves the next timer earlier.
            _ if silent => Some(ended - QUERY_PERIOD / 2),
            Finish::Unnotified | Finish::Unknown => None,
        };
        let wakes = &mut estimator.wakes;
        wakes.observe_silence(silent);
        if let Some(late) = self.oversleep {
            wakes.observe_timer(self.schedule.horizon, late);
        }
        if let (Finish::Notified(time), Ending::Park, false) = (finish, self.report.ending, by_mark)
        {
            wakes.observe_notification(ended - time);
        }

        let (took, spun) = (self.took(time), nanos(self.report.spun));
        // A wait that saw nothing must not push out work that is known.
        if took.is_none() && spun == 0.0 && !self.report.marked {
            return;
        }
        let lessons = estimator.entry(work.kind);
        took.inspect(|took| lessons.history.learn(*took, traits(work, 0.0)));
        lessons.score.add(self.saved(budget), ended);
        let waited = nanos(ended - self.began);
        if waited > SHORT {
            // Both are bounded, so that one spell of the work does not decide the next.
            let earned = budget.earned(waited, self.wakes);
            lessons.debt = (lessons.debt + spun - earned).clamp(-2.0 * earned, 16.0 * earned);
        }
        self.marking.learn(work, time, budget, estimator);
    }

    /// The time that spinning took off the round trip, as far as this wait can tell.
    fn saved(&self, budget: &Budget) -> Nanos {
        let (spun, since) = (nanos(self.report.spun), nanos(self.stepped - self.slice_end));
        match self.report.ending {
            _ if spun == 0.0 => 0.0,
            Ending::Spin if since <= budget.wake => budget.wake,
            // The spinner had lost its core. That may be the hypervisor's doing, which delays a parked
            // wait no less, so it takes several stalls to tell.
            Ending::Spin => (budget.wake - since).max(-4.0 * budget.wake),
            // The work ended soon after the spin gave up its core, so it may have needed that core.
            // It may also have been slow by chance, so no one miss counts for much.
            _ if since < spun + NEAR_MISS => -spun.min(2.0 * budget.wake),
            _ => 0.0,
        }
    }
}
