//! A machine in virtual time: a device, a timer that fires late, and a slow notification.

use core::time::Duration;

use wakeline_core::*;

pub const fn us(n: u64) -> Duration {
    Duration::from_micros(n)
}

/// From a notification to the waiter running.
pub const WAKE: Duration = us(50);

pub struct Machine {
    pub plan: WaitPlan,
    pub oversleep: Duration,
    pub rows: u64,
    pub clock: ManualClock,
    pub estimator: Estimator,
    pub budget: SpinBudget,
}

pub struct Run {
    /// From the end of the work to the waiter resuming.
    pub latency: Duration,
    pub steps: Vec<Step>,
    pub report: Report,
}

impl Machine {
    pub fn new(plan: &str) -> Self {
        Self {
            plan: plan.parse().unwrap(),
            oversleep: us(60),
            rows: 0,
            clock: ManualClock::new(),
            estimator: Estimator::new(),
            budget: SpinBudget::new(),
        }
    }

    pub fn start(&self, kernel: u64) -> Wait {
        let now = self.clock.now();
        let mut work = Work::new(Signature::of(&[kernel]), now);
        work.rows = self.rows;
        Wait::new(&self.plan, work, now, &self.estimator)
    }

    /// Waits for one run of `kernel`.
    pub fn run(&mut self, kernel: u64, took: Duration) -> Run {
        let finish = self.clock.now() + took;
        let mut wait = self.start(kernel);
        let mut steps = Vec::new();
        loop {
            let now = self.clock.now();
            wait.should_query(now);
            let step = wait.step(now, now >= finish, &self.budget);
            self.clock.advance_to(match step {
                Step::Sleep(until) => (until + self.oversleep).min(finish + WAKE),
                Step::Spin(until) => until.min(finish),
                Step::Park => finish + WAKE,
                _ => break,
            });
            steps.push(step);
        }
        wait.learn(Some(finish), &mut self.estimator);
        Run { latency: self.clock.now() - finish, steps, report: wait.report() }
    }

    /// The last of 40 equal runs.
    pub fn steady(&mut self, kernel: u64, took: Duration) -> Run {
        for _ in 1..40 {
            self.run(kernel, took);
        }
        self.run(kernel, took)
    }
}
