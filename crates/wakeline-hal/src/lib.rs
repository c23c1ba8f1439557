//! The back ends of wakeline, and the contract that they keep. Programs use the `wakeline` crate; this
//! one is for those who write a back end. Its API may change in any release.
//!
//! # Design
//!
//! - **A queue is a counter that only rises.** Each command has a *value*, and all that the runtime ever
//!   asks is how far the counter has got. That is the [`Port`](wakeline_core::Port) trait.
//! - **Validation happens once, above.** A back end checks no length, type or owner, and knows nothing
//!   of wakers, wait plans or which buffer was written where. It only says what its limits are, in
//!   [`DeviceInfo`] and [`KernelInfo`].
//! - **The unit of submission is a [`List`]** of [`Command`]s. Nothing steers a back end from afar.
//! - **One contract serves all.** What only one API can do is in [`extensions`].
//!
//! # The life of a queue
//!
//! ```text
//! submit([write, launch, read, record])   values 1, 2 and 3, and a record of 3
//! flush()                                 it must now start with no further call
//! notify(3, bell)                         ring the bell when a query is worth making
//! query() -> reached 3                    the results are visible, and the memory is free for reuse
//! ```
//!
//! Only a [record](Command::Record) obliges a queue to show a value. A query that passes a value says
//! that the device has finished with it, whether or not it succeeded. A command that fails is a
//! [fault](wakeline_core::Progress::fault) from its value on, which every later query reports. The counter
//! must go on rising after that, though later commands may be skipped. If the driver can no longer
//! tell what has finished, give an error of the kind [`DeviceLost`](ErrorKind::DeviceLost), from any
//! call. The runtime then fails the device, and leaks what it may still be using.
//!
//! # What each side promises
//!
//! | The runtime | A back end |
//! |---|---|
//! | Calls no method, and drops no object, on a thread that is ringing a [`Bell`](wakeline_core::Bell). | Rings a bell with no lock held, as wakers may run in that call. |
//! | Drops objects, and makes the calls that may block, only on its workers. | Blocks in no other call: it says instead that the queue [is full](Queue::is_full), or that [an allocation may block](Backend::alloc_blocks). |
//! | Keeps a command's memory and kernel until a query has passed its value. | Passes no value while its work may still run. |
//! | Submits to a queue from one thread at a time. | Takes queries and requests for notifications from any thread, at any time. |
//! | Drops a queue after its work has finished, unless the device is lost. | Keeps its context alive from each of its objects, which are dropped in any order. |
//!
//! # Writing a back end
//!
//! 1. Make a folder beside `cpu`, which is the shortest example. Implement [`Backend`], [`Queue`],
//!    [`Memory`] and [`NativeKernel`]. Start with no fences and no notifications: the runtime then orders
//!    streams itself, and queries on a timer.
//! 2. Give each device a [`Found`], and add the back end to [`NAMES`] and [`find`]. Add its handles to
//!    [`RawDevice`] and [`RawStream`], and its form of kernels to [`Language`].
//! 3. Make errors with [`Error::vendor`] and [`Error::new`]. `error.then("what was being done")` adds context,
//!    and `Raw::new` makes what a [`Command::Foreign`] is called with. The folder `common` has a list of
//!    bells, a queue's fault, WGSL's reflection, and the guard that keeps a driver from running while the
//!    process exits. Take locks, atomics and threads from [`support::sync`], so that they can be model-checked.
//! 4. Add the suite's kernels in that form to `wakeline-conformance`, with a way to hold a stream, and run
//!    `wakeline check`.
//! 5. For speed, add a [word](wakeline_core::Port::word) and [notifications](wakeline_core::Port::notify),
//!    [fences](Queue::fence), and a [`Keeper`] for graphs.
//!
//! This queue is the least that keeps the contract. Its device can only copy and fill, and does so at once,
//! where a real one would only queue the work.
//!
//! ```
//! use std::sync::atomic::{AtomicU64, Ordering};
//!
//! use wakeline_core::{Port, Progress};
//! use wakeline_hal::{Command, Error, ErrorKind, Fence, List, Queue, Result, Taken};
//!
//! #[derive(Default)]
//! struct AtOnce(AtomicU64);
//!
//! impl Port for AtOnce {
//!     type Error = Error;
//!
//!     fn query(&self) -> Progress<Error> {
//!         Progress::at(self.0.load(Ordering::Acquire))
//!     }
//! }
//!
//! fn lacks<T>(what: &str) -> Result<T> {
//!     Err(Error::new(ErrorKind::Unsupported, format_args!("this device has no {what}")))
//! }
//!
//! impl Queue for AtOnce {
//!     unsafe fn submit(&self, list: List<'_>) -> Taken {
//!         let run = |value, command: &mut Command| {
//!             match command {
//!                 // SAFETY: by the terms of `submit`. All of this device's memory is the host's.
//!                 Command::Write { from, to } | Command::Read { from, to } | Command::Copy { from, to } => unsafe {
//!                     to.host().copy_from_nonoverlapping(from.host(), to.bytes)
//!                 },
//!                 // SAFETY: as above. `Backend::fills` has accepted only patterns of one byte.
//!                 Command::Fill { to, pattern } => unsafe { to.host().write_bytes(pattern[0], to.bytes) },
//!                 Command::Record => self.0.store(value, Ordering::Release),
//!                 _ => return lacks("such command"),
//!             }
//!             Ok(())
//!         };
//!         list.each(|| false, run)
//!     }
//!
//!     fn flush(&self) -> Result<()> {
//!         Ok(())
//!     }
//!
//!     fn fence(&self, _: u64) -> Result<Fence> {
//!         lacks("fences")
//!     }
//!
//!     fn wait(&self, _: Fence) -> Result<()> {
//!         lacks("fences")
//!     }
//! }
//!
//! let queue = AtOnce::default();
//! // SAFETY: a record names no memory.
//! let taken = unsafe { queue.submit(List::of(3, &mut Command::Record)) };
//! assert_eq!((taken.count, queue.query().reached), (1, 3));
//! ```

#[cfg(loom)]
#[macro_use(thread_local)]
extern crate wakeline_core;
// The OpenCL models have a driver of their own. With these, every path into `cl3` leads to that.
#[cfg(all(test, loom, feature = "opencl"))]
extern crate cl3 as real_cl3;
#[cfg(all(test, loom, feature = "opencl"))]
extern crate self as cl3;
#[cfg(all(test, loom, feature = "opencl"))]
use opencl::models::driver::cl3::*;

mod common;
mod contract;
mod cpu;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod cuda;
pub mod extensions;
#[cfg(all(feature = "metal", any(target_os = "macos", feature = "metal-model")))]
mod metal;
#[cfg(feature = "opencl")]
mod opencl;
mod registry;
pub mod support;
#[cfg(feature = "vulkan")]
mod vulkan;

pub use common::exit::before_exit;
pub use contract::*;
#[cfg(all(feature = "metal-model", not(target_os = "macos")))]
#[doc(hidden)]
pub use metal::native as metal_model;
pub use registry::*;
pub use support::error::{Error, ErrorKind, Result};
