//! Handles may go in any order. Work still runs, and then the threads end.

use std::any::Any;

use super::prelude::*;

cases! {
    EachMode => [
        queued_work_runs_after_every_handle_is_gone,
        no_wake_is_lost_as_threads_park,
        threads_end_with_the_last_handle,
        nothing_crosses_between_devices,
    ],
    Once => [handles_drop_in_any_order],
}

/// A fixed sequence that looks random, so that a failure can be repeated.
fn scatter(n: u64) -> u64 {
    (n + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32
}

fn queued_work_runs_after_every_handle_is_gone(cx: &Context) -> Outcome {
    let ((device, stream, rig), ran) = (cx.rigged()?, Count::default());
    let (latch, gate) = (Latch::hold(&stream)?, gate(&stream)?);
    stream.upload(&[1u8; 100])?;
    stream.call(ran.adder())?;
    drop((device, stream));
    gate.signal(1);
    latch.open();
    eventually("the call has run and all is released", || ran.get() == 1 && rig.live() == 0);
    Ok(())
}

fn no_wake_is_lost_as_threads_park(cx: &Context) -> Outcome {
    for plan in cx.plans(&["auto", "block"])? {
        // On a loaded machine a few waits look rescued, and now and then many.
        let mut rescued = Vec::new();
        while rescued.last().is_none_or(|count| *count > 6) {
            assert!(rescued.len() < 4, "of each 300 waits, {rescued:?} were left to the backstop");
            rescued.push(count_rescued_waits(cx, plan.clone())?);
        }
    }
    Ok(())
}

/// Counts the waits that the backstop seems to have ended, as it makes up for a lost wake after 100 ms.
fn count_rescued_waits(cx: &Context, plan: WaitPlan) -> Outcome<usize> {
    let (device, stream, rig) = cx.rigged_with(|builder| builder.wait(plan))?;
    let (timeline, mut x, mut rescued) = (Timeline::new(), stream.zeros::<u64>(1)?, 0);
    for round in 1..=300 {
        if round % 3 == 0 {
            stream.wait_for(&timeline.at(round))?;
        }
        stream.fill(&mut x, round)?;
        let until = Instant::now() + Duration::from_micros(scatter(round) % 120);
        while Instant::now() < until {
            std::hint::spin_loop();
        }
        timeline.signal(round);
        let (data, report) = block_on(stream.download(&x).report())?;
        assert_eq!(data, [round]);
        let is_long = report.parked + report.slept > Duration::from_millis(50);
        rescued += usize::from(is_long && report.backstop_queries > 0);
    }
    drop((device, stream, x));
    eventually("all is released", || rig.live() == 0);
    Ok(rescued)
}

fn threads_end_with_the_last_handle(cx: &Context) -> Outcome {
    let (probe, (device, stream)) = (Probe::new()?, cx.open()?);
    Kernels::build(&device)?.bump(&stream, &mut stream.upload(&[0; 5000])?)?;
    stream.call(|| ())?;
    block_on(device.run(|| ()))?;
    let (gate, mut event) = (gate(&stream)?, stream.record());
    assert!(poll(&mut event, Waker::noop()).is_pending());
    drop((device, stream));
    assert!(!probe.threads().is_empty());
    gate.signal(1);
    eventually("the threads have ended", || probe.threads().is_empty());
    Ok(block_on(event)?)
}

fn nothing_crosses_between_devices(cx: &Context) -> Outcome {
    [0, 1].into_iter().try_for_each(|first| share_tasks_and_drop(cx, first))
}

/// Has tasks use two devices by turns, and drops the devices from the `first`.
fn share_tasks_and_drop(cx: &Context, first: usize) -> Outcome {
    let (devices, rigs): (Vec<_>, Vec<_>) =
        [cx.rigged()?, cx.rigged()?].into_iter().map(|(device, _, rig)| (device, rig)).unzip();
    let tasks = (0..100u32).map(|task| {
        let devices = devices.clone();
        async move {
            for round in 0..2 {
                let stream = devices[(task + round) as usize % 2].stream()?;
                let x = stream.upload(&[task, round])?;
                assert_eq!(stream.download(&x).await?, [task, round]);
            }
            Ok::<_, wakeline::Error>(())
        }
    });
    block_on(futures::future::try_join_all(tasks))?;
    let mut both = Vec::from_iter(devices.into_iter().zip(rigs));
    both.swap(0, first);
    for (device, rig) in both {
        assert_eq!(rig.submissions.get(), 200);
        works(&device.stream()?);
        drop(device);
        eventually("that device's objects are released", || rig.live() == 0);
    }
    Ok(())
}

fn handles_drop_in_any_order(cx: &Context) -> Outcome {
    for mut order in 0..24 {
        let (device, stream, rig) = cx.rigged()?;
        let (x, latch) = (stream.upload(&[8u8])?, Latch::hold(&stream)?);
        let (unwanted, wanted) = (stream.download(&x), stream.download(&x));
        let mut handles: Vec<Box<dyn Any>> =
            vec![Box::new(device), Box::new(stream), Box::new(x), Box::new(unwanted)];
        for left in (1..=4).rev() {
            handles.remove(order % left);
            order /= left;
        }
        latch.open();
        assert_eq!(block_on(wanted)?, [8]);
        eventually("all is released", || rig.live() == 0);
    }
    Ok(())
}
