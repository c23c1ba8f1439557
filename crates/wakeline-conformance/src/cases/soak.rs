//! A mixed load of pipelines and random programs, with their graphs, for as many seconds as
//! `WAKELINE_SOAK_SECONDS` says. `.ci/soak` runs it for long.

use fastrand::Rng;
use futures::{TryStreamExt, stream};
use wakeline::Pipeline;

use super::prelude::*;
use crate::model::{Pending, Settings, Tally, World};

cases! {
    Once => [a_mixed_load_neither_hangs_nor_grows],
}

/// The run has this many parts of equal length. The first is the warm-up.
const PARTS: u32 = 5;
/// The fewest rounds in a part, however slow the machine.
const ROUNDS: usize = 3;
/// Beyond a fifth, for the allocator's cache in each of the threads, which fills slowly.
const SLACK_KIB: usize = 4 << 10;
/// More streams than a round ever keeps busy.
const CROWD: usize = 48;

fn a_mixed_load_neither_hangs_nor_grows(cx: &Context) -> Outcome {
    let (probe, seconds) = (Probe::new()?, setting("WAKELINE_SOAK_SECONDS")?.unwrap_or(1));
    let world = World::open(cx, 1, Settings::default())?;
    let device = world.devices[0].device.clone();
    start_threads(&device)?;
    let (mut rng, mut tally, mut rounds) = (Rng::with_seed(0), Tally::default(), 0);
    let mut peaks_and_floors = Vec::new();
    for part in 1..=PARTS {
        let (start, first) = (Instant::now(), rounds);
        let (mut peak, mut floor) = ([0; 3], [usize::MAX; 3]);
        while rounds < first + ROUNDS || start.elapsed() < Duration::from_secs(seconds) / PARTS {
            if rounds % 256 == 0 {
                // Builds, and the life of a whole device.
                let passing = World::open(cx, 1, Settings::default())?;
                tally += passing.play(&mut rng)?;
                passing.close();
            }
            pipeline(&device, &world.devices[0].kernels, &mut rng)?;
            tally += world.play(&mut rng)?;
            rounds += 1;
            let now = [probe.own_bytes() >> 10, probe.all_threads(), probe.descriptors()];
            peak = std::array::from_fn(|at| peak[at].max(now[at]));
            floor = std::array::from_fn(|at| floor[at].min(now[at]));
        }
        println!("part {part}, to round {rounds}: KiB, threads, descriptors {floor:?} to {peak:?}");
        peaks_and_floors.push((peak, floor));
    }
    println!("{tally:?}");
    // A leak raises the floor. A thread that has yet to end raises only a peak.
    let (warm, mut last) = (peaks_and_floors[0].0, peaks_and_floors[PARTS as usize - 1].1);
    // What has been freed is no leak. Each of rusticl's queues leaves megabytes in an arena.
    crate::heap::trim();
    last[0] = last[0].min(probe.own_bytes() >> 10);
    let slack = [SLACK_KIB, 0, 0];
    for (at, what) in ["KiB", "threads", "descriptors"].iter().enumerate() {
        let (warm, last) = (warm[at], last[at]);
        assert!(last <= warm + warm / 5 + slack[at], "it grew from {warm} to {last} {what}");
    }
    drop(device);
    world.close();
    Ok(())
}

/// Threads start on demand and then stay, so their number would creep up with each lucky burst.
fn start_threads(device: &Device) -> Outcome {
    let streams = (0..CROWD).map(|_| device.stream()).collect::<Result<Vec<_>, _>>()?;
    let door = Door::closed();
    for stream in &streams {
        let door = door.clone();
        stream.call(move || door.pass())?;
    }
    door.await_waiters(CROWD);
    door.open();
    Ok(device.synchronize().wait()?)
}

/// Items of many sizes, so that the pools see more than the programs' small buffers.
fn pipeline(device: &Device, kernels: &Kernels, rng: &mut Rng) -> Outcome {
    let lens: Vec<_> = (0..8).map(|_| 1usize << rng.usize(..13)).collect();
    let kernels = kernels.clone();
    let results =
        Pipeline::new(device).lanes(4).map(stream::iter(lens.clone()), move |lane, len| {
            let kernels = kernels.clone();
            async move {
                let mut buffer = lane.stream().upload(&vec![len as u32; len])?;
                kernels.bump(lane.stream(), &mut buffer)?;
                lane.stream().download(&buffer).await
            }
        });
    let results: Vec<_> = Pending::new(results.try_collect()).wait()?;
    assert!(results.into_iter().eq(lens.into_iter().map(|len| vec![len as u32 + 1; len])));
    Ok(())
}
