//! Streams order themselves on shared buffers, and otherwise leave each other alone.

use super::prelude::*;
use crate::kernels;

cases! {
    EachMode => [
        a_read_waits_for_the_last_write,
        a_write_waits_for_earlier_reads,
        a_use_never_waits_for_a_later_hold,
        a_buffer_passes_round_many_streams,
        an_event_holds_a_stream_of_another_device,
        a_dependency_is_flushed_though_nobody_awaits_it,
        a_held_stream_or_slow_build_holds_up_no_other,
    ],
    Once => [a_compiler_at_work_holds_up_no_launch, use_on_one_stream_waits_for_nothing],
}

fn a_read_waits_for_the_last_write(cx: &Context) -> Outcome {
    let (device, a) = cx.open()?;
    let (b, mut x) = (device.stream()?, a.zeros::<u32>(64)?);
    let latch = Latch::hold(&a)?;
    a.fill(&mut x, 1)?;
    let in_driver = b.download(&x);
    let gate = gate(&a)?;
    a.fill(&mut x, 2)?;
    let in_backlog = b.download(&x);
    assert!(!b.record().wait_timeout(Duration::from_millis(10))?);
    latch.open();
    assert_eq!(block_on(in_driver)?, [1; 64]);
    assert!(!b.record().wait_timeout(Duration::from_millis(10))?);
    gate.signal(1);
    assert_eq!(block_on(in_backlog)?, [2; 64]);
    Ok(())
}

fn a_write_waits_for_earlier_reads(cx: &Context) -> Outcome {
    let (device, writer) = cx.open()?;
    let (a, b, mut x) = (device.stream()?, device.stream()?, writer.upload(&[1u32; 64])?);
    let (latch, gate) = (Latch::hold_alone(&a)?, gate(&b)?);
    let reads = [a.download(&x), b.download(&x)];
    assert_eq!(read(&writer, &x)?, [1; 64], "reads do not wait for reads");
    writer.fill(&mut x, 2)?;
    gate.signal(1);
    b.record().wait()?;
    assert!(!writer.record().wait_timeout(Duration::from_millis(10))?);
    latch.open();
    for old in reads {
        assert_eq!(block_on(old)?, [1; 64]);
    }
    assert_eq!(read(&a, &x)?, [2; 64]);
    Ok(())
}

fn a_use_never_waits_for_a_later_hold(cx: &Context) -> Outcome {
    let (device, a) = cx.open()?;
    let (first, x) = (gate(&a)?, a.upload(&[4u32; 8])?);
    let second = gate(&a)?;
    let data = device.stream()?.download(&x);
    first.signal(1);
    assert_eq!(block_on(data)?, [4; 8]);
    assert!(!a.is_complete()?);
    second.signal(1);
    Ok(())
}

fn a_buffer_passes_round_many_streams(cx: &Context) -> Outcome {
    let (device, first) = cx.open()?;
    let (kernels, mut x) = (Kernels::build(&device)?, first.zeros(8)?);
    let (streams, gate) = ([device.stream()?, device.stream()?, first], Timeline::new());
    streams[0].wait_for(&gate.at(1))?;
    for (round, stream) in streams.iter().cycle().take(200).enumerate() {
        kernels.bump(stream, &mut x)?;
        gate.signal(round as u64 / 100);
    }
    assert_eq!(read(&streams[0], &x)?, [200; 8]);
    Ok(())
}

fn an_event_holds_a_stream_of_another_device(cx: &Context) -> Outcome {
    let ((_, a), b, ran) = (cx.open()?, Device::open("cpu")?.stream()?, Count::default());
    let latch = Latch::hold(&a)?;
    b.wait_for(&a.record())?;
    b.call(ran.adder())?;
    a.wait_for(&b.record())?;
    assert!(!a.record().wait_timeout(Duration::from_millis(10))?);
    assert_eq!(ran.get(), 0);
    latch.open();
    a.record().wait()?;
    assert_eq!(ran.get(), 1);
    Ok(())
}

fn a_dependency_is_flushed_though_nobody_awaits_it(cx: &Context) -> Outcome {
    let (device, a, rig) = cx.rigged()?;
    rig.holds_until_flush.set();
    let (b, latch, mut x) = (device.stream()?, Latch::hold(&a)?, a.zeros::<u32>(4)?);
    a.fill(&mut x, 3)?;
    let data = b.download(&x);
    latch.open();
    assert_eq!(block_on(data)?, [3; 4]);
    a.fill(&mut x, 4)?;
    b.wait_for(&a.record())?;
    Ok(b.record().wait()?)
}

fn hundred_jobs(kernels: &Kernels, stream: &Stream) -> Outcome {
    for job in 0..100 {
        let mut x = stream.upload(&[job])?;
        kernels.bump(stream, &mut x)?;
        assert_eq!(read(stream, &x)?, [job + 1]);
    }
    Ok(())
}

fn a_compiler_at_work_holds_up_no_launch(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let kernels = Kernels::build(&device)?;
    // A driver may finish compiling a kernel at its first launch, and so behind any build.
    hundred_jobs(&kernels, &stream)?;
    let began = Instant::now();
    hundred_jobs(&kernels, &stream)?;
    let (alone, mut longest) = (began.elapsed(), Duration::ZERO);
    // SwiftShader is slow enough with the first, and would take many seconds over the second.
    for (earlier, statements) in (1..).zip([250, 1000, 4000, 16_000]) {
        // No cache of the driver's has seen this source.
        let salt = std::process::id();
        let body: String =
            (0..statements).map(|n| format!("x[{}] += x[x[0]] ^ {salt};", n % 61)).collect();
        let (began, build) = (Instant::now(), device.build(super::nesting::with_body(&body)));
        eventually("the compiler has the source", || rig.builds_begun.get() > earlier);
        hundred_jobs(&kernels, &stream)?;
        let overtaken = rig.builds_ended.get() == earlier;
        let jobs_and_build = block_on(build).map(|_| began.elapsed())?;
        if overtaken {
            return Ok(());
        }
        longest = jobs_and_build;
    }
    let is_quick = longest < (alone * 10).max(Duration::from_secs(2));
    assert!(is_quick, "jobs of {alone:?} waited for a build, and took {longest:?}");
    skip("this device builds too quickly for a hundred jobs to overtake it")
}

fn a_held_stream_or_slow_build_holds_up_no_other(cx: &Context) -> Outcome {
    let (device, free, rig) = cx.rigged()?;
    let kernels = Kernels::build(&device)?;
    let (a, b, c, door) = (device.stream()?, device.stream()?, device.stream()?, Door::closed());
    let (gate, latch, held) = (gate(&a)?, Latch::hold_alone(&b)?, door.clone());
    c.call(move || held.pass())?;
    rig.builds.shut();
    let build = device.build(kernels::source());
    rig.builds.await_waiters(1);
    door.await_waiters(1);
    hundred_jobs(&kernels, &free)?;
    assert!(!a.is_complete()? && !b.is_complete()? && !c.is_complete()?);
    gate.signal(1);
    latch.open();
    door.open();
    rig.builds.open();
    block_on(build)?;
    Ok(device.synchronize().wait()?)
}

fn use_on_one_stream_waits_for_nothing(cx: &Context) -> Outcome {
    let (_, stream, rig) = cx.rigged()?;
    let (mut x, mut y) = (stream.zeros::<u8>(8)?, stream.zeros::<u8>(8)?);
    stream.record().wait()?;
    let (before, latch) = (rig.submissions.get(), Latch::hold(&stream)?);
    for _ in 0..10 {
        stream.copy(&x, &mut y)?;
        stream.copy(&y, &mut x)?;
    }
    // The feeder, which saw to the allocations, may still have the turn.
    eventually("the driver has them all", || rig.submissions.get() - before == 21);
    assert_eq!(rig.native_waits.get(), 0);
    latch.open();
    Ok(stream.record().wait()?)
}
