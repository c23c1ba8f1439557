//! The cases, one topic to a file.

use crate::context::{Context, Outcome};

#[derive(Debug)]
pub struct Case {
    path: &'static str,
    pub scope: Scope,
    pub run: fn(&Context) -> Outcome,
}

/// Where a case runs.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// On every device, in each threading mode.
    EachMode,
    /// On every device.
    Once,
    /// On the devices of one back end.
    Backend(&'static str),
}

impl Case {
    /// The topic and the function, such as `order::a_write_waits_for_earlier_reads`.
    pub fn name(&self) -> &'static str {
        self.path.split_once("::cases::").map_or(self.path, |(_, name)| name)
    }
}

/// Lists a topic's cases under their scopes. One that is left out is flagged as dead code.
macro_rules! cases {
    ($($scope:expr => [$($case:ident),* $(,)?]),* $(,)?) => {
        pub static CASES: &[super::Case] = &[$($(super::Case {
            path: concat!(module_path!(), "::", stringify!($case)),
            scope: $scope,
            run: $case,
        },)*)*];
    };
}

mod prelude {
    pub use std::sync::Arc;
    pub use std::sync::atomic::Ordering::SeqCst;
    pub use std::task::Waker;
    pub use std::thread;
    pub use std::time::{Duration, Instant};

    pub use wakeline::ErrorKind::*;
    pub use wakeline::{
        Device, ErrorKind, Event, Grid, Source, Stream, Timeline, WaitPlan, block_on,
    };

    pub use super::Scope::*;
    pub(crate) use crate::context::{Context, Outcome, skip};
    pub use crate::gate::{Door, Latch, gate};
    pub use crate::kernels::Kernels;
    pub use crate::probe::Probe;
    pub use crate::support::*;
}

mod backlog;
mod bindings;
mod cancel;
mod cpu;
mod deadlock;
mod device;
mod endurance;
mod environment;
mod events;
mod exit;
mod failure;
mod faults;
mod features;
mod graph_faults;
mod graph_input;
mod graphs;
mod import;
mod input;
mod lanes;
mod large_grids;
mod launch;
mod lifetime;
mod limits;
mod marks;
mod memory;
mod messages;
#[cfg(target_os = "macos")]
mod metal;
mod model;
mod nesting;
mod opencl;
mod opencl_params;
mod order;
mod overrides;
mod parts;
mod pipeline;
mod relay;
mod scale;
mod shaders;
mod shared;
mod slices;
mod soak;
mod sources;
mod spirv;
mod threading;
mod trace;
mod transfer;
mod untracked;
mod vulkan_batches;
mod vulkan_devices;
mod vulkan_faults;
mod vulkan_graphs;
mod vulkan_waits;
mod wait;
mod wakers;
mod workers;

pub fn all() -> impl Iterator<Item = &'static Case> {
    let topics = [
        transfer::CASES,
        launch::CASES,
        slices::CASES,
        features::CASES,
        shared::CASES,
        input::CASES,
        messages::CASES,
        graphs::CASES,
        graph_input::CASES,
        graph_faults::CASES,
        nesting::CASES,
        sources::CASES,
        events::CASES,
        relay::CASES,
        wait::CASES,
        marks::CASES,
        order::CASES,
        memory::CASES,
        parts::CASES,
        untracked::CASES,
        import::CASES,
        cancel::CASES,
        trace::CASES,
        backlog::CASES,
        threading::CASES,
        deadlock::CASES,
        wakers::CASES,
        failure::CASES,
        faults::CASES,
        lifetime::CASES,
        device::CASES,
        pipeline::CASES,
        lanes::CASES,
        workers::CASES,
        cpu::CASES,
        #[cfg(target_os = "macos")]
        metal::CASES,
        opencl::CASES,
        opencl_params::CASES,
        vulkan_devices::CASES,
        vulkan_batches::CASES,
        vulkan_waits::CASES,
        vulkan_faults::CASES,
        vulkan_graphs::CASES,
        shaders::CASES,
        bindings::CASES,
        overrides::CASES,
        spirv::CASES,
        large_grids::CASES,
        environment::CASES,
        exit::CASES,
        model::CASES,
        limits::CASES,
        scale::CASES,
        endurance::CASES,
        soak::CASES,
    ];
    topics.into_iter().flatten()
}
