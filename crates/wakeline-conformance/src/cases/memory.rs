//! Memory is pooled within its caps, and reused only once the device is done with it.

use super::prelude::*;

cases! {
    EachMode => [
        a_dropped_buffer_outlives_the_kernel_that_writes_it,
        a_buffer_that_another_stream_has_yet_to_read_is_not_reused,
        a_dropped_transfer_keeps_its_host_buffer,
        a_failed_stream_keeps_what_the_driver_still_uses,
        no_call_waits_for_an_allocation_or_a_free,
        no_allocation_waits_for_other_frees,
    ],
    Once => [
        freed_memory_is_reused_and_zeroed,
        pools_stay_within_their_cap,
        a_memory_limit_refuses_only_what_exceeds_it,
    ],
}

fn a_dropped_buffer_outlives_the_kernel_that_writes_it(cx: &Context) -> Outcome {
    let (device, a, rig) = cx.rigged()?;
    let (kernels, b) = (Kernels::build(&device)?, device.stream()?);
    // Into the pools, as an allocation may wait for a held stream.
    drop([(); 2].map(|()| b.upload(&[0u32; 1024])));
    eventually("they are pooled", || device.memory().in_use == 0);
    for forget in [false, true] {
        let before = rig.submissions.get();
        let (mut x, latch) = (a.zeros(1024)?, Latch::hold(&a)?);
        kernels.bump(&a, &mut x)?;
        eventually("the launch is in the driver", || rig.submissions.get() == before + 3);
        let mut event = a.record();
        assert!(poll(&mut event, Waker::noop()).is_pending());
        if forget {
            std::mem::forget(event)
        } else {
            drop(event)
        }
        drop(x);
        // Where streams share a queue of the hardware, this runs only after the latch has opened.
        let y = b.upload(&[7u32; 1024])?;
        b.record().wait_timeout(Duration::from_millis(20))?;
        assert_eq!(device.memory().in_use, 2 * 4096);
        latch.open();
        eventually("the dropped buffer is released", || device.memory().in_use == 4096);
        assert_eq!(read(&b, &y)?, [7; 1024]);
        drop(y);
        eventually("both are released", || device.memory().in_use == 0);
    }
    Ok(())
}

fn a_buffer_that_another_stream_has_yet_to_read_is_not_reused(cx: &Context) -> Outcome {
    // One reader at a time, as each would keep the memory for the other.
    for in_backlog in [true, false] {
        let (device, a) = cx.open()?;
        let (x, b) = (a.upload(&[1u32; 256])?, device.stream()?);
        a.record().wait()?;
        let latch = if in_backlog { Latch::Backlog(gate(&b)?) } else { Latch::hold_alone(&b)? };
        let old = b.download(&x);
        drop(x);
        // For the feeder, where that is who gives the read to the driver.
        assert!(!b.record().wait_timeout(Duration::from_millis(10))?);
        assert_eq!(read(&a, &a.upload(&[2u32; 256])?)?, [2; 256]);
        latch.open();
        assert_eq!(block_on(old)?, [1; 256]);
    }
    Ok(())
}

fn a_dropped_transfer_keeps_its_host_buffer(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mut host, mut x) = (block_on(device.pinned::<u8>(512))?, stream.zeros(512)?);
    host.fill(1);
    // Into the pool, as pinning memory may wait for a held stream.
    drop(block_on(device.pinned::<u8>(512))?);
    let latch = Latch::hold(&stream)?;
    drop(stream.write_from(&mut x, host));
    block_on(device.pinned::<u8>(512))?.fill(2);
    latch.open();
    assert_eq!(read(&stream, &x)?, [1; 512]);
    eventually("the host memory is released", || device.memory().staging_in_use == 0);
    Ok(())
}

fn a_failed_stream_keeps_what_the_driver_still_uses(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (latch, x, gate) = (Latch::hold(&stream)?, stream.zeros::<u8>(4096)?, gate(&stream)?);
    gate.fail("cancelled");
    fails(stream.record().wait(), ErrorKind::Timeline, &["cancelled"]);
    drop((x, stream));
    assert_eq!(device.memory().in_use, 4096);
    latch.open();
    eventually("the buffer is released", || device.memory().in_use == 0);
    Ok(())
}

fn no_call_waits_for_an_allocation_or_a_free(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged_with(|builder| builder.pool_limit(0))?;
    rig.allocs_block.set();
    rig.allocs.shut();
    let (x, pinned) = (stream.upload(&[3u8; 10])?, device.pinned::<u8>(10));
    let data = stream.download(&x);
    assert!(!stream.is_complete()?);
    rig.allocs.open();
    let pinned = block_on(pinned)?;
    assert_eq!(block_on(data)?, [3; 10]);
    rig.frees.shut();
    drop((x, pinned));
    rig.frees.await_waiters(1);
    stream.record_timed().wait()?;
    drop((stream, device));
    rig.frees.open();
    eventually("all is released", || rig.live() == 0);
    Ok(())
}

fn no_allocation_waits_for_other_frees(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged_with(|builder| builder.pool_limit(0))?;
    let pinned =
        (0..16).map(|_| block_on(device.pinned::<u8>(10))).collect::<Result<Vec<_>, _>>()?;
    rig.allocs_block.set();
    rig.frees.shut();
    drop(pinned);
    rig.frees.await_waiters(4);
    works(&stream);
    rig.frees.open();
    Ok(())
}

fn freed_memory_is_reused_and_zeroed(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    for _ in 0..10 {
        let mut x = block_on(device.alloc::<u8>(4096))?;
        assert_eq!(read(&stream, &x)?, [0; 4096]);
        stream.fill(&mut x, 1)?;
        drop(x);
        eventually("the memory is pooled", || {
            (device.memory().pooled, device.memory().staging_pooled) == (4096, 4096)
        });
    }
    assert_eq!(rig.allocations.get(), 2);
    Ok(())
}

fn pools_stay_within_their_cap(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged_with(|builder| builder.pool_limit(3 << 10))?;
    let (empty, gate) = (rig.live(), gate(&stream)?);
    for len in [1024; 10].into_iter().chain([8192]) {
        stream.upload(&vec![0u8; len])?;
    }
    gate.signal(1);
    eventually("each pool keeps three blocks", || {
        rig.live() == empty + 6 && {
            let usage = device.memory();
            (usage.in_use, usage.staging_in_use) == (0, 0)
        }
    });
    assert_eq!((device.memory().pooled, device.memory().staging_pooled), (3 << 10, 3 << 10));
    Ok(())
}

fn a_memory_limit_refuses_only_what_exceeds_it(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.memory_limit(8192).pool_limit(8192))?;
    let most = stream.zeros::<u8>(6144)?;
    fails(stream.zeros::<u8>(4096), OutOfMemory, &["4096", "6144 of 8192"]);
    drop(most);
    eventually("the buffer is released", || device.memory().in_use == 0);
    let all = block_on(device.alloc::<u8>(8192))?;
    let usage = device.memory();
    assert_eq!((usage.total, usage.in_use, usage.pooled), (8192, all.len(), 0));
    Ok(())
}
