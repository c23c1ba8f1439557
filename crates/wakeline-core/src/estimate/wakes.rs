//! How promptly this machine's timers and this driver's notifications wake a waiter.

use core::time::Duration;

use super::samples::{MICRO, Nanos, Samples, nanos};

const CLASSES: usize = 6;
const WINDOW: usize = 32;

/// The margin before anything is known.
const FIRST_MARGIN: Margin = Margin { early: 80.0 * MICRO, spun: 20.0 * MICRO };
/// Lets the spin begin before the finish, not at it.
const HEADROOM: Nanos = 2.0 * MICRO;

/// What a wake is taken to cost, at the least and at the most. Below the first, a notification's own
/// delay is what counts, and nobody measures that. A wake above the second was waiting for a core.
const COST: (Nanos, Nanos) = (40.0 * MICRO, 100.0 * MICRO);

/// A timer that finds work finished before its notification has come adds this to the suspicion, and
/// any other wait takes 1 off. A prompt notification seldom loses that race.
const SILENT: u8 = 4;
const LATE: u8 = 7;
const MOST_SUSPICION: u8 = 32;

/// How a sleep allows for a timer that fires late.
#[derive(Clone, Copy)]
pub(crate) struct Margin {
    /// How long before the spin should begin the timer is set.
    pub early: Nanos,
    /// How much of that a typical wait spends spinning.
    pub spun: Nanos,
}

#[derive(Debug)]
pub(crate) struct Wakes {
    /// By length of sleep: a core that idles longer sleeps deeper and wakes later.
    oversleeps: [Samples<WINDOW>; CLASSES],
    /// From a notification to its waiter running.
    delays: Samples<16>,
    cost: Nanos,
    suspicion: u8,
}

/// Classes grow fourfold, the first ending at 256 µs.
fn class(wait: Duration) -> usize {
    let doublings = (wait.as_micros() / 64).max(1).ilog2() as usize;
    (doublings / 2).min(CLASSES - 1)
}

impl Wakes {
    pub const UNKNOWN: Self = Self {
        oversleeps: [Samples::EMPTY; CLASSES],
        delays: Samples::EMPTY,
        cost: COST.0,
        suspicion: 0,
    };

    pub fn observe_timer(&mut self, wait: Duration, late: Duration) {
        self.oversleeps[class(wait)].push(nanos(late));
    }

    /// The margin for work that ends in `wait`.
    ///
    /// It covers most oversleeps. What it adds to their median is spent spinning on a typical wait,
    /// so that part is capped, and a burst of late timers cannot raise it.
    pub fn margin(&self, wait: Duration) -> Margin {
        self.oversleeps[class(wait)].sorted().map_or(FIRST_MARGIN, |late| {
            let affordable = 12.0 * MICRO + nanos(wait) / 100.0;
            let spun = (late.percentile(85) - late.median()).min(affordable) + HEADROOM;
            Margin { early: late.median() + spun, spun }
        })
    }

    pub fn observe_notification(&mut self, delay: Duration) {
        self.delays.push(nanos(delay));
        self.cost = self.delays.sorted().map_or(0.0, |all| all.median()).clamp(COST.0, COST.1);
    }

    /// What one wake costs, in delay and so roughly in CPU time too.
    pub fn cost(&self) -> Nanos {
        self.cost
    }

    /// Notes whether a wait's timer found the work finished, with no notification yet.
    pub fn observe_silence(&mut self, silent: bool) {
        // Queries then race every notification, and so now and then beat a prompt one too.
        let weight = if self.notifications_are_late() { SILENT / 2 } else { SILENT };
        let changed =
            if silent { self.suspicion + weight } else { self.suspicion.saturating_sub(1) };
        self.suspicion = changed.min(MOST_SUSPICION);
    }

    pub fn notifications_are_late(&self) -> bool {
        self.suspicion >= LATE
    }
}
