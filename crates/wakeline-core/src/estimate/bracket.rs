//! Finds where in a kind of work to ask for marks.
//!
//! A mark is counted in operations from the end, and its *tail* is the time from it to the finish.
//! The best mark is the latest whose tail outlasts the wake-up that it starts. Nobody knows how long
//! each operation takes, so the search closes in from both sides:
//!
//! - the *far* mark is the latest that is known to be early enough;
//! - the *near* mark is a later one. It is asked for only while the far one's tail is much longer
//!   than needed. If it proves early enough, it becomes the far one. If not, it still hides a part of
//!   the wake-up of a wait that missed the finish.

use super::samples::Nanos;

/// A new mark aims at a tail this many times as long as needed.
const AIM: f32 = 1.25;
/// The near mark takes over only with this much to spare, so that the two do not keep swapping.
const PROVEN: f32 = 1.1;
/// A tail this many times as long as needed is worth shortening.
const AMPLE: f32 = 2.0;

/// 0 is no mark, and so is one that is not within the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bracket {
    pub far: u64,
    pub near: u64,
}

/// How many operations make a tail of `needed`, if `ops` take `tail` and all are alike.
fn scaled(ops: u64, tail: Nanos, needed: Nanos) -> u64 {
    ((ops as f32 * needed * AIM / tail.max(1.0)) as u64).saturating_add(1)
}

impl Bracket {
    pub fn guess(ops: u64, took: Nanos, needed: Nanos) -> Self {
        Self { far: scaled(ops, took, needed).min(ops), near: 0 }
    }

    /// The next bracket for work of `ops` operations. `tail` gives the time that a mark's tail
    /// usually exceeds, once it has been timed often enough.
    pub fn next(self, ops: u64, needed: Nanos, tail: impl Fn(u64) -> Option<Nanos>) -> Self {
        let Self { far, near } = self;
        let earlier = |mark: u64, tail| scaled(mark, tail, needed).min(mark.saturating_mul(4));
        let latest_near = far.min(ops) - 1;
        let near = match if far < ops { tail(far) } else { Some(f32::INFINITY) } {
            None => near,
            Some(short) if short < needed => {
                return Self { far: earlier(far, short).min(ops), near: far };
            }
            Some(fitting) if fitting < needed * AMPLE => 0,
            Some(ample) if near == 0 => scaled(far, ample, needed).min(latest_near),
            Some(_) => match tail(near) {
                Some(enough) if enough >= needed * PROVEN => return Self { far: near, near: 0 },
                Some(short) => earlier(near, short).min(latest_near),
                None => near,
            },
        };
        Self { far, near }
    }
}
