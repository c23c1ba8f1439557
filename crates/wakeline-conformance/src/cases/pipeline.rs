//! A pipeline keeps order, stays within its bounds, and outlives the failure of a lane or a device.

use std::sync::Mutex;
use std::task::Poll;

use futures::stream::{self, StreamExt, TryStreamExt};
use wakeline::{Error, Lane, Pipeline, Result};

use super::prelude::*;

cases! {
    EachMode => [
        results_come_in_input_order_or_as_they_finish,
        an_error_or_a_panic_is_one_item_and_the_rest_go_on,
        a_lane_whose_stream_fails_is_replaced,
        dropping_the_results_frees_everything,
        items_may_queue_behind_each_other_on_one_lane,
        small_items_may_block_on_their_own_work,
    ],
    Once => [
        small_items_reach_the_driver_as_lists,
        an_endless_source_stops_for_a_stalled_consumer,
        a_slow_item_lets_only_so_many_items_and_bytes_past,
        memory_is_level_over_many_items,
        a_free_device_takes_the_work_of_a_held_one,
        a_lost_device_gets_no_more_items,
        one_pipeline_spans_every_device,
    ],
}

/// Sends `value` through the device, which adds one.
async fn bump<S>(kernels: &Kernels, lane: &Lane<S>, value: u32) -> Result<u32> {
    let mut x = lane.stream().upload(&[value])?;
    kernels.bump(lane.stream(), &mut x)?;
    Ok(lane.stream().download(&x).await?[0])
}

/// Polls `results`, which must give nothing, until `enough`, and then some more.
fn drive_until(results: &mut (impl futures::Stream + Unpin), enough: impl Fn() -> bool) {
    let mut pending = || assert!(poll(&mut results.next(), Waker::noop()).is_pending());
    eventually("the pipeline has run ahead", || {
        (0..64).for_each(|_| pending());
        enough()
    });
    (0..256).for_each(|_| pending());
}

fn results_come_in_input_order_or_as_they_finish(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let kernels = &Kernels::build(&device)?;
    for ordered in [true, false] {
        let (first, finished) = (&Timeline::new(), &Count::default());
        let pipeline = Pipeline::new(&device).lanes(3);
        let pipeline = if ordered { pipeline } else { pipeline.unordered() };
        let results = pipeline.map(stream::iter(0..40), |lane, n| async move {
            assert!(lane.id() < 3);
            if n == 0 {
                lane.stream().wait_for(&first.at(1))?;
            }
            let value = bump(kernels, &lane, n).await?;
            finished.add();
            first.signal((finished.get() == 39).into());
            Ok::<_, Error>(value)
        });
        let mut values: Vec<u32> = block_on(results.try_collect())?;
        if !ordered {
            assert_eq!(values.last(), Some(&1));
            values.sort();
        }
        assert_eq!(values, Vec::from_iter(1..=40));
    }
    Ok(())
}

fn an_error_or_a_panic_is_one_item_and_the_rest_go_on(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let kernels = &Kernels::build(&device)?;
    let inputs = stream::iter(0..).inspect(|n| assert!(*n < 8, "no more input"));
    let results = Pipeline::new(&device).lanes(2).map(inputs, |lane, n| {
        assert!(n != 1, "in the closure");
        async move {
            let value = bump(kernels, &lane, n).await?;
            assert!(n != 3, "in the future");
            if n == 5 { Err(Error::new(Other, "a bad item")) } else { Ok(value) }
        }
    });
    let results: Vec<_> = block_on(results.collect());
    assert_eq!(Vec::from_iter(results.iter().flatten().copied()), [1, 3, 5, 7, 8]);
    fails(results[1].clone(), Panic, &["in the closure"]);
    fails(results[3].clone(), Panic, &["in the future"]);
    fails(results[5].clone(), Other, &["a bad item"]);
    fails(results[8].clone(), Panic, &["no more input"]);
    assert_eq!(results.len(), 9);
    Ok(())
}

fn a_lane_whose_stream_fails_is_replaced(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (kernels, made) = (&Kernels::build(&device)?, Count::default());
    let count = made.adder();
    let pipeline = Pipeline::new(&device).lanes(1).state(move |lane| {
        count();
        async move { lane.stream().zeros::<u32>(1) }
    });
    let results = pipeline.map(stream::iter(0..8), |mut lane, n| async move {
        assert_eq!(lane.id(), 0);
        let (stream, tally) = lane.parts();
        kernels.bump(stream, &mut *tally)?;
        if n == 2 || n == 5 {
            stream.call(|| panic!("a fault"))?;
        }
        // One of the two never looks at how its work went.
        Ok(if n == 5 { 0 } else { stream.download(&*tally).await?[0] })
    });
    let results: Vec<Result<u32>> = block_on(results.collect());
    assert_eq!(Vec::from_iter(results.iter().flatten().copied()), [1, 2, 1, 2, 1, 2]);
    [2, 5].into_iter().for_each(|n| fails(results[n].clone(), Panic, &["a fault"]));
    assert_eq!(made.get(), 3);
    Ok(())
}

fn dropping_the_results_frees_everything(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (kernels, held) = (&Kernels::build(&device)?, &Timeline::new());
    let (started, source) = (&Count::default(), Arc::new(()));
    let pipeline = Pipeline::new(&device).lanes(4);
    let pipeline = pipeline.state(|lane| async move { lane.stream().zeros::<u32>(1024) });
    let mut results = pipeline.map(stream::repeat(source.clone()), |lane, _| async move {
        started.add();
        if started.get() > 1 {
            lane.stream().wait_for(&held.at(1))?;
        }
        bump(kernels, &lane, 6).await
    });
    assert_eq!(block_on(results.try_next())?, Some(7));
    drive_until(&mut results, || started.get() == 5);
    drop(results);
    assert_eq!((Arc::strong_count(&source), started.get()), (1, 5));
    assert!(device.memory().in_use > 0, "queued work keeps its memory");
    held.signal(1);
    eventually("all is released", || device.memory().in_use + device.memory().staging_in_use == 0);
    Ok(())
}

fn items_may_queue_behind_each_other_on_one_lane(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (held, queued) = (&Timeline::new(), &Count::default());
    let pipeline = Pipeline::new(&device).lanes(1).depth(100);
    let mut results = pipeline.map(stream::iter(0..300u32), |lane, n| async move {
        lane.stream().wait_for(&held.at(1))?;
        let download = lane.stream().download(&lane.stream().upload(&[n])?);
        drop(lane);
        queued.add();
        download.await
    });
    drive_until(&mut results, || queued.get() >= 100);
    assert_eq!(queued.get(), 100);
    held.signal(1);
    assert_eq!(block_on(results.try_concat())?, Vec::from_iter(0..300));
    Ok(())
}

/// Such items start in bursts, during which their work is saved up.
fn small_items_may_block_on_their_own_work(cx: &Context) -> Outcome {
    let (device, other, rig) = cx.rigged_with(|builder| builder.backlog_limits(4, 1 << 20))?;
    rig.gains_from_bursts.set();
    let other = &other;
    let results = Pipeline::new(&device).map(stream::iter(0..1200u32), |lane, n| async move {
        let x = lane.stream().upload(&[n])?;
        match n % 300 {
            70 => lane.stream().record().wait()?,
            140 => eventually("it is done", || lane.stream().is_complete().unwrap()),
            30 => block_on(lane.stream().reserve(4, 0))?,
            100 => lane.stream().record().plan(WaitPlan::spin()).wait()?,
            210 => drop(read(other, &x)?),
            280 => {
                let (done, told) = std::sync::mpsc::channel();
                lane.stream().call(move || _ = done.send(()))?;
                told.recv().expect("the call runs");
            }
            _ => {}
        }
        lane.stream().download(&x).await
    });
    assert_eq!(block_on(results.try_concat())?, Vec::from_iter(0..1200));
    Ok(())
}

fn small_items_reach_the_driver_as_lists(cx: &Context) -> Outcome {
    let (device, _, rig) = cx.rigged()?;
    rig.gains_from_bursts.set();
    let rig = &rig;
    let pipeline =
        Pipeline::new(&device).state(|lane| async move { lane.stream().zeros::<u32>(1) });
    let began = Instant::now();
    let inputs = stream::iter((0..200_000).take_while(|_| began.elapsed() < PATIENCE));
    let results = pipeline.map(inputs, |mut lane, n: u32| async move {
        let (before, start) = (rig.lists.get(), Instant::now());
        let (stream, x) = lane.parts();
        stream.fill(&mut *x, n)?;
        let (download, was_saved) = (stream.download(&*x), rig.lists.get() == before);
        let took = start.elapsed();
        assert_eq!(download.await?, [n]);
        wakeline::Result::<_>::Ok((was_saved, took))
    });
    // A loaded machine makes items slow to start, and so makes bursts rare.
    let mut times = Vec::new();
    let saved = results.try_filter(|(was_saved, took)| {
        times.push(*took);
        std::future::ready(*was_saved)
    });
    let saved = block_on(saved.take(20).try_collect::<Vec<_>>())?.len();
    times.sort();
    if saved < 20 && times[times.len() / 2] > Duration::from_micros(50) {
        return skip("queueing is too slow here for a pipeline to start items in bursts");
    }
    assert_eq!(saved, 20);
    assert!(rig.lists_in_bursts.get() >= 10, "{}", rig.lists_in_bursts.get());
    Ok(())
}

fn an_endless_source_stops_for_a_stalled_consumer(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (kernels, taken) = (&Kernels::build(&device)?, Count::default());
    let inputs = stream::iter(0..).inspect(|_| taken.add());
    let mut results =
        Pipeline::new(&device).map(inputs, |lane, n| async move { bump(kernels, &lane, n).await });
    assert_eq!(block_on(results.try_next())?, Some(1));
    // The first item may have been slow, and others are allowed to pass a slow item.
    let at_first = taken.get();
    for n in 2..=300 {
        // The consumer is so slow that all the work is done by each poll, and none of it is waited for.
        device.synchronize().wait()?;
        assert_eq!(block_on(results.try_next())?, Some(n));
        let most = at_first.max(n as usize) + 64;
        assert!(taken.get() <= most, "{} are taken at result {n}", taken.get());
    }
    Ok(())
}

fn a_slow_item_lets_only_so_many_items_and_bytes_past(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let pipeline = Pipeline::new(&device);
    // An item copies its bytes there and back.
    for (pipeline, bytes, most) in [
        (pipeline.clone(), 4, 1024),
        (pipeline.clone().depth(7), 4, 7),
        (pipeline.clone().depth(0), 4, 1),
        (pipeline.clone(), 4 << 20, 32),
        (pipeline.clone().depth_bytes(21_000), 1000, 10),
        (pipeline.depth_bytes(10), 1000, 1),
    ] {
        let (first, data) = (&Timeline::new(), &vec![7u8; bytes]);
        let (taken, finished) = (Count::default(), &Count::default());
        let inputs = stream::iter(0..).inspect(|_| taken.add());
        let mut results = pipeline.map(inputs, |lane, n| async move {
            lane.stream().download(&lane.stream().upload(data)?).await?;
            finished.add();
            first.at((n == 0).into()).await.map(|()| n)
        });
        drive_until(&mut results, || finished.get() >= most);
        assert_eq!(taken.get(), most, "{pipeline:?} with {bytes} bytes");
        first.signal(1);
        let given: Vec<usize> = block_on(results.take(most + 2).try_collect())?;
        assert_eq!(given, Vec::from_iter(0..most + 2));
    }
    Ok(())
}

fn memory_is_level_over_many_items(cx: &Context) -> Outcome {
    let (probe, items) = (Probe::new()?, crate::scaled(100_000));
    let (device, _, rig) = cx.rigged()?;
    let kernels = &Kernels::build(&device)?;
    let mut results =
        Pipeline::new(&device).lanes(4).map(stream::iter(0..), |lane, n| async move {
            bump(kernels, &lane, n).await.map(|value| assert_eq!(value, n + 1))
        });
    let mut quarter = || Ok(block_on(results.by_ref().take(items / 4).try_collect::<()>())?);
    quarter()?;
    let objects = rig.live();
    probe.assert_level(5, items / 4, quarter)?;
    assert!(rig.live() <= objects + 16, "from {objects} driver objects to {}", rig.live());
    Ok(())
}

fn a_free_device_takes_the_work_of_a_held_one(cx: &Context) -> Outcome {
    let (devices, held) = ([cx.open()?.0, Device::open("cpu")?], &Timeline::new());
    let pipeline = Pipeline::across(&devices).lanes(2).unordered();
    let mut results = pipeline.map(stream::iter(0..50), |lane, _| async move {
        lane.stream().wait_for(&held.at((lane.device_index() == 0).into()))?;
        lane.stream().record().await.map(|()| lane.device_index())
    });
    assert_eq!(block_on(results.by_ref().take(48).try_collect::<Vec<_>>())?, [1; 48]);
    assert!(matches!(poll(&mut results.next(), Waker::noop()), Poll::Pending));
    held.signal(1);
    assert_eq!(block_on(results.try_collect::<Vec<_>>())?, [0; 2]);
    Ok(())
}

fn a_lost_device_gets_no_more_items(cx: &Context) -> Outcome {
    let (doomed, _, rig) = cx.rigged()?;
    let (devices, rig) = ([doomed, Device::open("cpu")?], &rig);
    let echo = |lane: Lane, n: u32| async move {
        if lane.device_index() == 0 {
            rig.lost.set();
        }
        lane.stream().download(&lane.stream().upload(&[n])?).await
    };
    let results = Pipeline::across(&devices).lanes(2).map(stream::iter(0..100), echo);
    let results: Vec<_> = block_on(results.collect());
    let lost: Vec<_> = results.iter().filter(|result| result.is_err()).collect();
    assert!(results.len() == 100 && (1..=2).contains(&lost.len()), "{lost:?}");
    lost.into_iter().for_each(|result| fails(result.clone(), DeviceLost, &[]));

    let alone: Vec<_> =
        block_on(Pipeline::new(&devices[0]).map(stream::iter(0..3), echo).collect());
    assert_eq!(alone.len(), 3);
    alone.into_iter().for_each(|result| fails(result, DeviceLost, &["has failed"]));
    Ok(())
}

fn one_pipeline_spans_every_device(cx: &Context) -> Outcome {
    let mut devices = vec![cx.open()?.0];
    for info in wakeline::devices() {
        devices.push(Device::open(info.to_string())?);
    }
    let kernels = &devices.iter().map(Kernels::build).collect::<Result<Vec<_>>>()?;
    let (all_began, users) = (&Timeline::new(), &Mutex::new(std::collections::BTreeMap::new()));
    let devices = &devices;
    let results = Pipeline::across(devices).map(stream::iter(0..200), |lane, n| async move {
        assert_eq!(lane.device(), &devices[lane.device_index()]);
        let earlier = users.lock().unwrap().insert(lane.id(), lane.device_index());
        assert!(earlier.is_none_or(|device| device == lane.device_index()));
        // No item ends before as many have begun as there are devices, so each device has one.
        all_began.signal(u64::from(n) + 1);
        all_began.at(devices.len() as u64).await?;
        bump(&kernels[lane.device_index()], &lane, n).await
    });
    assert_eq!(block_on(results.try_collect::<Vec<_>>())?, Vec::from_iter(1..=200));
    let users = users.lock().unwrap();
    assert!((0..devices.len()).all(|device| users.values().any(|user| *user == device)));
    Ok(())
}
