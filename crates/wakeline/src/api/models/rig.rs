//! A real device over the models' driver, with as few threads as a stream needs.

use std::sync::LazyLock;

use wakeline_core::loom::kit::*;
use wakeline_hal::support::threads::ThreadPool;
use wakeline_hal::{Command, Region};

use super::driver::{Block, Driver};
use crate::engine::calls::Sink;
use crate::engine::{Allocation, DeviceRef, Limits, Settings, StreamState};
use crate::reactor::{Hosts, Point, Until};
use crate::{Buffer, Device, DeviceInfo, GraphForm, Result, Stream, WaitPlan};

/// The threads that run host calls and make native forms, and those that release the driver's objects.
/// Neither starts unless a model [stands in](thread::stand_in_for) for it.
pub const WORKER: &str = "wakeline-work";
pub const CHORES: &str = "wakeline-chore";

pub struct Rig {
    pub device: Device,
    pub driver: Driver,
}

/// How a model's device is set up, and how far its orders are explored.
#[derive(Clone, Copy)]
pub struct Setup {
    pub preemptions: usize,
    /// The most commands in one of the driver's queues, and the most operations in a backlog.
    pub depth: usize,
    pub form: GraphForm,
}

/// Runs `body` on a device whose queues take two commands.
pub fn on_device(preemptions: usize, body: impl Fn(&Rig) + Copy + Send + Sync + 'static) {
    Setup { preemptions, depth: 2, form: GraphForm::Reference }.run(body);
}

impl Setup {
    /// Runs `body`. A stream or a graph that never lets go of the device shows as a deadlock.
    pub fn run(self, body: impl Fn(&Rig) + Copy + Send + Sync + 'static) {
        bounded(Some(self.preemptions), move || {
            // The order in which the device's threads start and end is for other models.
            stop_exploring();
            thread::postpone(&[WORKER, CHORES, "wakeline-alloc", "wakeline-run"]);
            let driver = Driver::new(self.depth);
            let device = self.open(driver.clone());
            thread::yield_now();
            resume_exploring();
            body(&Rig { device, driver });
            thread::stand_in_for(CHORES);
            stop_exploring();
        });
    }

    fn open(self, driver: Driver) -> Device {
        static INFO: LazyLock<DeviceInfo> =
            LazyLock::new(|| wakeline_hal::list("cpu").unwrap().remove(0));
        let settings = Settings {
            hosts: Hosts::default(),
            inline: true,
            limits: Limits { ops: self.depth, bytes: 0 },
            graph_form: self.form,
            stream_limit: 2,
            memory_limit: usize::MAX,
            pool_limit: Some(0),
        };
        let (feeder, plan) = (ThreadPool::start("feeder", 1).unwrap(), WaitPlan::block());
        Device(DeviceRef::new(Arc::new(driver), INFO.clone(), &[], plan, settings, feeder).unwrap())
    }
}

impl Rig {
    pub fn stream(&self) -> Stream {
        self.device.stream().unwrap()
    }

    /// A buffer of two bytes that no stream has used. The allocator is left out, and with it its lock.
    pub fn buffer(&self, block: Arc<Block>) -> Buffer<u8> {
        Buffer::new(Allocation::new(&self.device.0, Some(block), 2, None))
    }

    /// Several, in the order of their addresses. A replay locks them in that order, and loom needs each
    /// execution to take the same steps.
    pub fn buffers<const N: usize>(&self) -> [Buffer<u8>; N] {
        let mut buffers = [(); N].map(|()| self.buffer(Arc::default()));
        buffers.sort_by_key(|buffer| Arc::as_ptr(buffer.span().allocation));
        buffers
    }
}

/// Queues a command with this tag, on memory that is no buffer's.
pub fn queue_on(mut stream: &Arc<StreamState>, tag: u8, block: Arc<Block>) -> Result<()> {
    let to = Region { block, offset: 0, bytes: 1 };
    stream.accept(Some(Command::Fill { to, pattern: [tag].into() }), &[])
}

/// Queues a command that alone keeps its memory.
pub fn queue(stream: &Arc<StreamState>, tag: u8) -> Result<()> {
    queue_on(stream, tag, Arc::default())
}

/// Blocks until the device has finished with `point`, well or badly.
pub fn retire(point: Point) {
    let woken = Arc::new(Token::default());
    while let Some(_waiter) = point.counter.wait(point.value, Until::Retired, woken.clone().into())
    {
        woken.take();
        point.counter.refresh();
    }
    assert_eq!(point.outcome(Until::Retired), Some(true));
}
