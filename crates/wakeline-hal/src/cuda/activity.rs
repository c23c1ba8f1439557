//! Finds the moment for a call that waits for the whole device: a free, a load or an unload.
//!
//! The driver holds the context's lock during that wait, so every other thread's calls wait too. If
//! the work is held by a host function that needs one of those threads, nothing ever moves again.
//! Such a call is therefore made in a [`Lull`], when the context's streams have nothing left to do.
//!
//! Only an `enqueue` closure can queue work that waits for the host, so only those are kept out of
//! a lull. Any other command that slips in ends by itself, and its submission stays free of locks.
//! Work that another library queues without us is not seen.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::marks::CudaMarks;
use super::queue::refuse_capture;
use super::sys::Scope;
use crate::Result;
use crate::common::exit;
use crate::support::sync::{Condvar, Mutex};
use crate::support::unique_id;

/// How long an urgent call looks for an idle moment while closures keep the device busy.
const PATIENCE: Duration = Duration::from_secs(1);
/// The shortest and the longest pause between two looks at a busy device.
const PAUSES: (Duration, Duration) = (Duration::from_micros(100), Duration::from_millis(100));

/// The streams of one of the driver's contexts, which several of our devices may share.
#[derive(Default)]
pub(super) struct Activity {
    streams: Mutex<BTreeMap<u64, Arc<CallCount>>>,
    inside: Mutex<Inside>,
    lull_ended: Condvar,
}

/// The closures and lulls under way. No closure starts during a lull. A lull starts beside a closure only
/// if it is *late*: urgent for longer than `PATIENCE`.
#[derive(Default)]
struct Inside {
    /// The streams whose closures are running, or waiting to.
    closures: Vec<u64>,
    lulls: usize,
}

/// Counts of one stream's calls.
pub(super) struct CallCount {
    id: u64,
    /// How many driver calls the stream has had. Only the thread whose turn it is to submit sets this and
    /// `after_closure`.
    pub calls: AtomicU64,
    /// The value of `calls` at the end of the stream's last closure.
    pub after_closure: AtomicU64,
    /// The value of `calls` when the stream was last found idle.
    drained: AtomicU64,
    marks: Arc<CudaMarks>,
}

/// A stream that has work left.
struct Busy {
    id: u64,
    calls: u64,
    finished: u64,
    may_be_held: bool,
}

/// Keeps `enqueue` closures waiting while it lives.
pub(super) struct Lull<'a> {
    activity: &'a Activity,
    /// False if the call could not be put off until the device was idle.
    pub is_idle: bool,
}

/// Marks a stream's closure as running, so that the device does not count as idle while this lives.
pub(super) struct InClosureGuard<'a>(&'a Activity, u64);

impl Activity {
    pub fn of(scope: Scope) -> Arc<Self> {
        static ALL: Mutex<Vec<(Scope, Weak<Activity>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|(_, activity)| activity.strong_count() > 0);
        let known = all.iter().filter(|(of, _)| *of == scope).find_map(|(_, it)| it.upgrade());
        known.unwrap_or_else(|| {
            let new = Arc::default();
            all.push((scope, Arc::downgrade(&new)));
            new
        })
    }

    /// Follows a stream, until it is [removed](Self::remove).
    pub fn add(&self, marks: Arc<CudaMarks>) -> Arc<CallCount> {
        let (id, (calls, after_closure, drained)) = (unique_id(), Default::default());
        let tally = Arc::new(CallCount { id, calls, after_closure, drained, marks });
        self.streams.lock().insert(id, tally.clone());
        tally
    }

    pub fn remove(&self, tally: &CallCount) {
        self.streams.lock().remove(&tally.id);
    }

    /// Notes that a closure of `stream` is about to run, and waits for any lull to end. The driver's own
    /// lock would make the closure wait as long anyway.
    pub fn enter_closure(&self, stream: &CallCount) -> InClosureGuard<'_> {
        let mut inside = self.inside.lock();
        inside.closures.push(stream.id);
        while inside.lulls > 0 {
            inside = self.lull_ended.wait(inside);
        }
        InClosureGuard(self, stream.id)
    }

    /// The streams that have work left. `None` if a closure is running, unless the call `is_late`.
    fn look(&self, is_late: bool) -> Option<(Lull<'_>, Vec<Busy>)> {
        let mut inside = Some(self.inside.lock()).filter(|it| is_late || it.closures.is_empty())?;
        inside.lulls += 1;
        let closures = inside.closures.clone();
        drop(inside);
        let busy = |tally: &Arc<CallCount>| tally.busy(closures.contains(&tally.id));
        let busy: Vec<_> = self.streams.lock().values().filter_map(busy).collect();
        Some((Lull { activity: self, is_idle: busy.is_empty() && closures.is_empty() }, busy))
    }

    /// A lull, if the device is idle now.
    pub fn try_lull(&self) -> Option<Lull<'_>> {
        self.look(false).map(|(lull, _)| lull).filter(|lull| lull.is_idle)
    }

    /// Blocks until the device is idle. A device may never be, so once the call `is_urgent` it is
    /// enough that the work outstanding at that time has finished. While a closure runs or its
    /// work is outstanding, that rule starts only after [`PATIENCE`]. The closures themselves are
    /// then not waited for: there may always be one, and one may be waiting for this very call.
    ///
    /// # Errors
    /// The process is exiting.
    pub fn lull(&self, is_urgent: impl Fn() -> bool) -> Result<Lull<'_>> {
        let (start, mut urgent_since) = (Instant::now(), None::<Instant>);
        // The work that is waited for, and whether patience had run out when it was listed.
        let mut awaited: Option<(Vec<Busy>, bool)> = None;
        while !exit::has_begun() {
            urgent_since = urgent_since.or_else(|| is_urgent().then(Instant::now));
            let is_late = urgent_since.is_some_and(|since| since.elapsed() >= PATIENCE);
            match self.look(is_late) {
                Some((lull, _)) if lull.is_idle => return Ok(lull),
                Some((lull, busy)) if urgent_since.is_some() => {
                    if let Some((_, was_late)) = awaited.take_if(|(old, _)| has_passed(&busy, old))
                        && (was_late || !busy.iter().any(|stream| stream.may_be_held))
                    {
                        return Ok(lull);
                    }
                    awaited.get_or_insert((busy, is_late));
                }
                _ => {}
            }
            std::thread::sleep((start.elapsed() / 8).clamp(PAUSES.0, PAUSES.1));
        }
        Err(exit::too_late())
    }
}

/// Whether all the work of `earlier` has finished by `now`. Both are sorted by stream.
fn has_passed(now: &[Busy], earlier: &[Busy]) -> bool {
    earlier.iter().all(|then| {
        let place = now.binary_search_by_key(&then.id, |stream| stream.id);
        place.ok().is_none_or(|place| now[place].finished >= then.calls)
    })
}

impl CallCount {
    fn busy(&self, is_in_closure: bool) -> Option<Busy> {
        let calls = self.calls.load(Relaxed);
        let finished = || self.marks.finished_calls.load(Relaxed).max(self.drained.load(Relaxed));
        if finished() >= calls {
            return None;
        }
        if !self.marks.is_pending() {
            // The closure may begin a capture, which a query of its stream would spoil.
            if finished() >= calls || is_in_closure {
                return None;
            }
            if !self.has_unmarked_work() {
                self.drained.store(calls, Relaxed);
                return None;
            }
        }
        let finished = finished();
        let may_be_held = self.after_closure.load(Relaxed) > finished;
        Some(Busy { id: self.id, calls, finished, may_be_held })
    }

    /// An adopted stream is never queried, as that would spoil a capture that its owner may begin
    /// at any time. It has a mark after each of our calls. A stream that fails runs nothing.
    fn has_unmarked_work(&self) -> bool {
        let CudaMarks { context, stream, owner, .. } = &*self.marks;
        let is_done = || {
            let driver = context.bind()?;
            refuse_capture(&driver, *stream)?;
            // SAFETY: the marks keep the stream valid.
            driver.is_done(unsafe { driver.stream_query(*stream) })
        };
        owner.is_none() && is_done().is_ok_and(|is_done| !is_done)
    }
}

impl Drop for Lull<'_> {
    fn drop(&mut self) {
        self.activity.inside.lock().lulls -= 1;
        self.activity.lull_ended.notify_all();
    }
}

impl Drop for InClosureGuard<'_> {
    fn drop(&mut self) {
        self.0.inside.lock().closures.retain(|stream| *stream != self.1);
    }
}
