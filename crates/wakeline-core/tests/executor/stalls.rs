use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::thread;

use wakeline_core::Line;
use wakeline_core::executor::{JoinHandle, yield_now};

use crate::{begin, start, us};

async fn own_waker() -> Waker {
    poll_fn(|cx| Poll::Ready(cx.waker().clone())).await
}

#[test]
fn tasks_that_join_each_other_stall() {
    let (mut executor, handle, _) = start("auto");
    let slot = Rc::new(Cell::new(None::<JoinHandle<()>>));
    let second = slot.clone();
    let first = handle.spawn(async move { second.take().unwrap().await });
    slot.set(Some(handle.spawn(first)));
    assert_eq!(executor.run(pending::<()>()).unwrap_err().tasks, 3);
    assert_eq!(executor.run(async { "still usable" }), Ok("still usable"));
}

#[test]
fn the_waker_of_a_finished_task_hides_no_stall() {
    let (mut executor, handle, _) = start("auto");
    let stale = executor.run(handle.spawn(own_waker())).unwrap();
    assert_eq!(executor.run(pending::<()>()).unwrap_err().tasks, 1);
    drop(stale);
}

#[test]
fn a_finished_wait_that_is_never_polled_again_hides_no_stall() {
    let (mut executor, handle, _) = start("spin");
    let line = Arc::new(Line::new(0));
    let stalled = executor.run(async {
        let mut wait = handle.reached(line.clone(), 1);
        begin(&mut wait).await;
        handle.sleep(us(100)).await;
        line.store(1);
        pending::<()>().await;
    });
    assert!(stalled.is_err());
}

#[test]
fn a_waker_that_another_thread_wakes_and_drops_is_never_a_stall() {
    let (mut executor, _, _) = start("auto");
    let (send, receive) = mpsc::channel::<Waker>();
    let thread = thread::spawn(move || receive.into_iter().for_each(Waker::wake));
    let mut polls = 0;
    let outcome = executor.run(poll_fn(|cx| {
        polls += 1;
        if polls == 200 {
            return Poll::Ready(());
        }
        send.send(cx.waker().clone()).unwrap();
        Poll::Pending
    }));
    assert_eq!(outcome, Ok(()));
    drop(send);
    thread.join().unwrap();
}

#[test]
fn dropping_the_last_waker_on_another_thread_is_a_stall() {
    let (mut executor, _, _) = start("auto");
    let stalled = executor.run(async {
        yield_now().await;
        let waker = own_waker().await;
        thread::spawn(move || drop(waker));
        pending::<()>().await;
    });
    assert_eq!(stalled.unwrap_err().tasks, 1);
}
