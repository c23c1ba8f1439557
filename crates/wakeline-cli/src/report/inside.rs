//! A part, in its own process. It writes to a journal, as a driver may print anything anywhere.

use std::fs::File;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tracing_subscriber::filter::LevelFilter;
use wakeline_bench::survey::{News, Survey};
use wakeline_conformance::Trial;

use super::group::die_with_parent;
use super::record::{Entry, Kind};
use super::runner::replace;
use crate::check::{Outcome, run_all};
use crate::devices::describe;

#[derive(clap::Args)]
pub struct Request {
    part: Kind,
    subject: String,
    journal: PathBuf,
    plot: PathBuf,
    /// The benchmark and the suite begin nothing new after this time.
    millis: u64,
    case_millis: u64,
    jobs: NonZeroUsize,
}

/// The journal, and the path for the plot.
static FILES: OnceLock<(Mutex<File>, PathBuf)> = OnceLock::new();

fn note(entry: Entry) {
    let (line, (journal, _)) = (format!("{}\n", json!(entry)), FILES.wait());
    // Without `Returned` in the journal, the parent fails the part and shows this.
    journal.lock().unwrap().write_all(line.as_bytes()).expect("cannot write the journal");
}

fn found(object: Value) {
    if let Value::Object(results) = object {
        note(Entry::Found(results));
    }
}

fn tell(news: News) {
    match news {
        News::Doing(step) => note(Entry::Doing(step)),
        News::Opened(info) => {
            note(Entry::Opened(info.to_string()));
            found(describe(&info));
        }
        News::Found(object) => found(object),
        News::Plot(svg) => {
            let (_, path) = FILES.wait();
            note(match replace(path, svg.as_bytes()) {
                Ok(()) => Entry::Plot(path.file_name().unwrap_or_default().display().to_string()),
                Err(error) => Entry::Failed(error.to_string()),
            });
        }
        News::ToDo(steps) => note(Entry::ToDo(steps)),
        News::Skipped(why) => note(Entry::Skipped(why.into())),
        other => note(Entry::Logged(format!("{other:?}"))),
    }
}

/// Takes the runtime's log, which comes an event to a write.
struct Log;

impl Write for Log {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        note(Entry::Logged(String::from_utf8_lossy(event).trim().into()));
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// # Safety
/// It sets environment variables for the driver, so the process must have no other thread.
pub unsafe fn serve(request: &Request) -> crate::Result<ExitCode> {
    if request.part != Kind::Suite {
        // SAFETY: by this function's terms.
        unsafe { wakeline_meter::one_thread_per_driver() };
    }
    die_with_parent()?;
    let journal = File::options().append(true).open(&request.journal)?;
    FILES.get_or_init(|| (Mutex::new(journal), request.plot.clone()));
    let log = tracing_subscriber::fmt().with_max_level(LevelFilter::INFO).with_ansi(false);
    log.without_time().with_target(false).with_writer(|| Log).init();

    if let Err(error) = run(request) {
        note(Entry::Failed(crate::with_causes(&*error)));
    }
    note(Entry::Returned);
    Ok(ExitCode::SUCCESS)
}

fn run(request: &Request) -> crate::Result<()> {
    let survey = match request.part {
        Kind::List => {
            note(Entry::Doing("loading the driver and listing its devices".into()));
            match wakeline_hal::list(&request.subject) {
                Ok(all) => found(json!({ "devices": Vec::from_iter(all.iter().map(describe)) })),
                Err(why) => note(Entry::Skipped(why.to_string())),
            }
            return Ok(());
        }
        Kind::Suite => return Ok(suite(request)?),
        Kind::Machine => Survey::Machine,
        Kind::Open => Survey::Open,
        Kind::Bench => Survey::Headline(Duration::from_millis(request.millis)),
        Kind::QueueDepth => Survey::QueueDepth,
        Kind::BlockingCalls => Survey::BlockingCalls,
        Kind::Waits => Survey::Waits,
    };
    Ok(survey.run(&request.subject, tell)?)
}

fn suite(request: &Request) -> io::Result<()> {
    let [time, limit] = [request.millis, request.case_millis].map(Duration::from_millis);
    let (start, running) = (Instant::now(), Mutex::new(Vec::new()));
    let mut trials = wakeline_conformance::trials_on(&request.subject);
    // Every quick case once, before any is repeated in another threading mode.
    trials.sort_by_key(|trial| (trial.is_long(), trial.name().matches("::").count()));
    note(Entry::ToDo(trials.iter().map(Trial::name).collect()));
    let update = |change: &dyn Fn(&mut Vec<String>)| {
        let mut running = running.lock().unwrap();
        change(&mut running);
        note(Entry::Doing(running.join(", ")));
    };
    let run = |trial: &Trial| {
        (start.elapsed() < time).then(|| {
            update(&|running| running.push(trial.name()));
            let outcome = Outcome::of(trial, |trial| trial.run_within(limit));
            update(&|running| running.retain(|case| *case != outcome.case));
            outcome
        })
    };
    run_all(&trials, request.jobs, run, |outcome| {
        note(Entry::Case(outcome));
        Ok(())
    })
}
