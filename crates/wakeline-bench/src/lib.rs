//! The benchmark behind `wakeline bench`. It is a tool, and has no stable API.
//!
//! Every way of waiting runs the same jobs, in short slices that are interleaved and shuffled, so
//! that the machine's drift hits all alike. Only ratios within one run mean much.

mod adverse;
mod clock;
mod driver;
mod extras;
mod kernels;
mod lab;
mod late;
mod plot;
mod replay;
mod report;
mod session;
mod submission;
pub mod survey;
mod tables;
mod targets;
mod waiters;
mod workload;

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures::future::BoxFuture;

/// Measures wakeline's waits beside the other ways of waiting, in about three minutes.
#[derive(Clone, Debug, clap::Args)]
#[non_exhaustive]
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
    /// Also put this run's tables into a Markdown page, and keep those of other runs there
    #[arg(long, value_name = "FILE.md")]
    pub tables: Option<PathBuf>,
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

/// Another library, to be measured beside the baselines.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Peer {
    /// A way of awaiting an OpenCL event.
    OpenCl {
        /// Its name in the report.
        name: &'static str,
        /// The wait.
        wait: AwaitEvent,
    },
    /// Opens the same Vulkan device through `wgpu`.
    Wgpu(fn(&Shaders) -> Result<RoundTrip>),
}

/// Given a live `cl_event`, which it does not own.
pub type AwaitEvent = unsafe fn(*mut c_void) -> BoxFuture<'static, ()>;

/// Runs one thread of the kernel with this index and these immediates, and blocks until it is done.
pub type RoundTrip = Box<dyn Fn(usize, &[u8]) -> Result<()> + Send + Sync>;

/// The benchmark's kernels, for a peer that builds them itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shaders {
    /// The name of the device.
    pub device: String,
    /// The source.
    pub wgsl: String,
    /// The entry points.
    pub kernels: Vec<String>,
    /// The size of the one buffer that they write.
    pub bytes: u64,
}

/// Runs the benchmark, and gives its report as text.
///
/// # Safety
/// It sets an environment variable for the driver, so the process must have no other thread.
///
/// # Errors
/// The device cannot be opened or fails, or the plot or the tables cannot be written.
pub unsafe fn run(options: &Options, peers: &[Peer]) -> Result<String> {
    if !options.unpinned {
        // SAFETY: by this function's terms.
        unsafe { wakeline_meter::one_thread_per_driver() };
    }
    // Tried first, so that a bad path does not cost the whole run.
    for path in options.plot.iter().chain(&options.tables) {
        let is_new = !path.exists();
        let file = std::fs::OpenOptions::new().append(true).create(true).open(path).map(drop);
        file.and_then(|()| if is_new { std::fs::remove_file(path) } else { Ok(()) })
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    options.tables.as_deref().map(tables::read).transpose()?;
    let report = session::measure(options, peers)?;
    let write = |path: &Path, text| {
        std::fs::write(path, text).with_context(|| format!("cannot write {path:?}"))
    };
    if let Some(path) = &options.tables {
        // Read again, as the page may have been edited in the minutes that the run took.
        write(path, tables::update(&tables::read(path)?, options, &report))?;
    }
    if let Some(path) = &options.plot {
        write(path, plot::draw(&report)?)?;
    }
    Ok(if options.json {
        serde_json::to_string_pretty(&report)? + "\n"
    } else {
        report.to_string()
    })
}
