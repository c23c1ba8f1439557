//! The measurements of `wakeline report`. Each tells what it is doing and what it has found as it
//! goes, so that a hang or a crash loses only the rest.
//!
//! The probes call the driver directly. Whatever holds a stream ends by itself, so that none can
//! deadlock, however much the driver blocks.

mod chores;
mod depth;
mod headline;
mod machine;
mod opening;
mod waits;

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use wakeline::{Device, DeviceBuilder, DeviceInfo};
use wakeline_hal::Backend;

use crate::clock::Clock;
use crate::driver::{self, Driver, Ticket};
use crate::lab::Lab;
use crate::report::percentiles;
use crate::session::open_device;
use crate::workload::{Job, SPARE_KERNEL};

/// What to find out.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Survey {
    /// How fine the machine's clocks are, and how late its timers. It needs no device.
    Machine,
    /// What a device has to wait with, and whether a job runs on it.
    Open,
    /// As many rounds of the benchmark's main sections as fit this time.
    Headline(Duration),
    /// How many calls a stream takes before one blocks.
    QueueDepth,
    /// Whether allocations, frees and module loads wait for the device, and block other threads.
    BlockingCalls,
    /// Whether the driver's blocking wait spins, and how late its notifications are.
    Waits,
}

/// What a survey tells as it goes.
#[derive(Debug)]
#[non_exhaustive]
pub enum News {
    /// The step that begins now.
    Doing(String),
    /// The device that has opened.
    Opened(DeviceInfo),
    /// An object of results, which replace earlier ones of the same names.
    Found(Value),
    /// Latency against CPU, as SVG.
    Plot(String),
    /// The steps that have no result yet.
    ToDo(Vec<String>),
    /// Why the survey does not apply to the device.
    Skipped(&'static str),
}

#[derive(Clone, Copy)]
struct Teller(fn(News));

impl Teller {
    fn doing(self, step: impl ToString) {
        self.0(News::Doing(step.to_string()));
    }

    fn found(self, name: &str, value: Value) {
        self.0(News::Found(json!({ name: value })));
    }
}

impl Survey {
    /// Runs it on the device that `selector` names. It may leak the driver's objects, so it should
    /// have the process to itself.
    ///
    /// # Errors
    /// The device cannot be opened, or fails.
    pub fn run(self, selector: &str, tell: fn(News)) -> Result<()> {
        let (selector, tell) = (selector.to_owned(), Teller(tell));
        let on_driver = move |selector: &str, probe: fn(&Bare, Teller) -> Result<()>| {
            let bare = Bare::open(selector, tell)?;
            if bare.lab.on_cpu {
                tell.0(News::Skipped("the CPU device has no driver"));
                return Ok(());
            }
            probe(&bare, tell)
        };
        let result = join(spawn(move || match self {
            Self::Machine => machine::run(tell),
            Self::Open => opening::run(&selector, tell),
            Self::Headline(time) => headline::run(&selector, time, tell),
            Self::QueueDepth => on_driver(&selector, depth::run),
            Self::BlockingCalls => on_driver(&selector, chores::run),
            Self::Waits => waits::run(&Bare::open(&selector, tell)?, tell),
        })?);
        // HIP has no form that is built beforehand for every GPU, as PTX is.
        result.or_else(|error| {
            let lacks_compiler = error.to_string().contains("needs hiprtc");
            lacks_compiler.then(|| tell.0(News::Skipped("it needs hiprtc"))).ok_or(error)
        })
    }
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<JoinHandle<Result<T>>> {
    Ok(thread::Builder::new().name("bench-survey".into()).stack_size(8 << 20).spawn(work)?)
}

fn join<T>(thread: JoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| anyhow!("a thread panicked"))?
}

/// Opens a device with `open`, and gives its back end too.
fn with_backend(
    selector: &str,
    open: impl FnOnce(DeviceBuilder) -> Result<Device>,
) -> Result<(Device, Arc<dyn Backend>)> {
    let (sender, backend) = mpsc::channel();
    let keep = move |backend: Arc<dyn Backend>| {
        _ = sender.send(backend.clone());
        backend
    };
    // SAFETY: the runtime gets the back end itself.
    let device = open(unsafe { Device::builder(selector).wrap(keep) })?;
    Ok((device, backend.try_recv()?))
}

/// A stream, with the means to launch on it behind wakeline's back.
struct Bare {
    lab: Arc<Lab>,
    driver: Arc<dyn Driver>,
    backend: Arc<dyn Backend>,
}

impl Bare {
    fn open(selector: &str, tell: Teller) -> Result<Self> {
        tell.doing("opening the device");
        let (device, backend) = with_backend(selector, open_device)?;
        tell.doing("building and timing a kernel");
        let clock = Clock::of(&device, true)?;
        tell.doing("preparing the driver's own calls");
        let lab = Arc::new(driver::prepare(Lab::new(&device, clock)?)?);
        Ok(Self { driver: driver::open(&lab)?, lab, backend })
    }

    /// Keeps the stream busy for about `length`.
    fn occupy(&self, length: Duration) -> Result<Box<dyn Ticket>> {
        // lavapipe ends a thread's loops early, so a long spell is many launches there.
        let is_vulkan = self.lab.stream.device().info().backend == "vulkan";
        let launches = if is_vulkan { length.as_millis().div_ceil(20) as u32 } else { 1 };
        let job = Job::new(SPARE_KERNEL, micros(length / launches));
        (1..launches).try_for_each(|_| self.driver.launch(job, None).map(drop))?;
        self.driver.launch_to_block(job)
    }

    /// Waits for all that is queued, and reports any fault of the device.
    fn drain(&self) -> Result<()> {
        self.driver.launch_to_block(Job::new(SPARE_KERNEL, 0.0))?.block();
        self.lab.finishes().map(drop).context("the device failed")
    }
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work().map(|()| start.elapsed())
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

/// Sums up samples that are in microseconds.
fn spread(samples: impl IntoIterator<Item = f64>) -> Value {
    let figures = percentiles(samples.into_iter(), [50, 90, 100]);
    figures.map_or(
        Value::Null,
        |[p50, p90, most]| json!({ "p50_us": p50, "p90_us": p90, "worst_us": most }),
    )
}
