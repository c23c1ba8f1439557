//! Gives each operation its value, and decides who hands it to the driver.
//!
//! One thread at a time has the *turn*, the right to submit. No lock is held while it does, so a
//! driver that blocks a submission cannot block a waker that queues more work.
//!
//! | Turn | Entries | What ends it |
//! |---|---|---|
//! | `Free` | none | a push, whose caller takes the turn or has the feeder scheduled to |
//! | `Taken` | any | `release` or `hold`, by the thread that has it |
//! | `Saved` | those of a pipeline's burst | `take_saved`, whose caller has the turn, or `wake` |
//! | `Held` | the first waits for something | `wake`, whose caller schedules the feeder |

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use wakeline_core::{Load, Tally};

use wakeline_hal::support::sync::{AtomicBool, Mutex};

/// An amount of work, such as the most that a backlog holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Limits {
    pub ops: usize,
    pub bytes: usize,
}

/// What an operation adds to a backlog.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost<'a> {
    pub bytes: usize,
    /// One for each value that it takes. Only a graph's replay has several.
    pub loads: &'a [Load],
    /// Whether it is admitted past the limits.
    pub exempt: bool,
}

pub(crate) enum Entry<T> {
    /// `value` is the first of the operation's values that has not been fed.
    Op {
        value: u64,
        bytes: usize,
        op: T,
    },
    Record,
}

/// What the caller of a push does next.
#[must_use]
pub(crate) enum Route<T> {
    /// It has the turn, and submits this.
    Direct(Entry<T>),
    /// It schedules the feeder, which has the turn.
    Schedule,
    /// Nothing.
    Queued,
}

/// A value, and the totals of the work before it or up to it.
pub(crate) type Position = (u64, Tally);

/// What the thread that gave up the turn does next.
#[must_use]
pub(crate) struct Released {
    /// It schedules the feeder, which has the turn.
    pub schedule: bool,
    /// If set, someone waits for room, and the thread tells them this count of the operations that have
    /// ever left the backlog.
    pub left: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Free,
    /// `woken` remembers a wake that comes after the first entry was found blocked but before `hold`, so
    /// that the wake is not lost.
    Taken {
        woken: bool,
    },
    Saved,
    Held,
}

pub(crate) struct Backlog<T> {
    limits: Limits,
    state: Mutex<State<T>>,
    /// Whether the turn is `Saved`. It changes under the lock, and lets calls tell without it.
    saving: AtomicBool,
}

struct State<T> {
    entries: VecDeque<Entry<T>>,
    turn: Turn,
    last: Position,
    /// The totals without the last operation, in case it is taken back.
    before_last: Tally,
    /// The last value that a record has been pushed for.
    covered: u64,
    /// Values that count as no operation: all but one of a replay's, and those of refused calls that
    /// could not be taken back, because others had followed.
    voided: u64,
    /// What is in `entries`, and the operation being submitted.
    load: Limits,
    left: u64,
    /// The value of `left` at which someone last found no room.
    room_wanted: Option<u64>,
}

impl<T> State<T> {
    #[inline]
    fn route(&mut self, entry: Entry<T>, direct: bool) -> Route<T> {
        if self.turn != Turn::Free {
            self.entries.push_back(entry);
            return Route::Queued;
        }
        self.turn = Turn::Taken { woken: false };
        if direct {
            return Route::Direct(entry);
        }
        self.entries.push_back(entry);
        Route::Schedule
    }

    fn fits(&self, more: Limits, limits: Limits) -> bool {
        self.load.ops == 0
            || (self.load.ops.saturating_add(more.ops) <= limits.ops
                && (more.bytes == 0 || self.load.bytes.saturating_add(more.bytes) <= limits.bytes))
    }

    fn give_up(&mut self, turn: Turn) -> Released {
        self.turn = turn;
        let left = self.room_wanted.map(|_| self.left);
        self.room_wanted.take_if(|then| *then < self.left);
        Released { schedule: matches!(turn, Turn::Taken { .. }), left }
    }
}

impl<T> Backlog<T> {
    pub fn new(limits: Limits) -> Self {
        let state = State {
            entries: VecDeque::new(),
            turn: Turn::Free,
            last: (0, Tally::default()),
            before_last: Tally::default(),
            covered: 0,
            voided: 0,
            load: Limits { ops: 0, bytes: 0 },
            left: 0,
            room_wanted: None,
        };
        Self { limits, state: Mutex::new(state), saving: AtomicBool::new(false) }
    }

    /// Gives `op` the next values, and shows it to `placed` with the first. Returns that one, with the
    /// totals before it. Past the limits, gives `op` back with the load that is in the way.
    #[inline]
    pub fn push(
        &self,
        mut op: T,
        cost: Cost<'_>,
        direct: bool,
        placed: impl FnOnce(&mut T, u64),
    ) -> Result<(Position, Route<T>), (T, Limits)> {
        let mut state = self.state.lock();
        if !cost.exempt && !state.fits(Limits { ops: 1, bytes: cost.bytes }, self.limits) {
            return Err((op, state.load));
        }
        state.load = Limits { ops: state.load.ops + 1, bytes: state.load.bytes + cost.bytes };
        let (value, before) = (state.last.0 + 1, state.last.1);
        let (more, total) =
            (cost.loads.len() as u64 - 1, cost.loads.iter().copied().fold(before, Tally::then));
        (state.last, state.before_last) = ((value + more, total), before);
        state.voided += more;
        placed(&mut op, value);
        Ok(((value, before), state.route(Entry::Op { value, bytes: cost.bytes, op }, direct)))
    }

    /// Makes sure that a record covers `value`, or the last value if that is less. Gives the last,
    /// with the totals up to it. `u64::MAX` asks for all so far, and so ends a step.
    pub fn record(&self, value: u64, direct: bool) -> (Position, Route<T>) {
        let mut state = self.state.lock();
        if value == u64::MAX {
            state.last.1.end_step();
        }
        let last = state.last;
        if state.covered >= value.min(last.0) {
            return (last, Route::Queued);
        }
        state.covered = last.0;
        (last, state.route(Entry::Record, direct))
    }

    /// For the thread with the turn: the next entry.
    pub fn pop(&self) -> Option<Entry<T>> {
        let mut state = self.state.lock();
        state.turn = Turn::Taken { woken: false };
        state.entries.pop_front()
    }

    /// For the thread with the turn: hands `take` the entries from the first on, while it `wants` them.
    pub fn pop_while(
        &self,
        mut wants: impl FnMut(&Entry<T>) -> bool,
        mut take: impl FnMut(Entry<T>),
    ) {
        let mut state = self.state.lock();
        while let Some(entry) = state.entries.pop_front_if(|entry| wants(entry)) {
            take(entry);
        }
    }

    /// For the thread with the turn: shows `visit` every entry.
    pub fn for_each(&self, visit: impl FnMut(&mut Entry<T>)) {
        self.state.lock().entries.iter_mut().for_each(visit);
    }

    /// For the thread with the turn: notes work that it has finished with, which then takes no room.
    #[inline]
    pub fn finish(&self, done: Limits) {
        let mut state = self.state.lock();
        state.load =
            Limits { ops: state.load.ops - done.ops, bytes: state.load.bytes - done.bytes };
        state.left += done.ops as u64;
    }

    /// For the thread with the turn: undoes the popping of `entries`.
    pub fn put_back(&self, entries: impl DoubleEndedIterator<Item = Entry<T>>) {
        let mut state = self.state.lock();
        entries.rev().for_each(|entry| state.entries.push_front(entry));
    }

    /// Gives up the turn.
    #[inline]
    pub fn release(&self) -> Released {
        let mut state = self.state.lock();
        if !state.entries.is_empty() {
            return state.give_up(Turn::Taken { woken: false });
        }
        if state.entries.capacity() > 1024 {
            state.entries = VecDeque::new();
        }
        state.give_up(Turn::Free)
    }

    /// Gives up the turn until `wake`, putting back the entry that cannot go on.
    pub fn hold(&self, entry: Entry<T>) -> Released {
        let mut state = self.state.lock();
        state.entries.push_front(entry);
        let woken = state.turn == Turn::Taken { woken: true };
        state.give_up(if woken { Turn::Taken { woken: false } } else { Turn::Held })
    }

    /// Has entries gather from now on, with nobody to feed them. False if the backlog is not idle.
    #[must_use]
    pub fn save(&self) -> bool {
        self.change_turn(Turn::Free, Turn::Saved)
    }

    /// Whether entries are being saved up. A thread that knows of a saved operation has taken the lock
    /// since the saving began, and so gets true.
    #[inline]
    pub fn is_saving(&self) -> bool {
        self.saving.load(Relaxed)
    }

    /// Ends the saving. True if the caller now has the turn.
    #[must_use]
    pub fn take_saved(&self) -> bool {
        self.change_turn(Turn::Saved, Turn::Taken { woken: false })
    }

    fn change_turn(&self, from: Turn, to: Turn) -> bool {
        let mut state = self.state.lock();
        let changes = state.turn == from;
        if changes {
            state.turn = to;
            self.saving.store(to == Turn::Saved, Relaxed);
        }
        changes
    }

    /// Whether an operation of `bytes` would be admitted, and the backlog has fewer than `most` entries.
    pub fn has_room_below(&self, most: usize, bytes: usize) -> bool {
        let state = self.state.lock();
        state.entries.len() < most && state.fits(Limits { ops: 1, bytes }, self.limits)
    }

    /// Says that the first entry may be able to go on. True if the caller schedules the feeder.
    #[must_use]
    pub fn wake(&self) -> bool {
        let mut state = self.state.lock();
        if state.turn == Turn::Saved {
            self.saving.store(false, Relaxed);
        }
        let held = matches!(state.turn, Turn::Held | Turn::Saved);
        if state.turn != Turn::Free {
            state.turn = Turn::Taken { woken: !held };
        }
        held
    }

    /// For the thread with the turn: takes back the value of its refused operation. False if later entries
    /// have been queued, so that the value has to stay as a gap.
    pub fn retract(&self) -> bool {
        let mut state = self.state.lock();
        let last = state.entries.is_empty();
        if last {
            state.last = (state.last.0 - 1, state.before_last);
        } else {
            state.voided += 1;
        }
        last
    }

    /// Whether `more` would be admitted now. If not, gives the load and the count of operations
    /// that have ever left; once that count has risen, a `Released` reports it.
    pub fn room(&self, more: Limits) -> Result<(), (Limits, u64)> {
        let mut state = self.state.lock();
        if state.fits(more, self.limits) {
            return Ok(());
        }
        state.room_wanted = Some(state.left);
        Err((state.load, state.left))
    }

    /// The last value given out, and how many operations have been queued. Unlike a recorded value, this
    /// one is withdrawn if the driver refuses its operation, and so may never be reached.
    pub fn count(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.last.0, state.last.0 - state.voided)
    }
}
