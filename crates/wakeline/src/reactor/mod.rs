//! Wakes those who wait on counters.
//!
//! A [`Counter`] joins a table of waiters to the [`Source`] that it follows. The device's reactor
//! thread fires its timers: the predicted sleeps, and the visits that arm notifications, share
//! wakes and catch silent faults.

mod alarm;
mod counter;
mod deadlock;
mod haste;
mod host;
mod marker;
mod pace;
pub(crate) mod run_queue;
mod timers;
mod visit;
mod waiters;
mod waiting;
pub(crate) mod word;

use std::sync::LazyLock;
use std::time::Instant;

pub(crate) use alarm::{Alarm, System as SystemAlarm};
pub(crate) use counter::{Counter, Link, Owner, Point, Source, Waiter};
pub(crate) use deadlock::{InClosure, note_hold};
pub(crate) use haste::Haste;
pub use host::Host;
pub(crate) use host::{Hosts, Reactor};
pub(crate) use marker::{Marker, Placed};
pub(crate) use pace::Pacer;
pub use pace::Stats;
pub(crate) use waiters::Until;
pub(crate) use waiting::{Hints, Waiting};
use wakeline_core::Time;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The time on the process's monotonic clock.
#[inline]
pub(crate) fn now() -> Time {
    Time::ZERO + ORIGIN.elapsed()
}

/// A time that [`now`] gave, as users know it.
pub(crate) fn instant(time: Time) -> Instant {
    *ORIGIN + (time - Time::ZERO)
}
