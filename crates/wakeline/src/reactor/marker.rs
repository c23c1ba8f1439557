//! Places a stream's marks: the points at which a wait hears that its work is nearly done.
//!
//! Most drivers can only notify at a record, which has to be queued with the work, before anyone
//! waits. So each wait says where the next step should have its records. All of this is only a hint,
//! which is why the atomics need no order: a wrong guess costs a spare record.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wakeline_core::{Marks, Signature, Work};

use wakeline_hal::support::sync::Mutex;

/// The values of a stream's latest marks, when an event was recorded.
#[derive(Clone, Copy, Default)]
pub(crate) struct Placed {
    /// The two marks that `auto` placed: the one far from the end of the step, and the one near it.
    auto: [u64; 2],
    given: u64,
}

/// A step that was waited for.
#[derive(Clone, Copy, Default)]
struct PastStep {
    kind: Signature,
    ops: u64,
    wanted: [u64; 2],
}

#[derive(Default)]
pub(crate) struct Marker {
    /// Whether the driver notifies at any value, so that `auto` needs no records.
    anywhere: bool,
    /// The values at which to record next, or 0.
    due: [AtomicU64; 2],
    /// How many operations the next step is thought to have.
    period: AtomicU64,
    placed: [AtomicU64; 2],
    given: AtomicU64,
    /// The latest steps that were waited for, newest first.
    steps: Mutex<[PastStep; 8]>,
}

impl Marker {
    pub fn new(anywhere: bool) -> Self {
        Self { anywhere, ..Self::default() }
    }

    /// The value to record after, if a mark is due within the operation that has just got the values
    /// from `first` to `last`. A replay gets one mark at most, as each cuts its native form in two.
    #[inline]
    pub fn due_within(&self, first: u64, last: u64) -> Option<u64> {
        let mut marked = None;
        for (due, placed) in self.due.iter().zip(&self.placed) {
            let at = due.load(Relaxed);
            if at == 0 || last < at {
                continue;
            }
            // A caller that queues steps ahead may be past that value already. The mark then goes to
            // the same place in the next step that is still to be queued.
            let period = self.period.load(Relaxed).max(1);
            let next = at + first.saturating_sub(at).next_multiple_of(period);
            due.store(if next <= last { 0 } else { next }, Relaxed);
            if next <= last && *marked.get_or_insert(next) == next {
                placed.store(next, Relaxed);
            }
        }
        marked
    }

    /// Notes the user's own mark.
    pub fn give(&self, value: u64) {
        self.given.store(value, Relaxed);
    }

    #[inline]
    pub fn placed(&self) -> Placed {
        let auto = self.placed.each_ref().map(|value| value.load(Relaxed));
        Placed { auto, given: self.given.load(Relaxed) }
    }

    /// The marks of the `ops` operations up to the value `end`.
    pub(super) fn marks(&self, placed: Placed, ops: u64, end: u64) -> Marks {
        let behind = |value| Some(end.saturating_sub(value)).filter(|it| *it < ops).unwrap_or(0);
        match behind(placed.given) {
            0 if self.anywhere => Marks::Anywhere,
            0 => Marks::Placed(placed.auto.map(behind)),
            given => Marks::Given(given),
        }
    }

    /// Schedules the marks of the step after `work`, which ends at the value `end` and `wanted` these
    /// marks. The next step is guessed to be the one that followed such work the last time, or else the
    /// same again.
    pub(super) fn foresee(&self, work: &Work, end: u64, wanted: [u64; 2]) {
        if self.anywhere {
            return;
        }
        let mut steps = self.steps.lock();
        steps.rotate_right(1);
        steps[0] = PastStep { kind: work.kind, ops: work.ops, wanted };
        let next = steps[steps[1..].iter().position(|step| step.kind == work.kind).unwrap_or(0)];
        self.period.store(next.ops, Relaxed);
        for (due, behind) in self.due.iter().zip(next.wanted) {
            due.store(if behind == 0 { 0 } else { end + next.ops - behind }, Relaxed);
        }
    }
}
