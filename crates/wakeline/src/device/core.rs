//! What all handles of one device share.

use std::sync::{Arc, OnceLock, Weak};

use slab::Slab;

use crate::backend::Backend;
use crate::deferred::Deferred;
use crate::memory::Pool;
use crate::reactor::{Pacer, Reactor};
use crate::stream::{self, Limits, Quota};
use crate::sync::Mutex;
use crate::workers::Workers;
use crate::{DeviceInfo, Error, ErrorKind, Result};

/// Dropped once every handle is gone and every stream has drained, which ends the threads.
pub(crate) struct Core {
    pub id: u64,
    pub info: DeviceInfo,
    /// Whether a caller's thread may submit.
    pub inline: bool,
    pub limits: Limits,
    pub pacer: Arc<Pacer>,
    pub streams: Mutex<Slab<Weak<stream::Core>>>,
    /// Room for the user's streams.
    pub quota: Arc<Quota>,
    pub(super) failure: OnceLock<Error>,
    /// Set once every stream has been given that failure.
    pub(super) failure_spread: OnceLock<()>,
    /// The first failure of any of the user's streams, for `close`.
    pub first_fault: OnceLock<Error>,
    pub memory: Arc<Pool>,
    pub staging: Arc<Pool>,
    pub backend: Arc<Deferred<Arc<dyn Backend>>>,
    pub reactor: Reactor,
    /// Drains backlogs, and never blocks.
    pub feeder: Workers,
    /// Runs `Device::run` closures, unless the feeder does.
    pub runner: Option<Workers>,
    /// Runs builds and host calls, each on a thread of its own, as any may take any time.
    pub workers: Workers,
    /// Allocates. Apart from the releases, any number of which may be waiting for a long kernel.
    pub allocators: Arc<Workers>,
    /// Releases the driver's objects. Last, as the fields above leave their releases to it.
    pub chores: Arc<Workers>,
}

impl Core {
    pub fn live_streams(&self) -> Vec<Arc<stream::Core>> {
        self.streams.lock().iter().filter_map(|(_, stream)| stream.upgrade()).collect()
    }

    /// Fails if the device has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the device and all its streams, if `error` is fatal.
    pub fn note(&self, error: &Error) {
        // Each stream's queries report it again.
        if error.kind() != ErrorKind::DeviceLost || self.failure_spread.get().is_some() {
            return;
        }
        let first =
            self.failure.get_or_init(|| error.then(format_args!("{} has failed", self.info)));
        for stream in self.live_streams() {
            stream.lose(0, first);
        }
        _ = self.failure_spread.set(());
    }
}
