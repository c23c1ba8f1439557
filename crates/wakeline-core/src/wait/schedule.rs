//! Turns a strategy and a forecast into the times at which a wait changes phase.

use core::time::Duration;

use super::window::Window;
use crate::estimate::{History, MICRO, Nanos, Traits, Wakes, duration, nanos};
use crate::plan::{Predict, Share};
use crate::{Estimator, ParkReason, Time, Work};

/// A shorter sleep costs more CPU than the spin that it replaces.
const LEAST_SLEEP: Nanos = 10.0 * MICRO;
/// Work that ends sooner than this is spun for from the start, whatever the budget. Sleeping first
/// would cost about as much.
pub(super) const SHORT: Nanos = 100.0 * MICRO;
/// Beside work this long, a wake-up's delay is under a thousandth.
const LONG: Nanos = 100_000.0 * MICRO;
/// Where notifications come late, a waiter queries this often at the most.
pub(super) const QUERY_PERIOD: Duration = Duration::from_micros(200);

/// A wait sleeps until `wake`, spins until `park`, and is parked from then on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Schedule {
    pub wake: Time,
    /// `None` spins for good, and needs no lease on the shared core: the user asked for it.
    pub park: Option<Time>,
    /// Why it parks.
    pub reason: ParkReason,
    /// How far off the finish was thought to be when the sleep began.
    pub horizon: Duration,
}

/// What an `auto` wait may spend on spinning.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub share: Share,
    /// What a wake costs.
    pub wake: Nanos,
    /// What earlier waits for this work have overspent.
    pub debt: Nanos,
}

impl Budget {
    /// What is left of the budget for a wait of this length, once its `wakes` are paid for.
    pub fn earned(&self, waited: Nanos, wakes: u8) -> Nanos {
        (self.share.get() * waited - f32::from(wakes) * self.wake).max(self.wake)
    }

    /// The same, less an instalment of the debt.
    pub fn allowance(&self, waited: Nanos, wakes: u8) -> Nanos {
        self.earned(waited, wakes) - self.debt.max(0.0) / 4.0
    }
}

/// Work to forecast: all that a wait is for, or the tail after a mark.
pub(super) struct Stretch<'a> {
    pub history: &'a History,
    pub traits: Traits,
    pub started: Time,
    /// When the wait began, as the budget is that of the whole wait.
    pub began: Time,
    /// The wakes that the wait has had.
    pub wakes: u8,
}

/// What `auto` makes of a [`Stretch`].
pub(super) struct Outlook {
    pub schedule: Schedule,
    /// The likeliest finish, and the earliest that is likely, counted from now.
    pub likeliest: Nanos,
    pub earliest: Nanos,
    pub window: Option<Window>,
}

impl Schedule {
    pub const SPIN: Self = Self { park: None, ..Self::park(ParkReason::Plan) };

    pub const fn park(reason: ParkReason) -> Self {
        Self::spin_until(Time::ZERO, reason)
    }

    pub const fn spin_until(park: Time, reason: ParkReason) -> Self {
        Self { wake: Time::ZERO, park: Some(park), reason, horizon: Duration::ZERO }
    }

    /// The sleep of a `predict` plan, if it is to have one.
    pub fn tuned(predict: Predict, work: &Work, now: Time, estimator: &Estimator) -> Option<Self> {
        let history = &estimator.find(work.exact.with(work.rows))?.history;
        let finish = work.started + history.least(predict.window)?;
        let sleep = finish - predict.margin - now;
        (sleep >= predict.min_sleep).then(|| Self {
            wake: now + sleep.min(predict.max_sleep),
            horizon: finish - now,
            ..Self::SPIN
        })
    }
}

impl Stretch<'_> {
    /// `None` if the work has never been timed.
    pub fn outlook(&self, budget: &Budget, wakes: &Wakes, now: Time) -> Option<Outlook> {
        let (forecast, passed) = (self.history.forecast(&self.traits)?, nanos(now - self.started));
        let likeliest = (forecast - passed).max(0.0);
        let unplanned =
            |schedule| Some(Outlook { schedule, likeliest, earliest: likeliest, window: None });
        if forecast < budget.wake {
            // Such a round trip may take less time than choosing a window would.
            let park = self.started + duration(forecast + budget.wake);
            return unplanned(Schedule::spin_until(park, ParkReason::Overdue));
        }
        if likeliest > LONG {
            return unplanned(Schedule::park(ParkReason::Long));
        }
        let finishes = self.history.around(forecast).map(|took| (took - passed).max(0.0));
        let margin = wakes.margin(duration(likeliest));
        let waited = nanos(now - self.began) + likeliest;
        let mut allowance = budget.allowance(waited, self.wakes + u8::from(likeliest > SHORT));
        if likeliest <= SHORT {
            allowance = allowance.max(SHORT);
        }
        let window = Window::best(&finishes, margin.spun, allowance);
        let schedule = window.map_or(Schedule::park(ParkReason::Unpredictable), |window| {
            // A late timer and an early finish seldom come together, so their allowances overlap.
            let overlap = (likeliest - window.first).clamp(0.0, margin.spun) / 2.0;
            let wake = match window.first - margin.early + overlap {
                sleep if sleep >= LEAST_SLEEP => now + duration(sleep),
                // Sleeping anyway is also how a margin that has grown too wide gets measured again.
                _ if window.first > SHORT => now + duration(LEAST_SLEEP),
                _ => Time::ZERO,
            };
            // The spin goes on past the last finish seen for as long as giving up would cost.
            let park = window.last + (window.last - window.first) / 8.0 + budget.wake;
            let (park, horizon) = (Some(now + duration(park)), duration(likeliest));
            Schedule { wake, park, reason: ParkReason::Overdue, horizon }
        });
        Some(Outlook { schedule, likeliest, earliest: finishes.percentile(5), window })
    }
}
