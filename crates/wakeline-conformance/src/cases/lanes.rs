//! A pipeline goes on with the lanes that can be made, and weighs and watches the items on them.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::Mutex;

use futures::stream::{self, StreamExt, TryStreamExt};
use wakeline::{Error, Lane, Pipeline, Result};

use super::prelude::*;

cases! {
    EachMode => [items_run_on_the_lanes_and_devices_that_have_memory],
    Once => [
        a_lane_that_cannot_be_made_costs_no_item,
        a_lane_whose_memory_fails_later_costs_no_item,
        a_lanes_state_may_wait_for_its_first_item,
        a_lane_is_tried_again_for_a_consumer_that_holds_the_rest,
        items_fail_only_while_no_lane_can_be_made,
        weighed_items_keep_within_the_bytes,
        work_that_ended_while_the_consumer_was_away_is_seen_at_once,
    ],
}

type Reasons = Arc<Mutex<Vec<Error>>>;

fn noting<S>(pipeline: Pipeline<S>) -> (Pipeline<S>, Reasons) {
    let ours = Reasons::default();
    let noted = ours.clone();
    (pipeline.on_lane_failure(move |error| noted.lock().unwrap().push(error.clone())), ours)
}

/// The id of the lane that each of `items` ran on.
fn run<S>(pipeline: &Pipeline<S>, items: usize) -> Vec<Result<usize>> {
    let results = pipeline.map(stream::iter(0..items), |lane: Lane<S>, n| async move {
        assert_eq!(lane.stream().download(&lane.stream().upload(&[n])?).await?, [n]);
        Ok(lane.id())
    });
    block_on(results.collect())
}

fn items_run_on_the_lanes_and_devices_that_have_memory(cx: &Context) -> Outcome {
    let open = |kib: usize| cx.open_with(|builder| builder.memory_limit(kib << 10));
    let (good, full) = (open(600)?.0, open(100)?.0);
    for pipeline in [Pipeline::new(&good), Pipeline::across([&full, &good]).lanes(3)] {
        let (pipeline, reasons) =
            noting(pipeline.state(|lane| async move { lane.stream().zeros::<u8>(256 << 10) }));
        run(&pipeline, 100).into_iter().try_for_each(|result| result.map(drop))?;
        let reason = reasons.lock().unwrap().pop().expect("a lane was given up");
        fails::<()>(Err(reason), OutOfMemory, &["lane", &good.info().to_string()]);
        eventually("all is released", || good.memory().in_use == 0);
    }
    Ok(())
}

fn a_lane_that_cannot_be_made_costs_no_item(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    for bad in 0..3 {
        let pipeline = Pipeline::new(&device).lanes(3).state(move |lane| async move {
            if lane.id() == bad { Err(Error::new(Other, "no codec")) } else { Ok(()) }
        });
        let (pipeline, reasons) = noting(pipeline);
        let ids = run(&pipeline, 600).into_iter().collect::<Result<Vec<_>>>()?;
        assert!(ids.iter().all(|id| *id != bad && *id < 3));
        let reasons = reasons.lock().unwrap();
        assert!(reasons.len() <= 3, "it is tried again only now and then: {reasons:?}");
        assert!(bad > 0 || !reasons.is_empty());
    }
    Ok(())
}

fn a_lane_whose_memory_fails_later_costs_no_item(cx: &Context) -> Outcome {
    let (device, _, rig) = cx.rigged()?;
    rig.allocs_block.set();
    rig.refuse_next_alloc.set();
    rig.allocs.shut();
    let pipeline = Pipeline::new(&device).lanes(2);
    let (pipeline, reasons) =
        noting(pipeline.state(|lane| async move { lane.stream().zeros::<u8>(1) }));
    let mut results = pipeline.map(stream::iter(0..20), |lane, _| async move {
        lane.stream().download(lane.state()).await.map(|_| lane.id())
    });
    assert!(poll(&mut results.next(), Waker::noop()).is_pending());
    rig.allocs.open();
    assert_eq!(block_on(results.try_collect::<Vec<_>>())?, [1; 20]);
    fails::<()>(Err(reasons.lock().unwrap().remove(0)), Driver, &["lane 0", "planted"]);
    Ok(())
}

fn a_lanes_state_may_wait_for_its_first_item(cx: &Context) -> Outcome {
    let ((device, _), begun) = (cx.open()?, &Timeline::new());
    let first = begun.at(1);
    let pipeline = Pipeline::new(&device).state(move |lane| {
        std::future::ready(
            lane.stream().wait_for(&first).and_then(|()| lane.stream().zeros::<u8>(1)),
        )
    });
    let results = pipeline.map(stream::iter(0..5), |lane, _| async move {
        begun.signal(1);
        lane.stream().download(lane.state()).await
    });
    assert_eq!(block_on(results.try_concat())?, [0; 5]);
    Ok(())
}

fn a_lane_is_tried_again_for_a_consumer_that_holds_the_rest(cx: &Context) -> Outcome {
    let ((device, _), tries) = (cx.open()?, Count::default());
    let pipeline = Pipeline::new(&device).lanes(2).state(move |_| {
        tries.add();
        let is_busy = (2..=4).contains(&tries.get());
        std::future::ready(if is_busy { Err(Error::new(Other, "busy")) } else { Ok(()) })
    });
    let mut results = pipeline.map(stream::iter(0..9), |lane, _| async { Ok::<_, Error>(lane) });
    let mut last = block_on(results.try_next())?.expect("a first result");
    for _ in 1..9 {
        let next = block_on(results.try_next())?.expect("a result");
        assert_ne!(std::mem::replace(&mut last, next).id(), last.id());
    }
    Ok(())
}

fn items_fail_only_while_no_lane_can_be_made(cx: &Context) -> Outcome {
    let ((device, _), tries) = (cx.open()?, Count::default());
    let counted = tries.clone();
    let pipeline = Pipeline::new(&device).lanes(usize::MAX).state(move |_| {
        counted.add();
        std::future::ready(if counted.get() > 20 { Ok(()) } else { Err(Error::new(Other, "busy")) })
    });
    let results = run(&pipeline, 40);
    let failed = results.iter().take_while(|result| result.is_err()).count();
    assert!(
        (1..=20).contains(&failed) && results[failed..].iter().all(Result::is_ok),
        "{results:?}"
    );
    results.into_iter().take(failed).for_each(|item| fails(item, Other, &["not be made", "busy"]));
    Ok(())
}

fn weighed_items_keep_within_the_bytes(cx: &Context) -> Outcome {
    const BOUND: usize = 64 << 10;
    let (device, _) = cx.open()?;
    let sizes = [vec![16; 180], vec![BOUND / 4; 20], vec![2 * BOUND; 2], vec![16; 20]].concat();
    let (held, peak) = (&Cell::new(0), &Cell::new(0));
    let pipeline = Pipeline::new(&device).depth_bytes(BOUND);
    let weigh = |bytes: &usize| 2 * *bytes;
    let results = pipeline.map_weighed(stream::iter(sizes.clone()), weigh, |lane, bytes| {
        let others = held.replace(held.get() + 2 * bytes);
        assert!(held.get() <= BOUND || others == 0, "{bytes} twice over, beside {others}");
        peak.set(peak.get().max(others));
        async move {
            // As if it read its input, before the stream can know its size.
            for _ in 0..4 {
                smol::future::yield_now().await;
            }
            lane.stream().download(&lane.stream().upload(&vec![0u8; bytes])?).await?;
            held.set(held.get() - 2 * bytes);
            Ok::<_, Error>(bytes)
        }
    });
    assert_eq!(block_on(results.try_collect::<Vec<_>>())?, sizes);
    assert!(peak.get() >= BOUND / 2, "large items never ran side by side");

    let weigh = |n: &u32| if *n == 1 { panic!("in the scales") } else { usize::MAX };
    let results = pipeline.map_weighed(stream::iter(0..3), weigh, |_, n| async move { Ok(n) });
    let results: Vec<Result<u32>> = block_on(results.collect());
    assert_eq!(Vec::from_iter(results.iter().flatten()), [&0, &2]);
    fails(results[1].clone(), Panic, &["in the scales"]);
    Ok(())
}

/// Or else a timeout around the wait, whose timer woke the item, would fire.
fn work_that_ended_while_the_consumer_was_away_is_seen_at_once(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    // Asking whether the work has ended would spoil the case, so it is given ever more time.
    for away in (0..9).map(|doublings| Duration::from_millis(10 << doublings)) {
        let (left, polls) = (&RefCell::new(None), &Count::default());
        let results = Pipeline::new(&device).lanes(2);
        let mut results = results.map(stream::iter(0..2), |lane, n| async move {
            if n == 0 {
                return Ok(());
            }
            let mut latch = Some(Latch::hold(lane.stream()).expect("a latch"));
            let mut event = lane.stream().record();
            poll_fn(|task| {
                polls.add();
                if let Some(latch) = latch.take() {
                    left.replace(Some((latch, task.waker().clone())));
                }
                poll(&mut event, task.waker())
            })
            .await
        });
        block_on(results.try_next())?;
        let (latch, timer) = left.take().expect("the second item has begun");
        latch.open();
        thread::sleep(away);
        let before = polls.get();
        timer.wake();
        block_on(results.try_next())?;
        if polls.get() == before + 1 {
            return Ok(());
        }
    }
    panic!("a poll never saw that the work had ended")
}
