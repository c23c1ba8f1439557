//! The driver refuses, fails or dies.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::prelude::*;
use crate::{kernels, rig};

cases! {
    EachMode => [
        a_silent_fatal_fault_reaches_every_waiter,
        work_that_completes_but_has_failed_is_an_error,
        a_lost_device_shows_the_first_cause_and_drops_quietly,
        a_lost_device_or_stream_passes_on_why_it_was_lost,
        a_refused_launch_leaves_the_device_usable,
        a_failed_allocation_queue_or_free_leaves_the_device_usable,
    ],
    Backend("opencl") => [
        a_command_that_ends_abnormally_fails_the_device,
        a_notification_armed_after_a_failure_does_not_hide_it,
    ],
}

const CAUSE: &[&str] = &["planted fault"];

fn a_silent_fatal_fault_reaches_every_waiter(cx: &Context) -> Outcome {
    // Load may stretch one attempt past the second that is promised, but hardly five.
    let mut times = Vec::new();
    while times.last().is_none_or(|time| *time > Duration::from_secs(1)) {
        assert!(times.len() < 5, "the waiters heard of the fault after {times:?}");
        times.push(time_to_hear_of_a_silent_fault(cx)?);
    }
    Ok(())
}

fn time_to_hear_of_a_silent_fault(cx: &Context) -> Outcome<Duration> {
    let plan = cx.plan_or_block()?;
    let (device, _, rig) = cx.rigged_with(|builder| builder.wait(plan.clone()))?;
    let (mut latches, mut tasks) = (Vec::new(), Vec::new());
    let gate = Timeline::new();
    for _ in 0..4 {
        let stream = device.stream()?;
        latches.push(Latch::hold(&stream)?);
        for number in 0..25 {
            if number == 20 {
                stream.wait_for(&gate.at(1))?;
            }
            tasks.push(Task::start(stream.record_timed()));
        }
    }
    rig.lost.set();
    let lost = Instant::now();
    // Under `block` no waiter wakes itself, so each wake comes from the fault.
    eventually("every waiter is woken", || tasks.iter().all(|task| task.wakes.get() > 0));
    tasks.into_iter().for_each(|task| fails(task.finish(), DeviceLost, CAUSE));
    let time = lost.elapsed();
    latches.into_iter().for_each(Latch::open);
    Ok(time)
}

fn work_that_completes_but_has_failed_is_an_error(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let (mut x, latch) = (block_on(device.alloc::<u8>(4))?, Latch::hold(&stream)?);
    let before = stream.record();
    eventually("the latch is in the driver", || rig.submissions.get() == 2);
    rig.fail_next_command.set();
    stream.fill(&mut x, 1)?;
    let (event, data) = (stream.record(), stream.download(&x));
    latch.open();
    fails(block_on(data), Driver, CAUSE);
    let error = event.wait().expect_err("the fill has failed");
    assert_eq!((error.call(), error.code()), (Some(rig::CALL), Some(-42)));
    Ok(before.wait()?)
}

fn a_lost_device_shows_the_first_cause_and_drops_quietly(cx: &Context) -> Outcome {
    for unwinding in [false, true] {
        let (device, stream, rig) = cx.rigged()?;
        let (kernels, idle) = (Kernels::build(&device)?, device.stream()?);
        let (host, mut x) = (block_on(device.pinned::<u32>(4))?, stream.zeros(4)?);
        let earlier = stream.record();
        earlier.wait()?;
        let (latch, data) = (Latch::hold(&stream)?, stream.download(&x));
        let last = stream.record();
        rig.lost.set();
        fails(last.wait(), DeviceLost, CAUSE);
        eventually("the whole device has failed", || idle.is_complete().is_err());
        fails(kernels.bump(&idle, &mut x), DeviceLost, CAUSE);
        fails(device.stream(), DeviceLost, CAUSE);
        fails(block_on(device.build(kernels::source())), DeviceLost, CAUSE);
        fails(block_on(device.alloc::<u8>(1)), DeviceLost, CAUSE);
        fails(block_on(device.pinned::<u8>(1)), DeviceLost, CAUSE);
        fails(block_on(device.run(|| ())), DeviceLost, CAUSE);
        fails(device.synchronize().wait(), DeviceLost, CAUSE);
        earlier.wait()?;
        let all = (device, stream, kernels, idle, host, x, data, last);
        let dropped = catch_unwind(AssertUnwindSafe(move || {
            let _all = all;
            assert!(!unwinding, "unwinding");
        }));
        assert_eq!(dropped.is_err(), unwinding);
        latch.open();
    }
    works(&cx.open()?.1);
    Ok(())
}

/// A read that only fails passes nothing on, so its own error would explain nothing here.
fn a_lost_device_or_stream_passes_on_why_it_was_lost(cx: &Context) -> Outcome {
    let (device, writer, rig) = cx.rigged()?;
    let (mut x, mut y) = (block_on(device.alloc::<u8>(1))?, block_on(device.alloc(1))?);
    let reader = device.stream()?;
    let gate = gate(&reader)?;
    reader.copy(&x, &mut y)?;
    let read = reader.record();
    // Work on the CPU shows before its record, so the feeder may still owe one to the allocations.
    block_on(device.run(|| ()))?;
    rig.refuse_next_record.set();
    gate.fail("bad request");
    fails(read.wait(), ErrorKind::Timeline, &["bad request"]);
    writer.fill(&mut x, 1)?;
    fails(writer.record().wait(), Driver, CAUSE);
    Ok(())
}

fn a_refused_launch_leaves_the_device_usable(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let kernels = Kernels::build(&device)?;
    if cx.trial.mode == crate::Mode::Inline {
        rig.refuse_next_submit.set();
        fails(kernels.nothing(&stream), Driver, CAUSE);
        assert_eq!(stream.total_ops(), 0);
        works(&stream);
    }
    // From the backlog there is no caller to tell, so the stream fails.
    let gate = gate(&stream)?;
    kernels.nothing(&stream)?;
    rig.refuse_next_submit.set();
    gate.signal(1);
    fails(stream.record().wait(), Driver, CAUSE);
    works(&device.stream()?);
    Ok(())
}

fn a_failed_allocation_queue_or_free_leaves_the_device_usable(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged_with(|builder| builder.pool_limit(0))?;
    let empty = rig.live();
    rig.refuse_next_queue.set();
    fails(device.stream(), Driver, CAUSE);
    rig.refuse_next_alloc.set();
    fails(block_on(device.pinned::<u8>(1)), Driver, CAUSE);
    rig.refuse_next_alloc.set();
    fails(block_on(device.alloc::<u8>(1)), Driver, CAUSE);
    rig.allocs_block.set();
    rig.refuse_next_alloc.set();
    fails(block_on(device.alloc::<u8>(1)), Driver, CAUSE);
    rig.panic_in_next_free.set();
    works(&stream);
    eventually("all memory is freed", || rig.live() == empty && device.memory().in_use == 0);
    works(&stream);
    Ok(())
}

fn a_command_that_ends_abnormally_fails_the_device(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.wait(WaitPlan::block()))?;
    let work = crate::opencl::Doomed::queue(&stream)?;
    let (mut event, woken) = (stream.record(), Count::default());
    assert!(poll(&mut event, &waker(woken.adder())).is_pending());
    work.fail();
    eventually("the waiter is woken", || woken.get() > 0);
    fails(block_on(event), DeviceLost, &["abnormally"]);
    eventually("the whole device has failed", || device.stream().is_err());
    Ok(())
}

/// PoCL passes success to a callback that is set on an event that has already failed.
fn a_notification_armed_after_a_failure_does_not_hide_it(cx: &Context) -> Outcome {
    let (_device, stream) = cx.open_with(|builder| builder.wait(WaitPlan::block()))?;
    let work = crate::opencl::Doomed::queue(&stream)?;
    let event = stream.record();
    work.fail();
    // This arms a notification with no query before it.
    drop(stream);
    fails(block_on(event), DeviceLost, &["abnormally"]);
    Ok(())
}
