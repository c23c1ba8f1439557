//! Model-checks the runtime's wake and lock-free protocols with loom.
//!
//! The real source files are compiled here once more. `shim/` stands in for what they take from
//! the system: atomics, locks, threads, the clock and the alarm.

#![allow(dead_code, unused_imports, reason = "the models call only the parts that race")]

extern crate alloc;
// The files below name these crates, and find their items at this root.
extern crate self as cl3;
extern crate self as libc;
extern crate self as wakeline_core;

#[macro_use]
mod shim;
mod models;

pub(crate) use device::{Device, DeviceInfo};
pub(crate) use shim::backend::{self, Raw, RawStream, kernel, memory};
pub(crate) use shim::{libc::*, opencl::cl3::*, sync, unwind};
pub(crate) use stream::{backlog, buffer};
pub(crate) use wakeline::{DeviceKind, Priority};

macro_rules! mount {
    ($($name:ident = $path:literal;)*) => {$(
        #[path = $path]
        pub(crate) mod $name;
        pub use $name::*;
    )*};
}

mount! {
    backoff = "../../../wakeline-core/src/backoff.rs";
    estimate = "../../../wakeline-core/src/estimate/mod.rs";
    lease = "../../../wakeline-core/src/lease.rs";
    line = "../../../wakeline-core/src/line.rs";
    plan = "../../../wakeline-core/src/plan/mod.rs";
    port = "../../../wakeline-core/src/port.rs";
    report = "../../../wakeline-core/src/report.rs";
    time = "../../../wakeline-core/src/time.rs";
    wait = "../../../wakeline-core/src/wait/mod.rs";
    work = "../../../wakeline-core/src/work.rs";

    block_on = "../../src/block_on.rs";
    error = "../../src/error.rs";
    events = "../../src/event/mod.rs";
}

#[path = "../../src/backend/burst.rs"]
pub(crate) mod burst;
#[path = "../../src/deferred.rs"]
mod deferred;
#[path = "shim/device.rs"]
mod device;
#[path = "../../../wakeline-core/src/executor/mod.rs"]
mod executor;
#[path = "../../src/backend/exit.rs"]
mod exit;
#[path = "../../src/backend/fault.rs"]
pub(crate) mod fault;
#[path = "../../src/fork.rs"]
mod fork;
#[path = "../../src/pipeline/tasks.rs"]
mod pipeline;
#[path = "../../src/role.rs"]
mod role;
#[path = "shim/stream.rs"]
mod stream;
#[path = "../../src/executor.rs"]
mod system_executor;
#[path = "../../src/workers.rs"]
mod workers;

#[path = "../../src/reactor"]
mod reactor {
    mount! {
        counter = "counter.rs";
        deadlock = "deadlock.rs";
        haste = "haste.rs";
        host = "host.rs";
        marker = "marker.rs";
        pace = "pace.rs";
        timers = "timers.rs";
        visit = "visit.rs";
        waiters = "waiters.rs";
        waiting = "waiting.rs";
    }

    pub(crate) use alarm::{Alarm, System as SystemAlarm, instant, now};

    pub(crate) use crate::shim::{clock as alarm, clock as run_queue, clock as word};
}

pub(crate) use reactor::Stats;

/// Both the runtime and `cl3` have a module of this name.
mod event {
    pub(crate) use crate::events::*;
    pub(crate) use crate::shim::opencl::cl3::event::*;
}
