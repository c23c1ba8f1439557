//! Whether the driver's blocking wait spins, and how late each kind of notification comes.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cpu_time::ThreadTime;

use super::machine::time_queued;
use super::{Bare, Teller, spread};
use crate::report::percentiles;
use crate::workload::{Job, SPARE_KERNEL};

/// Launches a job, and gives the time at which the host learnt of its end.
type Way = fn(&Bare, Job) -> Result<u64>;

const WAYS: [(&str, Way); 4] = [
    ("spin", |Bare { driver, lab, .. }, job| {
        let ticket = driver.launch(job, None)?;
        ticket.spin();
        Ok(lab.clock.now())
    }),
    ("blocking_wait", |Bare { driver, lab, .. }, job| {
        let ticket = driver.launch_to_block(job)?;
        ticket.block();
        Ok(lab.clock.now())
    }),
    ("callback", |Bare { driver, lab, .. }, job| {
        let ((sender, called), clock) = (mpsc::channel(), lab.clock);
        let _ticket = driver.launch(job, Some(Box::new(move || _ = sender.send(clock.now()))))?;
        called.recv_timeout(Duration::from_secs(10)).context("the driver did not call back")
    }),
    ("wakeline_block", |Bare { lab, .. }, job| {
        lab.launch(job)?;
        lab.stream.record().wait()?;
        Ok(lab.clock.now())
    }),
];

pub fn run(bare: &Bare, tell: Teller) -> Result<()> {
    tell.doing("blocking on long kernels");
    bare.drain()?;
    // Long enough for a CPU clock that ticks every 16 ms.
    let (start, cpu, queued) = (Instant::now(), ThreadTime::try_now()?, time_queued());
    (0..4).try_for_each(|_| bare.occupy(Duration::from_millis(80)).map(|ticket| ticket.block()))?;
    let queued = time_queued().unwrap_or_default().saturating_sub(queued.unwrap_or_default());
    let [cores, queued] =
        [cpu.try_elapsed()?, queued].map(|it| it.div_duration_f64(start.elapsed()));
    tell.found("blocking_wait_cores", cores.into());
    // On a loaded machine a spinner gets little time, above all if it yields, but it always wants more.
    tell.found("blocking_wait_spins", (cores > 0.2 || cores + queued > 0.6).into());

    // After a long kernel, cores and drivers have gone into deeper sleeps.
    for (length, jobs) in [(200, 100), (10_000, 15)] {
        tell.doing(format_args!("waiting for kernels of {length} µs"));
        for ((name, _), late) in WAYS.iter().zip(lateness(bare, length, jobs)?) {
            tell.found(&format!("lateness_after_{length}_us_of_{name}"), spread(late));
        }
    }
    Ok(())
}

/// Each way's samples in microseconds, with the ways taking turns. Where the host cannot read the
/// device's clock, they are round trips above the fastest way's median.
fn lateness(bare: &Bare, length: u32, jobs: usize) -> Result<[Vec<f64>; WAYS.len()]> {
    let (clock, mut times) = (bare.lab.clock, Vec::new());
    for (slot, (_, way)) in (0..).zip(WAYS.iter().cycle().take(jobs * WAYS.len())) {
        times
            .push((clock.now(), way(bare, Job { slot, ..Job::new(SPARE_KERNEL, length.into()) })?));
    }
    let since = |((launched, learnt), finished)| {
        clock.micros(if clock.is_shared() { finished } else { launched }, learnt)
    };
    let all: Vec<_> = times.into_iter().zip(bare.lab.finishes()?).map(since).collect();
    let of = |way| all.iter().copied().skip(way).step_by(WAYS.len());
    let medians = (0..WAYS.len()).filter_map(|way| Some(percentiles(of(way), [50])?[0]));
    let zero = medians.reduce(f64::min).filter(|_| !clock.is_shared()).unwrap_or_default();
    Ok(std::array::from_fn(|way| of(way).map(|time| time - zero).collect()))
}
