//! A queue's command buffers as a counter.
//!
//! Each command buffer is a *batch* of values. Its completed handler is the authority on it, as only
//! the status tells success from failure. Handlers may run in any order, so the counter passes a
//! batch only once all before it have ended too.

use std::collections::VecDeque;
use std::time::Duration;

use smallvec::SmallVec;
use wakeline_core::{Bell, Line, Port, Progress};

use crate::common::bells::Bells;
use crate::common::fault::Fault;
use crate::support::sync::Mutex;
use crate::{Error, Result, Stamp};

#[derive(Default)]
pub(super) struct Ledger {
    /// Never held across a call to Metal, or a ring.
    state: Mutex<State>,
    word: Line,
    /// Orders the stores to `word`, so that it only rises. It is apart from `state`, which a spinning
    /// waiter takes as soon as it sees a store.
    storing: Mutex<()>,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    /// How many batches have been passed, which is the number of the first.
    passed: u64,
    reached: u64,
    /// The latest time at which a passed batch ended.
    clock: Duration,
    fault: Fault,
    /// Something has failed since the last query. Bells ring for that and stay, for those who wait
    /// for the work to retire.
    unreported: bool,
    bells: Bells,
    /// Set while a flush has left the last batch open. That batch must be committed once fewer than this
    /// many are ahead of it.
    due_under: Option<usize>,
}

struct Batch {
    first: u64,
    last: u64,
    stamp: Option<Stamp>,
    /// How it ended, and when by the device's clock. Zero is no time at all.
    ended: Option<Result<Duration>>,
}

impl State {
    fn fail(&mut self, value: u64, error: Error) {
        self.fault.note(value, error);
        self.unreported = true;
    }

    /// Moves past the batches that have ended.
    fn advance(&mut self) {
        while let Some(ended) = self.batches.front_mut().and_then(|batch| batch.ended.take()) {
            let Some(Batch { first, last, stamp, .. }) = self.batches.pop_front() else { break };
            (self.passed, self.reached) = (self.passed + 1, last);
            match ended {
                Ok(Duration::ZERO) => {}
                Ok(time) => {
                    self.clock = self.clock.max(time);
                    stamp.inspect(|stamp| stamp.set(self.clock));
                }
                Err(error) => self.fail(first, error),
            }
        }
    }
}

impl Ledger {
    /// The batches that have not been passed, with the open one.
    pub fn unfinished(&self) -> usize {
        self.state.lock().batches.len()
    }

    /// Adds a batch that starts at `value`, and gives its number.
    pub fn open(&self, value: u64) -> u64 {
        let state = &mut *self.state.lock();
        state.batches.push_back(Batch { first: value, last: value, stamp: None, ended: None });
        state.passed + state.batches.len() as u64 - 1
    }

    /// Makes the counter reach `value` with the last batch, which sets `stamp` too.
    pub fn extend(&self, value: u64, stamp: Option<&Stamp>) {
        let mut state = self.state.lock();
        // A flush follows, and decides anew.
        state.due_under = None;
        if let Some(batch) = state.batches.back_mut() {
            batch.last = value;
            batch.stamp = batch.stamp.take().or_else(|| stamp.cloned());
        } else {
            state.reached = value;
            drop(state);
            self.store(value);
        }
    }

    /// Fails `value` and all later ones, which have not been recorded yet.
    pub fn fail(&self, value: u64, error: Error) {
        self.state.lock().fail(value, error);
    }

    /// Whether `enough` batches are ahead of the open one to keep the GPU busy. If so, an
    /// [`end`](Self::end) will say when that is over.
    pub fn defer(&self, enough: usize) -> bool {
        let state = &mut *self.state.lock();
        state.due_under = Some(enough).filter(|_| state.batches.len() > enough);
        state.due_under.is_some()
    }

    /// Notes how a batch ended, and calls `due` if the open batch now has to be committed.
    pub fn end(&self, number: u64, ended: Result<Duration>, due: impl FnOnce()) {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.batches[(number - state.passed) as usize].ended = Some(ended);
        state.advance();
        let reached = state.reached;
        let met = std::iter::from_fn(|| state.bells.take_due(reached));
        let mut rings: SmallVec<[_; 2]> = met.collect();
        if state.unreported {
            rings.extend(state.bells.iter().cloned());
        }
        let is_due = state.due_under.take_if(|enough| state.batches.len() <= *enough).is_some();
        drop(guard);
        self.store(reached);
        if is_due {
            due();
        }
        rings.into_iter().for_each(|(value, bell)| bell.ring(value));
    }

    fn store(&self, reached: u64) {
        let _storing = self.storing.lock();
        if self.word.load() < reached {
            self.word.store(reached);
        }
    }
}

impl Port for Ledger {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        let mut state = self.state.lock();
        state.unreported = false;
        state.fault.progress(state.reached)
    }

    fn word(&self) -> Option<&Line> {
        Some(&self.word)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let mut state = self.state.lock();
        let reached = state.reached;
        if reached < value {
            state.bells.add(value, bell);
        }
        if reached >= value || state.unreported {
            drop(state);
            // The handler may not have got that far, and whoever is woken looks at the word first.
            self.store(reached);
            bell.ring(value);
        }
        true
    }
}
