//! Turns a strategy and a forecast into the times at which a wait changes phase.

use core::time::Duration;

use crate::plan::{Predict, Strategy};
use crate::{Estimator, Time, Work};

const fn micros(n: u64) -> Duration {
    Duration::from_micros(n)
}

/// Unknown work gets a spin that costs about as much as the wake-up that it may save.
const BLIND_SPIN: Duration = micros(20);
/// A shorter sleep costs more CPU than the spin that it replaces.
const LEAST_SLEEP: Duration = micros(10);
/// Work further off than this is never spun for from the start, however late timers have been.
const LONGEST_PURE_SPIN: Duration = micros(100);
/// Spinning pays while the spread is within a fiftieth of the duration, kept inside these bounds.
const TOLERANCE: (Duration, Duration) = (micros(50), micros(200));
/// A spin outlasts the usual finish by this and the spread.
const GRACE: Duration = micros(50);
/// Beside work this long, a wake-up's delay is under a thousandth.
const LONGEST_PREDICTED: Duration = Duration::from_millis(100);

/// A wait sleeps until `wake`, spins until `park`, and is parked from then on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    pub wake: Time,
    /// `None` spins for good, and outside the shared budget: the user asked for it.
    pub park: Option<Time>,
    /// How far off the finish was thought to be when the sleep began.
    pub horizon: Duration,
}

impl Schedule {
    pub const PARK: Self = Self::spin_until(Some(Time::ZERO));

    const fn spin_until(park: Option<Time>) -> Self {
        Self { wake: Time::ZERO, park, horizon: Duration::ZERO }
    }

    pub fn new(strategy: Strategy, work: &Work, now: Time, estimator: &Estimator) -> Self {
        match strategy {
            Strategy::Auto => Self::auto(work, now, estimator),
            Strategy::Block => Self::PARK,
            Strategy::Watch { predict, .. } => predict
                .and_then(|predict| Self::tuned(predict, work, now, estimator))
                .unwrap_or(Self::spin_until(None)),
        }
    }

    fn auto(work: &Work, now: Time, estimator: &Estimator) -> Self {
        if estimator.is_resting(work.signature) {
            return Self::PARK;
        }
        let Some(forecast) = estimator.forecast(work.signature) else {
            return Self::spin_until(Some(work.started + BLIND_SPIN));
        };
        let tolerance = (forecast.earliest / 50).clamp(TOLERANCE.0, TOLERANCE.1);
        if forecast.spread > tolerance || forecast.earliest > LONGEST_PREDICTED {
            return Self::PARK;
        }
        let finish = work.started + forecast.earliest;
        let horizon = finish - now;
        let wake = match horizon.checked_sub(estimator.margin(horizon) + LEAST_SLEEP) {
            Some(spare) => now + spare + LEAST_SLEEP,
            // Sleeping anyway is also how a margin that has grown too wide gets measured again.
            None if horizon > LONGEST_PURE_SPIN => now + LEAST_SLEEP,
            None => Time::ZERO,
        };
        let park = work.started + forecast.latest + forecast.spread + GRACE;
        Self { wake, park: Some(park), horizon }
    }

    fn tuned(predict: Predict, work: &Work, now: Time, estimator: &Estimator) -> Option<Self> {
        let finish = work.started + estimator.least(work.signature, predict.window)?;
        let sleep = finish - predict.margin - now;
        (sleep >= predict.min_sleep).then(|| Self {
            wake: now + sleep.min(predict.max_sleep),
            park: None,
            horizon: finish - now,
        })
    }
}
