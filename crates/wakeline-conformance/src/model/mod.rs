//! Random programs, checked against a sequential model of the guarantees.
//!
//! `program` draws the steps, and a `recipe` for each graph. `run` takes each on the runtime, through `calls`, and on the `oracle`.
//! It checks data, which calls are refused, which futures fail and why, that nothing passes a hold
//! or waits for one that it does not need, and that host calls run once and in order.

mod calls;
mod oracle;
mod pending;
mod program;
mod recipe;
mod run;
mod world;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use fastrand::Rng;
pub use pending::Pending;
use program::Program;
use run::Run;
pub use world::{Settings, World};

use crate::context::{Outcome, Stop};

/// What programs have done.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub programs: u64,
    /// Calls that queue an operation.
    pub calls: u64,
    /// The replays that were accepted.
    pub replays: u64,
    /// The streams that were cancelled at a hold.
    pub cancels: u64,
    /// The calls that gave an error.
    pub refused: u64,
    /// Of those, the ones that named a poisoned buffer.
    pub poisoned: u64,
    /// Overwrites of a poisoned buffer.
    pub healed: u64,
    /// Futures that gave `Ok`.
    pub succeeded: u64,
    /// Futures that gave `Err`.
    pub failed: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.programs += more.programs;
        self.calls += more.calls;
        self.replays += more.replays;
        self.cancels += more.cancels;
        self.refused += more.refused;
        self.poisoned += more.poisoned;
        self.healed += more.healed;
        self.succeeded += more.succeeded;
        self.failed += more.failed;
    }
}

impl World {
    /// Runs a program, or two at once. A failure lists the program.
    pub fn play(&self, rng: &mut Rng) -> Outcome<Tally> {
        let alone = rng.u32(..4) > 0;
        let mut draw = || Program::random(rng.fork(), self.devices.len());
        let (ours, theirs) = (draw(), (!alone).then(draw));
        let tally = thread::scope(|scope| -> Outcome<Tally> {
            let other = theirs.as_ref().map(|program| scope.spawn(|| self.run(program, false)));
            let mut tally = self.run(&ours, alone)?;
            if let Some(other) = other {
                tally += other.join().expect("a run catches its panics")?;
            }
            Ok(tally)
        })?;
        if !self.is_lost() {
            let idle = catch_unwind(AssertUnwindSafe(|| self.check_idle()));
            idle.map_err(|_| self.report(&ours, ours.steps.len()))?;
        }
        Ok(tally)
    }

    fn run(&self, program: &Program, alone: bool) -> Outcome<Tally> {
        let (mut tally, mut reached) = (Tally { programs: 1, ..Tally::default() }, 0);
        let mut run = match Run::new(self, &program.layout, alone, &mut tally) {
            // Havoc may outlast the program that caused it.
            Err(_) if self.settings.havoc => return Ok(Tally::default()),
            run => run?,
        };
        let ended = catch_unwind(AssertUnwindSafe(|| {
            for step in &program.steps {
                run.take(step);
                reached += 1;
                run.step = reached;
            }
            run.finish();
        }));
        ended.map(|()| tally).map_err(|_| self.report(program, reached))
    }

    /// The panic has printed what went wrong.
    fn report(&self, program: &Program, reached: usize) -> Stop {
        let steps = program.steps.iter().take(reached + 1).enumerate();
        let steps: String = steps.map(|(at, step)| format!("\n{at:4} {step:?}")).collect();
        let (settings, layout, all) = (&self.settings, &program.layout, program.steps.len());
        Stop::Fail(format!("at step {reached} of {all}, with\n{settings:?}\n{layout:?}{steps}"))
    }
}
