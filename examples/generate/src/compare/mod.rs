//! `--compare`: replays under three wait plans, and plain launches under `auto`, decode the same
//! tokens. They take short turns, so that the machine's drift hits all alike.

mod table;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish};
use table::{Comparison, Latency, Row};
use wakeline::{Device, DeviceKind, Ending, ErrorKind, Report, WaitPlan};
use wakeline_meter::{HostCpu, Pinning, Steal, open_as_device};

use crate::Request;
use crate::model::Model;
use crate::sequence::Sequence;

/// The tokens that a contender decodes before the next has its turn.
const TURN: usize = 10;

/// Opens a device so that its threads can be told from the host's. One that runs on the CPU gets a
/// core to itself, as a GPU would take none from the host.
pub fn open(selector: &str, unpinned: bool) -> Result<(Device, Option<Pinning>)> {
    let mut device = open_as_device(|| Device::open(selector))?;
    wakeline_meter::set_device_on_cpu(device.info().kind == DeviceKind::Cpu);
    let pinning = Pinning::new().filter(|_| !unpinned && device.info().kind == DeviceKind::Cpu);
    if let (Some(pinning), "cpu") = (&pinning, device.info().backend) {
        // This back end takes a thread for each core that its opener may run on.
        device = open_as_device(|| {
            pinning.apply();
            Device::open("cpu")
        })?;
    }
    pinning.iter().for_each(Pinning::apply);
    Ok((device, pinning))
}

pub async fn run(
    model: &Model,
    request: &Request,
    pinning: Option<&Pinning>,
) -> Result<Comparison> {
    let mut contenders = Vec::new();
    let replays = [WaitPlan::auto(), WaitPlan::block(), WaitPlan::spin()].map(|plan| (plan, false));
    for (plan, plain) in replays.into_iter().chain([(WaitPlan::auto(), true)]) {
        // Not measured: a first step compiles kernels, and starts the threads that the plan needs.
        Contender::start(model, &[], request.last, plan.clone(), plain).await?.step().await?;
        contenders.push(Contender::start(model, &request.past, request.last, plan, plain).await?);
    }

    let progress = ProgressBar::new(request.tokens as u64).with_finish(ProgressFinish::AndClear);
    let (steal, count) = (Steal::now(), contenders.len());
    for (round, done) in (0..request.tokens).step_by(TURN).enumerate() {
        let steps = TURN.min(request.tokens - done);
        for place in 0..count {
            // A thread that has started since the last turn is on its parent's cores.
            pinning.into_iter().for_each(Pinning::apply);
            contenders[(round + place) % count].take_turn(steps).await?;
        }
        progress.inc(steps as u64);
    }
    let steal = steal.share_since();

    let plain = contenders.pop().expect("the last has plain launches");
    for Contender { plan, tokens, .. } in &contenders {
        ensure!(
            *tokens == plain.tokens,
            "replays under {plan} and plain launches gave different tokens"
        );
    }
    Ok(Comparison {
        device: model.device.info().to_string(),
        device_name: model.device.info().name.clone(),
        pinned: pinning.is_some(),
        steal,
        tokens: plain.tokens.clone(),
        text: request.vocabulary.decode(&plain.tokens)?,
        plans: contenders.iter().map(Contender::row).collect(),
        plain: plain.row(),
    })
}

/// One row of the table, with its own copy of the sequence and what has been measured of it.
struct Contender<'a> {
    plan: WaitPlan,
    sequence: Sequence<'a>,
    last: u32,
    tokens: Vec<u32>,
    reports: Vec<Report>,
    /// From each step's end to resuming, in µs. Empty if the driver cannot tell.
    latencies: Vec<f64>,
    /// How long the calls that queue each step took, in µs.
    queueing: Vec<f64>,
    wall: Duration,
    cpu: Option<Duration>,
}

impl<'a> Contender<'a> {
    async fn start(
        model: &'a Model,
        past: &[u32],
        last: u32,
        plan: WaitPlan,
        plain: bool,
    ) -> Result<Self> {
        let mut sequence = Sequence::alone(model, past).await?;
        if plain {
            sequence.use_plain_launches()?;
            sequence.stream.synchronize().await?;
        }
        Ok(Self {
            plan,
            sequence,
            last,
            tokens: Vec::new(),
            reports: Vec::new(),
            latencies: Vec::new(),
            queueing: Vec::new(),
            wall: Duration::ZERO,
            cpu: Some(Duration::ZERO),
        })
    }

    async fn take_turn(&mut self, steps: usize) -> Result<()> {
        let (cpu, started) = (HostCpu::now(), Instant::now());
        for _ in 0..steps {
            self.step().await?;
        }
        self.wall += started.elapsed();
        self.cpu = self.cpu.zip(cpu.elapsed()).map(|(before, more)| before + more);
        Ok(())
    }

    async fn step(&mut self) -> Result<()> {
        let started = Instant::now();
        let token = self.sequence.step(self.last)?;
        self.queueing.push(1e6 * started.elapsed().as_secs_f64());
        let end = self.sequence.stream.record_timed();
        let report = end.clone().plan(self.plan.clone()).report().await?;
        let resumed = Instant::now();

        match end.finished_at() {
            // A device's clock is matched to the host's only so well, so this can be negative.
            Ok(finished) => self.latencies.push(
                1e6 * ((resumed - finished).as_secs_f64() - (finished - resumed).as_secs_f64()),
            ),
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            Err(error) => return Err(error.into()),
        }
        self.reports.push(report);
        self.last = token.await?[0];
        self.tokens.push(self.last);
        Ok(())
    }

    fn row(&self) -> Row {
        let (steps, wall) = (self.tokens.len() as f64, self.wall.as_secs_f64());
        let spins = self.reports.iter().filter(|report| report.ending == Ending::Spin).count();
        let mut parked_because = BTreeMap::new();
        for reason in self.reports.iter().filter_map(|report| report.parked_because) {
            *parked_because.entry(reason.name()).or_default() += 1;
        }
        Row {
            plan: self.plan.to_string(),
            tokens_per_second: steps / wall,
            host_cpu: self.cpu.map(|cpu| cpu.as_secs_f64() / wall),
            queue_us: Latency::of(self.queueing.clone()).expect("there is at least one step"),
            resume_us: Latency::of(self.latencies.clone()),
            ended_in_spin: spins as f64 / steps,
            parked_because,
        }
    }
}
