//! A device around the real state that its handles share, with as few threads as a stream needs.

#[path = "../../../src/device/core.rs"]
mod core;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use self::core::Core;
use crate::backend::Backend;
use crate::deferred::Deferred;
use crate::reactor::{Hosts, Pacer, Reactor};
use crate::stream::{Limits, Quota};
use crate::workers::{Pool, Workers};
use crate::{Result, WaitPlan};

pub type DeviceInfo = &'static str;

pub(crate) fn default_plan() -> Result<WaitPlan> {
    Ok(WaitPlan::auto())
}

pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

#[derive(Clone)]
pub(crate) struct Device(Arc<Core>);

/// The pools that have no thread until a model lends one. Their work ends with the device.
pub(crate) struct Lent {
    pub workers: Arc<Pool>,
    pub chores: Arc<Pool>,
}

impl Device {
    /// Starts the reactor and the feeder. A backlog takes two operations.
    pub fn open(backend: Arc<dyn Backend>) -> (Self, Lent) {
        let ((workers, for_workers), (chores, for_chores)) = (Workers::lent(), Workers::lent());
        let chores = Arc::new(chores);
        let core = Core {
            id: unique_id(),
            info: "the model",
            inline: true,
            limits: Limits { ops: 2, bytes: 0 },
            pacer: Arc::new(Pacer::new(WaitPlan::block())),
            streams: Default::default(),
            quota: Quota::new(2),
            failure: Default::default(),
            failure_spread: Default::default(),
            first_fault: Default::default(),
            memory: Arc::default(),
            staging: Arc::default(),
            backend: Arc::new(Deferred::new(backend, &chores)),
            reactor: Reactor::start(&Hosts::default()).unwrap(),
            feeder: Workers::start("model", 1).unwrap(),
            runner: None,
            workers,
            allocators: chores.clone(),
            chores,
        };
        (Self(Arc::new(core)), Lent { workers: for_workers, chores: for_chores })
    }

    pub fn core(&self) -> &Arc<Core> {
        &self.0
    }

    pub fn usable(&self) -> Result<&Arc<Core>> {
        self.0.check().map(|()| &self.0)
    }

    pub fn info(&self) -> DeviceInfo {
        self.0.info
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}
