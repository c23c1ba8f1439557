//! `wakeline check`

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::Instant;

use serde::{Deserialize, Serialize};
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
#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub device: String,
    pub case: String,
    pub result: Ending,
    pub reason: Option<String>,
    pub seconds: f64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Passed,
    Skipped,
    Failed,
}

impl Outcome {
    /// Times `run`, which runs `trial`.
    pub fn of(trial: &Trial, run: impl FnOnce(&Trial) -> Verdict) -> Self {
        let start = Instant::now();
        let (result, reason) = match run(trial) {
            Verdict::Passed => (Ending::Passed, None),
            Verdict::Skipped(reason) => (Ending::Skipped, Some(reason)),
            Verdict::Failed(reason) => (Ending::Failed, Some(reason)),
            other => (Ending::Failed, Some(format!("{other:?}"))),
        };
        let seconds = start.elapsed().as_secs_f64();
        Self { device: trial.device().into(), case: trial.name(), result, reason, seconds }
    }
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
    let run = |trial: &Trial| Some(Outcome::of(trial, Trial::run));
    run_all(&chosen, options.jobs, run, |outcome| print(&outcome, options.json, &mut totals, out))?;
    let Totals { passed, skipped, failed } = totals;
    if options.json {
        writeln!(out, "{}", json!({ "passed": passed, "skipped": skipped, "failed": failed }))?;
    } else {
        writeln!(out, "\n{passed} passed, {skipped} skipped, {failed} failed")?;
    }
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Runs up to `jobs` trials at once, in order, until `run` declines or `ended` gives an error.
pub fn run_all(
    trials: &[Trial],
    jobs: NonZeroUsize,
    run: impl Fn(&Trial) -> Option<Outcome> + Sync,
    ended: impl FnMut(Outcome) -> io::Result<()>,
) -> io::Result<()> {
    let (waiting, (sender, outcomes)) = (Mutex::new(trials.iter()), mpsc::channel());
    let next = || waiting.lock().unwrap().next();
    thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, jobs.get().min(trials.len())) {
            let mut outcomes = std::iter::from_fn(next).map_while(&run);
            let work = move || outcomes.all(|outcome| sender.send(outcome).is_ok());
            thread::Builder::new().spawn_scoped(scope, work)?;
        }
        outcomes.into_iter().try_for_each(ended)
    })
}

fn print(
    outcome: &Outcome,
    json: bool,
    totals: &mut Totals,
    out: &mut impl Write,
) -> io::Result<()> {
    let Outcome { device, case, result, reason, seconds } = outcome;
    let (count, result) = match result {
        Ending::Passed => (&mut totals.passed, "passed"),
        Ending::Skipped => (&mut totals.skipped, "skipped"),
        Ending::Failed => (&mut totals.failed, "failed"),
    };
    *count += 1;
    if json {
        return writeln!(out, "{}", json!(outcome));
    }
    writeln!(out, "{result:<7} {device} {case} ({seconds:.2} s)")?;
    reason.iter().flat_map(|it| it.lines()).try_for_each(|line| writeln!(out, "        {line}"))
}
