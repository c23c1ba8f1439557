//! Waiting on Vulkan's semaphores: ours, the user's, and across back ends.

use ash::vk::Handle;

use super::prelude::*;
use crate::vulkan::{Semaphore, shim};

cases! {
    Backend("vulkan") => [
        each_way_of_waiting_wakes_earlier_and_later_work,
        no_submission_waits_for_an_emulated_timeline,
        the_users_semaphore_is_awaited,
        the_users_semaphore_fails_at_its_highest_value,
        the_waiting_thread_drops_no_owner,
        streams_of_three_back_ends_wait_for_each_other,
    ],
}

/// The wake of work that ends first must not wait for later work that was asked about first.
fn each_way_of_waiting_wakes_earlier_and_later_work(cx: &Context) -> Outcome {
    for many in [false, true] {
        shim::EXPORTS.store(many, SeqCst);
        let (device, first) = shim::open(cx)?;
        let streams = [first, device.stream()?];
        let latches = [Latch::hold(&streams[0])?, Latch::hold(&streams[1])?];
        let (mut events, woken) = (streams.each_ref().map(Stream::record), Count::default());
        let ringer = || {
            let count = woken.adder();
            waker(move || {
                (thread::current().name() == Some("wakeline-vulkan")).then(&count).unwrap_or(())
            })
        };
        events.iter_mut().rev().for_each(|event| assert!(poll(event, &ringer()).is_pending()));
        for (done, (latch, event)) in latches.into_iter().zip(events).enumerate() {
            latch.open();
            // Now and then the reactor's slow query sees it first.
            let start = Instant::now();
            eventually("it is woken", || woken.get() > done || start.elapsed().as_secs() > 1);
            event.wait()?;
        }
        assert!(woken.get() > 0, "the waiting thread woke nobody");
        assert_eq!(shim::WIDEST_WAIT.load(SeqCst) > 1, many);
    }
    Ok(())
}

fn no_submission_waits_for_an_emulated_timeline(cx: &Context) -> Outcome {
    for real in [false, true] {
        shim::EXPORTS.store(real, SeqCst);
        let (device, first) = shim::open(cx)?;
        let (second, mut x) = (device.stream()?, block_on(device.alloc::<u8>(4))?);
        let (latch, before) = (Latch::hold(&first)?, shim::SUBMITTED_WAITS.load(SeqCst));
        first.fill(&mut x, 7)?;
        let filled = second.fill(x.slice_mut(2..)?, 8).map(|()| second.record())?;
        assert_eq!(shim::SUBMITTED_WAITS.load(SeqCst) - before, real.into());
        assert!(!filled.is_complete()?);
        latch.open();
        assert_eq!(read(&second, &x)?, [7, 7, 8, 8]);
    }
    Ok(())
}

fn the_users_semaphore_is_awaited(cx: &Context) -> Outcome {
    for many in [false, true] {
        shim::EXPORTS.store(many, SeqCst);
        let ((device, stream), released, woken) =
            (shim::open(cx)?, Count::default(), Count::default());
        let semaphore = Semaphore::new(&device)?;
        semaphore.signal(2);
        // SAFETY: the semaphore is the device's, and the owner keeps it.
        let watch = unsafe {
            device.adopt_semaphore(
                semaphore.raw.as_raw(),
                (semaphore.clone(), OnDrop(released.adder())),
            )
        }?;
        assert!(watch.at(2).is_complete()? && !watch.at(3).is_complete()?);
        let (mut five, mut never) = (watch.at(5), watch.at(99));
        assert!(poll(&mut never, Waker::noop()).is_pending());
        assert!(poll(&mut five, &waker(woken.adder())).is_pending());
        stream.wait_for(&five)?;
        semaphore.signal(4);
        works(&device.stream()?);
        assert!(!stream.is_complete()?);
        semaphore.signal(6);
        eventually("the waiter is woken", || woken.get() > 0);
        block_on(five)?;
        works(&stream);
        assert_eq!(released.get(), 0);
        drop((watch, never));
        eventually("the owner is released", || released.get() == 1);
    }
    // SAFETY: neither call gets as far as using the handle.
    unsafe {
        fails(cx.open()?.0.adopt_semaphore(0, ()), InvalidInput, &["null"]);
        fails(Device::open("cpu")?.adopt_semaphore(1, ()), Unsupported, &["Vulkan"]);
    }
    Ok(())
}

fn the_users_semaphore_fails_at_its_highest_value(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let semaphore = Semaphore::new(&device)?;
    // SAFETY: the semaphore is the device's, and the owner keeps it.
    let watch = unsafe { device.adopt_semaphore(semaphore.raw.as_raw(), semaphore.clone()) }?;
    // No work of ours is unfinished, so only this semaphore is read.
    shim::JUMPS.store(true, SeqCst);
    fails(watch.at(1).wait(), DeviceLost, &["jumped"]);
    shim::JUMPS.store(false, SeqCst);
    works(&stream);
    Ok(())
}

fn the_waiting_thread_drops_no_owner(cx: &Context) -> Outcome {
    shim::EXPORTS.store(true, SeqCst);
    let ((device, _), (sender, dropper)) = (shim::open(cx)?, std::sync::mpsc::channel());
    let semaphore = Semaphore::new(&device)?;
    let owner = OnDrop(move || _ = sender.send(thread::current()));
    // SAFETY: the semaphore is the device's, and the owner keeps it.
    let watch = unsafe { device.adopt_semaphore(semaphore.raw.as_raw(), (semaphore, owner)) }?;
    let mut never = watch.at(1);
    // The thread keeps the semaphore for as long as it is in the driver.
    shim::WIDE_WAITS.shut();
    assert!(poll(&mut never, Waker::noop()).is_pending());
    shim::WIDE_WAITS.await_waiters(1);
    drop((watch, never));
    shim::WIDE_WAITS.open();
    assert_ne!(dropper.recv()?.name(), Some("wakeline-vulkan"));
    Ok(())
}

fn streams_of_three_back_ends_wait_for_each_other(cx: &Context) -> Outcome {
    let Ok(opencl) = Device::open("opencl") else { return skip("it needs OpenCL too") };
    let streams = [cx.open()?.1, opencl.stream()?, Device::open("cpu")?.stream()?];
    for (first, second) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        let (first, second) = (&streams[first], &streams[second]);
        let (kernels, mut copy) = (Kernels::build(first.device())?, second.zeros(3)?);
        let (mut x, latch) = (first.upload(&[1u32, 2, 3])?, Latch::hold(first)?);
        kernels.bump(first, &mut x)?;
        second.wait_for(&first.record())?;
        let after = second.record();
        assert!(!after.wait_timeout(Duration::from_millis(10))?, "{second:?} after {first:?}");
        second.copy_peer(&x, &mut copy)?;
        latch.open();
        assert_eq!(read(second, &copy)?, [2, 3, 4]);
    }
    Ok(())
}
