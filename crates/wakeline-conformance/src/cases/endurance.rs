//! Nothing grows with the number of jobs.

use super::prelude::*;
use crate::scaled;

cases! {
    Once => [memory_levels_off_when_nothing_is_awaited, rounds_of_launch_and_await_stay_flat],
}

fn memory_levels_off_when_nothing_is_awaited(cx: &Context) -> Outcome {
    let (probe, jobs) = (Probe::new()?, scaled(1_000_000));
    // Small limits, so that the level is reached early.
    let (device, stream, rig) = cx.rigged_with(|builder| builder.backlog_limits(256, 1 << 20))?;
    rig.depth.get_or_init(|| 256);
    let kernels = Kernels::build(&device)?;
    let queue = |count| {
        (0..count).try_for_each(|_| match kernels.nothing(&stream) {
            Err(full) if full.kind() == BacklogFull => {
                block_on(stream.reserve(128, 0)).and_then(|()| kernels.nothing(&stream))
            }
            queued => queued,
        })
    };
    let parts = probe.assert_level(10, jobs / 10, || Ok(queue(jobs / 10)?))?;
    stream.record().wait()?;
    assert_eq!(rig.submissions.get(), parts * (jobs / 10));
    Ok(())
}

fn rounds_of_launch_and_await_stay_flat(cx: &Context) -> Outcome {
    let (probe, tenth) = (Probe::new()?, scaled(10_000));
    let sorted_times = |stream: &Stream, kernels: &Kernels, x: &mut wakeline::Buffer<u32>| {
        let mut times = Vec::with_capacity(tenth);
        for _ in 0..tenth {
            let start = Instant::now();
            kernels.bump(stream, &mut *x)?;
            stream.record().wait()?;
            times.push(start.elapsed());
        }
        times.sort();
        Outcome::Ok(times)
    };
    let (device, stream, rig) = cx.rigged()?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros(1)?);
    let mut part = || sorted_times(&stream, &kernels, &mut x);
    let (mut young, objects) = (part()?[tenth / 2], rig.live());
    let parts = 2 + probe.assert_level(8, tenth, || part().map(drop))?;
    // A quick round of this device against a usual one of a young device: load delays some, and growth all.
    let (mut old, mut misses) = (part()?[tenth / 20], Vec::new());
    while old > young * 2 {
        misses.push((young, old));
        assert!(misses.len() < 10, "the rounds of a young and of an old device took {misses:?}");
        // Or the waiter and the device have come to share a core, which a new device would meet too.
        let (device, stream, _) = cx.rigged()?;
        young = sorted_times(&stream, &Kernels::build(&device)?, &mut stream.zeros(1)?)?[tenth / 2];
        old = part()?[tenth / 20];
    }
    assert_eq!(rig.live(), objects);
    assert_eq!(read(&stream, &x)?, [(tenth * (parts + misses.len())) as u32]);
    Ok(())
}
