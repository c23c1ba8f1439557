//! The `wakeline` command.

mod check;
mod devices;
mod report;
mod trace;

use std::error::Error;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const AFTER_HELP: &str = "\
The exit code is 0 for success, 1 for an error or a failed case or part, and 2 for wrong usage.
Scripts should read --json, whose objects may gain fields. The tables are for people.
The cases, and the sections, waiters and goals of the benchmark, may change in any release.";

/// Lists, checks and measures the devices that the wakeline runtime can use.
#[derive(Parser)]
#[command(name = "wakeline", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices that are present, and why each absent back end is absent
    Devices(devices::Options),
    /// Run the conformance suite on this machine's devices
    Check(check::Options),
    /// Measure wakeline's waits beside the other ways of waiting, in about a minute
    Bench(wakeline_bench::Options),
    /// Gather versions, measurements and the suite's results for a bug report, within a time limit
    Report(report::Options),
    /// Say where the time went in a trace: by kernel, in idling, and in waits that parked
    Trace(trace::Options),
    /// One part of a report, which `report` runs in a process of its own
    #[command(hide = true)]
    ReportPart(report::Request),
}

fn main() -> ExitCode {
    if let Some(code) = wakeline_conformance::serve() {
        return code;
    }
    let out = &mut io::stdout();
    let result = match Cli::parse().command {
        Command::Devices(options) => devices::run(&options, out),
        Command::Check(options) => check::run(&options, out),
        Command::Trace(options) => trace::run(&options, out),
        Command::Report(options) => report::run(&options, out),
        // SAFETY: no other thread has been started.
        Command::ReportPart(request) => unsafe { report::serve(&request) },
        // SAFETY: no other thread has been started.
        Command::Bench(options) => match unsafe { wakeline_bench::run(&options, &[]) } {
            Ok(report) => write!(out, "{report}").map(|()| ExitCode::SUCCESS).map_err(Into::into),
            Err(error) => Err(error.into()),
        },
    };
    result.unwrap_or_else(|error| {
        // A reader that has left wants no message. It is no success, as a check may be unfinished.
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(io::ErrorKind::BrokenPipe) {
            _ = writeln!(io::stderr(), "error: {}", with_causes(&*error));
        }
        ExitCode::FAILURE
    })
}

/// The error and its sources, each once: the text of a `wakeline::Error` ends with its own.
fn with_causes(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.ends_with(&cause) { text } else { format!("{text}: {cause}") }
    })
}
