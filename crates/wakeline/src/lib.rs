//! An async GPU runtime: `event.await` on any executor and any device.
//!
//! **A stream is a counter that only rises, and an event is a value of it.** Every await, blocking
//! wait and dependency between streams is "the counter reached n, or the stream failed". From that:
//!
//! - No call waits on the device. What the driver cannot take at once joins the stream's backlog.
//! - The stream owns what is in flight, so any future or handle may be dropped or forgotten.
//! - Every future resolves. A fault reaches each waiter as an [`Error`] that shows the first cause.
//! - Streams order themselves on the buffers that they share.
//! - The default [`WaitPlan`] sleeps until just before the predicted finish, then spins briefly.
//!
//! ```
//! use wakeline::{Device, Grid, Source};
//!
//! # wakeline::block_on(async {
//! let device = Device::open("cpu")?;
//! let source = Source::new().cpu("double", |block, args| {
//!     let range = block.range_within(args.len(0));
//!     // SAFETY: blocks write disjoint ranges.
//!     for x in unsafe { args.write::<u32>(0, range) } {
//!         *x *= 2;
//!     }
//! });
//! let double = device.build(source).await?.kernel("double")?;
//!
//! let stream = device.stream()?;
//! let mut x = stream.upload(&[1u32, 2, 3])?;
//! // SAFETY: the kernel takes one buffer of `u32`, and stays within it.
//! unsafe { stream.launch(&double, Grid::linear(x.len()), (&mut x,)) }?;
//! assert_eq!(stream.download(&x).await?, [2, 4, 6]);
//! # Ok::<(), wakeline::Error>(()) }).unwrap();
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | Find and open a device | [`devices`], [`Device`], [`DeviceBuilder`] |
//! | Move data | [`Stream`], [`Buffer`], [`HostBuffer`] |
//! | Share one pool among requests, and cancel them | [`Buffer::into_chunks`], [`Untracked`], [`Stream::cancel`] |
//! | Run kernels | [`Source`], [`Grid`], [`Stream::launch`] |
//! | Run the same step again and again | [`Device::graph`], [`Stream::replay`] |
//! | Wait | [`Event`], [`Timeline`], [`WaitPlan`], [`block_on`], [`mod@executor`] |
//! | See where the time goes | [`Device::profile`], `WAKELINE_TRACE` |
//! | Keep devices busy | [`Pipeline`], [`Workers`] |
//! | Work with other libraries | [`Stream::enqueue`], [`Stream::adopt`], [`Relay`], [`Device::import`], [`Watch`] |
//!
//! # Features
//!
//! | Feature | Default | Gives |
//! |---|---|---|
//! | `cuda`, `hip`, `metal`, `opencl`, `vulkan` | on | That back end. None needs an SDK to build or a driver to start. `cpu` is always there. |
//! | `tokio`, `io-uring` | off | The [`Host`]s of those names. No executor needs a feature. |
//! | `word-wait` | off | The processor's own [wait on a word](Stats::word_wait). |
//! | `cudarc` | off | `from_cudarc` on [`Device`] and [`Stream`], for cudarc 0.19. Your own dependency on cudarc chooses the CUDA version. |
//!
//! Only `cudarc` adds to the API. Without a back end's feature, its devices are absent.
//!
//! # Stability
//!
//! All that is documented here follows semantic versioning, as do the forms of selectors and plans,
//! `WAKELINE_DEVICE`, `WAKELINE_WAIT`, `WAKELINE_GRAPHS` and `WAKELINE_TRACE`. The text of errors, `Debug` output, `tracing` events, the
//! choices of the `auto` plan and all hidden items may change in any release.
//!
//! The API names two other crates: `bytemuck` 1 for [`Pod`], and `futures-core` 0.3 for its `Stream`.
//! The `cudarc` feature adds cudarc 0.19, and stays with that version.

#![warn(
    missing_debug_implementations,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc
)]

#[cfg(loom)]
#[macro_use(thread_local)]
extern crate wakeline_core;

// Each of these uses only those below it.
mod pipeline;

mod api;

mod engine;

mod reactor;

mod trace;

pub use api::executor::{self, executor};
pub use api::{
    Arg, ArgList, Args, BackendInfo, Buffer, BufferError, Device, DeviceBuilder, Download, Element,
    Event, Graph, GraphBuilder, HostBuffer, Kernel, MemoryUsage, Out, Param, Profile, Program,
    Rect, Relay, Runner, Semaphore, Shared, Slice, SliceMut, Source, Stream, Threading, Timeline,
    Transfer, Uniform, Untracked, Value, Watch, backends, block_on, devices,
};
pub use bytemuck::{Pod, Zeroable};
pub use engine::{Dims, GraphForm, Grid};
pub use pipeline::{Lane, Pipeline, Receiver, Sender, Worker, Workers};
pub use reactor::{Host, Stats};
pub use wakeline_core::{
    Bell, Ending, Line, LineError, ParkCounts, ParkReason, PlanError, Port, Predict, Progress,
    Report, Time, WaitPlan,
};
#[doc(inline)]
pub use wakeline_hal::{
    CpuArgs, CpuBlock, Define, DeviceInfo, DeviceKind, Error, ErrorKind, Priority, Raw, RawBuffer,
    RawDevice, RawEvent, RawStream, Result, SLICE_ALIGN, VulkanFeatures, VulkanHandles,
};

#[doc(inline)]
pub use wakeline_trace::{IdleTime, KernelTime, ParkedWaits, Summary};

/// Compiles and runs the README's program.
#[cfg(doctest)]
#[doc = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", env!("CARGO_PKG_README")))]
struct Readme;

/// Compiles and runs the tutorial's programs. The file is a link to `docs/tutorial.md`, so that the
/// packaged crate has a copy.
#[cfg(doctest)]
#[doc = include_str!("../tutorial.md")]
struct Tutorial;
