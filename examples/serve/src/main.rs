//! The `serve` command.

use std::process::ExitCode;

use clap::Parser;
use serve::{Options, run};

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("serve: {error}");
    ExitCode::FAILURE
}
