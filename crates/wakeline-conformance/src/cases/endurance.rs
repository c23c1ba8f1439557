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
    let (device, stream, rig) = cx.rigged()?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros(1)?);
    let mut sorted_times = || -> Outcome<Vec<Duration>> {
        let mut times = Vec::with_capacity(tenth);
        for _ in 0..tenth {
            let start = Instant::now();
            kernels.bump(&stream, &mut x)?;
            stream.record().wait()?;
            times.push(start.elapsed());
        }
        times.sort();
        Ok(times)
    };
    let first = sorted_times()?;
    let objects = rig.live();
    let parts = 1 + probe.assert_level(8, tenth, || sorted_times().map(drop))?;
    // A quick round at the end against a usual one at the start: load delays some, and growth all.
    let (early, mut late) = (first[tenth / 2], Vec::new());
    while late.last().is_none_or(|late| *late > early * 2) {
        assert!(late.len() < 10, "a round took {early:?} at first, and {late:?} at last");
        late.push(sorted_times()?[tenth / 20]);
    }
    assert_eq!(rig.live(), objects);
    assert_eq!(read(&stream, &x)?, [(tenth * (parts + late.len())) as u32]);
    Ok(())
}
