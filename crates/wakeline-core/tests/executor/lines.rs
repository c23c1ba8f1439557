use std::cell::RefCell;
use std::future::pending;
use std::num::NonZeroU32;
use std::rc::Rc;
use std::time::Duration;

use wakeline_core::executor::{Executor, Handle, Reached, yield_now};
use wakeline_core::{Ending, Line, Report, Time};

use crate::{begin, start, us};

/// A device that stores `value` after `took`.
fn submit(handle: &Handle, line: &Rc<Line>, value: u64, took: Duration) {
    let (line, delay) = (line.clone(), handle.sleep(took));
    handle.spawn(async move {
        delay.await;
        line.store(value);
    });
}

/// Runs one job, and gives how late the waiter resumed.
fn job(
    executor: &mut Executor,
    took: Duration,
    hints: impl FnOnce(Reached) -> Reached,
) -> (Duration, Report) {
    let (handle, line) = (executor.handle(), Rc::new(Line::new(0)));
    let finish = handle.now() + took;
    submit(&handle, &line, 1, took);
    let report = executor.run(hints(handle.reached(line, 1)).report()).unwrap().unwrap();
    (handle.now() - finish, report)
}

#[test]
fn waiters_resume_at_their_own_values_across_the_wrap() {
    let (mut executor, handle, _) = start("auto");
    let first = u64::MAX - 4;
    let line = Rc::new(Line::new(first));
    let tasks: Vec<_> = (0..1000)
        .map(|n| {
            let (step, inner) = (n % 10 + 1, handle.clone());
            let wait = handle.reached(line.clone(), first.wrapping_add(step));
            (step, handle.spawn(async move { wait.await.map(|()| inner.now()) }))
        })
        .collect();
    for step in 1..=10 {
        submit(&handle, &line, first.wrapping_add(step), us(100 * step));
    }
    for (step, task) in tasks {
        assert_eq!(executor.run(task), Ok(Ok(Time::ZERO + us(100 * step))));
    }
}

#[test]
fn a_failure_reaches_only_the_values_not_yet_stored() {
    let (mut executor, handle, _) = start("block");
    let line = Rc::new(Line::new(0));
    let tasks = [1, 2, 3].map(|value| handle.spawn(handle.reached(line.clone(), value)));
    executor.run(handle.sleep(us(100))).unwrap();
    line.store(1);
    line.fail(NonZeroU32::new(9).unwrap());
    let codes = tasks.map(|task| executor.run(task).unwrap().map_err(|error| error.code.get()));
    assert_eq!(codes, [Ok(()), Err(9), Err(9)]);
}

#[test]
fn a_dropped_wait_disturbs_no_other_and_leaves_nothing_behind() {
    let (mut executor, handle, _) = start("auto");
    let line = Rc::new(Line::new(0));
    let kept = handle.spawn(handle.reached(line.clone(), 1));
    submit(&handle, &line, 1, us(500));
    for value in [1, 2] {
        executor.run(begin(&mut handle.reached(line.clone(), value))).unwrap();
    }
    assert_eq!(executor.run(kept), Ok(Ok(())));
    assert_eq!(Rc::strong_count(&line), 1);
    assert!(executor.run(pending::<()>()).is_err());
}

#[test]
fn a_wait_that_is_never_polled_again_stops_spinning() {
    let (mut executor, handle, _) = start("spin");
    let mut wait = handle.reached(Rc::new(Line::new(0)), 1);
    executor.run(begin(&mut wait)).unwrap();
    executor.run(handle.sleep(us(10_000))).unwrap();
    assert_eq!(executor.usage().watching, us(25));
}

#[test]
fn steady_work_is_slept_through_and_caught_by_a_short_spin() {
    for took in [us(500), us(2000), us(10_000)] {
        let (mut executor, _, _) = start("auto");
        assert_eq!(job(&mut executor, took, |wait| wait).1.ending, Ending::Park);
        let (_, report) = (0..40).map(|_| job(&mut executor, took, |wait| wait)).last().unwrap();
        assert_eq!(report.ending, Ending::Spin, "{took:?}");
        assert!(report.spun < took / 10 && report.slept > took * 9 / 10, "{report:?}");
    }
}

#[test]
fn work_that_becomes_shorter_is_learnt_again() {
    let (mut executor, _, _) = start("auto");
    for took in [us(5000), us(1300)] {
        let (_, report) = (0..60).map(|_| job(&mut executor, took, |wait| wait)).last().unwrap();
        assert_eq!(report.ending, Ending::Spin, "{took:?}");
    }
}

#[test]
fn keys_are_learnt_apart() {
    let (mut executor, _, _) = start("auto");
    for round in 0..40 {
        for took in [us(400), us(3000)] {
            let (_, report) = job(&mut executor, took, |wait| wait.key(took));
            assert!(round < 20 || report.ending == Ending::Spin && report.spun < us(100));
        }
    }
}

#[test]
fn rows_pick_the_band() {
    let (mut executor, _, _) = start("spin;rows>=32:block");
    assert_eq!(job(&mut executor, us(300), |wait| wait.rows(31)).1.spun, us(300));
    assert_eq!(job(&mut executor, us(300), |wait| wait.rows(32)).1.parked, us(300));
    assert_eq!(executor.usage().watching, us(300));
}

#[test]
fn a_flag_plan_counts_its_parks_and_backstops() {
    let (mut executor, _, _) = start("flag:park_us=100,backstop_us=400");
    let (late, report) = job(&mut executor, us(950), |wait| wait);
    assert_eq!((late, report.parks, report.backstop_queries), (us(0), 10, 2));
}

#[test]
fn the_same_program_replays_the_same_schedule() {
    let replay = || {
        let (mut executor, handle, clock) = start("auto");
        let log = Rc::new(RefCell::new(Vec::new()));
        let tasks = [1, 2, 3].map(|id| {
            let (inner, clock, log) = (handle.clone(), clock.clone(), log.clone());
            handle.spawn(async move {
                let line = Rc::new(Line::new(0));
                for value in 1..=30 {
                    submit(&inner, &line, value, us(id * 310 + value % 3));
                    let wait = inner.reached(line.clone(), value).key(id);
                    clock.advance(us(id * 7));
                    yield_now().await;
                    let report = wait.report().await;
                    log.borrow_mut().push((id, inner.now(), report));
                }
            })
        });
        for task in tasks {
            executor.run(task).unwrap();
        }
        (log.take(), executor.usage())
    };
    let first = replay();
    assert_eq!(first.0.len(), 90);
    assert_eq!(first, replay());
}
