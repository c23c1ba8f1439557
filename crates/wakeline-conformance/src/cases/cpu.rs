//! What only the CPU device promises.

use wakeline::{CpuArgs, CpuBlock};

use super::prelude::*;

cases! {
    Backend("cpu") => [
        streams_run_at_once_and_off_the_callers_thread,
        blocks_spread_over_the_cores,
        a_panic_in_a_kernel_fails_only_its_stream,
        a_kernel_that_misuses_an_argument_is_told_how,
    ],
}

fn build(
    device: &Device,
    body: impl Fn(&CpuBlock, &CpuArgs) + Send + Sync + 'static,
) -> wakeline::Result<wakeline::Kernel> {
    block_on(device.build(Source::new().cpu("probe", body)))?.kernel("probe")
}

/// Asserts that all blocks of all streams are running at one time.
fn meet(device: &Device, streams: usize, blocks: usize) -> Outcome {
    let door = Door::closed();
    let held = door.clone();
    let kernel = build(device, move |_, _| held.pass())?;
    for _ in 0..streams {
        // SAFETY: the kernel takes no arguments.
        unsafe { device.stream()?.launch(&kernel, Grid::new(blocks, 1), ()) }?;
    }
    door.await_waiters(streams * blocks);
    door.open();
    Ok(device.synchronize().wait()?)
}

fn streams_run_at_once_and_off_the_callers_thread(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    meet(&device, device.info().compute_units + 3, 1)
}

fn blocks_spread_over_the_cores(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    match device.info().compute_units {
        1 => skip("this process has one core"),
        cores => meet(&device, 1, cores),
    }
}

fn a_panic_in_a_kernel_fails_only_its_stream(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let kernel = build(&device, |block, _| assert!(block.index()[0] != 7, "block seven"))?;
    let (mut y, before) = (stream.zeros::<u32>(1)?, stream.record());
    // SAFETY: the kernel touches nothing.
    unsafe { stream.launch(&kernel, Grid::new(64, 1), (&mut y,)) }?;
    fails(stream.record().wait(), Panic, &["probe", "block seven"]);
    let other = device.stream()?;
    fails(read(&other, &y), Poisoned, &["block seven"]);
    works(&other);
    Ok(before.wait()?)
}

fn a_kernel_that_misuses_an_argument_is_told_how(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let check = |misuse: fn(&CpuArgs), words: &[&str]| {
        let (stream, kernel) = (device.stream()?, build(&device, move |_, args| misuse(args))?);
        let (x, mut y) = (stream.zeros::<u32>(4)?, stream.zeros::<u32>(4)?);
        // SAFETY: each misuse panics before it touches memory.
        unsafe { stream.launch(&kernel, Grid::new(1, 1), (&x, &mut y, 1u32)) }?;
        fails(stream.record().wait(), Panic, words);
        Outcome::Ok(())
    };
    // SAFETY: there is one block, and it takes one slice.
    check(|args| _ = unsafe { args.write::<u32>(0, ..) }, &["argument 0", "cannot be written"])?;
    check(|args| _ = args.read::<u32>(1, ..), &["argument 1", "&mut"])?;
    check(|args| _ = args.read::<f32>(0, ..), &["u32", "f32"])?;
    check(|args| _ = args.read::<u32>(0, 2..5), &["2..5"])?;
    check(|args| _ = args.scalar::<i32>(2), &["argument 2", "i32"])?;
    check(|args| _ = args.len(3), &["argument 3", "missing"])
}
