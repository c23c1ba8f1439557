//! The `crc32` command.

use std::io;
use std::process::ExitCode;

use clap::Parser;
use crc32::{Options, run};

fn main() -> ExitCode {
    let (out, err) = (&mut io::stdout(), &mut io::stderr());
    match wakeline::block_on(run(Options::parse(), io::stdin(), out, err)) {
        Ok(true) => return ExitCode::SUCCESS,
        Ok(false) => {}
        Err(error) if error.downcast_ref().is_some_and(is_hang_up) => {}
        Err(error) => eprintln!("crc32: {error}"),
    }
    ExitCode::FAILURE
}

fn is_hang_up(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}
