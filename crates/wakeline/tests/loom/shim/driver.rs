//! A driver that checks what the runtime promises a back end. It has no thread: work runs at once,
//! or if the driver is paused, on the thread that resumes it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use crate::backend::{Backend, Command, Fence, Origin, Queue, Region};
use crate::memory::Block;
use crate::role::may_call_driver;
use crate::sync::Mutex;
use crate::{Bell, Error, Port, Progress, Result};

/// What becomes of a command.
#[derive(Clone, Copy)]
pub enum Fate {
    Runs,
    Faults,
    IsRefused,
}

impl Fate {
    pub fn command(self, block: Arc<Block>) -> Command {
        Command::Fill { to: Region { block, offset: 0, bytes: 1 }, pattern: [self as u8].into() }
    }
}

enum Step {
    Run { value: u64, block: Weak<Block>, faults: bool },
    Reach(u64),
    Wait { lane: usize, value: u64 },
}

/// What the driver has of one queue.
#[derive(Default)]
struct Lane {
    steps: VecDeque<Step>,
    submitted: u64,
    recorded: u64,
    reached: u64,
    fault: Option<u64>,
    bells: Vec<(u64, Bell)>,
}

#[derive(Default)]
struct State {
    lanes: Vec<Lane>,
    paused: bool,
    /// The lane and the value of each command that has run.
    log: Vec<(usize, u64)>,
}

impl State {
    /// Takes the next step of a lane, if it can.
    fn step(&mut self, at: usize) -> Option<()> {
        match *self.lanes[at].steps.front()? {
            Step::Wait { lane, value } => (self.lanes[lane].reached >= value).then_some(())?,
            Step::Reach(value) => self.lanes[at].reached = value,
            Step::Run { value, ref block, faults } => {
                assert!(block.strong_count() > 0, "memory was released while in flight");
                self.lanes[at].fault = self.lanes[at].fault.or(faults.then_some(value));
                self.log.push((at, value));
            }
        }
        self.lanes[at].steps.pop_front().map(drop)
    }
}

#[derive(Clone)]
pub struct Driver {
    state: Arc<Mutex<State>>,
    depth: usize,
}

impl Driver {
    pub fn new(depth: usize) -> Self {
        Self { state: Arc::default(), depth }
    }

    pub fn pause(&self) {
        self.change(|state| state.paused = true);
    }

    pub fn resume(&self) {
        self.change(|state| state.paused = false);
    }

    pub fn log(&self) -> Vec<(usize, u64)> {
        self.change(|state| state.log.clone())
    }

    /// Makes a change, runs what that lets run, and then rings.
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        assert!(may_call_driver(), "the driver was called from its own callback");
        let mut state = self.state.lock();
        let result = change(&mut state);
        while !state.paused && (0..state.lanes.len()).any(|at| state.step(at).is_some()) {}
        let mut due = Vec::new();
        for Lane { bells, reached, .. } in &mut state.lanes {
            due.extend(bells.extract_if(.., |(value, _)| value <= reached));
        }
        drop(state);
        due.into_iter().for_each(|(value, bell)| bell.ring(value));
        result
    }
}

impl Backend for Driver {
    fn queue(&self, _: &Origin) -> Result<Box<dyn Queue>> {
        let lane = self.change(|state| (state.lanes.len(), state.lanes.push(Lane::default())).0);
        Ok(Box::new(DriverQueue { driver: self.clone(), lane, busy: AtomicBool::new(false) }))
    }

    fn depth(&self) -> usize {
        self.depth
    }
}

struct DriverQueue {
    driver: Driver,
    lane: usize,
    /// Not one of loom's: it only records, and must add no ordering of its own.
    busy: AtomicBool,
}

impl DriverQueue {
    fn change<R>(&self, change: impl FnOnce(&mut Lane) -> R) -> R {
        self.driver.change(|state| change(&mut state.lanes[self.lane]))
    }

    /// A change that only the thread with the turn may make.
    fn in_turn(&self, change: impl FnOnce(&mut Lane) -> Result<()>) -> Result<()> {
        assert!(!self.busy.swap(true, Relaxed), "two threads have the turn");
        let result = self.change(change);
        self.busy.store(false, Relaxed);
        result
    }
}

impl Port for DriverQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.change(|lane| match (Progress::at(lane.reached), lane.fault) {
            (progress, Some(from)) => progress.failed_from(from, Error::invalid("a fault")),
            (progress, None) => progress,
        })
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.change(|lane| {
            assert!(value <= lane.recorded, "no record covers the notification");
            lane.bells.push((value, bell.clone()));
        });
        true
    }
}

impl Queue for DriverQueue {
    unsafe fn submit(&self, value: u64, command: &mut Command) -> Result<()> {
        self.in_turn(|lane| {
            assert!(value > lane.submitted.max(lane.recorded), "values do not rise");
            let unfinished = lane.steps.iter().filter(|step| matches!(step, Step::Run { .. }));
            assert!(unfinished.count() < self.driver.depth, "a submission would block");
            if let Command::Fill { to, pattern } = command {
                if pattern[0] == Fate::IsRefused as u8 {
                    return Err(Error::invalid("a refusal"));
                }
                let (block, faults) = (Arc::downgrade(&to.block), pattern[0] == Fate::Faults as u8);
                lane.steps.push_back(Step::Run { value, block, faults });
            }
            // As on the CPU device, a command shows with no record.
            lane.steps.push_back(Step::Reach(value));
            lane.submitted = value;
            Ok(())
        })
    }

    fn record(&self, value: u64) -> Result<()> {
        self.in_turn(|lane| {
            lane.recorded = value;
            lane.steps.push_back(Step::Reach(value));
            Ok(())
        })
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        self.change(|lane| assert!(value <= lane.recorded, "no record covers the fence"));
        Ok(Box::new(Step::Wait { lane: self.lane, value }))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.in_turn(|lane| {
            lane.steps.push_back(*fence.downcast().unwrap());
            Ok(())
        })
    }
}
