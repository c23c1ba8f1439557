//! The part of wakeline that needs no operating system.
//!
//! A queue of work is a counter that only rises, and a wait is "the counter reached n". This crate
//! decides *how* to wait, and leaves the sleeping and spinning to its caller:
//!
//! - a [`Port`] is what a wait needs from a queue, and a [`Line`] is a completion word;
//! - a [`WaitPlan`] is the user's choice of strategy;
//! - an estimator learns how long work takes, where to mark it, and how late wakes come;
//! - a wait is a pure state machine. Given the time and the port's answer, it gives the next step;
//! - the [`executor`] runs tasks on one thread, in the gaps between such waits.
//!
//! Time is an argument everywhere, so a test can replay any schedule under a [`ManualClock`].
//!
//! # Stability
//!
//! All that is documented here follows semantic versioning. The estimator and the wait machine are
//! hidden, as they change whenever the wait is tuned.

#![no_std]
#![forbid(unsafe_code)]
#![warn(
    missing_debug_implementations,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc
)]

extern crate alloc;
#[cfg(loom)]
extern crate std;

mod backoff;
mod estimate;
pub mod executor;
mod lease;
mod line;
#[cfg(loom)]
#[doc(hidden)]
pub mod loom;
#[cfg(all(test, loom))]
mod models;
mod plan;
mod port;
mod report;
mod sync;
mod time;
mod wait;
mod work;

#[doc(hidden)]
pub use backoff::Backoff;
#[doc(hidden)]
pub use estimate::Estimator;
#[doc(hidden)]
pub use lease::SpinCore;
pub use line::{Line, LineError};
pub use plan::{PlanError, Predict, WaitPlan};
pub use port::{Bell, Port, Progress};
pub use report::{Ending, ParkCounts, ParkReason, Report};
pub use time::{Clock, ManualClock, Time};
#[doc(hidden)]
pub use wait::{Finish, Step, Wait};
#[doc(hidden)]
pub use work::{Load, Marks, Signature, Tally, Work};
