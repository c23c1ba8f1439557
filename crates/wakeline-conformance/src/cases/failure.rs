//! A failure reaches what depends on it, and nothing else.

use wakeline::{Buffer, Error, Raw, Rect};

use super::prelude::*;

cases! {
    EachMode => [
        a_failure_ends_the_stream_from_that_point_on,
        a_failed_write_poisons_its_buffer_until_it_is_overwritten,
        a_failed_read_passes_nothing_on,
        a_failed_write_keeps_later_writes_behind_earlier_reads,
        a_dependency_that_fails_in_the_backlog_fails_its_dependents,
        a_dependency_that_fails_in_the_driver_fails_its_dependents,
        an_error_or_panic_in_foreign_work_fails_the_stream,
        a_lost_peer_ruins_no_buffer_of_this_device,
    ],
}

fn a_failure_ends_the_stream_from_that_point_on(cx: &Context) -> Outcome {
    let ((device, stream), skipped) = (cx.open()?, Count::default());
    let (gate, before) = (gate(&stream)?, stream.record_timed());
    stream.call(|| panic!("first cause"))?;
    stream.call(skipped.adder())?;
    let after = stream.record();
    gate.signal(1);
    for _ in 0..2 {
        fails(after.wait(), Panic, &["first cause"]);
        before.wait()?;
    }
    let later = stream.zeros::<u8>(1).expect_err("the stream has failed");
    assert!(
        std::error::Error::source(&later).is_some_and(|e| e.to_string().contains("first cause"))
    );
    fails(stream.is_complete(), Panic, &["first cause"]);
    works(&device.stream()?);
    assert_eq!((skipped.get(), stream.pending_ops()), (0, 0));
    Ok(())
}

fn a_failed_write_poisons_its_buffer_until_it_is_overwritten(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, good) = (Kernels::build(&device)?, stream.upload(&[7u32; 4])?);
    type Cure<'a> = &'a dyn Fn(&mut Buffer<u32>) -> wakeline::Result<()>;
    let cures: [Cure<'_>; 4] =
        [&|x| stream.write(x, &[7; 4]), &|x| stream.fill(x, 7), &|x| stream.copy(&good, x), &|x| {
            stream.copy_2d(&good, x, Rect::new(2, 2))
        }];
    for cure in cures {
        let (doomed, mut x) = (device.stream()?, stream.zeros::<u32>(4)?);
        let gate = gate(&doomed)?;
        doomed.fill(&mut x, 1)?;
        gate.fail("first cause");
        fails(doomed.record().wait(), ErrorKind::Timeline, &["first cause"]);
        fails(read(&stream, &x), Poisoned, &["first cause"]);
        fails(stream.fill(x.slice_mut(1..)?, 7), Poisoned, &["first cause"]);
        fails(kernels.bump(&stream, &mut x), Poisoned, &["first cause"]);
        cure(&mut x)?;
        assert_eq!(read(&device.stream()?, &x)?, [7; 4]);
    }
    Ok(())
}

fn a_failed_read_passes_nothing_on(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (doomed, mut weights) = (device.stream()?, stream.upload(&[1u8, 2])?);
    let gate = gate(&doomed)?;
    let request = doomed.download(&weights);
    stream.fill(weights.slice_mut(1..)?, 3)?;
    gate.fail("bad request");
    fails(block_on(request), ErrorKind::Timeline, &["bad request"]);
    assert_eq!(read(&stream, &weights)?, [1, 3]);
    assert_eq!(read(&device.stream()?, &weights)?, [1, 3]);
    Ok(())
}

fn a_failed_write_keeps_later_writes_behind_earlier_reads(cx: &Context) -> Outcome {
    let (device, reader) = cx.open()?;
    let (doomed, healer, mut x) = (device.stream()?, device.stream()?, reader.upload(&[1u8])?);
    let (held, request, failing) = (gate(&reader)?, reader.download(&x), gate(&doomed)?);
    doomed.fill(&mut x, 2)?;
    healer.fill(&mut x, 3)?;
    failing.fail("first cause");
    // Only time can show that nothing happens.
    assert!(!healer.record().wait_timeout(Duration::from_millis(50))?);
    held.signal(1);
    assert_eq!((block_on(request)?, read(&healer, &x)?), (vec![1], vec![3]));
    Ok(())
}

/// Streams that depend on `from` in each way: by an event, by a buffer, and through another.
fn dependents(from: &Stream, x: &Buffer<u8>, ran: &Count) -> Outcome<[Event; 3]> {
    let device = from.device();
    let (waits, reads, further) = (device.stream()?, device.stream()?, device.stream()?);
    waits.wait_for(&from.record())?;
    let mut y = reads.zeros(x.len())?;
    reads.copy(x, &mut y)?;
    drop(further.download(&y));
    further.call(ran.adder())?;
    Ok([further.record(), reads.record(), waits.record()])
}

fn a_dependency_that_fails_in_the_backlog_fails_its_dependents(cx: &Context) -> Outcome {
    let ((_, stream), ran) = (cx.open()?, Count::default());
    let (gate, x) = (gate(&stream)?, stream.zeros(8)?);
    let events = dependents(&stream, &x, &ran)?;
    gate.fail("first cause");
    events.into_iter().for_each(|event| fails(event.wait(), ErrorKind::Timeline, &["first cause"]));
    assert_eq!(ran.get(), 0);
    Ok(())
}

fn a_dependency_that_fails_in_the_driver_fails_its_dependents(cx: &Context) -> Outcome {
    let ((device, stream, rig), ran) = (cx.rigged()?, Count::default());
    let (mut x, latch) = (block_on(device.alloc(8))?, Latch::hold(&stream)?);
    eventually("the latch is in the driver", || rig.submissions.get() == 2);
    rig.fail_next_command.set();
    stream.fill(&mut x, 1)?;
    let failed = stream.record();
    // Behind the feeder's work so far, so that the record is in the driver.
    block_on(device.run(|| ()))?;
    let events = dependents(&stream, &x, &ran)?;
    // Metal leaves every wait to the backlog.
    if device.info().backend != "metal" {
        eventually("the driver does the waiting", || rig.native_waits.get() >= 2);
    }
    latch.open();
    for event in events.into_iter().chain([failed]) {
        fails(event.wait(), Driver, &["planted fault"]);
    }
    assert_eq!(ran.get(), 0);
    Ok(())
}

fn an_error_or_panic_in_foreign_work_fails_the_stream(cx: &Context) -> Outcome {
    let (device, healthy) = cx.open()?;
    for kind in [Other, Panic] {
        let (stream, mut x) = (device.stream()?, healthy.zeros::<u8>(1)?);
        let foreign = move |_: &Raw| match kind {
            Panic => panic!("their fault"),
            _ => Err(Error::new(kind, "their fault")),
        };
        // SAFETY: the closure queues nothing.
        unsafe { stream.enqueue((&mut x,), foreign) }?;
        fails(stream.record().wait(), kind, &["their fault"]);
        fails(read(&healthy, &x), Poisoned, &["their fault"]);
    }
    works(&healthy);
    Ok(())
}

fn a_lost_peer_ruins_no_buffer_of_this_device(cx: &Context) -> Outcome {
    // The copy passes through the host from `cpu`, and from a twin it may be the driver's.
    for peer in [Device::builder("cpu"), cx.builder()] {
        let ((good, stream), (bad, runner)) = (cx.open()?, peer.open_manual()?);
        let (theirs, mut to) = (bad.stream()?, stream.zeros::<u32>(4)?);
        let (mut from, mut weights) = (theirs.zeros(4)?, stream.upload(&[1u32; 4])?);
        let mut lent = good.stream()?.upload(&[2u32; 4])?;
        stream.copy_peer(&from, &mut to)?;
        let only_read = stream.download(&weights);
        theirs.copy_peer(&lent, &mut from)?;
        drop(runner);
        fails(block_on(only_read), DeviceLost, &["runner"]);

        let fresh = good.stream()?;
        assert_eq!((read(&fresh, &weights)?, read(&fresh, &lent)?), (vec![1; 4], vec![2; 4]));
        fails(read(&fresh, &to), Poisoned, &["runner"]);
        for buffer in [&mut to, &mut weights, &mut lent] {
            fresh.fill(&mut *buffer, 7)?;
            assert_eq!(read(&fresh, &*buffer)?, [7; 4]);
        }
        drop((to, weights, lent));
        eventually("all is released", || good.memory().in_use == 0);
    }
    Ok(())
}
