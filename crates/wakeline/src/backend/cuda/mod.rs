//! CUDA 12 and later and HIP 5 and later, as one back end over a table of functions that is loaded
//! at run time.
//!
//! - Every call is made under a [`Bound`](sys::Bound), so any thread may make it.
//! - A record is a stream write to a word in mapped host memory, and then an event. Spinners watch
//!   the word, an event query is the authority, and a blocking event wait is the notification.
//! - Streams are ordered by events only. Host functions are not used: they hold up the stream, and
//!   are skipped after a fault.
//! - Frees, loads and unloads wait for the device under the driver's lock, so they are made while
//!   it is idle.

mod activity;
mod command;
mod compile;
mod context;
#[cfg(feature = "cudarc")]
mod cudarc;
mod device;
mod events;
mod image;
mod kernel;
mod marks;
mod memory;
mod queue;
mod releases;
mod sleepiness;
pub mod sys;
mod words;

use std::sync::Arc;

use context::Context;
pub(super) use device::{adopt, find};
use sys::{Api, Scope, fetch};

use super::{Backend, Kernel, KernelInfo, Memory, Origin, Place, Queue, Region};
use crate::{Error, ErrorKind, RawDevice, Result, Source};

struct Cuda(Arc<Context>);

/// The driver's handle of a kernel of this back end, for the benchmark's baselines.
pub fn function(kernel: &crate::Kernel) -> Option<sys::Function> {
    let native: &dyn std::any::Any = &**kernel.entry.native;
    native.downcast_ref::<kernel::CudaKernel>().map(|kernel| kernel.function)
}

impl Backend for Cuda {
    fn raw(&self) -> RawDevice {
        self.0.scope.raw()
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::CudaQueue::new(self.0.clone(), origin)?))
    }

    fn depth(&self) -> usize {
        queue::MOST_CALLS
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::CudaMemory::new(self.0.clone(), place, bytes)?))
    }

    fn alloc_blocks(&self, place: Place, bytes: usize) -> bool {
        // HIP's pool allocates within the call.
        place == Place::Host
            || self.0.api() == Api::Hip
            || bytes >= memory::LARGE
            || self.0.pool.as_ref().is_none_or(memory::Pool::is_behind)
    }

    fn build(&self, source: &Source) -> Result<Vec<(KernelInfo, Box<dyn Kernel>)>> {
        kernel::build(&self.0, source)
    }

    fn fills(&self, _: &Region, pattern: &[u8]) -> bool {
        matches!(pattern.len(), 1 | 2 | 4)
    }

    fn reaches(&self, other: RawDevice) -> bool {
        Scope::of(other).is_some_and(|other| other.api() == self.0.api())
    }

    fn free_memory(&self) -> Option<usize> {
        let driver = self.0.bind().ok()?;
        // SAFETY: the call only writes the two sizes.
        fetch(|free| unsafe { driver.memory_info(free, &mut 0) }).ok()
    }

    fn bind(&self, work: &mut dyn FnMut()) {
        match self.0.bind() {
            Ok(bound) => bound.lend(work),
            // Its own calls to the driver will say what is wrong.
            Err(_) => work(),
        }
    }

    fn reset_persisting_l2(&self) -> Result<()> {
        if self.0.api() == Api::Hip {
            return Err(Error::new(ErrorKind::Unsupported, super::NO_PERSISTING_L2));
        }
        let driver = self.0.bind()?;
        // SAFETY: it needs only a current context.
        unsafe { driver.reset_persisting_l2() }.ok()
    }

    fn check_releases(&self) -> Result<()> {
        self.0.finish_releases()?;
        self.0.release_error.get().map_or(Ok(()), |error| Err(error.then("a release failed")))
    }
}
