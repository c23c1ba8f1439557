//! What past waits have taught.

mod bracket;
mod forecast;
mod samples;
mod score;
mod wakes;

use alloc::boxed::Box;
use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

pub(crate) use bracket::Bracket;
pub(crate) use forecast::{HISTORY, History, Traits};
use samples::Samples;
pub(crate) use samples::{MICRO, Nanos, duration, nanos};
use score::Score;
pub(crate) use wakes::Wakes;

use crate::{Signature, Time};

/// Long enough for the next sign of busy cores to come first, if they stay busy.
const CROWDED: Duration = Duration::from_millis(300);

const SETS: usize = 256;
const WAYS: usize = 4;

/// What is known of one kind of work, or of the tail after one of its marks.
#[derive(Clone, Debug)]
pub(crate) struct Lessons {
    pub history: History,
    pub score: Score,
    /// How much more its waits have spun than their budgets allowed.
    pub debt: Nanos,
    pub bracket: Bracket,
    /// From a mark's notification to the wait being ready to spin. It is longer than a bare wake, as
    /// the wait first releases all that came before the mark.
    pub leads: Samples<16>,
}

impl Lessons {
    const NONE: Self = Self {
        history: History::EMPTY,
        score: Score::NEW,
        debt: 0.0,
        bracket: Bracket { far: 0, near: 0 },
        leads: Samples::EMPTY,
    };
}

#[derive(Clone, Debug, Default)]
struct Slot {
    signature: Signature,
    /// The estimator's tick at the last use.
    used: u64,
    lessons: Option<Box<Lessons>>,
}

impl Slot {
    fn holds(&self, signature: Signature) -> bool {
        self.signature == signature && self.lessons.is_some()
    }
}

/// Learns how long each kind of work takes, and how promptly waiters are woken.
///
/// It holds 1,024 kinds and forgets the least recently used. It allocates only for a kind that takes
/// a place which no other has had. [`Wait`](crate::Wait) has an example.
#[derive(Debug)]
pub struct Estimator {
    sets: Vec<[Slot; WAYS]>,
    tick: u64,
    pub(crate) wakes: Wakes,
    /// Until then, the waiting threads are taken to have no core to spare.
    pub(crate) crowded_until: Time,
    /// Makes `auto` plan as if a core were always spare. It is for tests, which must see `auto` spin and
    /// place marks however busy the machine is.
    #[doc(hidden)]
    pub assumes_a_spare_core: bool,
}

impl Default for Estimator {
    fn default() -> Self {
        Self::new()
    }
}

impl Estimator {
    /// An estimator that knows nothing.
    pub fn new() -> Self {
        let sets = vec![Default::default(); SETS];
        Self {
            sets,
            tick: 0,
            wakes: Wakes::UNKNOWN,
            crowded_until: Time::ZERO,
            assumes_a_spare_core: false,
        }
    }

    /// Notes that a waiter was [held up](crate::Wait::was_held_up) because other threads had its core.
    /// A thread that spins or wakes early there gets its next turn later, so `auto` parks for a while.
    pub fn note_no_spare_core(&mut self, now: Time) {
        self.crowded_until = now + CROWDED;
    }

    pub(crate) fn find(&self, signature: Signature) -> Option<&Lessons> {
        let set = &self.sets[signature.0 as usize % SETS];
        set.iter().find(|slot| slot.holds(signature))?.lessons.as_deref()
    }

    /// The lessons of `signature`, which push out those of another if it is new.
    pub(crate) fn entry(&mut self, signature: Signature) -> &mut Lessons {
        let set = &mut self.sets[signature.0 as usize % SETS];
        let way = set.iter().position(|slot| slot.holds(signature)).unwrap_or_else(|| {
            let oldest = (0..WAYS).min_by_key(|way| set[*way].used).unwrap_or_default();
            set[oldest].lessons.iter_mut().for_each(|lessons| **lessons = Lessons::NONE);
            oldest
        });
        self.tick += 1;
        (set[way].signature, set[way].used) = (signature, self.tick);
        set[way].lessons.get_or_insert_with(|| Box::new(Lessons::NONE))
    }
}
