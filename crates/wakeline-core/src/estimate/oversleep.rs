//! How late a sleeper resumes on this machine.

use core::time::Duration;

use super::samples::Samples;

const CLASSES: usize = 6;
const WINDOW: usize = 32;

/// The margin before anything is known.
const FIRST_GUESS: Duration = Duration::from_micros(80);

/// Lets the spin begin before the finish, not at it.
const HEADROOM: Duration = Duration::from_micros(2);

/// Oversleeps by length of wait: a core that idles longer sleeps deeper and wakes later.
#[derive(Debug)]
pub(super) struct Oversleep([Samples<WINDOW>; CLASSES]);

/// Classes grow fourfold, the first ending at 256 µs.
fn class(wait: Duration) -> usize {
    let doublings = (wait.as_micros() / 64).max(1).ilog2() as usize;
    (doublings / 2).min(CLASSES - 1)
}

impl Oversleep {
    pub const EMPTY: Self = Self([Samples::EMPTY; CLASSES]);

    pub fn observe(&mut self, wait: Duration, late: Duration) {
        self.0[class(wait)].push(late);
    }

    /// How early to set the timer for work that ends in `wait`.
    ///
    /// The margin covers most oversleeps. What it adds to the median is spent spinning on a
    /// typical wait, so that part is capped, and a burst of late timers cannot raise it.
    pub fn margin(&self, wait: Duration) -> Duration {
        self.0[class(wait)].sorted::<WINDOW>().map_or(FIRST_GUESS, |late| {
            let affordable = Duration::from_micros(12) + wait / 100;
            late.percentile(85).min(late.percentile(50) + affordable) + HEADROOM
        })
    }
}
