use std::cell::{Cell, RefCell};
use std::future::pending;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use wakeline_core::Time;
use wakeline_core::executor::yield_now;

use crate::{begin, start, us};

#[test]
fn yielding_tasks_take_turns() {
    let (mut executor, handle, _) = start("auto");
    let log = Rc::new(RefCell::new(String::new()));
    let [a, b] = ['a', 'b'].map(|name| {
        let log = log.clone();
        handle.spawn(async move {
            for _ in 0..3 {
                log.borrow_mut().push(name);
                yield_now().await;
            }
        })
    });
    executor.run(async { (a.await, b.await) }).unwrap();
    assert_eq!(*log.borrow(), "ababab");
}

#[test]
fn ten_thousand_timers_each_fire_on_time() {
    let (mut executor, handle, _) = start("auto");
    let delay = |n: u64| us(n * 7919 % 1000);
    let spawn = |n| {
        let inner = handle.clone();
        handle.spawn(async move {
            inner.sleep(delay(n)).await;
            inner.now()
        })
    };
    for (n, task) in (0..).zip((0..10_000).map(spawn).collect::<Vec<_>>()) {
        assert_eq!(executor.run(task), Ok(Time::ZERO + delay(n)));
    }
}

#[test]
fn a_task_that_always_yields_starves_no_timer() {
    let (mut executor, handle, clock) = start("auto");
    handle.spawn(async move {
        loop {
            clock.advance(us(10));
            yield_now().await;
        }
    });
    executor.run(handle.sleep(us(100))).unwrap();
    assert_eq!(handle.now(), Time::ZERO + us(110));
}

#[test]
fn work_inside_a_wait_is_busy_and_the_rest_is_idle() {
    let (mut executor, handle, clock) = start("auto");
    handle.spawn(async move { clock.advance(us(300)) });
    executor.run(handle.sleep(us(1000))).unwrap();
    let usage = executor.usage();
    assert_eq!((usage.busy, usage.idle, usage.watching), (us(300), us(700), us(0)));
}

#[test]
fn a_dropped_sleep_leaves_no_deadline() {
    let (mut executor, handle, _) = start("auto");
    let stalled = executor.run(async {
        begin(&mut handle.sleep(us(5))).await;
        pending::<()>().await;
    });
    assert!(stalled.is_err());
    assert_eq!(handle.now(), Time::ZERO);
}

#[test]
fn a_join_wakes_a_waker_that_is_not_the_tasks_own() {
    struct Flag(AtomicBool);
    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }
    let (mut executor, handle, _) = start("auto");
    let flag = Arc::new(Flag(AtomicBool::new(false)));
    let waker = Waker::from(flag.clone());
    let polled = executor.run(async {
        let mut task = handle.spawn(async { 7 });
        assert!(Pin::new(&mut task).poll(&mut Context::from_waker(&waker)).is_pending());
        handle.sleep(us(1)).await;
        Pin::new(&mut task).poll(&mut Context::from_waker(&waker))
    });
    assert_eq!((polled, flag.0.load(SeqCst)), (Ok(Poll::Ready(7)), true));
}

#[test]
fn a_panic_passes_through_and_spares_the_other_tasks() {
    let (mut executor, handle, _) = start("auto");
    let bad = handle.spawn(async { panic!("on purpose") });
    let good = handle.spawn(async { 1 });
    assert!(catch_unwind(AssertUnwindSafe(|| executor.run(pending::<()>()))).is_err());
    assert_eq!(executor.run(good), Ok(1));
    assert_eq!(executor.run(bad).map_err(|stall| stall.tasks), Err::<(), _>(1));
}

#[test]
fn dropping_the_executor_drops_its_tasks_and_any_spawned_later() {
    let (mut executor, handle, _) = start("auto");
    let polls = Rc::new(Cell::new(0));
    let task = || {
        let (polls, sleep) = (polls.clone(), handle.sleep(us(10)));
        async move {
            polls.set(polls.get() + 1);
            sleep.await;
        }
    };
    handle.spawn(task());
    executor.run(yield_now()).unwrap();
    drop(executor);
    handle.spawn(task());
    assert_eq!((polls.get(), Rc::strong_count(&polls)), (1, 1));
}
