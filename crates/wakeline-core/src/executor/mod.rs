//! A small executor for one thread, which fills the gaps between waits with ready work.
//!
//! It works in rounds: it fires the timers that are due, looks at every awaited [`Line`], and polls
//! each ready task once. With no task ready it watches a line whose wait is in its spin, or else
//! idles on its [`Host`] until the earliest deadline or a wake from another thread.
//!
//! No order depends on an address or on chance, so a run under a [`ManualClock`] replays exactly.
//!
//! ```
//! use std::{rc::Rc, sync::Arc, time::Duration};
//! use wakeline_core::{Line, ManualClock, executor::Executor};
//!
//! let mut executor = Executor::new(Rc::new(ManualClock::new()));
//! let (handle, line) = (executor.handle(), Arc::new(Line::new(0)));
//!
//! let (delay, written) = (handle.sleep(Duration::from_millis(2)), line.clone());
//! handle.spawn(async move {
//!     delay.await;
//!     written.store(1);
//! });
//! executor.run(handle.reached(line, 1))??;
//! assert_eq!(executor.usage().idle, Duration::from_millis(2));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! [`Line`]: crate::Line
//! [`ManualClock`]: crate::ManualClock

mod handle;
mod host;
mod join;
mod lines;
mod overslept;
mod reached;
mod run;
mod tasks;
mod timers;
mod wake;

pub use handle::{Handle, yield_now};
pub use host::Host;
pub use join::JoinHandle;
pub use reached::Reached;
pub use run::{Executor, Stalled, Usage};
pub use timers::Sleep;
