//! A machine in virtual time: a device, a timer that fires late, and a slow notification.

#![allow(dead_code, reason = "each file of tests uses a part")]

use core::time::Duration;

use wakeline_core::*;

pub const fn us(n: u64) -> Duration {
    Duration::from_micros(n)
}

pub fn micros(n: f64) -> Duration {
    Duration::from_secs_f64(n / 1e6)
}

/// From a notification to the waiter running, unless a test says otherwise.
pub const WAKE: Duration = us(50);

pub struct Machine {
    pub plan: WaitPlan,
    pub oversleep: Duration,
    pub wake: Duration,
    /// From the device passing a point to its notification.
    pub lateness: Duration,
    /// Whether the device stands still while the waiter spins.
    pub shares_core: bool,
    pub rows: u64,
    pub key: u64,
    pub marks: Marks,
    pub clock: ManualClock,
    pub estimator: Estimator,
    pub core: SpinCore,
    tally: Tally,
}

/// One operation of a step.
#[derive(Clone, Copy)]
pub struct Op {
    pub kernel: u64,
    pub size: u64,
    pub took: Duration,
}

pub const fn op(kernel: u64, took: Duration) -> Op {
    Op { kernel, size: 0, took }
}

pub struct Run {
    /// From the end of the work to the waiter resuming.
    pub latency: Duration,
    pub round_trip: Duration,
    /// How often a timer or a mark woke the waiter in vain or to spin.
    pub wakes: u32,
    pub steps: Vec<Step>,
    pub report: Report,
    pub wanted: [u64; 2],
}

impl Machine {
    pub fn new(plan: &str) -> Self {
        Self {
            plan: plan.parse().unwrap(),
            oversleep: us(60),
            wake: WAKE,
            lateness: us(0),
            shares_core: false,
            rows: 0,
            key: 0,
            marks: Marks::Anywhere,
            clock: ManualClock::new(),
            estimator: Estimator::new(),
            core: SpinCore::new(),
            tally: Tally::default(),
        }
    }

    pub fn start(&self, kernel: u64) -> Wait {
        let now = self.clock.now();
        Wait::new(&self.plan, Work::new(Signature::of(&[kernel]), now), now, &self.estimator)
    }

    /// Waits for one run of `kernel`.
    pub fn run(&mut self, kernel: u64, took: Duration) -> Run {
        self.step(&[op(kernel, took)])
    }

    /// The last of 40 equal runs.
    pub fn steady(&mut self, kernel: u64, took: Duration) -> Run {
        for _ in 1..40 {
            self.run(kernel, took);
        }
        self.run(kernel, took)
    }

    fn queue(&mut self, ops: &[Op]) -> Work {
        let before = self.tally;
        let load = |op: &Op| Load::new(Signature::of(&[op.kernel]), op.size);
        self.tally = ops.iter().map(load).fold(before, Tally::then);
        self.tally.end_step();
        let mut work = Work::between(&before, &self.tally, self.key, self.clock.now());
        (work.rows, work.marks) = (self.rows, self.marks);
        work
    }

    /// Queues `ops`, and waits for the last as the runtime does.
    pub fn step(&mut self, ops: &[Op]) -> Run {
        let (work, began) = (self.queue(ops), self.clock.now());
        let mut wait = Wait::new(&self.plan, work, began, &self.estimator);
        let mut finish = ops.iter().fold(began, |time, op| time + op.took);
        let (mut steps, mut wakes) = (Vec::new(), 0);
        loop {
            let now = self.clock.now();
            let mark = |wait: &Wait| {
                let tail = ops.iter().rev().take(wait.next_mark()? as usize);
                Some(tail.fold(finish, |time, op| time - op.took))
            };
            while let Some(passed) = mark(&wait).filter(|passed| *passed <= now) {
                let rung = Some(passed + self.lateness).filter(|rung| *rung <= now);
                if wait.pass_mark(rung, now) && now < finish {
                    wait.forecast_tail(now, &self.estimator);
                }
            }
            wait.should_query(now);
            let step = wait.step(now, now >= finish, &self.core);
            let next = mark(&wait).unwrap_or(finish);
            let notified = next + self.lateness + self.wake;
            self.clock.advance_to(match step {
                Step::Sleep(until) => (until + self.oversleep).min(notified),
                Step::Spin(until) if self.shares_core => {
                    finish = finish + (until - now);
                    until
                }
                Step::Spin(until) => until.min(next),
                Step::Park => notified,
                _ => break,
            });
            let final_notice = self.clock.now() == finish + self.lateness + self.wake;
            wakes += u32::from(!matches!(step, Step::Spin(_)) && !final_notice);
            steps.push(step);
        }
        let (now, rung, report) = (self.clock.now(), finish + self.lateness, wait.report());
        let seen = match report.ending {
            Ending::Spin => Finish::Seen(now),
            _ if rung <= now => Finish::Notified(rung),
            _ => Finish::Unnotified,
        };
        wait.learn(seen, &mut self.estimator);
        assert_eq!(report.parked_because.is_some(), report.ending == Ending::Park, "{report:?}");
        let wanted = wait.wanted();
        Run { latency: now - finish, round_trip: now - began, wakes, steps, report, wanted }
    }

    /// Runs these steps, and sums up all but the first `warm_up`.
    pub fn series(&mut self, warm_up: usize, steps: impl IntoIterator<Item = Vec<Op>>) -> Summary {
        let runs: Vec<_> = steps.into_iter().map(|ops| self.step(&ops)).collect();
        Summary::of(&runs[warm_up..])
    }
}

#[derive(Debug)]
pub struct Summary {
    /// The share of the waits that ended in a spin.
    pub caught: f64,
    /// The share that heard of a mark.
    pub marked: f64,
    /// The share of a core spent on spinning, and on wakes that a parked wait would not have had.
    pub cpu: f64,
    pub median_latency: Duration,
    pub mean_round_trip: Duration,
}

impl Summary {
    pub fn of(runs: &[Run]) -> Self {
        let share = |is: fn(&Run) -> bool| {
            runs.iter().filter(|run| is(run)).count() as f64 / runs.len() as f64
        };
        let all: Duration = runs.iter().map(|run| run.round_trip).sum();
        let spent: Duration = runs.iter().map(|run| run.report.spun + WAKE * run.wakes).sum();
        let mut latencies: Vec<_> = runs.iter().map(|run| run.latency).collect();
        latencies.sort();
        Self {
            caught: share(|run| run.report.ending == Ending::Spin),
            marked: share(|run| run.report.marked),
            cpu: spent.div_duration_f64(all),
            median_latency: latencies[runs.len() / 2],
            mean_round_trip: all / runs.len() as u32,
        }
    }

    #[track_caller]
    pub fn assert(&self, least_caught: f64, most_cpu: f64) {
        assert!(self.caught >= least_caught && self.cpu <= most_cpu, "{self:?}");
    }
}

/// Seeded noise.
pub struct Noise(fastrand::Rng);

impl Noise {
    pub fn new() -> Self {
        Self(fastrand::Rng::with_seed(1))
    }

    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * self.0.f64()
    }

    /// `micros` with a nearly normal error, whose standard deviation is `sigma` of it.
    pub fn around(&mut self, mean: f64, sigma: f64) -> Duration {
        let normal = (0..12).map(|_| self.0.f64()).sum::<f64>() - 6.0;
        micros(mean * (1.0 + sigma * normal))
    }
}

/// The numbers of a file in `traces/`, a line at a time.
pub fn recorded(text: &str) -> impl Iterator<Item = Vec<f64>> {
    let numbers = |line: &str| line.split_whitespace().map(|it| it.parse().unwrap()).collect();
    text.lines().filter(|line| !line.starts_with('#')).map(numbers)
}
