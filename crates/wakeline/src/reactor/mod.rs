//! Wakes those who wait on counters.
//!
//! A [`Counter`] joins a table of waiters to the queue that it follows, a [`Followed`], which is called its
//! *source*. The device's reactor thread fires its timers: the predicted sleeps, and the *visits*. A visit
//! queries a counter's source, wakes its waiters and arms the next notification. It also catches faults
//! that signal nothing.

mod alarm;
mod completer;
mod counter;
mod deadlock;
mod haste;
mod host;
mod marker;
#[cfg(all(test, loom))]
mod models;
mod pace;
mod timers;
mod visit;
mod waiters;
mod waiting;
pub(crate) mod word;

pub(crate) use alarm::{Alarm, System as SystemAlarm};
pub(crate) use completer::Completer;
pub(crate) use counter::{Counter, Followed, Link, Owner, Point, Waiter};
pub(crate) use deadlock::{InClosure, note_hold};
pub(crate) use haste::{Haste, HastyWaker};
pub use host::Host;
pub(crate) use host::{Hosts, Reactor};
pub(crate) use marker::Marker;
pub(crate) use pace::Pacer;
pub use pace::Stats;
pub(crate) use waiters::Until;
pub(crate) use waiting::{Hints, Waiting};
use wakeline_hal::support::{now, run_queue};
