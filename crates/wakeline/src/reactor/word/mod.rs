//! Waits on a completion word with the processor's own instruction for that.
//!
//! Each architecture's file has a `Monitor`, whose fields are private, so that only its probe can
//! make one. Every wait arms the address, reads the word again, and only then halts, so a store
//! cannot slip in between. It always has a deadline, as a device's write may not end it.
//!
//! These instructions save power and leave a sibling hardware thread more room. They do not give
//! the core back to the operating system.

#[cfg(all(feature = "word-wait", target_arch = "x86_64"))]
#[path = "x86.rs"]
mod arch;
#[cfg(all(feature = "word-wait", target_arch = "aarch64", target_os = "linux"))]
#[path = "arm.rs"]
mod arch;
#[cfg(not(all(
    feature = "word-wait",
    any(target_arch = "x86_64", all(target_arch = "aarch64", target_os = "linux"))
)))]
#[path = "absent.rs"]
mod arch;

use std::sync::LazyLock;
use std::time::Duration;

use arch::Monitor;
use wakeline_core::Line;

static MONITOR: LazyLock<Option<Monitor>> = LazyLock::new(Monitor::probe);

/// Returns when `line` may have reached `value` or failed, or after about `limit` at most. It may
/// return at any time before, so the caller loops.
#[inline]
pub(crate) fn pause(line: &Line, value: u64, limit: Duration) {
    // The virtual clock of a model moves only when it is told to.
    #[cfg(loom)]
    wakeline_core::loom::clock::pass_until(super::now() + limit);
    match &*MONITOR {
        Some(monitor) => monitor.wait(line, value, limit),
        None => std::hint::spin_loop(),
    }
}

/// The instruction that [`pause`] uses, or `None` if it only spins.
pub(crate) fn instruction() -> Option<&'static str> {
    MONITOR.as_ref().map(Monitor::name)
}

#[cfg(test)]
mod tests;
