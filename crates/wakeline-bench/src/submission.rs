//! How fast launches get into the driver, with no wait for the device.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use wakeline::{Device, Raw, Threading, WaitPlan};
use wakeline_meter::open_as_device;

use crate::driver::{Driver, hold};
use crate::lab::Lab;
use crate::report::Slice;
use crate::session::Case;
use crate::waiters::{AUTO, CALLBACK, Waiter, errand_thread, named};
use crate::workload::empty;

pub const LAUNCH: &str = "launch alone";
pub const DEDICATED: &str = "launch on a dedicated thread";
pub const BARE: &str = "raw calls";
pub const HOP: &str = "a thread round trip each";

/// As many launches as any driver's queue can take.
pub const BURST: usize = 400;

/// None where there is no driver below wakeline.
pub fn cases<'a>(runtime: &'a Runtime, waiters: &'a [Arc<Waiter>]) -> Result<Vec<Case<'a>>> {
    let (Waiter { lab, driver, .. }, inline) =
        (&**named(waiters, CALLBACK), &named(waiters, AUTO).lab);
    if driver.launch_bare(empty(0)).transpose()?.is_none() {
        return Ok(Vec::new());
    }
    let builder = Device::builder(lab.stream.device().info().to_string()).wait(WaitPlan::auto());
    let device = open_as_device(|| builder.threading(Threading::Dedicated).open())?;
    let (dedicated, thread) = (Lab::new(&device, lab.clock)?, errand_thread()?);
    let hops = move || {
        runtime.block_on(async {
            for _ in 0..BURST {
                let (driver, (sender, done)) = (driver.clone(), oneshot::channel());
                let errand = Box::new(move || _ = sender.send(bare(&*driver)));
                thread.send(errand).ok().context("the helper thread has gone")?;
                done.await??;
            }
            Ok(())
        })
    };
    Ok(vec![
        Case::new(LAUNCH, BARE, Box::new(move |_| bursts(lab, || repeat(|| bare(&**driver))))),
        Case::new(
            LAUNCH,
            AUTO,
            Box::new(move |_| bursts(inline, || repeat(|| inline.launch(empty(0))))),
        ),
        Case::new(DEDICATED, HOP, Box::new(move |_| bursts(lab, &hops))),
        Case::new(DEDICATED, AUTO, Box::new(move |_| bursts(&dedicated, || batched(&dedicated)))),
    ])
}

pub fn bare(driver: &dyn Driver) -> Result<()> {
    driver.launch_bare(empty(0)).context("there is no driver")?
}

fn repeat(launch: impl Fn() -> Result<()>) -> Result<()> {
    (0..BURST).try_for_each(|_| launch())
}

/// Queues a burst, and returns only when the feeder has given it all to the driver.
fn batched(lab: &Lab) -> Result<()> {
    repeat(|| lab.launch(empty(0)))?;
    let (sender, fed) = mpsc::channel();
    let tell = move |_: &Raw| {
        _ = sender.send(());
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { lab.stream.enqueue((), tell) }?;
    Ok(fed.recv()?)
}

/// Times bursts on a held stream, so that no wake-up of the device is counted. Reading the results,
/// and so releasing the launches, is not timed.
pub fn bursts(lab: &Lab, burst: impl Fn() -> Result<()>) -> Result<Slice> {
    let mut total = Slice::default();
    for _ in 0..20 {
        let release = hold(lab)?;
        let started = Instant::now();
        let launched = burst();
        (total.wall, total.operations) = (total.wall + started.elapsed(), total.operations + BURST);
        release();
        launched.and(lab.finishes())?;
    }
    Ok(total)
}
