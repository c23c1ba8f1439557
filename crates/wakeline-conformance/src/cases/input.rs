//! Bad input gets an error that names the cause, and loses no work.

use wakeline::{Raw, Rect};

use super::prelude::*;
use crate::kernels;

cases! {
    EachMode => [a_refused_call_queues_nothing, sizes_that_overflow_or_exceed_memory_are_refused],
    Once => [
        a_wrong_argument_is_named,
        a_build_error_holds_the_compilers_log,
        an_unknown_kernel_is_named_with_those_that_exist,
        selectors_and_plans_are_read_leniently_and_refused_clearly,
    ],
}

fn a_refused_call_queues_nothing(cx: &Context) -> Outcome {
    let ((device, stream), (other, elsewhere)) = (cx.open()?, cx.open()?);
    let (kernels, gate) = (Kernels::build(&device)?, gate(&stream)?);
    let (mut ours, mut theirs) = (stream.upload(&[1u32, 2, 3])?, elsewhere.zeros::<u32>(3)?);
    let (short, before) = (stream.zeros::<u32>(2)?, stream.total_ops());
    let refused = |result, words: &[&str]| fails(result, InvalidInput, words);

    refused(stream.copy(&theirs, &mut ours), &["source", "another device"]);
    refused(stream.fill(&mut theirs, 1), &["target", "another device"]);
    refused(read(&stream, &theirs).map(drop), &["download", "another device"]);
    refused(kernels.bump(&stream, &mut theirs), &["argument 1", "bump", "another device"]);
    refused(kernels.bump(&elsewhere, &mut theirs), &["kernel", "another device"]);
    let pinned = block_on(other.pinned(3))?;
    refused(block_on(stream.write_from(&mut ours, pinned)).map(drop), &["another device"]);

    refused(stream.write(&mut ours, &[0; 4]), &["has 4", "has 3"]);
    refused(stream.copy(&short, &mut ours), &["has 2", "has 3"]);
    refused(ours.slice(2..5).map(drop), &["2..5", "3 elements"]);
    refused(ours.slice_mut(..=usize::MAX).map(drop), &["3 elements"]);
    refused(stream.copy_2d(&short, &mut ours, Rect::new(1, 3)), &["1×3", "source"]);
    let far = Rect::new(1, 2).target(0, usize::MAX, usize::MAX);
    refused(stream.copy_2d(&short, &mut ours, far), &["target"]);
    refused(stream.zeros::<()>(1).map(drop), &["must have a size"]);

    let over = |grid| kernels.nothing_over(&stream, grid, ());
    let too_many = kernels.get("nothing").max_block_threads() + 1;
    refused(over(Grid::new(1, too_many)), &["block", &too_many.to_string()]);
    refused(over(Grid::new(1, [usize::MAX; 3])), &["block"]);
    refused(over(Grid::new(-1, 1)), &["blocks"]);
    refused(over(Grid::new([i32::MAX; 3], 1)), &["overflow"]);
    refused(over(Grid::linear(1).shared(usize::MAX)), &["shared memory"]);
    // SAFETY: the closure does nothing.
    refused(unsafe { stream.enqueue((1u32,), |_: &Raw| Ok(())) }, &["only buffers"]);

    assert_eq!(stream.total_ops(), before);
    gate.signal(1);
    stream.synchronize().wait()?;
    assert_eq!(read(&stream, &ours)?, [1, 2, 3]);
    Ok(())
}

fn sizes_that_overflow_or_exceed_memory_are_refused(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let too_many = device.info().memory + 1;
    fails(stream.zeros::<u64>(usize::MAX / 4), OutOfMemory, &["overflows"]);
    fails(stream.zeros::<u8>(too_many), OutOfMemory, &[&too_many.to_string()]);
    fails(block_on(device.alloc::<u64>(usize::MAX)), OutOfMemory, &["overflows"]);
    fails(block_on(device.alloc::<u8>(too_many)), OutOfMemory, &["device memory"]);
    fails(block_on(device.pinned::<u8>(usize::MAX)), OutOfMemory, &["host memory"]);
    assert_eq!((stream.total_ops(), device.memory().in_use), (0, 0));
    works(&stream);
    Ok(())
}

fn a_wrong_argument_is_named(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (bump, one) = (Kernels::build(&device)?.get("bump"), Grid::linear(1));
    for (mistake, word) in ["2", "argument 0", "argument 1"].into_iter().enumerate() {
        let stream = device.stream()?;
        let mut y = stream.zeros::<u32>(1)?;
        // SAFETY: `n` is 0, so even a driver that cannot tell touches no memory.
        let launched = unsafe {
            match mistake {
                0 => stream.launch(&bump, one, (0u32,)),
                1 => stream.launch(&bump, one, (0u64, &mut y)),
                // CUDA tells only a parameter's size.
                _ if device.info().backend == "cuda" => stream.launch(&bump, one, (0u32, 0u32)),
                _ => stream.launch(&bump, one, (0u32, 0u64)),
            }
        };
        // The CPU device learns a kernel's arguments only by running it.
        match launched.and_then(|()| stream.record().wait()) {
            Err(error) if error.kind() == Panic => fails::<()>(Err(error), Panic, &["argument"]),
            result => fails(result, InvalidInput, &["bump", word]),
        }
    }
    works(&stream);
    Ok(())
}

fn a_build_error_holds_the_compilers_log(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let form = device.info().backend.replace("vulkan", "wgsl");
    fails(block_on(device.build(Source::new())), Build, &["no form", &form]);
    kernels::needs_compiler()?;
    if device.info().backend != "cpu" {
        let line = if device.info().backend == "cuda" { "(3)" } else { ":3" };
        fails(block_on(device.build(kernels::broken_source())), Build, &["no_such_name", line]);
    }
    works(&stream);
    Ok(())
}

fn an_unknown_kernel_is_named_with_those_that_exist(cx: &Context) -> Outcome {
    let kernels = Kernels::build(&cx.open()?.0)?;
    fails(kernels.0.kernel("bmup"), InvalidInput, &["bmup", "bump", "mirror"]);
    Ok(())
}

fn selectors_and_plans_are_read_leniently_and_refused_clearly(cx: &Context) -> Outcome {
    let info = cx.open()?.0.info().clone();
    let loose = format!(" {}\t: {}\r\n", info.backend.to_uppercase(), info.index);
    assert_eq!(Device::open(loose)?.info().to_string(), info.to_string());
    fails(Device::open(format!("{}:999", info.backend)), NoDevice, &[":999", &info.to_string()]);
    fails(Device::open(format!("{}:x", info.backend)), NoDevice, &["index"]);
    fails(Device::open("abacus"), NoDevice, &["abacus", "cpu"]);
    assert_eq!(" BLOCK\n".parse::<WaitPlan>()?, WaitPlan::block());
    fails("nap".parse::<WaitPlan>().map_err(Into::into), InvalidInput, &["nap"]);
    Ok(())
}
