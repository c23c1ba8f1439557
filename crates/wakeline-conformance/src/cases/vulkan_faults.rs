//! The ways in which a Vulkan driver shows a fault.

use ash::vk::{self, Handle};

use super::prelude::*;
use crate::vulkan::{Semaphore, memory, shim};

cases! {
    Backend("vulkan") => [
        a_lost_device_is_a_fault_however_it_shows,
        work_that_a_reset_cancelled_is_a_loss,
        a_lost_devices_batches_are_destroyed_only_after_a_wait,
        a_refused_submission_fails_only_its_stream,
        the_pool_gives_way_however_memory_runs_out,
    ],
}

fn a_lost_device_is_a_fault_however_it_shows(cx: &Context) -> Outcome {
    let Some(sign) = cx.step.as_deref() else {
        let signs = ["vkGetSemaphoreCounterValue", "vkWaitSemaphores", "vkQueueSubmit", "jumped"];
        return signs.into_iter().try_for_each(|sign| cx.rerun(sign, &[]).map(drop));
    };
    let (device, stream) = shim::open(cx)?;
    let (idle, earlier) = (device.stream()?, stream.record_timed());
    earlier.wait()?;
    let (semaphore, woken) = (Semaphore::new(&device)?, Count::default());
    // SAFETY: the semaphore is the device's, and the owner keeps it.
    let theirs =
        unsafe { device.adopt_semaphore(semaphore.raw.as_raw(), semaphore.clone()) }?.at(9);
    let (latch, mut event) = (Latch::hold(&stream)?, stream.record());
    assert!(poll(&mut event, &waker(woken.adder())).is_pending());
    match sign {
        "vkGetSemaphoreCounterValue" => shim::READ.set(vk::Result::ERROR_DEVICE_LOST),
        "vkWaitSemaphores" => shim::WAIT.set(vk::Result::ERROR_DEVICE_LOST),
        "vkQueueSubmit" => {
            shim::SUBMIT.set(vk::Result::ERROR_DEVICE_LOST);
            drop(idle.record_timed());
        }
        _ => shim::JUMPS.store(true, SeqCst),
    }
    // As after a reset, the work then seems to have ended well.
    latch.open();
    eventually("the waiter is woken", || woken.get() > 0);
    fails(block_on(event), DeviceLost, &[sign]);
    eventually("the whole device has failed", || idle.is_complete().is_err());
    fails(device.stream(), DeviceLost, &[sign]);
    fails(theirs.wait(), DeviceLost, &[sign]);
    Ok(earlier.wait()?)
}

fn work_that_a_reset_cancelled_is_a_loss(cx: &Context) -> Outcome {
    let (device, stream) = shim::open_as_gpu(cx)?;
    let (x, other) = (stream.upload(&[1u8; 4])?, device.stream()?);
    // These leave batches to reuse, whose words have been set.
    (0..3).try_for_each(|_| read(&stream, &x).map(drop))?;
    let earlier = stream.record();
    shim::CANCELS.store(true, SeqCst);
    fails(read(&stream, &x), DeviceLost, &["signalled but not run"]);
    shim::CANCELS.store(false, SeqCst);
    fails(other.zeros::<u8>(1).and_then(|y| read(&other, &y)), DeviceLost, &["not run"]);
    Ok(earlier.wait()?)
}

fn a_lost_devices_batches_are_destroyed_only_after_a_wait(cx: &Context) -> Outcome {
    let (_, stream) = shim::open(cx)?;
    let latch = Latch::hold(&stream)?;
    shim::READ.set(vk::Result::ERROR_DEVICE_LOST);
    fails(stream.record().wait(), DeviceLost, &[]);
    drop(stream);
    eventually("the queue is waited for", || shim::IDLE_WAITS.load(SeqCst) > 0);
    assert_eq!(shim::DESTROYED_POOLS.load(SeqCst), 0);
    latch.open();
    eventually("the batch is destroyed", || shim::DESTROYED_POOLS.load(SeqCst) > 0);
    Ok(())
}

fn a_refused_submission_fails_only_its_stream(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (mut x, earlier) = (block_on(device.alloc::<u8>(4))?, stream.record_timed());
    shim::SUBMIT.set(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
    stream.fill(&mut x, 1)?;
    fails(stream.record().wait(), OutOfMemory, &["vkQueueSubmit", "OUT_OF_DEVICE_MEMORY"]);
    shim::SUBMIT.set(vk::Result::SUCCESS);
    let other = device.stream()?;
    fails(read(&other, &x), Poisoned, &["vkQueueSubmit"]);
    works(&other);
    drop(x);
    eventually("the buffer is released", || device.memory().in_use == 0);
    Ok(earlier.wait()?)
}

fn the_pool_gives_way_however_memory_runs_out(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    for (call, code) in [
        ("vkAllocateMemory", vk::Result::ERROR_OUT_OF_HOST_MEMORY),
        ("vkAllocateMemory", vk::Result::ERROR_OUT_OF_DEVICE_MEMORY),
        ("vkAllocateMemory", vk::Result::ERROR_TOO_MANY_OBJECTS),
        ("vkMapMemory", vk::Result::ERROR_MEMORY_MAP_FAILED),
    ] {
        memory::run_out_as(call, code);
        // No size fits what the pool keeps of the one before, nor beside it.
        for size in [memory::ROOM / 8 * 5, memory::ROOM / 8 * 6] {
            drop(block_on(device.pinned::<u8>(size))?);
            eventually("it is pooled", || device.memory().staging_pooled >= size);
        }
        let whole = block_on(device.pinned::<u8>(memory::ROOM));
        fails(whole, OutOfMemory, &[call, &format!("{code:?}")]);
    }
    works(&stream);
    Ok(())
}
