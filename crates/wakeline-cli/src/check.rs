//! `wakeline check`

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::json;
use wakeline::{Device, WaitPlan};
use wakeline_conformance::{Trial, Verdict, trials};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the cases whose name contains this
    filter: Option<String>,
    /// The device to check, such as cpu or opencl:1 [default: every device present]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// Print a line of JSON for each case, and a last one with the totals
    #[arg(long)]
    json: bool,
    /// How many cases run side by side. Each is printed as it ends
    #[arg(long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
}

/// A trial that has ended.
struct Outcome<'a> {
    trial: &'a Trial,
    verdict: Verdict,
    took: Duration,
}

#[derive(Default)]
struct Totals {
    passed: usize,
    skipped: usize,
    failed: usize,
}

pub fn run(options: &Options, out: &mut impl Write) -> crate::Result<ExitCode> {
    let devices = match &options.device {
        // With a plan of its own, as the suite ignores WAKELINE_WAIT.
        Some(name) => vec![Device::builder(name).wait(WaitPlan::auto()).open()?.info().clone()],
        None => wakeline::devices(),
    };
    let filter = options.filter.as_deref().unwrap_or_default();
    let wanted = |trial: &Trial| trial.name().contains(filter);
    let chosen: Vec<_> = devices.iter().flat_map(trials).filter(wanted).collect();
    if chosen.is_empty() {
        return Err(format!("no case has {filter:?} in its name").into());
    }
    let mut totals = Totals::default();
    run_all(&chosen, options.jobs, |outcome| print(outcome, options.json, &mut totals, out))?;
    let Totals { passed, skipped, failed } = totals;
    if options.json {
        writeln!(out, "{}", json!({ "passed": passed, "skipped": skipped, "failed": failed }))?;
    } else {
        writeln!(out, "\n{passed} passed, {skipped} skipped, {failed} failed")?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs up to `jobs` trials at once, in order. An error from `ended` starts no more.
fn run_all(
    trials: &[Trial],
    jobs: NonZeroUsize,
    ended: impl FnMut(Outcome) -> io::Result<()>,
) -> io::Result<()> {
    let (waiting, (sender, outcomes)) = (Mutex::new(trials.iter()), mpsc::channel());
    let next = || waiting.lock().unwrap().next();
    thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, jobs.get().min(trials.len())) {
            let outcomes = std::iter::from_fn(next).map(|trial| {
                let start = Instant::now();
                Outcome { trial, verdict: trial.run(), took: start.elapsed() }
            });
            let work = move || outcomes.into_iter().all(|outcome| sender.send(outcome).is_ok());
            thread::Builder::new().spawn_scoped(scope, work)?;
        }
        outcomes.into_iter().try_for_each(ended)
    })
}

fn print(
    Outcome { trial, verdict, took }: Outcome,
    json: bool,
    totals: &mut Totals,
    out: &mut impl Write,
) -> io::Result<()> {
    let (count, result, reason) = match verdict {
        Verdict::Passed => (&mut totals.passed, "passed", None),
        Verdict::Skipped(reason) => (&mut totals.skipped, "skipped", Some(reason)),
        Verdict::Failed(reason) => (&mut totals.failed, "failed", Some(reason)),
        other => (&mut totals.failed, "failed", Some(format!("{other:?}"))),
    };
    *count += 1;
    let (device, case, seconds) = (trial.device(), trial.name(), took.as_secs_f64());
    if json {
        let line = json!({
            "device": device, "case": case, "result": result, "reason": reason, "seconds": seconds,
        });
        return writeln!(out, "{line}");
    }
    writeln!(out, "{result:<7} {device} {case} ({seconds:.2} s)")?;
    reason.unwrap_or_default().lines().try_for_each(|line| writeln!(out, "        {line}"))
}
