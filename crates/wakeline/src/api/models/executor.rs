//! The small executor's wakes, on the host that `wakeline::executor` gives it.

use wakeline_core::loom::kit::*;

use crate::executor;

#[test]
fn a_wake_from_another_thread_is_neither_lost_nor_taken_for_a_stall() {
    large_model(|| executor().unwrap().run(woken_from_afar(|| ())).unwrap());
}

#[test]
fn a_wake_is_not_lost_as_the_executor_sets_its_alarm() {
    large_model(|| {
        let mut executor = executor().unwrap();
        executor.handle().spawn(executor.handle().sleep(Duration::from_secs(60)));
        executor.run(woken_from_afar(|| ())).unwrap();
    });
}

#[test]
fn the_last_waker_to_be_dropped_tells_of_the_stall() {
    large_model(|| {
        let forgotten = std::future::poll_fn(|cx| {
            let waker = cx.waker().clone();
            spawn(move || drop(waker));
            Poll::<()>::Pending
        });
        assert_eq!(executor().unwrap().run(forgotten).unwrap_err().tasks, 1);
    });
}
