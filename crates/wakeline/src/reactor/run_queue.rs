//! Tells whether a thread has to queue for a core. Only Linux says so.
//!
//! A wake can be late because other threads have every core, or because a hypervisor was slow to
//! rouse an idle one. Spinning harms in the first case and helps in the second, and the time in the
//! run queue is what tells them apart.

use std::cell::Cell;
use std::io::Read;
use std::time::Duration;

use wakeline_core::Time;

/// A thread is short of a core if it has queued this long, and for a fiftieth of the time.
const NOTICEABLE: Duration = Duration::from_millis(1);

/// How long this thread has been ready to run without running, in all its life.
pub(crate) fn time_queued() -> Option<Duration> {
    // On the stack, as a wait allocates nothing.
    let mut text = [0; 64];
    let len = std::fs::File::open("/proc/thread-self/schedstat").ok()?.read(&mut text).ok()?;
    str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}

/// Whether this thread has been short of a core since it last asked.
pub(super) fn is_short_of_a_core(now: Time) -> bool {
    thread_local!(static ASKED: Cell<Option<(Time, Duration)>> = const { Cell::new(None) });
    let Some(queued) = time_queued() else { return false };
    let since = |(then, before): (Time, Duration)| {
        queued.saturating_sub(before) >= NOTICEABLE.max((now - then) / 50)
    };
    ASKED.replace(Some((now, queued))).is_some_and(since)
}
