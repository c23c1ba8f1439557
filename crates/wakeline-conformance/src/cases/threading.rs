//! Host calls, foreign work, the device's own thread, and waits that would deadlock.

use std::sync::{Mutex, mpsc};

use wakeline::{Raw, RawStream, Threading};
use wakeline_hal::cuda::sys::Address;

use super::prelude::*;

cases! {
    EachMode => [
        a_call_runs_in_order_and_may_use_the_device,
        waiting_for_ones_own_stream_in_a_call_is_an_error,
        closures_run_in_order_on_one_thread,
        foreign_work_runs_in_order_with_its_buffers_tracked,
        each_step_may_be_on_a_fresh_thread,
    ],
    Once => [
        a_lent_thread_feeds_the_driver_until_the_device_is_gone,
        a_dropped_runner_fails_the_device,
        waiting_for_the_feeder_on_its_own_thread_is_an_error,
    ],
}

fn a_call_runs_in_order_and_may_use_the_device(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (latch, door, other) = (Latch::hold(&stream)?, Door::closed(), device.stream()?);
    let (before, held, later) = (stream.record(), door.clone(), Count::default());
    stream.call(move || {
        assert!(before.is_complete().unwrap());
        works(&other);
        held.pass();
    })?;
    stream.call(later.adder())?;
    assert!(!stream.record().wait_timeout(Duration::from_millis(10))?);
    latch.open();
    door.await_waiters(1);
    assert!(later.get() == 0 && !stream.is_complete()?);
    door.open();
    stream.record().wait()?;
    assert_eq!(later.get(), 1);
    Ok(())
}

fn waiting_for_ones_own_stream_in_a_call_is_an_error(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (own, earlier) = (stream.clone(), stream.record_timed());
    stream.call(move || {
        earlier.wait().unwrap();
        fails(own.record().wait(), Deadlock, &["deadlock"]);
        fails(read(&own, &own.zeros::<u8>(1).unwrap()), Deadlock, &["deadlock"]);
        fails(device.synchronize().wait(), Deadlock, &["deadlock"]);
    })?;
    works(&stream);
    Ok(())
}

fn closures_run_in_order_on_one_thread(cx: &Context) -> Outcome {
    let ((device, stream), log) = (cx.open()?, Arc::new(Mutex::new(Vec::new())));
    for turn in 0..20 {
        let log = log.clone();
        drop(device.run(move || log.lock().unwrap().push((turn, thread::current().id()))));
    }
    fails(block_on(device.run(|| panic!("in a closure"))), Panic, &["in a closure"]);
    let inner = device.clone();
    fails(block_on(device.run(move || block_on(inner.run(|| ()))))?, Deadlock, &["deadlock"]);
    let id = block_on(device.run(|| thread::current().id()))?;
    assert_ne!(id, thread::current().id());
    assert_eq!(*log.lock().unwrap(), Vec::from_iter((0..20).map(|turn| (turn, id))));
    works(&stream);
    Ok(())
}

/// Sets the bytes of the first buffer to 9, as another library would.
fn foreign_fill(raw: &Raw) -> wakeline::Result<()> {
    let to = raw.buffers[0];
    match raw.stream {
        // SAFETY: on the CPU device the handle is the address of the allocation.
        RawStream::Cpu => unsafe { to.handle.byte_add(to.offset).write_bytes(9, to.bytes) },
        // SAFETY: the range is the buffer's, the driver copies the pattern, and the event is ours.
        RawStream::OpenCl { queue, .. } => unsafe {
            let (nine, none) = (std::ptr::from_ref(&9u8).cast(), std::ptr::null());
            cl3::command_queue::enqueue_fill_buffer(
                queue, to.handle, nine, 1, to.offset, to.bytes, 0, none,
            )
            .and_then(|event| cl3::event::release_event(event))
            .expect("a fill");
        },
        #[cfg(target_os = "macos")]
        RawStream::Metal { .. } => crate::metal::fill(raw, 9),
        // SAFETY: the range is the buffer's, and the stream is valid in the closure.
        RawStream::Cuda { .. } | RawStream::Hip { .. } => unsafe {
            let (driver, stream) = crate::cuda::bind(raw.stream)?;
            driver.fill_8(Address(to.handle).plus(to.offset), 9, to.bytes, stream).ok()?;
        },
        RawStream::Vulkan { .. } => crate::vulkan::fill(raw, 9),
        _ => unreachable!("a back end that has a latch has a fill"),
    }
    Ok(())
}

fn foreign_work_runs_in_order_with_its_buffers_tracked(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (latch, mut x) = (Latch::hold(&stream)?, stream.upload(&[1u8; 5])?);
    // SAFETY: the closure writes only the slice, on the given stream.
    unsafe { stream.enqueue((x.slice_mut(1..4)?,), foreign_fill) }?;
    let data = device.stream()?.download(&x);
    latch.open();
    assert_eq!(block_on(data)?, [1, 9, 9, 9, 1]);
    Ok(())
}

fn each_step_may_be_on_a_fresh_thread(cx: &Context) -> Outcome {
    fn fresh<R: Send>(step: impl FnOnce() -> R + Send) -> R {
        thread::scope(|scope| scope.spawn(step).join().expect("the step does not panic"))
    }
    let device = fresh(|| cx.device(cx.builder()))?;
    let (stream, kernels) = (fresh(|| device.stream())?, fresh(|| Kernels::build(&device))?);
    let mut x = fresh(|| stream.zeros(3))?;
    fresh(|| kernels.bump(&stream, &mut x))?;
    let data = fresh(|| stream.download(&x));
    fresh(|| drop((device, kernels)));
    fresh(|| drop((x, stream)));
    assert_eq!(fresh(|| block_on(data))?, [1; 3]);
    Ok(())
}

fn a_lent_thread_feeds_the_driver_until_the_device_is_gone(cx: &Context) -> Outcome {
    let rig = Arc::<crate::rig::Rig>::default();
    let (device, runner) = rig.install(cx.builder()).open_manual()?;
    let (held, free, lent) = (device.stream()?, device.stream()?, thread::current().id());
    let (early, gate) = (free.download(&free.upload(&[6u8])?), gate(&held)?);
    assert!(!free.record().wait_timeout(Duration::from_millis(10))?);
    assert_eq!(rig.submissions.get(), 0);
    let user = thread::spawn(move || {
        assert_eq!(block_on(early)?, [6]);
        (0..100).for_each(|_| works(&free));
        gate.signal(1);
        held.record().wait().and(block_on(device.run(|| thread::current().id())))
    });
    runner.run();
    assert_eq!(user.join().expect("the user's checks hold")?, lent);
    Ok(())
}

fn a_dropped_runner_fails_the_device(cx: &Context) -> Outcome {
    let (device, runner) = cx.builder().open_manual()?;
    let stream = device.stream()?;
    let (data, closure) = (stream.download(&stream.upload(&[1u8])?), device.run(|| ()));
    drop(runner);
    fails(block_on(data), DeviceLost, &["runner"]);
    fails(block_on(closure), DeviceLost, &["runner"]);
    fails(stream.zeros::<u8>(1), DeviceLost, &["runner"]);
    fails(device.stream(), DeviceLost, &["runner"]);
    Ok(())
}

fn waiting_for_the_feeder_on_its_own_thread_is_an_error(cx: &Context) -> Outcome {
    let check = |device: Device| {
        let (stream, (send, waited)) = (device.stream()?, mpsc::channel());
        let own = stream.clone();
        drop(device.run(move || send.send(own.record_timed().wait())));
        fails(waited.recv()?, Deadlock, &["deadlock"]);
        works(&stream);
        Outcome::Ok(())
    };
    check(cx.builder().threading(Threading::Dedicated).open()?)?;
    let (device, runner) = cx.builder().open_manual()?;
    thread::spawn(move || runner.run());
    check(device)
}
