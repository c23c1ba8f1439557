//! Wakers and destructors may do anything, and harm nobody else.

use std::sync::{Mutex, mpsc};

use wakeline::Raw;

use super::prelude::*;
use crate::rig::{Rig, is_ringing};

cases! {
    EachMode => [
        a_waker_may_poll_queue_work_and_drop_the_last_handle,
        a_waker_may_drop_all_that_is_left_of_a_device,
        a_submit_that_waits_for_a_callback_does_not_deadlock,
        a_waker_may_submit_while_a_submit_waits_for_it,
        a_panicking_waker_harms_nobody_else,
        a_destructor_may_panic_or_queue_work,
    ],
    Once => [slow_wakers_are_kept_off_the_drivers_thread],
}

fn blocking(cx: &Context) -> wakeline::Result<(Device, Stream, Arc<Rig>)> {
    cx.rigged_with(|builder| builder.wait(WaitPlan::block()))
}

fn a_waker_may_poll_queue_work_and_drop_the_last_handle(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    // The backstop may get to the waker first, so this goes on until a callback has.
    for _ in 0..100 {
        let (device, stream, rig) = blocking(cx)?;
        let (x, latch) = (stream.upload(&[5u8])?, Latch::hold(&stream)?);
        let (mut event, (send, woken)) = (stream.record(), mpsc::channel());
        let owned = Mutex::new(Some((event.clone(), device, stream, x)));
        let inline = waker(move || {
            let (mut event, device, stream, x) = owned.lock().unwrap().take().unwrap();
            _ = poll(&mut event, Waker::noop());
            let mut y = stream.upload(&[0u8; 3000]).unwrap();
            stream.copy(&x, y.slice_mut(..1).unwrap()).unwrap();
            let data = device.stream().unwrap().download(&y);
            _ = (device.memory(), stream.pending_ops());
            if is_ringing() {
                let never = Timeline::new();
                fails(never.at(1).wait(), Deadlock, &["waker"]);
            }
            drop((device, stream, x, y));
            send.send((data, is_ringing())).unwrap();
        });
        assert!(poll(&mut event, &inline).is_pending());
        eventually("a notification is armed", || rig.armed.load(SeqCst) > 0);
        latch.open();
        let (data, ringing) = woken.recv()?;
        assert_eq!(block_on(data)?[..2], [5, 0]);
        eventually("all is released", || rig.live() == 0);
        if ringing {
            return Ok(());
        }
    }
    panic!("no waker ever ran on the driver's callback")
}

/// Has `wake` called as the waker of some work, and says whether the driver's callback did that.
/// `meanwhile` runs on another thread, as Intel's runtime calls back in the call that opens a latch.
fn on_wake(
    stream: &Stream,
    wake: impl FnOnce() + Send + 'static,
    meanwhile: impl FnOnce() + Send,
) -> Outcome<bool> {
    let (latch, mut event, (send, woken)) =
        (Latch::hold(stream)?, stream.record(), mpsc::channel());
    let wake = Mutex::new(Some(wake));
    let once = waker(move || {
        if let Some(wake) = wake.lock().unwrap().take() {
            wake();
            _ = send.send(is_ringing());
        }
    });
    assert!(poll(&mut event, &once).is_pending());
    // For the notification to be armed.
    thread::sleep(Duration::from_millis(5));
    thread::scope(|scope| {
        scope.spawn(meanwhile);
        latch.open();
    });
    Ok(woken.recv_timeout(PATIENCE)?)
}

/// Work that is queued or under way keeps its device, so the one that goes here is another, at rest.
fn a_waker_may_drop_all_that_is_left_of_a_device(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    let (_, ringer, _) = blocking(cx)?;
    for _ in 0..100 {
        let (device, stream, rig) = blocking(cx)?;
        let (x, kernels) = (stream.upload(&[5u8])?, Kernels::build(&device)?);
        // A stream leaves its device to a worker, so it goes first.
        drop(stream);
        block_on(device.clone().close())?;
        let ringing = on_wake(&ringer, move || drop((x, kernels, device)), || ())?;
        eventually("all is released", || rig.live() == 0);
        if ringing {
            return Ok(());
        }
    }
    panic!("no waker ever ran on the driver's callback")
}

fn a_waker_may_submit_while_a_submit_waits_for_it(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    for _ in 0..100 {
        let (device, shared, rig) = blocking(cx)?;
        rig.submit_waits_for_callbacks.set();
        let (target, (entered, has_entered)) = (shared.clone(), mpsc::channel());
        let submit = move || {
            _ = entered.send(());
            eventually("a submit waits for us", || !is_ringing() || rig.submits_held.get() > 0);
            drop(target.record_timed());
        };
        let other = shared.clone();
        let overlap = move || drop(has_entered.recv().map(|()| other.record_timed()));
        let ringing = on_wake(&device.stream()?, submit, overlap)?;
        shared.record().wait()?;
        assert_eq!(shared.total_ops(), 2);
        if ringing {
            return Ok(());
        }
    }
    panic!("no waker ever ran on the driver's callback")
}

fn a_submit_that_waits_for_a_callback_does_not_deadlock(cx: &Context) -> Outcome {
    let (device, shared, rig) = blocking(cx)?;
    rig.submit_waits_for_callbacks.set();
    let stamps = Count::default();
    on_threads(4, |_| {
        let own = device.stream()?;
        for _ in 0..25 {
            let (latch, mut event) = (Latch::hold(&own)?, own.record());
            let (target, stamps, (send, woken)) = (shared.clone(), stamps.clone(), mpsc::channel());
            let submits = waker(move || {
                send.send(target.record_timed()).inspect(|()| stamps.add()).unwrap();
            });
            assert!(poll(&mut event, &submits).is_pending());
            latch.open();
            works(&shared);
            woken.recv()?.wait()?;
        }
        Ok(())
    })?;
    eventually("every waker has submitted", || stamps.get() == 100);
    Ok(())
}

fn a_panicking_waker_harms_nobody_else(cx: &Context) -> Outcome {
    let (_, stream, _) = blocking(cx)?;
    let (latch, timeline, woken) = (Latch::hold(&stream)?, Timeline::new(), Count::default());
    let mut events = [stream.record(), timeline.at(1)].map(|event| vec![event; 5]);
    for event in events.iter_mut().flatten() {
        let woken = woken.clone();
        let panics = waker(move || {
            woken.add();
            panic!("in a waker");
        });
        assert!(poll(event, &panics).is_pending());
    }
    timeline.signal(1);
    latch.open();
    eventually("every waker is woken", || woken.get() == 10);
    events.into_iter().flatten().try_for_each(block_on)?;
    works(&stream);
    Ok(())
}

fn a_destructor_may_panic_or_queue_work(cx: &Context) -> Outcome {
    let ((device, stream), ran) = (cx.open()?, Count::default());
    let doomed = device.stream()?;
    let hostile = || {
        let (stream, doomed, ran) = (stream.clone(), doomed.clone(), ran.clone());
        OnDrop(move || {
            _ = (doomed.record_timed(), doomed.pending_ops());
            stream.call(ran.adder()).unwrap();
            panic!("in a destructor");
        })
    };
    // Closures that a failure skips, a waker's last reference, and a result that nobody wants.
    let (gate, [a, b, c, d]) = (gate(&doomed)?, [(); 4].map(|()| hostile()));
    doomed.call(move || drop(a))?;
    let foreign = move |_: &Raw| {
        drop(b);
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { doomed.enqueue((), foreign) }?;
    let (mut opened, door) = (gate.at(1), Door::closed());
    assert!(poll(&mut opened, &waker(move || _ = &c)).is_pending());
    let held = door.clone();
    drop(device.run(move || (held.pass(), d)));
    door.open();
    gate.fail("cancelled");
    eventually("each destructor's work has run", || ran.get() == 4);
    block_on(device.run(|| ()))?;
    works(&stream);
    Ok(())
}

fn slow_wakers_are_kept_off_the_drivers_thread(cx: &Context) -> Outcome {
    // Without them the reactor runs the wakers, and so follows no work while one is stuck.
    cx.needs_notifications()?;
    let ((device, stream, rig), total) = (blocking(cx)?, 1000);
    // Most wait in the backlog, as on a GPU, so the feeder has to go on too.
    rig.depth.get_or_init(|| 200);
    let (kernels, latch) = (Kernels::build(&device)?, Latch::hold_many(&stream)?);
    let (woken, in_the_way) = (Count::default(), Count::default());
    let (count, count_in_the_way) = (woken.adder(), in_the_way.adder());
    let (door, ours) = (Door::closed(), thread::current().id());
    let stuck = door.clone();
    let slow = waker(move || {
        if is_ringing() {
            count_in_the_way();
        } else if thread::current().id() != ours {
            stuck.pass();
        }
        thread::sleep(Duration::from_millis(1));
        count();
    });
    let (mut events, mut rest) = (Vec::new(), None);
    for number in 0..total {
        if number == 100 {
            rest = Some(Latch::hold_many(&stream)?);
        }
        kernels.nothing(&stream)?;
        let mut event = stream.record();
        assert!(poll(&mut event, &slow).is_pending());
        events.push(event);
    }
    let first = latch.open_at_once();
    door.await_waiters(1);
    let rest = rest.and_then(Latch::open_at_once);
    eventually("the driver gets all while a waker is stuck", || rig.submissions.get() >= total);
    eventually("the device finishes while a waker is stuck", || stream.pending_ops() == 0);
    door.open();
    first.into_iter().chain(rest).for_each(Latch::open);
    (1..=total).for_each(|next| eventually("the next waker is woken", || woken.get() >= next));
    assert!(in_the_way.get() <= 50, "{} ran on the driver's thread", in_the_way.get());
    Ok(events.into_iter().try_for_each(block_on)?)
}
