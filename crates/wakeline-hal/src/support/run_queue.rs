//! Tells whether a thread has to queue for a core. Only Linux says so.
//!
//! A wake can be late because other threads have every core, or because a hypervisor took the core
//! away. Spinning harms in the first case and helps in the second.

use std::cell::Cell;
use std::io::Read;
use std::time::Duration;

use wakeline_core::Time;

/// A thread is short of a core if it has queued this long, and for a fiftieth of the time.
const NOTICEABLE: Duration = Duration::from_millis(1);
/// This many runnable threads never count as a crowd: the waiter itself, and a device's thread on a core of
/// its own.
const OURS: u64 = 2;

/// The number at `place` in a short file of the kernel's.
fn figure(path: &str, place: usize) -> Option<u64> {
    // On the stack, as a wait allocates nothing.
    let mut text = [0; 128];
    let len = std::fs::File::open(path).ok()?.read(&mut text).ok()?;
    str::from_utf8(&text[..len]).ok()?.split([' ', '/']).nth(place)?.parse().ok()
}

/// How long this thread has been ready to run without running, in all its life.
pub fn time_queued() -> Option<Duration> {
    // A loom model must go the same way each time, so it cannot depend on real scheduling.
    if cfg!(loom) {
        return None;
    }
    figure("/proc/thread-self/schedstat", 1).map(Duration::from_nanos)
}

/// Whether this thread has been short of a core since it last asked.
pub fn is_short_of_a_core(now: Time) -> bool {
    thread_local!(static ASKED: Cell<Option<(Time, Duration)>> = const { Cell::new(None) });
    let Some(queued) = time_queued() else { return false };
    let has_queued = |(then, before): (Time, Duration)| {
        queued.saturating_sub(before) >= NOTICEABLE.max((now - then) / 50)
    };
    // Some stolen time counts as queueing too, so there must also be more threads than cores.
    ASKED.replace(Some((now, queued))).is_some_and(has_queued)
        && figure("/proc/loadavg", 3).is_none_or(|runnable| runnable > cores().max(OURS))
}

/// How many cores this thread may run on.
fn cores() -> u64 {
    #[cfg(target_os = "linux")]
    if let Ok(allowed) = rustix::thread::sched_getaffinity(None) {
        return allowed.count().into();
    }
    1
}
