//! Keeps score of whether spinning for one kind of work shortens its round trip.
//!
//! A spin that catches the finish saves a wake. But a spin may take the core that the device or
//! another thread needs, and then it costs time. Once the costs outweigh the savings, waits for that
//! work park for a while, and then try again.

use core::time::Duration;

use super::samples::{MICRO, Nanos};
use crate::Time;

/// What spinning may lose before its first rest, or after one.
const STAKE: Nanos = 300.0 * MICRO;
/// No more savings than this are remembered, so that a change shows soon.
const MOST: Nanos = 2_000.0 * MICRO;

/// Each rest that follows a failed try is twice as long, which bounds the tries' share of the time.
const FIRST_REST: Duration = Duration::from_millis(20);
const MOST_DOUBLINGS: u32 = 6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Score {
    balance: Nanos,
    rests_until: Time,
    doublings: u32,
}

impl Score {
    pub const NEW: Self = Self { balance: STAKE, rests_until: Time::ZERO, doublings: 0 };

    pub fn is_resting(&self, now: Time) -> bool {
        now < self.rests_until
    }

    /// Notes the time that one spin saved, or with a negative number what it cost.
    pub fn add(&mut self, saved: Nanos, now: Time) {
        self.balance = (self.balance + saved).min(MOST);
        if self.balance == MOST {
            self.doublings = 0;
        } else if self.balance < 0.0 {
            (self.balance, self.rests_until) = (STAKE, now + FIRST_REST * (1 << self.doublings));
            self.doublings = (self.doublings + 1).min(MOST_DOUBLINGS);
        }
    }
}
