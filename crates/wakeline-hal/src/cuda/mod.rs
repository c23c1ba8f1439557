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
mod device;
mod events;
mod graph;
mod image;
mod kernel;
mod marks;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod names;
mod queue;
mod releases;
mod sleepiness;
pub mod sys;
mod words;

use std::sync::Arc;

use context::Context;
pub(super) use device::{adopt, find};
use sys::{Api, Scope, fetch};

use crate::{
    Backend, Built, Code, Compiled, Keep, Keeper, Memory, Origin, Place, Queue, RawBuffer,
    RawDevice, Region, Result,
};

pub(crate) struct Cuda(Arc<Context>);

impl Cuda {
    /// `None` on HIP, which has no such cache.
    #[cfg(feature = "cuda")]
    pub fn reset_persisting_l2(&self) -> Option<Result<()>> {
        // SAFETY: it needs only a current context.
        let reset = |driver: sys::Bound| unsafe { driver.reset_persisting_l2() }.ok();
        (self.0.api() == Api::Cuda).then(|| self.0.bind().and_then(reset))
    }
}

/// The owner of a context or a stream that safe code can still use, as with the `cudarc` crate's.
/// That code may begin a graph capture on such a stream at any time, which the queue guards against.
pub struct SafeOwner(#[expect(dead_code, reason = "it is only kept")] Keep);

impl SafeOwner {
    /// Wraps `owner`.
    pub fn new(owner: Keep) -> Self {
        Self(owner)
    }
}

/// The driver's handle of a kernel of this back end, for the benchmark's baselines.
pub fn function(kernel: &Compiled) -> Option<sys::Function> {
    kernel.downcast::<kernel::CudaKernel>().map(|kernel| kernel.function)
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
            || self.0.pool.as_ref().is_none_or(memory::DriverPool::is_behind)
    }

    fn build(&self, source: &Code) -> Result<Built> {
        kernel::build(&self.0, source)
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        let (base, offset) = raw.aligned_base();
        Ok((Box::new(memory::CudaMemory::imported(self.0.clone(), sys::Address(base))), offset))
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        // Another library's streams are not kept behind the pool's allocations, as ours are.
        if let Some(pool) = &self.0.pool {
            pool.settle(&self.0.bind()?, self.0.service)?;
        }
        Ok(memory::export(region))
    }

    fn trim(&self) -> Result<()> {
        self.0.pool.as_ref().map_or(Ok(()), |pool| pool.trim(&self.0.bind()?))
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        matches!(pattern.len(), 1 | 2 | 4)
    }

    fn keeper(&self) -> Option<&dyn Keeper> {
        // The table has none of HIP's graph calls, which have been reported to read stale arguments.
        graph::is_supported(self.0.driver).then_some(self)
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
            // `work` still runs, and its own calls to the driver will report what is wrong.
            Err(_) => work(),
        }
    }

    fn check_releases(&self) -> Result<()> {
        self.0.finish_releases()?;
        self.0.release_error.get().map_or(Ok(()), |error| Err(error.then("a release failed")))
    }
}
