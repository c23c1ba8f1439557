//! The contract between the runtime and a back end.
//!
//! This module is public only so that the conformance suite can put a misbehaving driver under the
//! runtime. It is not part of the stable API.
//!
//! A back end knows nothing of wakers, plans or buffer tracking, and validates nothing. In return
//! the runtime promises that:
//! - no method is called, and no object dropped, on a thread that is ringing a [`Bell`];
//! - objects are dropped, and calls that may block are made, only on its workers;
//! - a command's memory and kernel stay alive until a query has passed its value.
//!
//! An error of kind [`DeviceLost`](crate::ErrorKind::DeviceLost) fails the device, from any call.
//!
//! [`Bell`]: wakeline_core::Bell

mod bells;
pub mod burst;
mod command;
pub(crate) mod cpu;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod cuda;
#[cfg_attr(
    not(all(feature = "cuda", feature = "opencl")),
    allow(dead_code, reason = "each driver needs a part of it")
)]
mod exit;
#[cfg_attr(
    not(any(feature = "cuda", feature = "hip", feature = "opencl", feature = "vulkan")),
    allow(dead_code, reason = "a build may have no back end but the CPU")
)]
mod fault;
mod kernel;
#[cfg(all(feature = "metal", any(target_os = "macos", test)))]
mod metal;
#[cfg(feature = "opencl")]
mod opencl;
mod registry;
#[cfg(feature = "vulkan")]
mod vulkan;
#[cfg(any(feature = "vulkan", all(feature = "metal", any(target_os = "macos", test))))]
mod wgsl;

use std::any::Any;
use std::sync::Arc;

pub(crate) use command::Held;
pub use command::{Argument, Command, Foreign, Launch, Region, Stamp, Type};
pub use kernel::{KernelInfo, Number, Param};
pub(crate) use registry::*;
pub use registry::{NAMES, list};
use wakeline_core::Port;

use crate::{Error, ErrorKind, Priority, RawDevice, RawStream, Result, Source};

const NO_PERSISTING_L2: &str = "only CUDA has a persisting L2 cache";

/// One open device.
pub trait Backend: Send + Sync {
    /// The driver's handles.
    fn raw(&self) -> RawDevice;

    /// An in-order queue, whose counter is at 0. It must not wait on the device.
    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>>;

    /// How many unfinished commands a queue takes without blocking. At least 1.
    fn depth(&self) -> usize;

    /// Whether a queue notifies as soon as it reaches any value, and not only at its next record. A
    /// mark then needs no record of its own.
    fn notifies_anywhere(&self) -> bool {
        false
    }

    /// Memory with any contents. `bytes` is above 0, and addresses are multiples of
    /// [`SLICE_ALIGN`](crate::SLICE_ALIGN).
    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Whether [`alloc`](Self::alloc) may block.
    fn alloc_blocks(&self, place: Place, bytes: usize) -> bool;

    /// Compiles the form of `source` that this device speaks. May block.
    fn build(&self, source: &Source) -> Result<Vec<(KernelInfo, Box<dyn Kernel>)>>;

    /// Whether it takes this [`Command::Fill`]. If not, it is given a [`Command::Repeat`].
    fn fills(&self, to: &Region, pattern: &[u8]) -> bool;

    /// Whether a [`Command::Copy`] may read the memory of `other`. It makes no driver call.
    fn reaches(&self, other: RawDevice) -> bool {
        _ = other;
        false
    }

    /// The bytes of device memory that no process uses, if the driver tells.
    fn free_memory(&self) -> Option<usize> {
        None
    }

    /// Calls `work` once, with whatever the driver needs of a thread that calls it.
    fn bind(&self, work: &mut dyn FnMut()) {
        work();
    }

    /// See [`Device::reset_persisting_l2`](crate::Device::reset_persisting_l2). May block.
    fn reset_persisting_l2(&self) -> Result<()> {
        Err(Error::new(ErrorKind::Unsupported, NO_PERSISTING_L2))
    }

    /// See [`Device::adopt_semaphore`](crate::Device::adopt_semaphore).
    ///
    /// # Safety
    /// `raw` is a timeline semaphore of the device, and valid while `owner` lives.
    unsafe fn semaphore(&self, raw: u64, owner: Keep) -> Result<AnyPort> {
        _ = (raw, owner);
        Err(Error::new(ErrorKind::Unsupported, "only Vulkan has timeline semaphores"))
    }

    /// Finishes any releases that the back end has put off, and gives the first error that the
    /// release of an object has met. May block.
    fn check_releases(&self) -> Result<()> {
        Ok(())
    }
}

impl dyn Backend {
    /// [`bind`](Backend::bind), for work that has a result.
    pub(crate) fn bound<R>(&self, work: impl FnOnce() -> R) -> R {
        let (mut work, mut result) = (Some(work), None);
        self.bind(&mut || result = work.take().map(|work| work()));
        result.expect("bind calls its closure once")
    }
}

/// Keeps another library's handle valid. It is dropped after all of ours that need the handle.
pub type Keep = Arc<dyn Any + Send + Sync>;

/// A counter of the driver's that is no queue of ours.
pub type AnyPort = Box<dyn Port<Error = Error> + Send + Sync>;

/// Where a queue comes from.
#[derive(Clone)]
pub enum Origin {
    /// The driver makes it. A back end may ignore the priority.
    New(Priority),
    /// It is another library's, and valid while it is kept.
    Adopted(RawStream, Keep),
}

/// The error for a stream that a device cannot adopt, as it is not one of its own.
pub(crate) fn foreign_stream(stream: RawStream, device: RawDevice) -> Error {
    Error::invalid(format_args!("cannot adopt {stream:?}: it is not a stream of {device:?}"))
}

/// An in-order queue. The port's methods and `fence` may be called at any time; the others are
/// called by one thread at a time.
pub trait Queue: Port<Error = Error> + Send + Sync {
    /// Queues `command` as the work of `value`. Values rise, with gaps. `Err` means that nothing
    /// was queued; a command that fails halfway gives `Ok`, and its fault to the next query.
    ///
    /// # Safety
    /// The command has been validated, and its memory and kernel outlive its execution.
    /// Nothing else writes what it reads, or uses what it writes, until then.
    unsafe fn submit(&self, value: u64, command: &mut Command) -> Result<()>;

    /// Makes the counter reach `value` once all that is queued is done. Only values up to the last
    /// record are notified or fenced.
    fn record(&self, value: u64) -> Result<()>;

    /// Makes sure that what is queued gets started. It follows every batch of the calls above.
    fn flush(&self) -> Result<()>;

    /// A token with which another queue of this device can wait for `value`. An error that is
    /// not fatal leaves the wait to the backlog.
    fn fence(&self, value: u64) -> Result<Fence>;

    /// Holds later commands until the fence's value has retired, well or badly.
    fn wait(&self, fence: Fence) -> Result<()>;

    /// Whether the driver might block on more, as of the last query, though the queue is within
    /// its [depth](Backend::depth). It may be called at any time.
    fn is_full(&self) -> bool {
        false
    }
}

/// See [`Queue::fence`].
pub type Fence = Box<dyn Any + Send>;

/// Where memory is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// On the device.
    Device,
    /// On the host, pinned where that speeds up copies.
    Host,
}

/// One allocation, freed on drop.
pub trait Memory: Send + Sync {
    /// The back end's own type, behind any wrappers.
    fn as_any(&self) -> &dyn Any;

    /// The address of [`Place::Host`] memory.
    fn host(&self) -> *mut u8;

    /// Whether the pool may keep it for another buffer. It makes no driver call.
    fn is_reusable(&self) -> bool {
        true
    }
}

/// A compiled kernel.
pub trait Kernel: Any + Send + Sync {}
