//! What the waits of one device share: the plan, what has been learnt, and the statistics.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use wakeline_core::{
    Ending, Estimator, Finish, ParkCounts, Report, Tally, Time, Wait, WaitPlan, Work,
};

use super::counter::Link;
use super::run_queue::is_short_of_a_core;
use super::waiting::Planned;
use crate::trace::Tracer;
use wakeline_hal::support::sync::Mutex;

/// How a device's waits have gone since it was opened.
///
/// ```
/// let device = wakeline::Device::open("cpu")?;
/// device.stream()?.record().wait()?;
/// assert_eq!(device.stats().waits, 1);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Waits that have ended: the sum of the next four.
    pub waits: u64,
    /// Waits whose work had finished before the first poll.
    pub immediate: u64,
    /// Waits whose work finished during the predicted sleep.
    pub ended_sleeping: u64,
    /// Waits that caught the finish by spinning.
    pub ended_spinning: u64,
    /// Waits that were parked until notified.
    pub ended_parked: u64,
    /// Why those were parked.
    pub parked_because: ParkCounts,
    /// Waits that were told by a mark that their work was nearly done.
    pub marked: u64,
    /// Total time in predicted sleeps.
    pub slept: Duration,
    /// Total time spinning.
    pub spun: Duration,
    /// Total time parked.
    pub parked: Duration,
    /// The sum over waits of [`Report::backstop_queries`].
    pub backstop_queries: u64,
    /// The instruction that watches completion words in place of a spin, such as `umwait`. It needs
    /// the `word-wait` feature and a processor that has one. `wfe` has no timeout of its own, and
    /// so is used only where a `flag` plan watches for 100 µs or more at a time.
    pub word_wait: Option<&'static str>,
}

impl Stats {
    fn add(&mut self, report: &Report) {
        self.waits += 1;
        *match report.ending {
            Ending::Immediate => &mut self.immediate,
            Ending::Sleep => &mut self.ended_sleeping,
            Ending::Spin => &mut self.ended_spinning,
            _ => &mut self.ended_parked,
        } += 1;
        report.parked_because.inspect(|reason| self.parked_because.add(*reason));
        self.marked += u64::from(report.marked);
        self.slept += report.slept;
        self.spun += report.spun;
        self.parked += report.parked;
        self.backstop_queries += u64::from(report.backstop_queries);
    }
}

/// A wait that has ended.
pub(super) struct Ended {
    pub report: Report,
    /// The wait's state, for the estimator to learn from. It is `None` if the work failed or the wait made
    /// no plan.
    pub lesson: Option<Box<Planned>>,
    pub finish: Finish,
}

pub(crate) struct Pacer {
    pub plan: WaitPlan,
    pub tracer: Arc<Tracer>,
    state: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    estimator: Estimator,
    stats: Stats,
    /// A wait has resumed far too late, and no waiter has looked for the cause yet.
    held_up: bool,
}

impl Pacer {
    pub fn new(plan: WaitPlan) -> Self {
        Self { plan, tracer: Arc::default(), state: Mutex::default() }
    }

    pub fn stats(&self) -> Stats {
        Stats { word_wait: super::word::instruction(), ..self.state.lock().stats }
    }

    pub fn assume_a_spare_core(&self) {
        self.state.lock().estimator.assumes_a_spare_core = true;
    }

    pub(super) fn begin(&self, plan: &WaitPlan, work: Work, now: Time) -> Wait {
        let mut books = self.state.lock();
        // Checked here and not in `book`, which any thread may call: what matters is whether the waiting
        // thread itself has had to queue for a core.
        if std::mem::take(&mut books.held_up) {
            drop(books);
            let crowded = is_short_of_a_core(now);
            books = self.state.lock();
            if crowded {
                books.estimator.note_no_spare_core(now);
            }
        }
        Wait::new(plan, work, now, &books.estimator)
    }

    pub(super) fn forecast_tail(&self, wait: &mut Wait, now: Time) {
        wait.forecast_tail(now, &self.state.lock().estimator);
    }

    fn book(&self, ended: &Ended) {
        let Books { estimator, stats, held_up } = &mut *self.state.lock();
        stats.add(&ended.report);
        if let Some(Planned { machine: wait, .. }) = ended.lesson.as_deref() {
            *held_up |= wait.was_held_up(ended.finish);
            wait.learn(ended.finish, estimator);
        }
    }
}

/// The latest value of a counter whose time is known. The work after it began then, so a wait for
/// any later value is predicted from here, however many records lie between.
#[derive(Default)]
pub(super) struct Anchor {
    value: u64,
    /// The totals of the work up to `value`.
    total: Tally,
    time: Time,
    /// Whether `time` is the finish itself, and not merely when it was noticed.
    timed: bool,
    /// The last notifications, newest first: enough for a wait's marks and its finish. They are the
    /// best clock that a parked waiter has.
    rung: [(u64, Time); 3],
    /// The last wait found its work already done when its sleep ended.
    pub overslept: bool,
    pub unbooked: Option<Ended>,
    /// The box of a wait that has been learnt from, which the next wait reuses to save an allocation.
    pub spare: Option<Box<Planned>>,
}

impl Anchor {
    pub fn ring(&mut self, value: u64, time: Time) {
        if self.rung[0].0 != value {
            self.rung = [(value, time), self.rung[0], self.rung[1]];
        }
    }

    /// When the first notification of one of `values` came. A driver may ring with a later value than
    /// it was asked for.
    pub fn rung(&self, values: Range<u64>) -> Option<Time> {
        self.rung.iter().rfind(|(value, _)| values.contains(value)).map(|(_, time)| *time)
    }

    /// Describes the work between the anchor and the value whose running totals are `total`.
    pub fn work(&self, total: &Tally, key: u64) -> Work {
        let mut work = Work::between(&self.total, total, key, self.time);
        work.timed = self.timed;
        work
    }

    /// Notes that `value` was seen finished `now`, and when it finished if that is known.
    pub fn finished(&mut self, value: u64, total: Tally, now: Time, finish: Option<Time>) {
        if value > self.value {
            (self.value, self.total, self.time, self.timed) =
                (value, total, finish.unwrap_or(now), finish.is_some());
        }
    }
}

impl Link {
    /// Notes that the queue, idle at `value`, gets new work `now`.
    pub fn restart(&self, value: u64, total: Tally, now: Time) {
        let mut anchor = self.anchor.lock();
        (anchor.value, anchor.total, anchor.time, anchor.timed) = (value, total, now, true);
    }

    /// *Books* this counter's last wait, if that is still to do: adds it to the statistics, and lets the
    /// estimator learn from it.
    pub fn book(&self) {
        let unbooked = self.anchor.lock().unbooked.take();
        unbooked.into_iter().for_each(|ended| self.book_ended(ended));
    }

    pub(super) fn book_ended(&self, ended: Ended) {
        self.pacer.book(&ended);
        if ended.lesson.is_some() {
            self.anchor.lock().spare = ended.lesson;
        }
    }
}
