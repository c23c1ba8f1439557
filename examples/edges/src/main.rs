//! The `edges` command.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use edges::{Options, run};

fn main() -> ExitCode {
    let print = |summary| Ok(write!(io::stdout(), "{summary}")?);
    let Err(error) = wakeline::block_on(run(Options::parse())).and_then(print) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("edges: {error}");
    ExitCode::FAILURE
}
