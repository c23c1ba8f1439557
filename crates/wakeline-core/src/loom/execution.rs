//! Ties loom's objects to one execution of a model.
//!
//! The real code makes its primitives in `const fn`s and keeps some in statics, and loom's allow
//! neither. So each primitive is a [`Slot`], which takes one of loom's at its first use in each
//! execution.

use std::boxed::Box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::vec::Vec;

use loom::sync::atomic::AtomicU64 as Word;

/// The most atomics that one execution uses.
const WORDS: usize = 64;

static EXECUTION: AtomicU64 = AtomicU64::new(0);
/// Made before any thread starts, as loom counts the making of an atomic as a write to it.
static SPARE: Mutex<Vec<Word>> = Mutex::new(Vec::new());

/// Runs `body` in every order that has at most so many `preemptions`, or in every order at all.
pub fn explore(preemptions: Option<usize>, body: impl Fn() + Send + Sync + 'static) {
    // The real code's statics are shared by all models.
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let mut builder = loom::model::Builder::new();
    // LOOM_MAX_PREEMPTIONS raises the bound.
    builder.preemption_bound = preemptions.map(|most| builder.preemption_bound.unwrap_or(most));
    builder.max_branches = 10_000;
    builder.check(move || {
        EXECUTION.fetch_add(1, Relaxed);
        *SPARE.lock().unwrap() = (0..WORDS).map(|_| Word::new(0)).collect();
        super::clock::reset();
        super::thread::postpone(&[]);
        body();
    });
}

/// An atomic at 0.
pub fn word() -> Word {
    let spare = SPARE.lock().unwrap().pop();
    spare.expect("a model uses no more than WORDS atomics")
}

#[derive(Debug)]
pub struct Slot<T: 'static>(Mutex<Option<(u64, &'static T)>>);

impl<T> Slot<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    pub fn get(&self, make: impl FnOnce() -> T) -> &'static T {
        let (mut slot, execution) = (self.0.lock().unwrap(), EXECUTION.load(Relaxed));
        slot.take_if(|(made_in, _)| *made_in != execution);
        slot.get_or_insert_with(|| (execution, Box::leak(Box::new(make())))).1
    }

    /// Whether it has been used in this execution.
    pub fn is_set(&self) -> bool {
        self.0.lock().unwrap().is_some_and(|(made_in, _)| made_in == EXECUTION.load(Relaxed))
    }
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self::new()
    }
}
