//! The benchmark behind `wakeline bench`. It is a tool, and has no stable API.
//!
//! Every way of waiting runs the same jobs, in short slices that are interleaved and shuffled, so
//! that the machine's drift hits all alike. Only ratios within one run mean much.

mod driver;
mod extras;
mod lab;
mod plot;
mod report;
mod session;
mod targets;
mod threads;
mod waiters;
mod workload;

use std::ffi::c_void;

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use futures::future::BoxFuture;

/// Measures wakeline's waits beside the other ways of waiting, in about a minute.
#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The device to measure
    #[arg(long, value_name = "D", default_value = "auto")]
    pub device: String,
    /// Print JSON instead of tables
    #[arg(long)]
    pub json: bool,
    /// Also draw latency against CPU
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    /// How many times each slice runs, after one round to warm up
    #[arg(long, value_name = "N", default_value = "5")]
    pub rounds: NonZeroUsize,
    /// Let a device that runs on the CPU share cores with the threads that wait
    #[arg(long)]
    pub unpinned: bool,
    /// Run only the sections whose name contains this, such as "2 ms"
    #[arg(long, value_name = "TEXT")]
    pub only: Option<String>,
    /// Time OpenCL kernels as on a GPU, even where they share the host's clock
    #[arg(long)]
    pub no_shared_clock: bool,
}

/// Another library's way of awaiting an OpenCL event.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Its name in the report.
    pub name: &'static str,
    /// Given a live `cl_event`, which it does not own.
    pub wait: unsafe fn(*mut c_void) -> BoxFuture<'static, ()>,
}

/// Runs the benchmark, and gives its report as text.
///
/// # Safety
/// It sets an environment variable for the driver, so the process must have no other thread.
///
/// # Errors
/// The device cannot be opened or fails, or the plot cannot be written.
pub unsafe fn run(options: &Options, peers: &[Peer]) -> Result<String> {
    const THREADS: &str = "POCL_MAX_PTHREAD_COUNT";
    if !options.unpinned && std::env::var_os(THREADS).is_none() {
        // SAFETY: by this function's terms.
        unsafe { std::env::set_var(THREADS, "1") };
    }
    // Tried first, so that a bad path does not cost the whole run.
    let plot = options.plot.as_ref().map(|path| {
        let file = std::fs::OpenOptions::new().append(true).create(true).open(path);
        file.map(|_| path).with_context(|| format!("cannot write {path:?}"))
    });
    let plot = plot.transpose()?;
    let report = session::measure(options, peers)?;
    if let Some(path) = plot {
        std::fs::write(path, plot::draw(&report)?)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    })
}
