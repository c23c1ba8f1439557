//! How a wait went.

use core::fmt;
use core::time::Duration;

/// What a wait was doing when it found its work finished. It is part of a [`Report`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Ending {
    /// Nothing: the work had finished before the first poll.
    #[default]
    Immediate,
    /// Sleeping: the work was early, or the timer late.
    Sleep,
    /// Spinning, or watching the word.
    Spin,
    /// Parked until notified.
    Park,
}

/// How one wait went.
///
/// ```
/// fn log(report: wakeline_core::Report) {
///     if let Some(reason) = report.parked_because {
///         println!("parked for {:?}, because {reason}", report.parked);
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// How it ended.
    pub ending: Ending,
    /// Why it was parked when the work finished. It is set exactly if it ended so.
    pub parked_because: Option<ParkReason>,
    /// Whether a mark told it that the work was nearly done.
    pub marked: bool,
    /// Time in the predicted sleep.
    pub slept: Duration,
    /// Time spinning or watching the word, without what other tasks took between slices.
    pub spun: Duration,
    /// Time parked until notified, of the finish or of a mark.
    pub parked: Duration,
    /// How often it parked: until notified or, under a `flag` plan, on the word.
    pub parks: u32,
    /// Queries made only to catch a fault that signals nothing.
    pub backstop_queries: u32,
}

/// Why a wait was parked when its work finished, and so paid for a wake-up. Its text says what to
/// change. [`Report`] has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParkReason {
    /// The plan is `block`, or the event has no work to watch.
    Plan,
    /// No wait has timed this kind of work yet.
    Unknown,
    /// The duration varies too much for the budget.
    Unpredictable,
    /// The work outlasted the spin.
    Overdue,
    /// The work ended before the wait had woken from its mark.
    LateMark,
    /// The work is so long that a wake-up is nothing beside it.
    Long,
    /// Spinning has been making this work's round trip longer.
    NoSpareCore,
    /// Another wait of the process was spinning.
    OtherSpinner,
    /// Other waits or items of a pipeline were ahead of it.
    Crowd,
}

impl ParkReason {
    const ALL: [Self; 9] = [
        Self::Plan,
        Self::Unknown,
        Self::Unpredictable,
        Self::Overdue,
        Self::LateMark,
        Self::Long,
        Self::NoSpareCore,
        Self::OtherSpinner,
        Self::Crowd,
    ];

    /// Its name in snake case, as a key for metrics.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Unknown => "unknown",
            Self::Unpredictable => "unpredictable",
            Self::Overdue => "overdue",
            Self::LateMark => "late_mark",
            Self::Long => "long",
            Self::NoSpareCore => "no_spare_core",
            Self::OtherSpinner => "other_spinner",
            Self::Crowd => "crowd",
        }
    }
}

impl fmt::Display for ParkReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Plan => {
                "the plan is block, or the event is a timeline's; the auto plan resumes sooner \
                 on a device's events"
            }
            Self::Unknown => {
                "this work has not been timed yet; if that keeps happening, give the same key to \
                 work that takes about the same time"
            }
            Self::Unpredictable => {
                "the duration varies too much for the budget; give what decides it as rows or key, \
                 call mark() shortly before the end, or raise the budget with auto:cpu=0.2"
            }
            Self::Overdue => {
                "the work outlasted its forecast; if that is common, give what decides its duration \
                 as rows or key, or raise the budget with auto:cpu=0.2"
            }
            Self::LateMark => {
                "the work ended less than a wake-up after its mark; if the mark is yours, call \
                 mark() earlier"
            }
            Self::Long => {
                "the work takes over 100 ms, beside which a wake-up is small; call mark() shortly \
                 before the end to hide it anyway"
            }
            Self::NoSpareCore => {
                "spinning made the round trip longer, as other threads or the device need this \
                 core; leave a core free for the waiting thread"
            }
            Self::OtherSpinner => {
                "another wait was spinning, and auto waits share one core; give this one the spin \
                 plan if it is worth a core of its own"
            }
            Self::Crowd => {
                "other waits were ahead of this one, so nobody was idle; await only the last event \
                 of a batch to save their wake-ups"
            }
        })
    }
}

/// How many waits were parked for each reason.
///
/// ```
/// use wakeline_core::{ParkCounts, ParkReason};
///
/// let counts = ParkCounts::default();
/// assert_eq!(counts.get(ParkReason::Overdue), 0);
/// for (reason, waits) in counts.iter().filter(|(_, waits)| *waits > 0) {
///     println!("{waits} waits parked, because {reason}");
/// }
/// ```
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct ParkCounts([u64; ParkReason::ALL.len()]);

impl ParkCounts {
    /// The count for `reason`.
    pub const fn get(&self, reason: ParkReason) -> u64 {
        self.0[reason as usize]
    }

    /// Every reason, with its count.
    pub fn iter(&self) -> impl Iterator<Item = (ParkReason, u64)> + use<> {
        let counts = *self;
        ParkReason::ALL.into_iter().map(move |reason| (reason, counts.get(reason)))
    }

    #[doc(hidden)]
    pub const fn add(&mut self, reason: ParkReason) {
        self.0[reason as usize] += 1;
    }
}

impl fmt::Debug for ParkCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter().filter(|(_, waits)| *waits > 0)).finish()
    }
}
