//! How many calls a stream that cannot move on takes before one blocks.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use wakeline::RawDevice;

use super::{Bare, Teller, join, spawn, time};
use crate::driver::{Driver, Release, hold};
use crate::workload::empty;

/// How long the stream is kept from moving on.
const SPELL: Duration = Duration::from_millis(500);
/// Well above what any back end leaves with a driver.
const MOST: usize = 5_000;

type Step = fn(&dyn Driver) -> Result<()>;

fn launch(driver: &dyn Driver) -> Result<()> {
    driver.launch_bare(empty(0)).unwrap_or(Ok(()))
}

pub fn run(bare: &Bare, tell: Teller) -> Result<()> {
    let driver = &*bare.driver;
    let mut steps: Vec<(_, Step)> = vec![
        ("launches", launch),
        ("launches_with_events", |it| it.launch_to_block(empty(0)).map(drop)),
        ("launches_with_callbacks", |it| it.launch(empty(0), Some(Box::new(|| ()))).map(drop)),
    ];
    if driver.has_flag() {
        steps.push(("launches_with_stream_writes", |it| it.launch_with_flag(empty(0)).map(drop)));
    }
    tell.doing("timing a long kernel");
    // A driver may compile a kernel at its first launch.
    bare.drain()?;
    let length = time(|| bare.occupy(SPELL).map(|ticket| ticket.block()))?.min(SPELL);
    for (name, step) in steps {
        tell.doing(format_args!("queueing {name} behind a long kernel"));
        let _running = bare.occupy(SPELL)?;
        tell.found(&format!("{name}_behind_a_kernel"), count(length, || step(driver))?);
        bare.drain()?;
    }

    tell.doing("queueing launches on a stream that the host holds");
    let release = hold_on_the_host(bare)?;
    // Not on this thread, which the driver may block until the stream moves on.
    let releaser = spawn(|| {
        std::thread::sleep(SPELL);
        release();
        Ok(())
    })?;
    tell.found("launches_behind_the_host", count(SPELL, || launch(driver))?);
    join(releaser)?;
    bare.drain()
}

/// On CUDA and HIP this is a host function, behind which far fewer calls may fit than behind the wait
/// for a word that [`hold`] queues there.
fn hold_on_the_host(bare: &Bare) -> Result<Release> {
    if !matches!(bare.lab.stream.device().raw(), RawDevice::Cuda { .. } | RawDevice::Hip { .. }) {
        return hold(&bare.lab);
    }
    let (release, released) = mpsc::channel::<()>();
    bare.driver.launch(empty(0), Some(Box::new(move || _ = released.recv())))?;
    Ok(Box::new(|| drop(release)))
}

/// Counts the steps that return at once on a stream that stands still for `length` from now. Steps
/// begin only in the first half of it, so one that blocks takes longer than all before it.
fn count(length: Duration, step: impl Fn() -> Result<()>) -> Result<Value> {
    let (start, mut taken, mut blocked) = (Instant::now(), 0, false);
    while !blocked && taken < MOST && start.elapsed() < length / 2 {
        blocked = time(&step)? > (start.elapsed() / 2).max(length / 10);
        taken += usize::from(!blocked);
    }
    Ok(json!({ "taken": taken, "then_blocked": blocked }))
}
