//! What OpenCL drivers do differently. Most cases run on the [shim](crate::opencl::shim).

use futures::{FutureExt, TryStreamExt, stream};
use wakeline::{Buffer, Pipeline, SLICE_ALIGN};

use super::prelude::*;
use crate::model::{Settings, World};
use crate::opencl::{Doomed, shim};

cases! {
    Backend("opencl") => [
        slices_are_launched_while_their_buffer_is_in_use,
        a_buffer_keeps_a_bounded_number_of_sub_buffers,
        a_slice_where_no_sub_buffer_can_start_is_copied_in_and_out,
        a_part_is_reached_only_through_its_own_sub_buffer,
        a_kernel_tells_slices_of_one_length_apart,
        a_pool_of_many_parts_is_not_named_where_the_driver_would_visit_them,
        the_pool_gives_way_to_a_lazy_allocation,
        the_copy_of_a_slice_that_finds_no_memory_loses_no_device,
        copies_of_slices_in_flight_are_bounded,
        a_held_callback_thread_delays_no_other_wait,
        kernels_get_the_newest_language_and_older_ones_still_build,
        a_language_that_the_user_chose_is_kept,
        foreign_work_fails_the_stream_though_later_commands_succeed,
        a_barrier_shares_no_flush_with_earlier_work,
        a_flush_that_fails_once_loses_no_closure,
        a_device_without_a_timer_gives_no_time,
        the_exit_asks_about_a_first_launch_from_a_live_thread,
        random_programs_hold_on_the_shim,
    ],
}

const MIB: usize = 1 << 20;
/// The elements between two places where a sub-buffer can start on the shim.
const STEP: usize = 512 / size_of::<u32>();

/// Adds 1 to a slice at each of `starts`, and after each to the whole of a new buffer.
fn bump_slices(stream: &Stream, starts: &[usize]) -> Outcome<Buffer<u32>> {
    let len = starts.iter().max().expect("there is a start") + STEP;
    let (kernels, mut x) = (Kernels::build(stream.device())?, stream.zeros(len)?);
    let mut expected = vec![starts.len() as u32; len];
    for (round, &start) in starts.iter().enumerate() {
        kernels.bump(stream, x.slice_mut(start..start + 8)?)?;
        kernels.bump(stream, &mut x)?;
        expected[start..start + 8].iter_mut().for_each(|element| *element += 1);
        if round % 12 == 11 {
            stream.record().wait()?;
        }
    }
    assert!(read(stream, &x)? == expected);
    Ok(x)
}

/// On the real driver: PoCL 7.1 crashes here if each launch makes and releases a sub-buffer.
fn slices_are_launched_while_their_buffer_is_in_use(cx: &Context) -> Outcome {
    let starts = Vec::from_iter((0..crate::scaled(20_000)).map(|round| STEP * (1 + round % 7)));
    bump_slices(&cx.open()?.1, &starts).map(drop)
}

fn a_buffer_keeps_a_bounded_number_of_sub_buffers(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let few = bump_slices(&stream, &[STEP, 2 * STEP].repeat(20))?;
    assert_eq!(shim::sub_buffers(), 2);
    let many = bump_slices(&stream, &Vec::from_iter((1..=100).map(|place| place * STEP)))?;
    assert_eq!(shim::sub_buffers(), 2 + 64);
    drop(many);
    eventually("memory with no room for more is not pooled", || shim::sub_buffers() == 2);
    drop((device, stream, few));
    eventually("they go with their buffers", || shim::sub_buffers() == 0);
    Ok(())
}

fn a_part_is_reached_only_through_its_own_sub_buffer(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (kernels, mut pool) = (Kernels::build(&device)?, stream.zeros::<u32>(100 * STEP)?);
    kernels.bump(&stream, pool.slice_mut(..STEP)?)?;
    let mut pages = pool.into_chunks(STEP)?;
    // The same bytes as in the last launch, which named the whole buffer.
    kernels.bump(&stream, &mut pages[0])?;
    stream.record().wait()?;
    assert_eq!(shim::sub_buffers(), 1);
    for (at, pair) in pages.chunks_mut(2).enumerate() {
        let [first, second] = pair else { unreachable!("their number is even") };
        stream.fill(first.slice_mut(1..)?, 3)?;
        stream.copy(&*first, &mut *second)?;
        stream.write(second.slice_mut(2..3)?, &[4])?;
        kernels.bump(&stream, second.slice_mut(STEP / 2..)?)?;
        assert_eq!(read(&stream, second.slice(..3)?)?, [if at == 0 { 2 } else { 0 }, 3, 4]);
        assert_eq!(read(&stream, second.slice(STEP - 1..)?)?, [4]);
    }
    assert_eq!((shim::sub_buffers(), shim::uses_of_parents()), (100, 0));
    drop(pages);
    eventually("memory with so many is not pooled", || shim::sub_buffers() == 0);
    Ok(())
}

fn a_pool_of_many_parts_is_not_named_where_the_driver_would_visit_them(cx: &Context) -> Outcome {
    let (device, stream) = shim::open_on_cpu(cx)?;
    let (bump, pool) = (Kernels::build(&device)?.get("bump"), stream.zeros::<u32>(100 * STEP)?);
    let (all, mut pages) = (pool.untracked(), pool.into_chunks(STEP)?);
    for count in [1, 100] {
        pages[..count].iter_mut().try_for_each(|page| stream.fill(page, 1))?;
        // SAFETY: the kernel writes one element, and only this stream uses the pool.
        unsafe { stream.launch(&bump, Grid::linear(1), (1u32, &all)) }?;
        assert_eq!(read(&stream, pages[0].slice(..2)?)?, [2, 1]);
        assert_eq!(shim::sub_buffers(), if count == 1 { 1 } else { 101 });
    }
    Ok(())
}

/// A kernel is not given an argument again that it already has.
fn a_kernel_tells_slices_of_one_length_apart(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros::<u32>(2 * STEP)?);
    for start in [0, STEP, STEP] {
        kernels.bump(&stream, x.slice_mut(start..start + STEP)?)?;
    }
    assert_eq!(read(&stream, &x)?, [[1; STEP], [2; STEP]].concat());
    Ok(())
}

/// A pipeline's burst holds commands back on the CPU, which must not reorder the copies around a
/// launch.
fn a_slice_where_no_sub_buffer_can_start_is_copied_in_and_out(cx: &Context) -> Outcome {
    const HALF: usize = STEP / 2;
    for (device, _) in [shim::open(cx)?, shim::open_on_cpu(cx)?] {
        let (kernels, data) = (Kernels::build(&device)?, Vec::from_iter(0..6 * HALF as u32));
        let starts = [(1, 0), (0, 1), (3, 2), (4, 3), (1, 4)].map(|(x, y)| (x * HALF, y * HALF));
        let results = Pipeline::new(&device).map(stream::iter(starts), move |lane, (from, to)| {
            let (kernels, data) = (kernels.clone(), data.clone());
            async move {
                let stream = lane.stream();
                let (x, mut y) = (stream.upload(&data)?, stream.upload(&data)?);
                kernels.add(stream, 1000, x.slice(from..from + 8)?, y.slice_mut(to..to + 9)?)?;
                let mut expected = data.clone();
                (0..8).for_each(|at| expected[to + at] = data[from + at] + 1000);
                wakeline::Result::<_>::Ok((stream.download(&y).await?, expected))
            }
        });
        let results: Vec<_> = block_on(results.try_collect())?;
        assert_eq!(results.len(), starts.len());
        results.into_iter().for_each(|(got, expected)| assert_eq!(got, expected));
    }
    Ok(())
}

fn the_pool_gives_way_to_a_lazy_allocation(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    for late in [false, true] {
        shim::FAILS_LATE.store(late, SeqCst);
        // No size fits what the pool keeps of the one before, nor beside it.
        for size in [10 * MIB, 12 * MIB] {
            assert_eq!(read(&stream, stream.zeros::<u8>(size)?.slice(..1)?)?, [0]);
            eventually("it is pooled", || device.memory().in_use == 0);
        }
        fails(block_on(device.alloc::<u8>(shim::CARD + 1)), OutOfMemory, &["ALLOCATION_FAILURE"]);
        block_on(device.alloc::<u8>(1))?;
        works(&stream);
    }
    Ok(())
}

fn the_copy_of_a_slice_that_finds_no_memory_loses_no_device(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros::<u32>(10 * MIB / 4)?);
    let start = SLICE_ALIGN / size_of::<u32>();
    kernels.bump(&stream, x.slice_mut(start..)?)?;
    assert_eq!(read(&stream, x.slice(..=start)?)?, [&vec![0; start][..], &[1]].concat());

    // A driver that tells only afterwards leaves no second try.
    shim::FAILS_LATE.store(true, SeqCst);
    let (latch, before) = (Latch::hold(&stream)?, stream.record());
    kernels.bump(&stream, x.slice_mut(start..)?)?;
    let (after, follower) = (stream.record(), device.stream()?);
    follower.wait_for(&after)?;
    let followed = follower.record_timed();
    latch.open();
    fails(followed.wait(), OutOfMemory, &["ALLOCATION_FAILURE"]);
    fails(after.wait(), OutOfMemory, &["ALLOCATION_FAILURE"]);
    before.wait()?;
    drop(x);
    eventually("the buffer is released", || device.memory().in_use == 0);
    works(&device.stream()?);
    Ok(())
}

fn copies_of_slices_in_flight_are_bounded(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (start, kernels) = (SLICE_ALIGN / size_of::<u32>(), Kernels::build(&device)?);
    let (x, mut y) = (stream.upload(&vec![5u32; start + MIB])?, stream.zeros::<u32>(1)?);
    stream.record().wait()?;
    shim::IS_BOUNDLESS.store(true, SeqCst);
    let latch = Latch::hold(&stream)?;
    (0..20).try_for_each(|a| kernels.add(&stream, a, x.slice(start..)?, &mut y))?;
    eventually("the queue is full", || shim::buffers() >= 2 + 16);
    assert_eq!(shim::buffers(), 2 + 16, "each copy has 4 MiB, and a queue holds 64 MiB");
    latch.open();
    assert_eq!(read(&stream, &y)?, [5 + 19]);
    eventually("the copies are released", || shim::buffers() == 2);
    Ok(())
}

fn a_held_callback_thread_delays_no_other_wait(cx: &Context) -> Outcome {
    const ROUNDS: u32 = 10;
    let (device, stream) = shim::open(cx)?;
    let (sibling, (_, elsewhere)) = (device.stream()?, shim::open(cx)?);
    let earlier = Vec::from_iter((0..ROUNDS).map(|_| (Latch::hold(&stream), stream.record())));
    let (long, held) = (Latch::hold(&stream)?, Task::start(stream.record()));
    let mut backstops = 0;
    let mut finish = |latch: Outcome<Latch>, event: Event| -> Outcome {
        let task = Task::start(event.report().boxed());
        latch?.open();
        backstops += task.finish()?.backstop_queries;
        // A loaded machine may make a few waits long.
        assert!(backstops < ROUNDS / 2, "only the backstop finds the work finished");
        Ok(())
    };
    // Work before the awaited on its own stream, and then work on others.
    earlier.into_iter().try_for_each(|(latch, event)| finish(latch, event))?;
    for stream in [&sibling, &elsewhere] {
        (0..ROUNDS).try_for_each(|_| finish(Latch::hold(stream), stream.record()))?;
    }
    long.open();
    Ok(held.finish()?)
}

/// The version that a kernel is compiled as, after `preamble`.
fn language(stream: &Stream, preamble: &str) -> Outcome<u32> {
    let text = format!("{preamble} kernel void k(global uint *y) {{ *y = __OPENCL_C_VERSION__; }}");
    let kernel = block_on(stream.device().build(Source::new().opencl(text)))?.kernel("k")?;
    let mut y = stream.zeros::<u32>(1)?;
    // SAFETY: the kernel writes one element.
    unsafe { stream.launch(&kernel, Grid::new(1, 1), (&mut y,)) }?;
    Ok(read(stream, &y)?[0])
}

fn kernels_get_the_newest_language_and_older_ones_still_build(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    if !device.info().driver.starts_with("OpenCL 3") {
        return skip("the driver lacks OpenCL C 3.0");
    }
    assert_eq!(language(&stream, "")?, 300);
    // Later versions have a type of this name.
    assert_eq!(language(&stream, "typedef float atomic_int;")?, 120);
    Ok(())
}

fn a_language_that_the_user_chose_is_kept(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    if cx.step.is_some() {
        assert_eq!(language(&stream, "")?, 120);
        return Ok(());
    }
    cx.needs_driver_variables()?;
    if !device.info().driver.contains("PoCL") {
        return skip("the driver takes no options from POCL_EXTRA_BUILD_FLAGS");
    }
    cx.rerun("chosen", &[("POCL_EXTRA_BUILD_FLAGS", "-cl-std=CL1.2".as_ref())]).map(drop)
}

fn foreign_work_fails_the_stream_though_later_commands_succeed(cx: &Context) -> Outcome {
    let (_, stream) = shim::open(cx)?;
    let (x, before) = (stream.upload(&[1u8])?, stream.record());
    before.wait()?;
    let (work, data) = (Doomed::queue(&stream)?, stream.download(&x));
    work.fail();
    fails(block_on(data), DeviceLost, &["abnormally"]);
    Ok(before.wait()?)
}

/// Behind a gate, the feeder gives the driver all of the work at once.
fn a_barrier_shares_no_flush_with_earlier_work(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (sibling, mut x) = (device.stream()?, block_on(device.alloc::<u8>(4))?);
    let (theirs, gate) = (Latch::hold(&sibling)?, gate(&stream)?);
    stream.fill(&mut x, 1)?;
    let (first, ours) = (stream.record(), Latch::hold(&stream)?);
    stream.fill(&mut x, 2)?;
    let second = stream.record();
    stream.wait_for(&sibling.record())?;
    let data = stream.download(&x);
    gate.signal(1);
    for (before, latch) in [(first, ours), (second, theirs)] {
        before.wait()?;
        latch.open();
    }
    assert_eq!(block_on(data)?, [2; 4]);
    Ok(())
}

fn a_flush_that_fails_once_loses_no_closure(cx: &Context) -> Outcome {
    let ((_, stream), ran) = (shim::open(cx)?, Count::default());
    let add = ran.adder();
    shim::REFUSE_NEXT_FLUSH.store(true, SeqCst);
    // SAFETY: the closure queues nothing.
    unsafe {
        stream.enqueue((), move |_| {
            add();
            Ok(())
        })
    }?;
    stream.record().wait()?;
    assert_eq!(ran.get(), 1);
    Ok(())
}

fn a_device_without_a_timer_gives_no_time(cx: &Context) -> Outcome {
    let (_, stream) = shim::open(cx)?;
    let (start, end) = (stream.record_timed(), stream.record_timed());
    end.wait()?;
    assert!(end.elapsed_since(&start).is_err_and(|error| error.to_string().contains("no time")));
    fails(end.finished_at(), Unsupported, &[]);
    Ok(())
}

/// The exit destroys its own thread's thread-locals first, the driver's among them.
fn the_exit_asks_about_a_first_launch_from_a_live_thread(cx: &Context) -> Outcome {
    // Only a driver on the CPU compiles for a first launch.
    let (device, stream) = shim::open_on_cpu(cx)?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros(64)?);
    stream.record().wait()?;
    let latch = Latch::hold(&stream)?;
    kernels.bump(&stream, &mut x)?;
    // A query, so that this thread has been in the driver.
    assert!(!stream.is_complete()?);
    std::mem::forget((latch, x, kernels, stream, device));
    Ok(())
}

fn random_programs_hold_on_the_shim(cx: &Context) -> Outcome {
    shim::open(cx)?;
    let (world, mut rng) = (World::open(cx, 2, Settings::default())?, fastrand::Rng::with_seed(0));
    for _ in 0..12 {
        world.play(&mut rng)?;
    }
    world.close();
    Ok(())
}
