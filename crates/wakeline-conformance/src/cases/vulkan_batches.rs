//! Vulkan's batches: what they hold, their barriers, and when they are submitted.

use ash::vk;
use wakeline::SLICE_ALIGN;

use super::prelude::*;
use crate::context::Stop;
use crate::vulkan::shim;

cases! {
    Backend("vulkan") => [
        commands_of_one_batch_see_each_others_bytes,
        fills_start_and_end_at_any_byte,
        only_dependent_commands_get_a_barrier,
        the_validation_layer_notices_a_missing_barrier,
        a_busy_stream_batches_and_still_submits_what_nobody_awaits,
        a_batch_on_a_gpu_stays_short_for_the_watchdog,
        a_gpus_queue_gets_no_more_than_it_takes,
        a_parked_batch_comes_before_another_librarys_work,
        a_refused_parked_batch_fails_only_what_the_driver_lacks,
    ],
}

/// How many unfinished submissions the back end gives a GPU's queue.
const ROOM: usize = 24;

fn submissions() -> usize {
    shim::SUBMISSIONS.load(SeqCst)
}

/// A fixed sequence that looks random, below `end`.
fn draw(state: &mut u64, end: usize) -> usize {
    *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    (*state >> 33) as usize % end
}

/// Runs seeded copies, fills and launches, held so that they share batches, beside a model.
fn shuffle_bytes(device: &Device, stream: &Stream) -> Outcome {
    const LEN: usize = 3 * SLICE_ALIGN + 3;
    let (kernels, seed) = (Kernels::build(device)?, &mut 1);
    let [mut a, mut b] = [block_on(device.alloc::<u8>(LEN))?, block_on(device.alloc(LEN))?];
    let ((mut in_a, mut in_b), latch) = ((vec![0u8; LEN], vec![0; LEN]), Latch::hold(stream)?);
    for step in 0..600usize {
        let len = 1 + draw(seed, 300);
        let [from, to] = [(); 2].map(|()| draw(seed, LEN - len + 1)).map(|at| at..at + len);
        match draw(seed, 4) {
            0 => {
                stream.fill(a.slice_mut(to.clone())?, step as u8)?;
                in_a[to].fill(step as u8);
            }
            1 => {
                stream.copy(b.slice(from.clone())?, a.slice_mut(to.clone())?)?;
                in_a[to].copy_from_slice(&in_b[from]);
            }
            2 => {
                let (at, words) = (draw(seed, 3) * SLICE_ALIGN, 1 + draw(seed, 64));
                let args = (words as u32, a.slice_mut(at..at + 4 * words)?);
                // SAFETY: the slice has that many words.
                unsafe { stream.launch(&kernels.get("bump"), Grid::linear(words), args) }?;
                for word in in_a[at..at + 4 * words].as_chunks_mut().0 {
                    *word = u32::from_ne_bytes(*word).wrapping_add(1).to_ne_bytes();
                }
            }
            _ => ((a, b), (in_a, in_b)) = ((b, a), (in_b, in_a)),
        }
    }
    let data = [stream.download(&a), stream.download(&b)].map(|data| || block_on(data));
    latch.open();
    let [a, b] = data.map(|data| data());
    assert!((a?, b?) == (in_a, in_b), "the device and the model differ");
    Ok(())
}

fn commands_of_one_batch_see_each_others_bytes(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    shuffle_bytes(&device, &stream)?;
    let (device, stream) = shim::open_as_gpu(cx)?;
    shuffle_bytes(&device, &stream)
}

fn fills_start_and_end_at_any_byte(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    for (start, end) in (0..8).flat_map(|start| (start..=19).map(move |end| (start, end))) {
        let (mut bytes, mut pairs) = (stream.upload(&[1u8; 19])?, stream.upload(&[1u16; 19])?);
        stream.fill(bytes.slice_mut(start..end)?, 0xfe)?;
        stream.fill(pairs.slice_mut(start..end)?, 0x02ff)?;
        let expected =
            |new| (0..19).map(move |at| if (start..end).contains(&at) { new } else { 1 });
        assert!(
            read(&stream, &bytes)?.into_iter().map(u16::from).eq(expected(0xfe)),
            "{start}..{end}"
        );
        assert!(read(&stream, &pairs)?.into_iter().eq(expected(0x02ff)), "pairs {start}..{end}");
    }
    Ok(())
}

/// Holds `stream`, with enough of its work in the driver that the next batch stays open.
fn saturate(stream: &Stream) -> Outcome<Latch> {
    let mut x = block_on(stream.device().alloc::<u32>(1))?;
    let latch = Latch::hold(stream)?;
    stream.fill(&mut x, 0)?;
    drop(stream.record());
    Ok(latch)
}

fn only_dependent_commands_get_a_barrier(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (mut x, mut y) = (block_on(device.alloc::<u32>(8))?, block_on(device.alloc::<u32>(8))?);
    let (latch, before) = (saturate(&stream)?, shim::BARRIERS.load(SeqCst));
    (0..8).try_for_each(|at| stream.fill(x.slice_mut(at..=at)?, at as u32))?;
    assert_eq!(shim::BARRIERS.load(SeqCst), before);
    (0..8).try_for_each(|at| stream.copy(x.slice(3..4)?, y.slice_mut(at..=at)?))?;
    assert_eq!(shim::BARRIERS.load(SeqCst), before + 1);
    latch.open();
    assert_eq!(read(&stream, &y)?, [3; 8]);
    Ok(())
}

fn the_validation_layer_notices_a_missing_barrier(cx: &Context) -> Outcome {
    if let Some(step) = &cx.step {
        shim::DROP_BARRIERS.store(step == "without", SeqCst);
        let (device, stream) = shim::open(cx)?;
        return shuffle_bytes(&device, &stream);
    }
    if !std::env::var("VK_INSTANCE_LAYERS").is_ok_and(|layers| layers.contains("validation")) {
        return skip("the validation layer is not on");
    }
    cx.rerun("with", &[])?;
    let without = cx.rerun("without", &[]);
    assert!(matches!(&without, Err(Stop::Fail(why)) if why.contains("SYNC-HAZARD")), "{without:?}");
    Ok(())
}

fn a_busy_stream_batches_and_still_submits_what_nobody_awaits(cx: &Context) -> Outcome {
    for many in [false, true] {
        shim::EXPORTS.store(many, SeqCst);
        let (device, stream) = shim::open(cx)?;
        let (kernels, mut x) = (Kernels::build(&device)?, block_on(device.alloc(8))?);
        let idle = submissions();
        kernels.bump(&stream, &mut x)?;
        assert_eq!(submissions(), idle + 1, "an idle device starts at once");
        let (latch, before) = (saturate(&stream)?, submissions());
        (0..100).try_for_each(|_| kernels.bump(&stream, &mut x))?;
        assert_eq!(submissions(), before);
        latch.open();
        eventually("the open batch is submitted", || submissions() == before + 1);
        assert_eq!(read(&stream, &x)?, [101; 8]);
    }
    Ok(())
}

fn a_batch_on_a_gpu_stays_short_for_the_watchdog(cx: &Context) -> Outcome {
    let (device, stream) = shim::open_as_gpu(cx)?;
    let (kernels, mut x) = (Kernels::build(&device)?, block_on(device.alloc(8))?);
    let (latch, before) = (saturate(&stream)?, submissions());
    (0..3 * 16).try_for_each(|_| kernels.bump(&stream, &mut x))?;
    assert_eq!(submissions(), before + 3);
    for _ in 0..2 {
        // SAFETY: the kernel stops at the length that it is given.
        unsafe { stream.launch(&kernels.get("bump"), Grid::linear(1 << 21), (8u32, &mut x)) }?;
    }
    assert_eq!(submissions(), before + 4);
    latch.open();
    assert_eq!(read(&stream, &x)?, [50; 8]);
    Ok(())
}

/// Holds the queue of an idle device, and fills it with batches of `stream`.
fn crowd(stream: &Stream) -> Outcome<Latch> {
    let mut x = block_on(stream.device().alloc::<u32>(1))?;
    let latch = Latch::hold(stream)?;
    // The latch has one batch.
    for _ in 1..ROOM {
        let before = submissions();
        stream.fill(&mut x, 0)?;
        drop(stream.record());
        assert_eq!(submissions(), before + 1);
    }
    Ok(latch)
}

fn a_gpus_queue_gets_no_more_than_it_takes(cx: &Context) -> Outcome {
    for many in [false, true] {
        shim::EXPORTS.store(many, SeqCst);
        let (device, first) = shim::open_as_gpu(cx)?;
        let (kernels, mut x) = (Kernels::build(&device)?, block_on(device.alloc(8))?);
        let streams = [device.stream()?, device.stream()?, device.stream()?, first];
        let (latch, before) = (crowd(&streams[3])?, submissions());
        // Each waits for the one before it, whose batch is parked.
        for stream in streams.iter().cycle().take(200) {
            kernels.bump(stream, &mut x)?;
            drop(stream.record());
        }
        assert_eq!(submissions(), before);
        latch.open();
        eventually("work that nobody awaits is submitted", || submissions() >= before + 200);
        assert_eq!(read(&streams[0], &x)?, [200; 8]);
    }
    Ok(())
}

fn a_parked_batch_comes_before_another_librarys_work(cx: &Context) -> Outcome {
    let (device, stream) = shim::open_as_gpu(cx)?;
    let mut x = block_on(device.alloc::<u8>(4))?;
    let (latch, before) = (crowd(&stream)?, submissions());
    stream.fill(&mut x, 5)?;
    let look = move |_: &wakeline::Raw| {
        assert_eq!(submissions(), before + 1);
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { stream.enqueue((), look) }?;
    latch.open();
    assert_eq!(read(&stream, &x)?, [5; 4]);
    Ok(())
}

fn a_refused_parked_batch_fails_only_what_the_driver_lacks(cx: &Context) -> Outcome {
    let (device, stream) = shim::open_as_gpu(cx)?;
    let mut x = block_on(device.alloc::<u8>(4))?;
    let (latch, earlier) = (Latch::hold(&stream)?, stream.record());
    let events: Vec<_> = (0..ROOM)
        .map(|_| stream.fill(&mut x, 1).map(|()| stream.record()))
        .collect::<Result<_, _>>()?;
    let (mut parked, woken) = (events[ROOM - 1].clone(), Count::default());
    assert!(poll(&mut parked, &waker(woken.adder())).is_pending());
    shim::SUBMIT.set(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
    latch.open();
    eventually("the waiter is woken", || woken.get() > 0);
    fails(block_on(parked), OutOfMemory, &["vkQueueSubmit"]);
    shim::SUBMIT.set(vk::Result::SUCCESS);
    earlier.wait()?;
    events[ROOM - 2].wait()?;
    works(&device.stream()?);
    drop(x);
    eventually("the buffer is released", || device.memory().in_use == 0);
    Ok(())
}
