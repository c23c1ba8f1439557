//! Replays that fail, and replays of what has failed.

use wakeline::{Error, GraphForm};

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;
use crate::rig::{Fault, Plot};

cases! {
    EachMode => [
        a_replay_fails_as_one_wherever_it_fails,
        a_failing_closure_fails_the_replay,
        a_replay_heals_only_what_it_first_overwrites,
        a_refusal_within_a_drained_backlog_is_exact,
        a_refused_call_on_a_named_buffer_fails_the_stream,
    ],
    Once => [scratch_that_cannot_be_allocated_fails_only_its_stream, a_lost_device_fails_replays],
}

fn a_replay_fails_as_one_wherever_it_fails(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream: good, kernels, .. }| {
        let (mut named, x) = (good.zeros::<u32>(1)?, good.upload(&[1u32])?);
        let mut graph = device.graph();
        let (mut y, mut spare) = (graph.slot::<u32>(1), graph.scratch(1));
        graph.copy(&x, &mut named)?;
        kernels.add_in(&mut graph, 1u32, &x, &mut spare)?;
        graph.copy(&spare, &mut y)?;
        let graph = block_on(graph.build())?;
        for (fault, command) in
            [Fault::Fail, Fault::Refuse].into_iter().flat_map(|it| [0, 1, 2].map(|n| (it, n)))
        {
            let (mut earlier, mut y) = (good.zeros::<u32>(1)?, good.zeros::<u32>(1)?);
            let (stream, plot) = (device.stream()?, Plot::of_newest_stream());
            plot.plant(3 + command, fault);
            let held = gate(&stream)?;
            replay(&stream, &graph, (&mut earlier,))?;
            let before = stream.record();
            replay(&stream, &graph, (&mut y,))?;
            held.signal(1);
            fails(stream.record().wait(), Driver, &["planted"]);
            before.wait()?;
            assert_eq!(stream.pending_ops(), 0, "{fault:?} at {command}");

            // Even what a command before the fault wrote is poisoned. What it only read is not.
            fails(read(good, &named), Poisoned, &["planted"]);
            fails(read(good, &y), Poisoned, &["planted"]);
            assert_eq!([read(good, &earlier)?, read(good, &x)?], [[2], [1]]);
            // Nor does the failure reach another stream through the scratch.
            replay(good, &graph, (&mut y,))?;
            assert_eq!([read(good, &y)?, read(good, &named)?], [[2], [1]]);
        }
        Ok(())
    })
}

fn a_failing_closure_fails_the_replay(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream: good, kernels, .. }| {
        let mut graph = device.graph();
        let (mode, mut y) = (graph.param::<u32>(), graph.slot::<u32>(1));
        kernels.bump_in(&mut graph, &mut y)?;
        let foreign = |raw: &wakeline::Raw| match raw.scalar::<u32>(0)? {
            0 => Ok(()),
            1 => Err(Error::new(Other, "the library failed")),
            _ => std::panic::resume_unwind(Box::new("the library panicked")),
        };
        // SAFETY: the closure queues nothing.
        unsafe { graph.enqueue((mode,), foreign) }?;
        kernels.bump_in(&mut graph, &mut y)?;
        let graph = block_on(graph.build())?;
        for (mode, kind) in [(1u32, Other), (2, Panic)] {
            let (stream, mut y) = (device.stream()?, good.zeros::<u32>(1)?);
            replay(&stream, &graph, (mode, &mut y))?;
            fails(stream.record().wait(), kind, &["the library"]);
            fails(read(good, &y), Poisoned, &["the library"]);
        }
        let mut y = good.zeros::<u32>(1)?;
        replay(good, &graph, (0u32, &mut y))?;
        assert_eq!(read(good, &y)?, [2]);
        Ok(())
    })
}

fn a_replay_heals_only_what_it_first_overwrites(cx: &Context) -> Outcome {
    let Bench { device, stream, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let poisoned = |len| -> Outcome<_> {
        let (doomed, mut buffer) = (device.stream()?, stream.zeros::<u32>(len)?);
        let held = gate(&doomed)?;
        kernels.bump(&doomed, &mut buffer)?;
        held.fail("planted");
        fails(doomed.record().wait(), ErrorKind::Timeline, &["planted"]);
        Ok(buffer)
    };
    let graph_that = |steps: &[&str]| {
        let mut graph = device.graph();
        let (mut y, mut spare) = (graph.slot::<u32>(64), graph.scratch::<u32>(64));
        steps.iter().try_for_each(|step| match *step {
            "fills" => graph.fill(&mut y, 4),
            "fills a part" => graph.fill(y.slice_mut(1..)?, 4),
            "reads" => graph.copy(&y, &mut spare),
            _ => kernels.bump_in(&mut graph, &mut y),
        })?;
        block_on(graph.build())
    };
    let (mut y, mut longer) = (poisoned(64)?, poisoned(128)?);
    for steps in [&["bumps", "fills"][..], &["reads", "fills"], &["fills a part"], &["reads"]] {
        fails(replay(stream, &graph_that(steps)?, (&mut y,)), Poisoned, &["planted"]);
    }
    let healing = graph_that(&["fills", "reads", "bumps"])?;
    fails(replay(stream, &healing, (longer.slice_mut(..64)?,)), Poisoned, &["planted"]);
    // A slot that it never uses is nothing to a replay.
    replay(stream, &graph_that(&[])?, (&mut y,))?;
    replay(stream, &healing, (&mut y,))?;
    assert_eq!(read(&device.stream()?, &y)?, [5; 64]);
    Ok(())
}

fn a_refusal_within_a_drained_backlog_is_exact(cx: &Context) -> Outcome {
    let Bench { device, stream: good, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let mut ys: Vec<_> = (0..5).map(|_| good.zeros::<u32>(1)).collect::<Result<_, _>>()?;
    good.record().wait()?;
    let (stream, plot) = (device.stream()?, Plot::of_newest_stream());
    plot.plant(3, Fault::Refuse);
    let (held, mut events) = (gate(&stream)?, Vec::new());
    for y in &mut ys {
        kernels.bump(&stream, y)?;
        events.push(stream.record());
    }
    held.signal(1);
    let outcomes =
        events.iter().zip(&ys).map(|(event, y)| (event.wait().is_ok(), read(good, y).ok()));
    assert!(outcomes.eq((0..5).map(|at| (at < 3, (at < 3).then(|| vec![1])))));
    drop(ys);
    eventually("all is released", || device.memory().in_use == 0);
    Ok(())
}

/// Another thread's replay may already depend on the call, so it cannot be taken back.
fn a_refused_call_on_a_named_buffer_fails_the_stream(cx: &Context) -> Outcome {
    let Bench { device, stream: good, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let (mut named, mut graph) = (good.zeros::<u32>(1)?, device.graph());
    kernels.bump_in(&mut graph, &mut named)?;
    let graph = block_on(graph.build())?;
    good.record().wait()?;
    let (stream, plot) = (device.stream()?, Plot::of_newest_stream());
    plot.plant(0, Fault::Refuse);
    kernels.bump(&stream, &mut named)?;
    fails(stream.record().wait(), Driver, &["planted"]);
    fails(replay(good, &graph, ()), Poisoned, &["planted"]);
    Ok(())
}

fn scratch_that_cannot_be_allocated_fails_only_its_stream(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream: good, rig, .. }| {
        let (graph, x, mut y) =
            (bench.twice_plus_one(1)?, good.zeros::<u32>(1)?, good.zeros::<u32>(1)?);
        let stream = device.stream()?;
        good.record().wait()?;
        rig.allocs_block.set();
        rig.refuse_next_alloc.set();
        replay(&stream, &graph, (1u32, &x, &mut y))?;
        fails(stream.record().wait(), Driver, &["planted"]);
        good.fill(&mut y, 0)?;
        replay(good, &graph, (1u32, &x, &mut y))?;
        assert_eq!(read(good, &y)?, [3]);
        Ok(())
    })
}

fn a_lost_device_fails_replays(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream, rig, .. }| {
        let (graph, x, mut y) =
            (bench.twice_plus_one(1)?, stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
        let (mut unbuilt, _held) = (device.graph(), gate(stream)?);
        replay(stream, &graph, (1u32, &x, &mut y))?;
        rig.lost.set();
        fails(stream.record().wait(), DeviceLost, &["planted"]);
        fails(replay(stream, &graph, (1u32, &x, &mut y)), DeviceLost, &["planted"]);
        eventually("the device has failed", || device.check().is_err());
        fails(unbuilt.fill(&mut y, 1), DeviceLost, &["planted"]);
        fails(block_on(unbuilt.build()), DeviceLost, &["planted"]);
        Ok(())
    })
}
