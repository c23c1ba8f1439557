//! Sets up the waiters, and runs their slices interleaved.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::runtime::Runtime;
use wakeline::{Device, DeviceBuilder, DeviceKind, Host, WaitPlan};
use wakeline_meter::{HostCpu, Pinning, Steal, open_as_device, set_device_on_cpu};

use crate::clock::Clock;
use crate::lab::{Lab, SLOTS};
use crate::report::{Report, Row, Slice, above_the_spin, endings_between, pooled_steal};
use crate::waiters::{
    AUTO, AUTO_ON_TOKIO, BLOCK, CALLBACK, SPIN, WGPU, Waiter, Way, errand_thread,
};
use crate::workload::Workload;
use crate::{Options, Peer, Shaders, adverse, driver, extras, plot, replay, submission, targets};

pub const STOLEN: &str = "steady 2 ms, 2 to 5 % stolen";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Executor {
    Tokio,
    Smol,
    Futures,
}

pub fn section(workload: Workload, executor: Executor) -> String {
    let on = match executor {
        Executor::Tokio => "",
        Executor::Smol => " on smol",
        Executor::Futures => " on futures",
    };
    format!("{}{on}", workload.name())
}

/// Measures one slice, given the round's seed.
pub type Measure<'a> = Box<dyn Fn(u64) -> Result<Slice> + 'a>;

/// One waiter in one section.
pub struct Case<'a> {
    pub section: String,
    pub waiter: &'static str,
    pub measure: Measure<'a>,
}

impl<'a> Case<'a> {
    pub fn new(section: &str, waiter: &'static str, measure: Measure<'a>) -> Self {
        Self { section: section.into(), waiter, measure }
    }
}

/// Runs `work`, and notes its wall time and the host's CPU time in the slice that it gives.
pub async fn timed(work: impl Future<Output = Result<Slice>>) -> Result<Slice> {
    let (cpu, started) = (HostCpu::now(), Instant::now());
    let slice = work.await?;
    Ok(Slice { wall: started.elapsed(), cpu: cpu.elapsed(), ..slice })
}

pub fn round_trips(
    runtime: &Runtime,
    executor: Executor,
    waiter: &Arc<Waiter>,
    workload: Workload,
    seed: u64,
) -> Result<Slice> {
    let (jobs, parts): (Vec<_>, Vec<_>) =
        workload.jobs(&mut fastrand::Rng::with_seed(seed)).into_iter().unzip();
    let (clock, ours) = (waiter.lab.clock, waiter.clone());
    let task = async move {
        let mut times = Vec::with_capacity(jobs.len());
        // Not measured: it starts any thread that the waiter needs.
        ours.round_trip(jobs[0]).await?;
        let run = async {
            for job in &jobs {
                times.push((clock.now(), ours.round_trip(*job).await?));
            }
            Ok(Slice { operations: jobs.len(), ..Slice::default() })
        };
        let stats = || ours.lab.stream.device().stats();
        let (before, slice) = (stats(), timed(run).await?);
        anyhow::Ok((Slice { endings: endings_between(&before, &stats()), ..slice }, times))
    };
    let (slice, times) = match executor {
        Executor::Tokio => runtime.block_on(runtime.spawn(task))?,
        Executor::Smol => smol::block_on(smol::spawn(task)),
        Executor::Futures => futures::executor::block_on(task),
    }?;
    let latency = |((launched, resumed), finished)| {
        clock.micros(if clock.is_shared() { finished } else { launched }, resumed)
    };
    let latencies = times.into_iter().zip(waiter.lab.finishes()?).map(latency).zip(parts).collect();
    Ok(Slice { latencies, ..slice })
}

fn waiters(device: &Device, clock: Clock, peers: &[Peer]) -> Result<Vec<Arc<Waiter>>> {
    let lab = Arc::new(driver::prepare(Lab::new(device, clock)?)?);
    let driver = driver::open(&lab)?;
    let mut baselines = vec![
        (SPIN, Way::Spin),
        ("blocking wait", Way::Blocking),
        (CALLBACK, Way::Callback),
        ("spawn_blocking", Way::SpawnBlocking),
        ("yielding watcher thread", Way::Watcher(errand_thread()?)),
        ("dedicated thread, callback", Way::Dedicated(errand_thread()?)),
    ];
    if driver.has_flag() {
        baselines.push(("thread scanning a flag", Way::Scanner(errand_thread()?)));
    }
    for peer in peers {
        match (*peer, device.info().backend) {
            (Peer::OpenCl { name, wait }, "opencl") => baselines.push((name, Way::Peer(wait))),
            (Peer::Wgpu(open), "vulkan") => {
                let shaders = Shaders {
                    device: device.info().name.clone(),
                    wgsl: crate::kernels::wgsl_with_immediates(),
                    kernels: lab.kernels.iter().map(|kernel| kernel.name().into()).collect(),
                    bytes: (SLOTS * size_of::<u64>()) as u64,
                };
                baselines.push((WGPU, Way::Own(open_as_device(|| open(&shaders))?)));
            }
            _ => {}
        }
    }
    let mut all: Vec<_> =
        baselines.into_iter().map(|(name, way)| (name, way, lab.clone())).collect();
    for (name, plan, host) in [
        (AUTO, "auto", Host::Std),
        (AUTO_ON_TOKIO, "auto", Host::Tokio),
        ("wakeline auto, io_uring host", "auto", Host::IoUring),
        ("wakeline spin", "spin", Host::Std),
        (BLOCK, "block", Host::Std),
        ("wakeline flag+predict", "flag+predict", Host::Std),
    ] {
        let builder = Device::builder(device.info().to_string()).wait(plan.parse()?).hosts([host]);
        let device = open_as_device(|| builder.open())?;
        if device.host() == host {
            all.push((name, Way::Wakeline, Arc::new(Lab::new(&device, clock)?)));
        }
    }
    Ok(all
        .into_iter()
        .map(|(name, way, lab)| Arc::new(Waiter { name, way, lab, driver: driver.clone() }))
        .collect())
}

pub fn cases<'a>(runtime: &'a Runtime, waiters: &'a [Arc<Waiter>]) -> Vec<Case<'a>> {
    let mut sections = Workload::ALL.map(|workload| (workload, Executor::Tokio)).to_vec();
    for executor in [Executor::Smol, Executor::Futures] {
        sections.extend([(Workload::Steady200Us, executor), (Workload::Steady2Ms, executor)]);
    }
    let mut cases = Vec::new();
    for (workload, executor) in sections {
        let runs = |waiter: &&Arc<Waiter>| match waiter.name {
            SPIN | CALLBACK | AUTO => true,
            AUTO_ON_TOKIO => executor == Executor::Tokio,
            BLOCK => executor == Executor::Tokio && workload.runs_block(),
            _ => executor == Executor::Tokio && workload.is_main(),
        };
        cases.extend(waiters.iter().filter(runs).map(|waiter| Case {
            section: section(workload, executor),
            waiter: waiter.name,
            measure: Box::new(move |seed| round_trips(runtime, executor, waiter, workload, seed)),
        }));
    }
    cases
}

/// The steady 2 ms jobs again, in only those rounds that the hypervisor took 2 to 5 % of.
fn while_stolen_from(cases: &[Case<'_>], slices: &[Vec<Slice>]) -> Vec<Row> {
    let steady =
        || cases.iter().zip(slices).filter(|(case, _)| case.section == Workload::Steady2Ms.name());
    // One slice is too short to tell, as steal is counted in ticks of 10 ms.
    let is_noisy = |round: usize| {
        let steal = pooled_steal(steady().map(|(_, slices)| &slices[round]));
        steal.is_some_and(|steal| (0.02..=0.05).contains(&steal))
    };
    let rows = |(case, slices): (&Case<'_>, &Vec<Slice>)| {
        let noisy = slices.iter().enumerate().filter(|(round, _)| is_noisy(*round));
        let noisy: Vec<_> = noisy.map(|(_, slice)| slice.clone()).collect();
        if noisy.is_empty() { Vec::new() } else { Row::summarize(STOLEN, case.waiter, &noisy) }
    };
    steady()
        .filter(|(case, _)| [SPIN, CALLBACK, AUTO].contains(&case.waiter))
        .flat_map(rows)
        .collect()
}

/// An open device, with every way of waiting for it.
pub struct Session {
    pub waiters: Vec<Arc<Waiter>>,
    pub runtime: Runtime,
    pinning: Option<Pinning>,
    clock: Clock,
    device: Device,
}

/// Opens a device so that its driver's threads count as the host's or as its own, as they should.
pub fn open_device(builder: DeviceBuilder) -> Result<Device> {
    let device = open_as_device(|| builder.wait(WaitPlan::block()).open())?;
    set_device_on_cpu(device.info().kind == DeviceKind::Cpu);
    Ok(device)
}

impl Session {
    pub fn new(device: Device, clock: Clock, may_pin: bool, peers: &[Peer]) -> Result<Self> {
        let pinning = Pinning::new().filter(|_| may_pin && device.info().kind == DeviceKind::Cpu);
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        if let Some(pinning) = &pinning {
            builder.worker_threads(pinning.host_cores);
        }
        let runtime = builder.thread_name("bench-tokio").enable_all().build()?;
        let waiters = runtime.block_on(async { waiters(&device, clock, peers) })?;
        Ok(Self { waiters, runtime, pinning, clock, device })
    }

    /// Runs a slice of each case, shuffled within each section, and adds it to that case's `slices`.
    /// Round 0 only warms up.
    pub fn round(
        &self,
        round: u64,
        cases: &[Case<'_>],
        slices: &mut [Vec<Slice>],
        begins: impl Fn(&Case<'_>),
    ) -> Result<()> {
        let mut order: Vec<_> = (0..cases.len()).collect();
        let mut random = fastrand::Rng::with_seed(round);
        order
            .chunk_by_mut(|a, b| cases[*a].section == cases[*b].section)
            .for_each(|section| random.shuffle(section));
        for index in order {
            begins(&cases[index]);
            self.pinning.iter().for_each(Pinning::apply);
            let steal = Steal::now();
            let slice = (cases[index].measure)(round)?;
            let slice = Slice { steal: steal.share_since(), ..slice };
            slices[index].extend((round > 0).then_some(slice));
        }
        Ok(())
    }

    pub fn report(&self, cases: &[Case<'_>], slices: &[Vec<Slice>]) -> Report {
        let summarize = |(case, slices): (&Case<'_>, &Vec<Slice>)| {
            Row::summarize(&case.section, case.waiter, slices)
        };
        let mut rows: Vec<_> = cases.iter().zip(slices).flat_map(summarize).collect();
        rows.extend(while_stolen_from(cases, slices));
        let sections: Vec<_> = rows.iter().map(|row| row.section.clone()).collect();
        rows.sort_by_key(|row| sections.iter().position(|section| *section == row.section));
        if !self.clock.is_shared() {
            above_the_spin(&mut rows);
        }
        let (info, pinned) = (self.device.info(), self.pinning.is_some());
        Report {
            device: info.to_string(),
            device_name: info.name.clone(),
            driver: info.driver.clone(),
            pinned,
            shared_clock: self.clock.is_shared(),
            rounds: slices.iter().map(Vec::len).min().unwrap_or_default(),
            steal: pooled_steal(slices.iter().flatten()),
            targets: targets::judge(&rows, info.backend, pinned),
            rows,
        }
    }
}

/// A section's name as it is compared, so that letter case, spaces and "u" for "µ" do not matter.
pub fn fold(text: &str) -> String {
    text.to_lowercase().replace('µ', "u").split_whitespace().collect()
}

pub fn measure(options: &Options, peers: &[Peer]) -> Result<Report> {
    let cores = std::thread::available_parallelism()?.get();
    let device = open_device(Device::builder(&options.device))?;
    let clock = Clock::of(&device, !options.no_shared_clock)?;
    let session = Session::new(device, clock, !options.unpinned, peers)?;
    let Session { runtime, waiters, pinning, .. } = &session;

    let mut cases = cases(runtime, waiters);
    cases.extend(adverse::cases(runtime, waiters, pinning.as_ref(), cores)?);
    cases.extend(submission::cases(runtime, waiters)?);
    cases.extend(replay::cases(waiters)?);
    cases.extend(extras::cases(runtime, waiters, pinning.as_ref())?);
    let only = fold(options.only.as_deref().unwrap_or_default());
    cases.retain(|case| fold(&case.section).contains(&only));
    ensure!(!cases.is_empty(), "no section's name contains {only:?}");
    if options.plot.is_some() {
        plot::check(cases.iter().map(|case| case.section.as_str()))?;
    }

    let rounds = options.rounds.get() as u64;
    let progress = ProgressBar::new(rounds.saturating_add(1).saturating_mul(cases.len() as u64));
    progress.set_style(ProgressStyle::with_template("{bar:40} {eta} left  {msg}")?);
    let mut slices = vec![Vec::new(); cases.len()];
    for round in 0..=rounds {
        session.round(round, &cases, &mut slices, |case| {
            progress.set_message(case.section.clone());
            progress.inc(1);
        })?;
    }
    progress.finish_and_clear();
    Ok(session.report(&cases, &slices))
}
