//! Cancelling a stream, and limiting how much of it the driver has.

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;

cases! {
    EachMode => [
        a_cancel_skips_all_but_what_the_driver_has,
        a_replay_is_one_operation_of_the_run_ahead,
        only_streams_that_need_the_skipped_work_fail,
        skipped_memory_comes_back_while_another_stream_is_stuck,
        a_skipped_write_keeps_its_place_among_the_writes_of_a_buffer,
        a_call_that_has_begun_ends_well,
        a_cancel_hides_no_earlier_fault,
    ],
    Once => [
        a_limited_stream_runs_to_its_end_with_nobody_waiting,
        a_cancel_at_any_moment_leaves_a_good_prefix,
    ],
}

fn a_cancel_skips_all_but_what_the_driver_has(cx: &Context) -> Outcome {
    let (device, reader, rig) = cx.rigged()?;
    for most in [0usize, 1, 2, 5] {
        let (stream, len) = (device.stream()?, 20);
        let mut buffers =
            (0..len).map(|_| block_on(device.alloc::<u32>(1))).collect::<Result<Vec<_>, _>>()?;
        stream.run_ahead(most);
        // The latch is the first of the operations that the driver has.
        let (start, given) = (rig.submissions.get(), most.saturating_sub(1));
        let (latch, mut events) = (Latch::hold(&stream)?, Vec::new());
        for buffer in &mut buffers {
            stream.fill(buffer, 1)?;
            events.push(stream.record());
        }
        eventually("the driver has its share", || rig.submissions.get() - start > given);
        // In the other modes the feeder may have yet to note the last of them.
        block_on(device.run(|| ()))?;
        stream.cancel();
        stream.cancel();
        let (skipped, refused) = (events[given].wait(), stream.zeros::<u8>(1));
        latch.open();
        fails(skipped, Cancelled, &["cancelled"]);
        fails(refused, Cancelled, &["cancelled"]);
        for (at, (event, buffer)) in events.iter().zip(&buffers).enumerate() {
            if at < given {
                event.wait()?;
                assert_eq!(read(&reader, buffer)?, [1]);
            } else {
                fails(event.wait(), Cancelled, &[]);
                fails(read(&reader, buffer), Poisoned, &["cancelled"]);
            }
        }
        reader.fill(&mut buffers[len - 1], 2)?;
        reader.record().wait()?;
        assert_eq!(rig.submissions.get() - start, 1 + 2 * given + 1, "with {most} ahead");
    }
    Ok(block_on(device.close())?)
}

fn a_replay_is_one_operation_of_the_run_ahead(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream: reader, .. }| {
        let graph = bench.twice_plus_one(1)?;
        // The feeder may still be busy with the first replay, and then the cancel comes before it has
        // handed over all that it may.
        for _ in 0..50 {
            let stream = device.stream()?;
            let x = stream.upload(&[1u32])?;
            let mut ys = (0..6).map(|_| stream.zeros::<u32>(1)).collect::<Result<Vec<_>, _>>()?;
            replay(&stream, &graph, (0u32, &x, &mut ys[0]))?;
            stream.record().wait()?;
            stream.run_ahead(4);
            let latch = Latch::hold(&stream)?;
            let queued = ys.iter_mut().try_for_each(|y| replay(&stream, &graph, (2u32, &x, y)));
            block_on(device.run(|| ()))?;
            stream.cancel();
            latch.open();
            queued?;
            let results = Vec::from_iter(ys.iter().map(|y| read(reader, y).ok()));
            let ran = results.iter().flatten().count().min(3);
            assert_eq!(results, [vec![Some(vec![6]); ran], vec![None; 6 - ran]].concat());
            if ran == 3 {
                return Ok(());
            }
        }
        panic!("the driver never had three replays")
    })
}

fn only_streams_that_need_the_skipped_work_fail(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (needs, overwrites, shares) = (device.stream()?, device.stream()?, device.stream()?);
    let (mut weights, mut a, mut b) = (stream.upload(&[1u32])?, stream.zeros(1)?, stream.zeros(1)?);
    stream.record().wait()?;
    let _held = gate(&stream)?;
    stream.copy(&weights, &mut a)?;
    stream.copy(&weights, &mut b)?;
    let needed = needs.download(&a);
    overwrites.fill(&mut b, 2)?;
    shares.fill(weights.slice_mut(..)?, 3)?;
    stream.cancel();
    fails(block_on(needed), Cancelled, &["waited for", "cancelled"]);
    assert_eq!([read(&overwrites, &b)?, read(&shares, &weights)?], [[2], [3]]);
    Ok(block_on(device.close())?)
}

fn skipped_memory_comes_back_while_another_stream_is_stuck(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream: stuck, .. }| {
        let (graph, mut shared) = (bench.twice_plus_one(64)?, stuck.zeros::<u32>(64)?);
        let mut weights = block_on(device.alloc::<u32>(64))?;
        for writes in [false, true] {
            let (stream, held, dropped) = (device.stream()?, gate(stuck)?, Count::default());
            stuck.fill(&mut shared, 1)?;
            let before = device.memory().in_use;
            // A skipped write has to wait for the earlier one all the same, and a skipped read need not.
            match writes {
                true => bench.kernels.bump(&stream, &mut shared)?,
                false => stream.copy(&shared, &mut stream.zeros(64)?)?,
            }
            let mut y = stream.upload(&[0u32; 64])?;
            replay(&stream, &graph, (0u32, &weights, &mut y))?;
            let owned = OnDrop(dropped.adder());
            stream.call(move || panic!("{:p} was called", &owned))?;
            drop(y);
            stream.cancel();
            eventually("only the stream's scratch is left", || {
                let memory = device.memory();
                (memory.in_use - before, memory.staging_in_use, dropped.get()) == (256, 0, 1)
            });
            let next = device.stream()?;
            next.fill(&mut weights, 1)?;
            assert!(writes || next.record().wait_timeout(PATIENCE)?);
            held.signal(1);
            next.record().wait()?;
            drop(stream);
            eventually("the scratch is back", || device.memory().in_use == before);
        }
        Ok(())
    })
}

fn a_skipped_write_keeps_its_place_among_the_writes_of_a_buffer(cx: &Context) -> Outcome {
    let (device, first) = cx.open()?;
    let (skipped, last, mut x) = (device.stream()?, device.stream()?, first.zeros::<u32>(2)?);
    let held = gate(&first)?;
    first.fill(&mut x, 1)?;
    skipped.fill(x.slice_mut(..1)?, 2)?;
    skipped.cancel();
    last.fill(&mut x, 3)?;
    assert!(!last.record().wait_timeout(Duration::from_millis(50))?, "it passed the first write");
    held.signal(1);
    first.record().wait()?;
    assert_eq!(read(&last, &x)?, [3, 3]);
    Ok(())
}

fn a_call_that_has_begun_ends_well(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let (door, later) = (Door::closed(), Count::default());
    let (inside, count) = (door.clone(), later.adder());
    stream.call(move || inside.pass())?;
    let called = stream.record();
    stream.call(count)?;
    door.await_waiters(1);
    stream.cancel();
    fails(stream.record().wait(), Cancelled, &[]);
    assert!(!called.is_complete()?);
    door.open();
    called.wait()?;
    block_on(stream.device().clone().close())?;
    assert_eq!(later.get(), 0);
    Ok(())
}

fn a_cancel_hides_no_earlier_fault(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let (mut x, latch) = (block_on(device.alloc::<u32>(1))?, Latch::hold(&stream)?);
    block_on(device.run(|| ()))?;
    rig.fail_next_command.set();
    stream.fill(&mut x, 1)?;
    let filled = stream.record();
    block_on(device.run(|| ()))?;
    stream.cancel();
    latch.open();
    fails(filled.wait(), Driver, &["planted"]);
    fails(block_on(device.close()), Driver, &["planted"]);
    Ok(())
}

fn a_limited_stream_runs_to_its_end_with_nobody_waiting(cx: &Context) -> Outcome {
    for most in [1, 2, 7] {
        let (device, stream, rig) = cx.rigged()?;
        let (kernels, mut x) = (Kernels::build(&device)?, block_on(device.alloc::<u32>(1))?);
        stream.run_ahead(most);
        let (start, held) = (rig.submissions.get(), gate(&stream)?);
        (0..200).try_for_each(|_| kernels.bump(&stream, &mut x))?;
        held.signal(1);
        eventually("all is submitted", || rig.submissions.get() - start == 200);
        assert_eq!(read(&stream, &x)?, [200]);
        assert!(rig.deepest.load(SeqCst) <= most, "{:?} of {most}", rig.deepest);
        // Some drivers tell their progress only at records, and would run dry between them.
        assert!(rig.records.get() >= 200 / most.div_ceil(2), "{} records", rig.records.get());
    }
    Ok(())
}

fn a_cancel_at_any_moment_leaves_a_good_prefix(cx: &Context) -> Outcome {
    let (device, reader) = cx.open()?;
    for round in 0..crate::scaled(100) {
        let stream = device.stream()?;
        stream.run_ahead(1 + round % 4);
        let mut steps = Vec::new();
        thread::scope(|scope| {
            for step in 0..40 {
                let Ok(buffer) = stream.upload(&[step]) else { break };
                steps.push((stream.record(), buffer));
                if step == round % 40 {
                    scope.spawn(|| stream.cancel());
                }
            }
        });
        let good = steps.iter().take_while(|(event, _)| event.wait().is_ok()).count();
        for (step, (event, buffer)) in steps.iter().enumerate() {
            match read(&reader, buffer) {
                // An event that was recorded after the cancel fails, though its work may have run.
                Ok(data) => assert!(data == [step] && step <= good, "step {step} of {good}"),
                Err(_) => fails(event.wait(), Cancelled, &[]),
            }
        }
    }
    eventually("no memory is in use", || device.memory().in_use == 0);
    Ok(())
}
