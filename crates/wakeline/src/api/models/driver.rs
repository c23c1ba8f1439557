//! A back end that checks what the runtime promises one. It has no thread: work runs at once, or if
//! the driver is paused, on the thread that resumes it.
//!
//! A command does nothing but leave its *tag* in a log. That is a fill's byte or a launch's first
//! argument, and for any other command it is [`RUNS`].

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Weak;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use wakeline_core::loom::kit::*;
use wakeline_hal::support::role::may_call_driver;
use wakeline_hal::{
    Argument, Backend, Backing, Built, Code, Command, Fence, Hole, Keeper, Kept, KernelInfo, List,
    Memory, NativeKernel, Origin, Part, Place, Queue, Taken,
};

use crate::{Bell, Error, Port, Progress, RawDevice, Result};

pub const RUNS: u8 = 0;
/// The command runs, and fails its queue.
pub const FAULTS: u8 = 254;
pub const IS_REFUSED: u8 = 255;

/// Memory with no contents, which a buffer can have with no pool in between.
#[derive(Default)]
pub struct Block(Option<Box<dyn Fn() + Send + Sync>>);

impl Block {
    pub fn on_release(tell: impl Fn() + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self(Some(Box::new(tell))))
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.0.iter().for_each(|tell| tell());
    }
}

impl Backing for Block {
    fn memory(&self) -> Result<&dyn Memory> {
        Ok(self)
    }
}

impl Memory for Block {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        std::ptr::null_mut()
    }
}

/// A graph's native form. The runtime's hold on it is the only one.
struct Form(Arc<Block>);

impl Kept for Form {}

struct Kernel;

impl NativeKernel for Kernel {}

enum Step {
    /// `needs` is the command's memory, and the native form that it is a part of.
    Run {
        value: u64,
        tag: u8,
        needs: Vec<Weak<dyn Backing>>,
    },
    Reach(u64),
    Wait {
        lane: usize,
        value: u64,
    },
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
    /// The lane, the value and the tag of each command that has run.
    log: Vec<(usize, u64, u8)>,
}

impl State {
    /// Takes the next step of a lane, if it can.
    fn step(&mut self, at: usize) -> Option<()> {
        match *self.lanes[at].steps.front()? {
            Step::Wait { lane, value } => (self.lanes[lane].reached >= value).then_some(())?,
            Step::Reach(value) => self.lanes[at].reached = value,
            Step::Run { value, tag, ref needs } => {
                let is_there = needs.iter().all(|needed| needed.strong_count() > 0);
                assert!(is_there, "memory or a native form was released while in flight");
                self.lanes[at].fault = self.lanes[at].fault.or((tag == FAULTS).then_some(value));
                self.log.push((at, value, tag));
            }
        }
        self.lanes[at].steps.pop_front().map(drop)
    }
}

#[derive(Clone)]
pub struct Driver {
    state: Arc<Mutex<State>>,
    depth: usize,
    counts: Arc<Counts>,
}

/// The atomics are not loom's: they only record, and must add no ordering of their own.
#[derive(Default)]
struct Counts {
    longest_list: AtomicUsize,
    /// The allocations and native forms that have been made, and those that have been released.
    made: AtomicUsize,
    released: AtomicUsize,
    on_release: Token,
}

impl Driver {
    pub fn new(depth: usize) -> Self {
        Self { state: Arc::default(), depth, counts: Arc::default() }
    }

    pub fn pause(&self) {
        self.change(|state| state.paused = true);
    }

    pub fn resume(&self) {
        self.change(|state| state.paused = false);
    }

    /// The lane and the value of each command that has run.
    pub fn log(&self) -> Vec<(usize, u64)> {
        self.change(|state| state.log.iter().map(|(lane, value, _)| (*lane, *value)).collect())
    }

    pub fn tags(&self) -> Vec<u8> {
        self.change(|state| state.log.iter().map(|(.., tag)| *tag).collect())
    }

    pub fn longest_list(&self) -> usize {
        self.counts.longest_list.load(Relaxed)
    }

    /// Blocks until all the allocations and native forms so far have been released. Gives their number.
    pub fn await_releases(&self) -> usize {
        let Counts { made, released, on_release, .. } = &*self.counts;
        while released.load(Relaxed) < made.load(Relaxed) {
            on_release.take();
        }
        made.load(Relaxed)
    }

    fn counted(&self) -> Block {
        let counts = self.counts.clone();
        counts.made.fetch_add(1, Relaxed);
        Block(Some(Box::new(move || {
            counts.released.fetch_add(1, Relaxed);
            counts.on_release.give();
        })))
    }

    /// Makes a change, runs what that lets run, and then rings.
    fn change<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        assert!(may_call_driver(), "the driver was called from its own callback");
        let mut state = self.state.lock();
        let result = change(&mut state);
        // The lanes take turns, so work that nothing orders comes out mixed.
        while !state.paused && (0..state.lanes.len()).filter_map(|at| state.step(at)).count() > 0 {}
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
    fn raw(&self) -> RawDevice {
        RawDevice::Cpu
    }

    fn queue(&self, _: &Origin) -> Result<Box<dyn Queue>> {
        let lane = self.change(|state| (state.lanes.len(), state.lanes.push(Lane::default())).0);
        Ok(Box::new(DriverQueue { driver: self.clone(), lane, busy: AtomicBool::new(false) }))
    }

    fn depth(&self) -> usize {
        self.depth
    }

    fn gains_from_bursts(&self) -> bool {
        true
    }

    fn alloc(&self, _: Place, _: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.counted()))
    }

    fn alloc_blocks(&self, _: Place, _: usize) -> bool {
        false
    }

    /// Any source has one kernel, called `k`.
    fn build(&self, _: &Code) -> Result<Built> {
        let info = KernelInfo {
            name: "k".into(),
            params: None,
            declarations: Vec::new(),
            max_threads: 1,
            max_block: [1; 3],
            max_blocks: [1; 3],
            max_blocks_name: None,
            bindings: None,
            max_grid_threads: 1,
            linear_block: 1,
            fixed_block: None,
            shared: wakeline_hal::SharedMemory::up_to(0),
        };
        Ok(Built::from_iter([(info, Box::new(Kernel) as _)]))
    }

    fn fills(&self, _: &[u8]) -> bool {
        true
    }

    fn keeper(&self) -> Option<&dyn Keeper> {
        Some(self)
    }
}

impl Keeper for Driver {
    fn keep(&self, _: &[Command], _: &[Hole]) -> Result<Option<Box<dyn Kept>>> {
        Ok(Some(self.change(|_| Box::new(Form(Arc::new(self.counted()))))))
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

fn tag_of(command: &Command) -> u8 {
    match command {
        Command::Fill { pattern, .. } => pattern[0],
        Command::Launch(launch) => match &launch.args[0] {
            Argument::Scalar { bytes, .. } => bytes[0],
            Argument::Buffer { .. } => RUNS,
        },
        _ => RUNS,
    }
}

impl Lane {
    fn queue(&mut self, value: u64, command: &mut Command, form: Option<&Form>) -> Result<()> {
        assert!(value > self.submitted.max(self.recorded), "values do not rise");
        let tag = tag_of(command);
        if tag == IS_REFUSED {
            return Err(Error::invalid("a refusal"));
        }
        let args = (0..command.args_mut().len()).map(Part::Argument);
        let parts = [Part::From, Part::To].into_iter().chain(args);
        let memory =
            parts.filter_map(|part| Some(Arc::downgrade(&command.region_mut(part)?.block)));
        let needs = memory.chain(form.map(|form| Arc::downgrade(&form.0) as _)).collect();
        self.steps.push_back(Step::Run { value, tag, needs });
        // As on the CPU device, a command shows with no record.
        self.steps.push_back(Step::Reach(value));
        self.submitted = value;
        Ok(())
    }
}

impl Queue for DriverQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        self.driver.counts.longest_list.fetch_max(list.commands.len(), Relaxed);
        let form = list.kept.map(|kept| kept.native::<Form>());
        let queue = |value, command: &mut Command| {
            self.in_turn(|lane| {
                if let Command::Record = command {
                    assert!(value >= lane.submitted, "a record leaves out work before it");
                    lane.recorded = value;
                    lane.steps.push_back(Step::Reach(value));
                    return Ok(());
                }
                let unfinished = lane.steps.iter().filter(|step| matches!(step, Step::Run { .. }));
                assert!(unfinished.count() < self.driver.depth, "a submission would block");
                lane.queue(value, command, form)
            })
        };
        list.each(|| false, queue)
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
