//! Whole devices: closing, priorities, copies between them, and adopting another library's.

use std::sync::mpsc;

use wakeline::{Priority, Raw, RawStream};

use super::prelude::*;

cases! {
    EachMode => [
        close_drains_and_empties_the_pools,
        close_reports_a_failure_that_nobody_awaited,
        synchronize_stands_for_every_stream,
        streams_of_every_priority_work,
        a_copy_between_devices_keeps_its_order,
    ],
    Once => [
        an_abandoned_synchronize_or_close_keeps_nothing,
        an_adopted_stream_covers_its_owners_work_and_keeps_it_alive,
        a_stream_of_another_back_end_is_not_adopted,
        only_cuda_resets_a_persisting_cache,
    ],
}

fn close_drains_and_empties_the_pools(cx: &Context) -> Outcome {
    let ((device, stream), ran) = (cx.open()?, Count::default());
    works(&stream);
    let gate = gate(&stream)?;
    stream.call(ran.adder())?;
    let mut closed = Box::pin(device.clone().close());
    assert!(poll(&mut closed, Waker::noop()).is_pending());
    gate.signal(1);
    block_on(closed)?;
    let memory = device.memory();
    assert_eq!((ran.get(), memory.pooled, memory.staging_pooled), (1, 0, 0));
    works(&stream);
    Ok(())
}

fn close_reports_a_failure_that_nobody_awaited(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    gate(&stream)?.fail("no input");
    drop(stream);
    fails(block_on(device.clone().close()), ErrorKind::Timeline, &["no input"]);
    Ok(device.check()?)
}

fn synchronize_stands_for_every_stream(cx: &Context) -> Outcome {
    cx.device(cx.builder())?.synchronize().wait()?;
    for (last, fail) in [(0, false), (1, false), (2, false), (0, true), (2, true)] {
        let ((device, first), follower) = (cx.open()?, Device::open("cpu")?.stream()?);
        let streams = [first, device.stream()?, device.stream()?];
        let mut gates = streams.iter().map(gate).collect::<wakeline::Result<Vec<_>>>()?;
        let all = device.synchronize();
        follower.wait_for(&all)?;
        let (task, last) = (Task::start(all.clone()), gates.remove(last));
        gates.iter().for_each(|gate| gate.signal(1));
        assert!(!all.wait_timeout(Duration::from_millis(5))? && !all.is_complete()?);
        assert!(!follower.is_complete()?);
        if fail {
            last.fail("no input")
        } else {
            last.signal(1)
        }
        let outcomes = [task.finish(), follower.record().wait(), all.is_complete().map(drop)];
        for outcome in outcomes {
            if fail { fails(outcome, ErrorKind::Timeline, &["no input"]) } else { outcome? }
        }
        assert!(fail || all.is_complete()?);
    }
    Ok(())
}

fn an_abandoned_synchronize_or_close_keeps_nothing(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let gate = gate(&stream)?;
    let abandon = |times| {
        for _ in 0..times {
            assert!(poll(&mut device.synchronize(), Waker::noop()).is_pending());
            assert!(poll(&mut Box::pin(device.clone().close()), Waker::noop()).is_pending());
        }
        crate::heap::allocated().map(|bytes| (bytes, rig.live()))
    };
    let (before, after) = (abandon(50)?, abandon(2000)?);
    assert_eq!(after.1, before.1, "the driver's objects");
    assert!(after.0 < before.0 + 16 * 2000, "the heap went from {} to {}", before.0, after.0);
    gate.signal(1);
    Ok(device.synchronize().wait()?)
}

fn streams_of_every_priority_work(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    for priority in [Priority::Low, Priority::Normal, Priority::High] {
        works(&device.stream_with(priority)?);
    }
    Ok(())
}

fn a_copy_between_devices_keeps_its_order(cx: &Context) -> Outcome {
    let (_, here) = cx.open()?;
    for there in [cx.open()?.1, Device::open("cpu")?.stream()?] {
        for (from, to) in [(&here, &there), (&there, &here)] {
            let (mut x, mut y, gate) = (from.zeros::<u8>(5)?, to.zeros::<u8>(5)?, gate(from)?);
            from.write(&mut x, &[1, 2, 3, 4, 5])?;
            to.copy_peer(x.slice(1..4)?, y.slice_mut(2..)?)?;
            from.fill(&mut x, 9)?;
            drop(x);
            gate.signal(1);
            assert_eq!(read(to, &y)?, [0, 0, 2, 3, 4]);
        }
    }
    Ok(())
}

fn an_adopted_stream_covers_its_owners_work_and_keeps_it_alive(cx: &Context) -> Outcome {
    let ((device, theirs), (sender, lent)) = (cx.open()?, mpsc::channel());
    let lend = move |raw: &Raw| {
        _ = sender.send(raw.stream);
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { theirs.enqueue((), lend) }?;
    let (raw, dropped) = (lent.recv()?, Count::default());
    let adopt = || {
        // SAFETY: the owner holds the stream whose handles these are.
        unsafe { Stream::adopt(raw, (theirs.clone(), OnDrop(dropped.adder()))) }
    };
    match raw {
        RawStream::Cuda { .. } | RawStream::Hip { .. } | RawStream::OpenCl { .. } => {}
        RawStream::Cpu => {
            fails(adopt(), Unsupported, &["no handles"]);
            return Ok(());
        }
        _ => return skip("this back end's own topic has its case"),
    }
    let ours = adopt()?;
    assert_eq!(ours.device().raw(), device.raw());
    works(&ours);
    let (latch, event) = (Latch::hold(&theirs)?, ours.record());
    drop(ours);
    assert!(!event.wait_timeout(Duration::from_millis(20))?);
    assert_eq!(dropped.get(), 0);
    latch.open();
    event.wait()?;
    drop(event);
    eventually("the owner is dropped", || dropped.get() == 1);
    works(&theirs);
    Ok(())
}

fn a_stream_of_another_back_end_is_not_adopted(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let null = std::ptr::null_mut();
    let other = match device.info().backend {
        "hip" => RawStream::cuda(null, null),
        _ => RawStream::hip(0, null),
    };
    // SAFETY: null is the default stream.
    let error = unsafe { device.adopt_stream(other, ()) }.expect_err("it is not this device's");
    assert!(error.to_string().contains("cannot adopt"), "{error}");
    works(&stream);
    Ok(())
}

fn only_cuda_resets_a_persisting_cache(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let reset = block_on(device.reset_persisting_l2());
    if device.info().backend != "cuda" {
        fails(reset, Unsupported, &["CUDA"]);
    } else if let Err(error) = reset {
        // GPUs before compute capability 8.0 have none.
        assert_eq!(error.kind(), Unsupported, "{error}");
    }
    works(&stream);
    Ok(())
}
