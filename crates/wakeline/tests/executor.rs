//! The small executor on the real clock, with real threads.

use std::future::{pending, poll_fn};
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::thread;
use std::time::Duration;

use wakeline::executor::yield_now;
use wakeline::{Device, Error, ErrorKind, Line, Timeline};

#[test]
fn a_task_runs_while_an_event_is_awaited() -> wakeline::Result<()> {
    let (stream, gate) = (Device::open("cpu")?.stream()?, Timeline::new());
    stream.wait_for(&gate.at(1))?;
    let buffer = stream.upload(&[4u32, 5])?;

    let mut executor = wakeline::executor()?;
    executor.handle().spawn(async move {
        yield_now().await;
        gate.signal(1);
    });
    assert_eq!(executor.run(stream.download(&buffer))??, [4, 5]);
    Ok(())
}

#[test]
fn device_waits_are_never_taken_for_a_stall() -> wakeline::Result<()> {
    let stream = Device::open("cpu")?.stream()?;
    let mut executor = wakeline::executor()?;
    let mut buffer = stream.zeros::<u32>(1 << 12)?;
    for value in 0..300 {
        stream.fill(&mut buffer, value)?;
        assert_eq!(executor.run(stream.download(&buffer))??.last(), Some(&value));
    }
    Ok(())
}

#[test]
fn wakes_from_another_thread_interrupt_the_idle() {
    for far_timer in [false, true] {
        let mut executor = wakeline::executor().unwrap();
        if far_timer {
            executor.handle().spawn(executor.handle().sleep(Duration::MAX));
        }
        let (send, receive) = mpsc::channel::<Waker>();
        thread::spawn(move || receive.into_iter().for_each(Waker::wake));
        let mut polls = 0;
        let outcome = executor.run(poll_fn(|cx| {
            polls += 1;
            if polls == 5000 {
                return Poll::Ready(());
            }
            send.send(cx.waker().clone()).unwrap();
            Poll::Pending
        }));
        assert_eq!(outcome, Ok(()));
    }
}

#[test]
fn a_waker_dropped_on_another_thread_ends_the_idle_with_an_error() {
    let mut executor = wakeline::executor().unwrap();
    for _ in 0..200 {
        let stalled = executor.run(async {
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            thread::spawn(move || drop(waker));
            pending::<()>().await;
        });
        assert_eq!(Error::from(stalled.unwrap_err()).kind(), ErrorKind::Deadlock);
    }
}

#[test]
fn a_store_from_another_thread_is_seen_under_every_plan() {
    for plan in ["auto", "spin", "block", "flag", "flag+predict:margin_us=10"] {
        let mut executor = wakeline::executor().unwrap().wait(plan.parse().unwrap());
        let (handle, line) = (executor.handle(), Arc::new(Line::new(0)));
        let (send, receive) = mpsc::channel();
        let written = line.clone();
        thread::spawn(move || receive.into_iter().for_each(|value| written.store(value)));
        for value in 1..=20 {
            // The yield lets the wait begin before the store.
            let (wait, send) = (handle.spawn(handle.reached(line.clone(), value)), send.clone());
            handle.spawn(async move {
                yield_now().await;
                send.send(value).unwrap();
            });
            assert_eq!((executor.run(wait), line.load()), (Ok(Ok(())), value), "{plan}");
        }
    }
}

#[test]
fn a_sleep_never_ends_before_its_deadline() {
    let mut executor = wakeline::executor().unwrap();
    let handle = executor.handle();
    let deadline = handle.now() + Duration::from_micros(300);
    executor.run(handle.sleep_until(deadline)).unwrap();
    assert!(handle.now() >= deadline);
}
