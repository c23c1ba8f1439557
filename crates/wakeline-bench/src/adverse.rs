//! Round trips where spinning may do harm, or where notifications do not help.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};

use anyhow::{Result, anyhow};
use tokio::runtime::Runtime;
use wakeline::{Device, DeviceBuilder};
use wakeline_meter::{Pinning, open_as_device, spawn_as_device};

use crate::lab::Lab;
use crate::late::notifying_late;
use crate::session::{Case, Executor, round_trips};
use crate::waiters::{AUTO, BLOCK, SPIN, Waiter, Way, named};
use crate::workload::Workload;

pub const WITH_LATE_CALLBACKS: [Workload; 2] = [Workload::Noise3, Workload::Jittered];

pub fn beside_busy_threads(workload: Workload) -> String {
    format!("busy cores: {}", workload.name().trim_start_matches("steady "))
}

pub fn with_late_callbacks(workload: Workload) -> String {
    format!("late callbacks: {}", workload.name().trim_start_matches("varied: "))
}

/// `cores` is how many the process had before it was pinned.
pub fn cases<'a>(
    runtime: &'a Runtime,
    waiters: &[Arc<Waiter>],
    pinning: Option<&'a Pinning>,
    cores: usize,
) -> Result<Vec<Case<'a>>> {
    // On devices of their own, as what `auto` learns here would be wrong in the other sections.
    let spin = named(waiters, SPIN);
    let open = |layer: fn(DeviceBuilder) -> std::io::Result<DeviceBuilder>| {
        let waiter = |(name, plan): (_, &str)| {
            let builder = Device::builder(spin.lab.stream.device().info().to_string());
            let builder = layer(builder.wait(plan.parse()?))?;
            let lab = Arc::new(Lab::new(&open_as_device(|| builder.open())?, spin.lab.clock)?);
            anyhow::Ok(Arc::new(Waiter {
                name,
                way: Way::Wakeline,
                lab,
                driver: spin.driver.clone(),
            }))
        };
        [(AUTO, "auto"), (BLOCK, "block")].into_iter().map(waiter).collect::<Result<Vec<_>>>()
    };
    let (prompt, late, mut cases) = (open(Ok)?, open(notifying_late)?, Vec::new());
    for workload in Workload::STEADY {
        for waiter in prompt.iter().cloned() {
            let name = waiter.name;
            let slice = move |seed| {
                let run = || round_trips(runtime, Executor::Tokio, &waiter, workload, seed);
                while_busy(2 * cores, pinning, run)
            };
            cases.push(Case::new(&beside_busy_threads(workload), name, Box::new(slice)));
        }
    }
    for workload in WITH_LATE_CALLBACKS {
        for waiter in late.iter().chain([spin]).cloned() {
            let name = waiter.name;
            let slice = move |seed| round_trips(runtime, Executor::Tokio, &waiter, workload, seed);
            cases.push(Case::new(&with_late_callbacks(workload), name, Box::new(slice)));
        }
    }
    Ok(cases)
}

/// Runs `work` beside `count` threads that never sleep, and that may use any core.
fn while_busy<T>(
    count: usize,
    pinning: Option<&Pinning>,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let (stop, started) = (Arc::new(AtomicBool::new(false)), Arc::new(Barrier::new(count + 1)));
    let spawn = |_| {
        let (stop, started, pinning) = (stop.clone(), started.clone(), pinning.cloned());
        spawn_as_device(move || {
            pinning.iter().for_each(Pinning::release_this_thread);
            started.wait();
            while !stop.load(Relaxed) {}
        })
    };
    let threads = (0..count).map(spawn).collect::<Result<Vec<_>, _>>()?;
    started.wait();
    let result = work();
    stop.store(true, Relaxed);
    threads
        .into_iter()
        .try_for_each(|it| it.join().map_err(|_| anyhow!("a busy thread panicked")))?;
    result
}
