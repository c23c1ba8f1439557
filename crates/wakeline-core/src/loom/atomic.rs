//! Atomics of every width, on loom's of 64 bits.

use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic::{AtomicU64, fence};

use super::execution::{Slot, word};

pub trait Bits: Copy {
    fn bits(self) -> u64;
    fn of(bits: u64) -> Self;
}

impl Bits for bool {
    fn bits(self) -> u64 {
        self.into()
    }

    fn of(bits: u64) -> Self {
        bits != 0
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Bits for $type {
            fn bits(self) -> u64 {
                self as _
            }

            fn of(bits: u64) -> Self {
                bits as _
            }
        }
    )*};
}

integers!(u8, u32, u64, usize);

/// Its word starts at 0, and so holds the difference from `first`.
#[derive(Debug, Default)]
pub struct Atomic<T> {
    first: T,
    word: Slot<AtomicU64>,
    /// See [`preempt_at_loads`].
    accesses: Slot<AtomicU64>,
    is_frozen: Slot<()>,
}

static LOADS_RACE: Slot<()> = Slot::new();

/// For the rest of this execution, loom also tries another thread between any two loads. It otherwise
/// misses a store that comes after its own thread's load. The price is many more orders.
pub fn preempt_at_loads() {
    LOADS_RACE.get(|| ());
}

/// loom takes a `SeqCst` access for `AcqRel`, but does model the fence.
fn sequence(order: Ordering) {
    if order == SeqCst {
        fence(SeqCst);
    }
}

impl<T: Bits> Atomic<T> {
    pub const fn new(first: T) -> Self {
        Self { first, word: Slot::new(), accesses: Slot::new(), is_frozen: Slot::new() }
    }

    /// For the rest of this execution, loads, additions and subtractions see the first value and change
    /// nothing. It spares a model the orders of a count that the model never depends on.
    pub fn freeze(&self) {
        self.is_frozen.get(|| ());
    }

    fn encode(&self, value: T) -> u64 {
        value.bits().wrapping_sub(self.first.bits())
    }

    fn decode(&self, word: u64) -> T {
        T::of(word.wrapping_add(self.first.bits()))
    }

    /// Makes this access conflict with every other, by a write that orders nothing.
    fn race(&self) {
        if LOADS_RACE.is_set() {
            self.accesses.get(word).fetch_add(1, Ordering::Relaxed);
        }
    }

    fn write<R>(&self, order: Ordering, write: impl FnOnce(&AtomicU64) -> R) -> R {
        self.race();
        let result = write(self.word.get(word));
        sequence(order);
        result
    }

    pub fn load(&self, order: Ordering) -> T {
        if self.is_frozen.is_set() {
            return self.first;
        }
        sequence(order);
        self.race();
        self.decode(self.word.get(word).load(order))
    }

    pub fn store(&self, value: T, order: Ordering) {
        self.write(order, |word| word.store(self.encode(value), order));
    }

    pub fn swap(&self, value: T, order: Ordering) -> T {
        self.decode(self.write(order, |word| word.swap(self.encode(value), order)))
    }

    pub fn fetch_add(&self, value: T, order: Ordering) -> T {
        if self.is_frozen.is_set() {
            return self.first;
        }
        self.decode(self.write(order, |word| word.fetch_add(value.bits(), order)))
    }

    pub fn fetch_sub(&self, value: T, order: Ordering) -> T {
        if self.is_frozen.is_set() {
            return self.first;
        }
        self.decode(self.write(order, |word| word.fetch_sub(value.bits(), order)))
    }

    pub fn fetch_or(&self, value: T, order: Ordering) -> T {
        assert_eq!(self.first.bits(), 0, "bits are set only in a word that starts empty");
        self.decode(self.write(order, |word| word.fetch_or(value.bits(), order)))
    }

    pub fn fetch_max(&self, value: T, order: Ordering) -> T {
        let higher = |old: T| Some(if old.bits() > value.bits() { old } else { value });
        let (Ok(old) | Err(old)) = self.fetch_update(order, Ordering::Relaxed, higher);
        old
    }

    pub fn fetch_update(
        &self,
        set: Ordering,
        get: Ordering,
        update: impl Fn(T) -> Option<T>,
    ) -> Result<T, T> {
        let update = |word| update(self.decode(word)).map(|value| self.encode(value));
        let result = self.write(set, |word| word.fetch_update(set, get, update));
        result.map(|word| self.decode(word)).map_err(|word| self.decode(word))
    }

    pub fn compare_exchange(&self, old: T, new: T, set: Ordering, get: Ordering) -> Result<T, T> {
        let (old, new) = (self.encode(old), self.encode(new));
        let result = self.write(set, |word| word.compare_exchange(old, new, set, get));
        result.map(|word| self.decode(word)).map_err(|word| self.decode(word))
    }
}
