//! The traits that a back end implements, and the types that they speak in. The crate's own page
//! explains how they fit together.

mod bindings;
mod built;
mod closure;
mod code;
mod command;
mod info;
mod kernel;
mod list;
mod outside;
mod raw;
mod raw_vulkan;
mod timing;

use std::any::Any;
use std::sync::Arc;

pub use bindings::*;
pub use built::{Built, NativeProgram};
pub use closure::{Body, CpuArgs, CpuBlock};
pub(crate) use closure::{Bytes, CpuArg};
pub use code::{Code, Define, Language};
pub use command::*;
pub use info::{DeviceInfo, DeviceKind};
pub use kernel::{
    Compiled, KernelInfo, NativeKernel, Number, Parameter, SharedMemory, SharedPointer,
};
pub use list::{Hole, Keeper, Kept, List, Part, Taken};
pub use outside::{Outside, RawEvent};
pub use raw::{Raw, RawBuffer, RawDevice, RawStream};
#[cfg(feature = "vulkan")]
pub(crate) use raw_vulkan::queue_lock;
pub use raw_vulkan::{VulkanFeatures, VulkanHandles};
pub use timing::{Reading, Stamp, Stopwatch, Stopwatches};
use wakeline_core::Port;

use crate::{Error, ErrorKind, Result};

/// On every device, a kernel takes a slice that starts a multiple of this many bytes into its buffer.
/// Most devices need less: see [`DeviceInfo::slice_align`]. Copies and fills take any slice.
pub const SLICE_ALIGN: usize = 256;

/// A device that is present, and the way to open it.
pub struct Found {
    /// What it is.
    pub info: DeviceInfo,
    /// The texts that its back end gives to a compiler. The runtime refuses those that nest too deeply,
    /// and calls [`Backend::build`] on a stack that suits the rest.
    pub compiles: &'static [Language],
    /// Opens it. May block.
    pub open: Opener,
}

/// See [`Found::open`].
pub type Opener = Box<dyn FnOnce(Opening) -> Result<Arc<dyn Backend>>>;

/// The user's settings that concern a back end.
#[derive(Clone, Copy, Default)]
pub struct Opening {
    /// The driver's flags for a context that is not shared with the rest of the process.
    pub own_context: Option<u32>,
}

/// One open device.
pub trait Backend: Any + Send + Sync {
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

    /// Whether small commands cost much less when they come in [bursts](List::in_burst). A pipeline then
    /// saves up its items' work.
    fn gains_from_bursts(&self) -> bool {
        false
    }

    /// Memory with any contents. `bytes` is above 0, and addresses are multiples of
    /// [`SLICE_ALIGN`](crate::SLICE_ALIGN).
    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Whether [`alloc`](Self::alloc) may block.
    fn alloc_blocks(&self, place: Place, bytes: usize) -> bool;

    /// Another library's device memory, and the offset in it at which `raw` starts. Dropping it frees
    /// nothing. `raw` is not empty.
    ///
    /// # Safety
    /// `raw` is memory of this device, which outlives the result.
    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        Err(Error::new(ErrorKind::Unsupported, format_args!("this device cannot import {raw:?}")))
    }

    /// The driver's name for a region of device memory, which other libraries may use from now on. May block.
    fn export(&self, _region: &Region) -> Result<RawBuffer> {
        Err(Error::new(ErrorKind::Unsupported, "this device's memory has no handles"))
    }

    /// Gives back the free memory that the driver keeps for us. May block.
    fn trim(&self) -> Result<()> {
        Ok(())
    }

    /// Compiles the form of `source` that this device speaks. May block.
    fn build(&self, source: &Code) -> Result<Built>;

    /// Whether the back end takes a [`Command::Fill`] with `pattern`. If not, it is given a
    /// [`Command::Repeat`].
    fn fills(&self, pattern: &[u8]) -> bool;

    /// The maker of this back end's native forms of graphs, if it has a form that is cheaper to queue than
    /// the commands.
    fn keeper(&self) -> Option<&dyn Keeper> {
        None
    }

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

    /// Finishes any releases that the back end has put off, and gives the first error that the
    /// release of an object has met. May block.
    fn check_releases(&self) -> Result<()> {
        Ok(())
    }
}

impl dyn Backend {
    /// [`bind`](Backend::bind), for work that has a result.
    pub fn bound<R>(&self, work: impl FnOnce() -> R) -> R {
        let (mut work, mut result) = (Some(work), None);
        self.bind(&mut || result = work.take().map(|work| work()));
        result.expect("bind calls its closure once")
    }
}

/// Keeps another library's handle valid. It is dropped after all of ours that need the handle.
pub type Keep = Arc<dyn Any + Send + Sync>;

/// A counter of the driver's that is no queue of ours.
pub type AnyPort = Box<dyn Port<Error = Error> + Send + Sync>;

/// How a stream's work ranks against that of the device's other streams.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// The lowest that the driver has, which on CUDA is the normal one.
    Low,
    /// That of the driver's own streams.
    #[default]
    Normal,
    /// The highest that the driver has.
    High,
}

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
    /// Queues as much of `list` as it can without blocking. A refused command has queued nothing.
    /// One that fails halfway counts as taken, and gives its fault to the next query.
    ///
    /// # Safety
    /// Each command has been validated, and its memory and kernel outlive its execution.
    /// Nothing else writes what it reads, or uses what it writes, until then.
    unsafe fn submit(&self, list: List<'_>) -> Taken;

    /// Makes sure that what is queued gets started. It follows every run of submissions and waits.
    fn flush(&self) -> Result<()>;

    /// A token with which another queue of this device can wait for `value`. An error that is
    /// not fatal leaves the wait to the backlog.
    fn fence(&self, value: u64) -> Result<Fence>;

    /// Holds later commands until the device has finished with the fence's value, well or badly. The fence
    /// is of a value that has been recorded, and all that this queue has been given is recorded too.
    fn wait(&self, fence: Fence) -> Result<()>;

    /// Holds the next record until another library's work has finished. A failure of that work is the
    /// queue's fault. The queue is given no commands but records, and is not [full](Self::is_full).
    ///
    /// # Safety
    /// An event is valid during the call.
    unsafe fn follow(&self, outside: Outside<'_>) -> Result<()> {
        Err(outside.refused())
    }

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
