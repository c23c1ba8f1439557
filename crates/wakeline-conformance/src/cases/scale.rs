//! Ten times the streams, buffers or waiters cost no more than ten times as much.
//!
//! The cases count driver calls, polls and bytes. They also print the processor time, which is
//! worth reading once `WAKELINE_SCALE` has multiplied the sizes.

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::prelude::*;
use crate::heap;
use crate::rig::{self, Rig};

cases! {
    Once => [
        many_streams_share_a_buffer,
        many_streams_wait_for_one,
        many_streams_form_a_chain,
        a_lost_device_fails_many_streams,
        many_buffers_are_in_flight,
        many_futures_wait_on_one_stream,
        a_call_costs_the_same_in_a_pool_of_many_pages,
    ],
}

/// The most driver calls for each stream, buffer or waiter.
const CALLS: usize = 64;

/// Runs `work` on `usual` items, and on ten times as many. It gives the heap's size at its peak.
fn compare(
    cx: &Context,
    usual: usize,
    work: impl Fn(&Stream, &Rig, usize) -> Outcome<usize>,
) -> Outcome {
    let (probe, usual) = (Probe::new()?, usual * setting("WAKELINE_SCALE")?.unwrap_or(1) as usize);
    let cost = |count: usize| -> Outcome<usize> {
        let (device, stream, rig) = cx.rigged_with(|builder| builder.wait(WaitPlan::block()))?;
        // A first job takes the first blocks of memory, and SwiftShader 76 MiB for its queue.
        works(&stream);
        let (heap, calls, ticks) = (heap::allocated()?, rig::calls(), probe.cpu_ticks());
        let bytes = work(&stream, &rig, count)?.saturating_sub(heap);
        drop((device, stream));
        eventually("the device is released", || rig.live() == 0);
        let (calls, time) = (rig::calls() - calls, 10 * (probe.cpu_ticks() - ticks));
        println!("{count}: {calls} driver calls, {bytes} bytes, {time} ms");
        assert!(calls <= CALLS * count, "{count} items took {calls} driver calls");
        Ok(bytes)
    };
    let (few, many) = (cost(usual)?, cost(10 * usual)?);
    // Tables double, and drivers allocate in chunks.
    assert!(many <= 20 * few + (4 << 20), "ten times the items took {many} bytes, after {few}");
    Ok(())
}

fn siblings(stream: &Stream, count: usize) -> wakeline::Result<Vec<Stream>> {
    (0..count).map(|_| stream.device().stream()).collect()
}

fn many_streams_share_a_buffer(cx: &Context) -> Outcome {
    compare(cx, 25, |stream, _, count| {
        let (readers, gate) = (siblings(stream, count)?, gate(stream)?);
        let mut weights = stream.upload(&[7u32])?;
        let reads: Vec<_> = readers.iter().map(|reader| reader.download(&weights)).collect();
        stream.fill(&mut weights, 8)?;
        let (all, peak) = (stream.device().synchronize(), heap::allocated()?);
        gate.signal(1);
        all.wait()?;
        for read in reads {
            assert_eq!(block_on(read)?, [7]);
        }
        Ok(peak)
    })
}

/// Each waits in the driver, and for another value.
fn many_streams_wait_for_one(cx: &Context) -> Outcome {
    compare(cx, 25, |stream, _, count| {
        let (followers, mut x) = (siblings(stream, count)?, block_on(stream.device().alloc(1))?);
        let latch = Latch::hold_many(stream)?;
        for (number, follower) in (0u32..).zip(&followers) {
            stream.fill(&mut x, number)?;
            follower.wait_for(&stream.record())?;
        }
        if stream.device().info().backend == "cpu" {
            let probe = Probe::new()?;
            // A pool keeps up to 128 idle threads.
            eventually("a stream that waits has no thread", || probe.threads().len() < 150);
        }
        let peak = heap::allocated()?;
        latch.open();
        followers.iter().try_for_each(|follower| follower.record().wait())?;
        Ok(peak)
    })
}

fn many_streams_form_a_chain(cx: &Context) -> Outcome {
    compare(cx, 25, |stream, _, count| {
        let (links, gate) = (siblings(stream, count)?, gate(stream)?);
        let mut x = stream.zeros::<u32>(count)?;
        for (at, link) in links.iter().enumerate() {
            link.fill(x.slice_mut(at..)?, at as u32)?;
        }
        let peak = heap::allocated()?;
        gate.signal(1);
        assert!(read(stream, &x)?.into_iter().eq(0..count as u32));
        Ok(peak)
    })
}

fn a_lost_device_fails_many_streams(cx: &Context) -> Outcome {
    compare(cx, 25, |stream, rig, count| {
        let streams = siblings(stream, count)?;
        rig.lost.set();
        // This queries every stream.
        assert_eq!(stream.device().memory().in_use, 0);
        streams.iter().for_each(|stream| fails(stream.is_complete(), DeviceLost, &["planted"]));
        heap::allocated()
    })
}

fn many_buffers_are_in_flight(cx: &Context) -> Outcome {
    compare(cx, 100, |stream, _, count| {
        let (mut all, gate) = (stream.zeros::<u32>(count)?, gate(stream)?);
        for at in 0..count {
            stream.copy(&stream.upload(&[at as u32])?, all.slice_mut(at..=at)?)?;
        }
        let peak = heap::allocated()?;
        gate.signal(1);
        assert!(read(stream, &all)?.into_iter().eq(0..count as u32));
        Ok(peak)
    })
}

fn many_futures_wait_on_one_stream(cx: &Context) -> Outcome {
    compare(cx, 500, |stream, _, count| {
        let (mut x, gate, polls) = (stream.zeros::<u32>(1)?, gate(stream)?, Count::default());
        let mut waits = FuturesUnordered::new();
        for number in 0..count {
            stream.fill(&mut x, number as u32)?;
            let (mut event, polls) = (stream.record(), polls.clone());
            waits.push(std::future::poll_fn(move |cx| {
                polls.add();
                poll(&mut event, cx.waker())
            }));
        }
        while polls.get() < count {
            assert!(poll(&mut waits.next(), Waker::noop()).is_pending());
        }
        let peak = heap::allocated()?;
        gate.signal(1);
        block_on(waits.collect::<Vec<_>>()).into_iter().collect::<wakeline::Result<()>>()?;
        assert!(polls.get() <= 4 * count, "{count} futures took {} polls", polls.get());
        Ok(peak)
    })
}

/// Every page has been used, which on OpenCL gives it a sub-buffer.
fn a_call_costs_the_same_in_a_pool_of_many_pages(cx: &Context) -> Outcome {
    const ROUNDS: usize = 500;
    let cost = |count: usize| -> Outcome<usize> {
        let (device, stream, _) = cx.rigged_with(|builder| builder.wait(WaitPlan::block()))?;
        let (bump, len) =
            (Kernels::build(&device)?.get("bump"), device.info().slice_align.max(64) / 4);
        let pool = stream.zeros::<u32>(count * len)?;
        let (all, mut pages) = (pool.untracked(), pool.into_chunks(len)?);
        for some in pages.chunks_mut(256) {
            some.iter_mut().try_for_each(|page| stream.fill(page, 1))?;
            stream.record().wait()?;
        }
        let (calls, queries, start) = (rig::calls(), rig::queries(), Instant::now());
        for round in 0..ROUNDS {
            let (first, others) = pages.split_first_mut().expect("there are pages");
            let (other, mut args) =
                (&mut others[round * 7919 % (count - 1)], wakeline::ArgList::new());
            stream.fill(&mut *other, 2)?;
            args.push(1u32).push(&all).track(first).track(&*other);
            // SAFETY: the kernel writes one element, which is in the first page.
            unsafe { stream.launch(&bump, Grid::linear(1), args) }?;
        }
        assert_eq!(read(&stream, pages[0].slice(..1)?)?, [1 + ROUNDS as u32]);
        let queries = rig::queries() - queries;
        let calls = rig::calls() - calls - queries;
        println!(
            "{count} pages: {queries} queries, {calls} other driver calls, {:?} a round",
            start.elapsed() / ROUNDS as u32
        );
        // A round has two operations.
        assert!(queries <= 4 * ROUNDS, "{queries} queries in {ROUNDS} rounds");
        Ok(calls)
    };
    let many = crate::scaled(10_000) * setting("WAKELINE_SCALE")?.unwrap_or(1) as usize;
    let (few, many) = (cost(100)?, cost(many)?);
    assert!(many <= 2 * few, "{many} driver calls, after {few}");
    Ok(())
}
