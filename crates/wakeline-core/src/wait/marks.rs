//! The marks of one wait: which to use, and what to do as each is passed.
//!
//! [`Bracket`] explains the far and the near mark.

use core::time::Duration;

use super::schedule::{Budget, Outlook, SHORT, Schedule, Stretch};
use super::{Wait, traits};
use crate::estimate::{Bracket, Lessons, MICRO, Nanos, duration, nanos};
use crate::{Ending, Estimator, Marks, ParkReason, Signature, Time, Work};

/// A forecast of the whole work needs no marks if its window catches this share of the finishes.
const GOOD_ENOUGH: f32 = 0.9;
/// A mark with more than this share of the work after it tells next to nothing.
const MOST_AFTER: f32 = 0.8;
/// A mark's tail is judged once it has been timed so often.
const FEWEST_TAILS: usize = 4;
/// A longer lead is a stall. Planning for it would rule out the marks that could measure it again.
const LONGEST_LEAD: Nanos = 400.0 * MICRO;
/// A mark that told nothing is tried again once in so many runs, as the work may have changed.
const RETRY: u64 = 32;
/// Time for the forecast of the tail, which comes after a mark's lead has been measured.
const HEADROOM: Nanos = 8.0 * MICRO;

#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    /// The operations after it. 0 is no mark.
    behind: u64,
    passed: Option<Time>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Marking {
    /// Where the search stands, if the wait takes part in it.
    bracket: Option<Bracket>,
    wanted: [u64; 2],
    /// The far one, and the near one.
    marks: [Mark; 2],
    /// How long a tail has to be for the wait to be spinning at its end.
    needed: Nanos,
    /// From the notification of a mark that woke the wait, to the wait being ready.
    lead: Option<Duration>,
    /// When the wait last woke to find a mark passed.
    pub woken: Option<Time>,
}

/// What the tail after a mark is learnt under.
fn tail_of(work: &Work, behind: u64) -> Signature {
    work.kind.with(behind)
}

/// A percentile of the recent tails after a mark, if there are enough to judge by.
fn usual_tail(work: &Work, behind: u64, percent: usize, estimator: &Estimator) -> Option<Nanos> {
    let tails = estimator.find(tail_of(work, behind))?.history.recent::<16>()?;
    (tails.len() >= FEWEST_TAILS).then(|| tails.percentile(percent))
}

fn needed(lessons: Option<&Lessons>, budget: &Budget) -> Nanos {
    // Capped by the median, as no mark can make up for a wake that waited for a core.
    let leads = lessons.and_then(|lessons| lessons.leads.sorted());
    let lead = leads.map(|leads| leads.percentile(80).min(leads.median() * 1.5));
    lead.unwrap_or(budget.wake * 1.5).min(LONGEST_LEAD) + HEADROOM
}

impl Marking {
    /// The marks for `work`, given what a forecast of all of it makes of it.
    pub fn new(
        work: &Work,
        whole: Option<&Outlook>,
        budget: &Budget,
        estimator: &Estimator,
    ) -> Self {
        if work.marks == Marks::None || work.ops < 2 {
            return Self::default();
        }
        let lessons = estimator.find(work.kind);
        let mut this = Self { needed: needed(lessons, budget), ..Self::default() };
        if !matches!(work.marks, Marks::Given(_))
            && let Some((lessons, whole)) = lessons.zip(whole)
        {
            this.choose(work, whole, lessons, estimator);
        }
        let behind = match work.marks {
            Marks::Given(behind) => [behind, 0],
            Marks::Placed(placed) if this.bracket.is_some() => placed,
            _ => this.wanted,
        };
        let within = |behind| if behind < work.ops { behind } else { 0 };
        this.marks = behind.map(|behind| Mark { behind: within(behind), passed: None });
        this
    }

    fn choose(&mut self, work: &Work, whole: &Outlook, lessons: &Lessons, estimator: &Estimator) {
        let cheap = 2.0 * self.needed;
        let serves = whole.window.is_some_and(|it| it.caught >= GOOD_ENOUGH && it.cost <= cheap);
        if serves || whole.likeliest <= SHORT {
            return;
        }
        let (known, retries) = (lessons.bracket, lessons.history.runs().is_multiple_of(RETRY));
        let guess = || Bracket::guess(work.ops, whole.likeliest, self.needed);
        let bracket @ Bracket { far, near } = if known.far > 0 { known } else { guess() };
        let all = lessons.history.recent::<16>();
        let longest = all.map_or(f32::MAX, |all| all.median() * MOST_AFTER);
        // A mark with almost no work after it would only slow the device.
        let worthwhile = |behind| {
            let tail = usual_tail(work, behind, 50, estimator).filter(|_| !retries);
            behind < work.ops
                && tail.is_none_or(|tail| (self.needed / 8.0..longest).contains(&tail))
        };
        self.wanted = [far, near].map(|behind| if worthwhile(behind) { behind } else { 0 });
        self.bracket = Some(bracket);
    }

    pub fn passed(&self) -> [Option<Time>; 2] {
        self.marks.map(|mark| mark.passed)
    }

    /// Whether the wait is still to hear of its far mark, before which it only parks.
    pub fn awaits_far(&self) -> bool {
        self.marks[0].behind > 0 && self.marks[0].passed.is_none()
    }

    /// The time that the tail after `mark` would take if all operations were alike. This tells a
    /// slow run from a quick one, where nothing known beforehand does.
    fn pace(work: &Work, mark: Mark, passed: Time) -> Nanos {
        nanos(passed - work.started) * mark.behind as f32 / (work.ops - mark.behind) as f32
    }

    /// Teaches `estimator` the tails of work that ended at `finish`, and moves the search on.
    pub fn learn(
        &self,
        work: &Work,
        finish: Option<Time>,
        budget: &Budget,
        estimator: &mut Estimator,
    ) {
        for mark in self.marks {
            if let Some((passed, finish)) = mark.passed.zip(finish) {
                let traits = traits(work, Self::pace(work, mark, passed));
                estimator.entry(tail_of(work, mark.behind)).history.learn(finish - passed, traits);
            }
        }
        if let Some(lead) = self.lead {
            estimator.entry(work.kind).leads.push(nanos(lead));
        }
        if let Some(bracket) = self.bracket {
            let needed = needed(estimator.find(work.kind), budget);
            let next = bracket.next(work.ops, needed, |mark| usual_tail(work, mark, 15, estimator));
            estimator.entry(work.kind).bracket = next;
        }
    }
}

impl Wait {
    /// The far and the near mark that the next work of this kind should have, for a queue that has to
    /// [place](Marks::Placed) them beforehand. 0 is none.
    pub const fn wanted(&self) -> [u64; 2] {
        self.marking.wanted
    }

    /// The next mark that the work is to pass, as the number of operations after it. The driver of
    /// the wait has it woken there, as well as at the finish.
    #[inline]
    pub fn next_mark(&self) -> Option<u64> {
        let pending = |mark: &&Mark| mark.behind > 0 && mark.passed.is_none();
        self.marking.marks.iter().find(pending).map(|mark| mark.behind)
    }

    /// Notes that the work has passed the [next mark](Self::next_mark). `rung` is when that was
    /// notified, if it was. If the work is unfinished and this gives true, call
    /// [`forecast_tail`](Self::forecast_tail) before the next step.
    #[inline]
    pub fn pass_mark(&mut self, rung: Option<Time>, now: Time) -> bool {
        let (far, marking) = (self.marking.awaits_far(), &mut self.marking);
        marking.marks[usize::from(!far)].passed = Some(rung.unwrap_or(now));
        if matches!(self.report.ending, Ending::Sleep | Ending::Park) && marking.woken != Some(now)
        {
            (marking.woken, marking.lead) = (Some(now), marking.lead.or(rung.map(|at| now - at)));
            self.wakes = self.wakes.saturating_add(1);
        }
        // The near mark's tail is thought to be shorter than a wake-up. Until it is known, so is
        // the far one's.
        self.burst = rung.unwrap_or(now) + duration(2.0 * marking.needed);
        self.report.marked = true;
        far
    }

    /// Plans the rest of the wait from the far mark, which has just been passed.
    pub fn forecast_tail(&mut self, now: Time, estimator: &Estimator) {
        let (work, mark) = (&self.work, self.marking.marks[0]);
        let (Some(passed), Some(budget)) = (mark.passed, &self.budget) else { return };
        let outlook = estimator.find(tail_of(work, mark.behind)).and_then(|lessons| {
            let tail = Stretch {
                history: &lessons.history,
                traits: traits(work, Marking::pace(work, mark, passed)),
                started: passed,
                began: self.began,
                wakes: self.wakes,
            };
            tail.outlook(budget, &estimator.wakes, now)
        });
        if let Some(Outlook { schedule, .. }) = outlook {
            self.schedule = schedule;
            if self.marking.marks[1].passed.is_none() {
                self.burst = Time::ZERO;
            }
        } else if self.schedule.park.is_some_and(|park| park <= now) {
            self.schedule = Schedule::park(ParkReason::Unknown);
        }
    }
}
