//! A device whose store, like a real one's, does not end the executor's idle.

use std::cell::Cell;
use std::rc::Rc;
use std::task::Waker;
use std::time::Duration;

use wakeline_core::executor::{Executor, Host};
use wakeline_core::{Clock, Ending, Line, ManualClock, Report, Time};

use crate::us;

const OVERSLEEP: Duration = us(20);

#[derive(Default)]
struct Machine {
    clock: ManualClock,
    line: Rc<Line>,
    finish: Cell<Option<Time>>,
    idles: Cell<u32>,
}

impl Machine {
    fn advance_to(&self, time: Time) {
        self.clock.advance_to(time);
        if self.finish.get().is_some_and(|finish| finish <= time) {
            self.finish.set(None);
            self.line.store(self.line.load() + 1);
        }
    }

    /// Runs one job, and gives how late the waiter resumed.
    fn job(&self, executor: &mut Executor, took: Duration) -> (Duration, Report) {
        let finish = self.now() + took;
        self.finish.set(Some(finish));
        self.idles.set(0);
        let wait = executor.handle().reached(self.line.clone(), self.line.load() + 1);
        let report = executor.run(wait.report()).unwrap().unwrap();
        (self.now() - finish, report)
    }
}

impl Clock for Machine {
    fn now(&self) -> Time {
        self.clock.now()
    }
}

impl Host for Machine {
    fn idle(&self, until: Option<Time>) {
        self.idles.set(self.idles.get() + 1);
        self.advance_to(until.expect("an awaited line needs a deadline") + OVERSLEEP);
    }

    fn interrupter(&self) -> Waker {
        Waker::noop().clone()
    }

    fn watch(&self, _: &Line, _: u64, until: Time) {
        self.advance_to(self.finish.get().map_or(until, |finish| finish.min(until)));
    }
}

#[test]
fn a_parked_wait_is_late_by_a_bounded_share_of_its_length() {
    let machine = Rc::new(Machine::default());
    let mut executor = Executor::new(machine.clone()).wait("block".parse().unwrap());
    for (took, bound) in [(us(333), us(50)), (us(32_000), us(500)), (us(1_000_000), us(1000))] {
        assert!(machine.job(&mut executor, took).0 <= bound + OVERSLEEP, "{took:?}");
    }
    assert!(machine.idles.get() < 1200);
}

#[test]
fn steady_work_comes_to_be_caught_at_once_after_few_wakes() {
    let machine = Rc::new(Machine::default());
    let mut executor = Executor::new(machine.clone());
    let assorted = (1..=25).map(|n| us(200 + n * 3779 % 9800));
    for took in [us(2000), us(200), us(10_000), us(4321), us(4100)].into_iter().chain(assorted) {
        for _ in 0..100 {
            machine.job(&mut executor, took);
        }
        let (late, report) = machine.job(&mut executor, took);
        assert_eq!((late, report.ending), (us(0), Ending::Spin), "{took:?}");
        assert!(report.spun <= us(60), "{took:?}: {report:?}");
        assert!(u128::from(machine.idles.get()) <= took.as_millis() + 1);
    }
}

#[test]
fn work_that_ends_early_in_a_sleep_is_seen_within_a_millisecond() {
    let machine = Rc::new(Machine::default());
    let mut executor = Executor::new(machine.clone());
    for _ in 0..40 {
        machine.job(&mut executor, us(10_000));
    }
    let (late, report) = machine.job(&mut executor, us(1100));
    assert_eq!(report.ending, Ending::Sleep);
    assert!(late <= us(1000) + OVERSLEEP);
}
