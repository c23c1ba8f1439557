//! Virtual time.
//!
//! An alarm moves the clock to its deadline only if that is within the horizon. The reactor's backstop
//! is beyond it unless a model says otherwise, so a lost wake is a deadlock and not a delay.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;

static NOW: AtomicU64 = AtomicU64::new(0);
static HORIZON: AtomicU64 = AtomicU64::new(0);

pub(super) fn reset() {
    NOW.store(1, Relaxed);
    set_horizon(Duration::from_millis(10));
}

/// Lets the clock run for so long from its start. Call it before any alarm is set.
pub fn set_horizon(horizon: Duration) {
    HORIZON.store((Time::ZERO + horizon).as_nanos(), Relaxed);
}

pub fn now() -> Time {
    Time::from_nanos(NOW.load(Relaxed))
}

pub fn is_within_horizon(time: Time) -> bool {
    time.as_nanos() <= HORIZON.load(Relaxed)
}

/// Moves the clock on to `time`, and lets other threads run meanwhile.
pub fn pass_until(time: Time) {
    if NOW.fetch_max(time.as_nanos(), Relaxed) < time.as_nanos() {
        super::thread::yield_now();
    }
}
