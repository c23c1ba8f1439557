//! One conformance suite for every back end of wakeline. `cargo test` and `wakeline check` run it.
//!
//! - Each trial runs in a process of its own, under a watchdog. A driver that crashes or hangs fails
//!   one trial, and a case may count its threads, change its environment or fork.
//! - Work is held behind gates, never by sleeping, and no case measures speed.
//! - Faults come from a rig that wraps the real back end, so every back end meets them.
//!
//! Two variables widen a run. With `WAKELINE_CHECK_MATRIX`, every case runs in each threading mode,
//! and under the plan in `WAKELINE_WAIT` unless it needs one of its own. With `WAKELINE_CHECK_WHOLE`,
//! an unoptimised build does all the work of the long cases, and not a tenth, in ten times the time.
//!
//! The trials and their names may change in any release.
//!
//! The process is the current executable again, so its `main` begins with [`serve`]:
//!
//! ```no_run
//! fn main() -> std::process::ExitCode {
//!     if let Some(code) = wakeline_conformance::serve() {
//!         return code;
//!     }
//!     for trial in wakeline_conformance::trials(&wakeline::devices()[0]) {
//!         println!("{}: {:?}", trial.name(), trial.run());
//!     }
//!     std::process::ExitCode::SUCCESS
//! }
//! ```

mod cases;
mod child;
mod context;
mod cuda;
mod gate;
mod heap;
mod kernels;
#[cfg(target_os = "macos")]
mod metal;
mod model;
mod opencl;
mod probe;
mod rig;
mod support;
mod vulkan;

use std::time::Duration;

use cases::{Case, Scope};
pub use child::serve;
use wakeline::DeviceInfo;

/// The starts of the names of the cases that run many thousands of jobs, or compile a great deal.
const LONG: &[&str] = &[
    "model::",
    "limits::",
    "scale::",
    "endurance::",
    "soak::",
    "nesting::",
    "order::a_compiler_at_work",
    "pipeline::memory_is_level",
];

/// A trial that takes longer has hung.
fn watchdog() -> Duration {
    Duration::from_secs(if is_whole() { 1200 } else { 120 })
}

/// Whether even an unoptimised build does all the work of the long cases.
fn is_whole() -> bool {
    std::env::var_os("WAKELINE_CHECK_WHOLE").is_some()
}

/// Whether every case runs in each mode, and under the plan in `WAKELINE_WAIT`.
fn is_matrix() -> bool {
    std::env::var_os("WAKELINE_CHECK_MATRIX").is_some()
}

/// The part of a long case's `jobs` to do.
fn scaled(jobs: usize) -> usize {
    if cfg!(debug_assertions) && !is_whole() { jobs / 10 } else { jobs }
}

/// How a trial ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The device behaved.
    Passed,
    /// The case cannot run here, for this reason.
    Skipped(String),
    /// What went wrong.
    Failed(String),
}

/// Which thread feeds the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Inline,
    Dedicated,
    Manual,
}

impl Mode {
    const ALL: [Self; 3] = [Self::Inline, Self::Dedicated, Self::Manual];
}

/// One case, on one device, in one threading mode.
#[derive(Clone, Debug)]
pub struct Trial {
    case: &'static Case,
    device: String,
    mode: Mode,
}

impl Trial {
    /// The topic and the behaviour, followed by `::dedicated` or `::manual` in those modes.
    pub fn name(&self) -> String {
        let mode = match self.mode {
            Mode::Inline => "",
            Mode::Dedicated => "::dedicated",
            Mode::Manual => "::manual",
        };
        format!("{}{mode}", self.case.name())
    }

    /// The selector of its device.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// Runs it in a child process, and blocks until that ends or the watchdog ends it.
    pub fn run(&self) -> Verdict {
        self.run_within(watchdog())
    }

    /// The same, but the trial counts as hung after `limit`, unless it [is long](Self::is_long).
    pub fn run_within(&self, limit: Duration) -> Verdict {
        let limit = if self.is_long() { limit.max(watchdog()) } else { limit };
        child::run(self, None, &[], limit).verdict
    }

    /// Whether it takes many seconds on purpose.
    pub fn is_long(&self) -> bool {
        LONG.iter().any(|start| self.case.name().starts_with(start))
    }
}

/// Every trial that applies to `device`.
pub fn trials(device: &DeviceInfo) -> Vec<Trial> {
    trials_on(&device.to_string())
}

/// Every trial that applies to the device with this whole selector, such as `cuda:0`. It loads no
/// driver.
pub fn trials_on(device: &str) -> Vec<Trial> {
    let backend = device.split(':').next().unwrap_or_default();
    let of_case = |case: &'static Case| {
        let modes: &[_] = match case.scope {
            Scope::EachMode => &Mode::ALL,
            Scope::Backend(name) if name != backend => &[],
            _ if is_matrix() => &Mode::ALL,
            Scope::Once | Scope::Backend(_) => &[Mode::Inline],
        };
        modes.iter().map(move |&mode| Trial { case, device: device.to_string(), mode })
    };
    cases::all().flat_map(of_case).collect()
}
