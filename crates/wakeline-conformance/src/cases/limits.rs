//! Past a limit, or short of memory, a call gives an error and the process goes on.
//!
//! A cap on the address space suits only the CPU device: drivers reserve more than they use.

use futures::{TryStreamExt, stream};
use wakeline::{Pipeline, Workers};

use super::prelude::*;
use crate::heap;

cases! {
    Once => [streams_past_the_limit_are_refused],
    Backend("cpu") => [
        sizes_past_a_memory_cap_are_refused,
        a_backlog_fills_within_a_memory_cap,
        the_most_streams_fit_within_a_memory_cap,
        pools_give_way_under_a_memory_cap,
        sources_and_plans_past_a_memory_cap_are_refused,
        lanes_and_workers_are_not_allocated_ahead_under_a_memory_cap,
    ],
}

const MIB: usize = 1 << 20;

/// A device whose threads take no arenas of their own, whenever they first run.
fn open(cx: &Context) -> wakeline::Result<(Device, Stream)> {
    heap::share();
    cx.open()
}

/// The outcome of `work` on a stream of its own, whether the call or the stream reports it.
fn attempt<T>(
    device: &Device,
    work: impl FnOnce(&Stream) -> wakeline::Result<T>,
) -> wakeline::Result<T> {
    let stream = device.stream()?;
    work(&stream).and_then(|made| stream.record().wait().map(|()| made))
}

fn streams_past_the_limit_are_refused(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.stream_limit(2))?;
    let gate = gate(&device.stream()?)?;
    // The second has been dropped, but has work.
    fails(device.stream(), TooManyStreams, &["2 streams", "stream_limit"]);
    works(&stream);
    block_on(device.alloc::<u8>(1))?;
    let all = device.synchronize();
    gate.signal(1);
    all.wait()?;
    eventually("there is room again", || device.stream().is_ok());
    Ok(block_on(device.close())?)
}

fn the_most_streams_fit_within_a_memory_cap(cx: &Context) -> Outcome {
    let (device, stream) = open(cx)?;
    heap::cap(256 * MIB)?;
    let more: Vec<_> = std::iter::from_fn(|| device.stream().ok()).collect();
    assert_eq!(more.len(), 65_535);
    fails(device.stream(), TooManyStreams, &["65536"]);
    works(&stream);
    // Each release would be a job for a worker.
    std::mem::forget(more);
    Ok(())
}

fn sizes_past_a_memory_cap_are_refused(cx: &Context) -> Outcome {
    // Pages that are never written take no memory.
    let ((device, stream), data) = (open(cx)?, vec![0u8; 512 * MIB]);
    heap::cap(256 * MIB)?;
    fails(attempt(&device, |stream| stream.zeros::<u8>(512 * MIB)), OutOfMemory, &["536870912"]);
    fails(block_on(device.alloc::<u8>(512 * MIB)), OutOfMemory, &["536870912"]);
    fails(block_on(device.pinned::<u8>(512 * MIB)), OutOfMemory, &["536870912"]);
    // There is room for the buffer, but not for its staging too.
    fails(attempt(&device, |stream| stream.upload(&data[..160 * MIB])), OutOfMemory, &[]);
    // And here for both, but not for the result.
    let buffer = attempt(&device, |stream| stream.zeros::<u8>(96 * MIB))?;
    fails(read(&device.stream()?, &buffer), OutOfMemory, &[]);
    works(&stream);
    Ok(())
}

fn a_backlog_fills_within_a_memory_cap(cx: &Context) -> Outcome {
    let ((device, stream), data) = (open(cx)?, vec![0u8; 32 * MIB]);
    let (mut x, mut large) = (stream.zeros::<u8>(1)?, stream.zeros(data.len())?);
    heap::cap(128 * MIB)?;
    let (before, held) = (stream.total_ops(), gate(&stream)?);
    let refusal = std::iter::repeat_with(|| stream.fill(&mut x, 1)).find(Result::is_err);
    fails(refusal.expect("it never ends"), BacklogFull, &["65536", "reserve"]);
    assert_eq!(stream.total_ops() - before, 65_536);
    held.fail("no longer wanted");

    // The cap comes before the limit on staged data.
    let stream = device.stream()?;
    let held = gate(&stream)?;
    let refusal = std::iter::repeat_with(|| stream.write(&mut large, &data)).find(Result::is_err);
    fails(refusal.expect("it never ends"), OutOfMemory, &["33554432"]);
    held.signal(1);
    works(&stream);
    Ok(())
}

/// No size fits what the pools keep of the one before, nor beside it.
fn pools_give_way_under_a_memory_cap(cx: &Context) -> Outcome {
    let (device, _) = open(cx)?;
    heap::cap(128 * MIB)?;
    for size in [64 * MIB, 72 * MIB] {
        drop(block_on(device.alloc::<u8>(size + 16 * MIB))?);
        eventually("it is pooled", || device.memory().in_use == 0);
        drop(block_on(device.alloc::<u8>(size))?);
        eventually("it is pooled", || device.memory().in_use == 0);
        drop(block_on(device.pinned::<u8>(size + 8 * MIB))?);
    }
    Ok(())
}

fn sources_and_plans_past_a_memory_cap_are_refused(cx: &Context) -> Outcome {
    let ((device, stream), text) = (open(cx)?, String::from_utf8(vec![0; 256 * MIB + 1])?);
    heap::cap(128 * MIB)?;
    let build = |text: &str| block_on(device.build(Source::new().opencl(text).cpu("k", |_, _| {})));
    fails(build(&text), InvalidInput, &["268435457 bytes", "limit is 268435456"]);
    fails(build(&text[1..]), OutOfMemory, &["268435456 bytes"]);
    build(&text[..16 * MIB])?;
    fails(text.parse::<WaitPlan>().map_err(Into::into), InvalidInput, &["limit is 8192"]);
    works(&stream);
    Ok(())
}

fn lanes_and_workers_are_not_allocated_ahead_under_a_memory_cap(cx: &Context) -> Outcome {
    let (device, _) = open(cx)?;
    heap::cap(128 * MIB)?;
    let pipeline = Pipeline::new(&device).lanes(usize::MAX).depth(usize::MAX);
    let results =
        pipeline.depth_bytes(usize::MAX).map(stream::iter(0..8u32), |lane, n| async move {
            lane.stream().download(&lane.stream().upload(&[n])?).await
        });
    assert!(block_on(results.try_concat())?.into_iter().eq(0..8));
    for workers in
        [Workers::new(&device).threads(usize::MAX), Workers::new(&device).bounded(usize::MAX)]
    {
        let first = workers.run(|worker| worker.send(())).next();
        fails(first.expect("one item says why"), InvalidInput, &["most"]);
    }
    Ok(())
}
