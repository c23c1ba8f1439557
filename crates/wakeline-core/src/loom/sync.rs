//! Locks and atomics with the standard library's names.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Release};

use super::atomic::Atomic;
use super::execution::Slot;
pub use super::thread;

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;

/// loom's lock decides who goes on, so the one around the value is never contended.
#[derive(Debug, Default)]
pub struct Mutex<T> {
    lock: Slot<loom::sync::Mutex<()>>,
    value: std::sync::Mutex<T>,
}

pub struct MutexGuard<'a, T> {
    value: std::sync::MutexGuard<'a, T>,
    lock: loom::sync::MutexGuard<'static, ()>,
    mutex: &'a Mutex<T>,
}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self { lock: Slot::new(), value: std::sync::Mutex::new(value) }
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.guard(self.lock.get(Default::default).lock().unwrap())
    }

    fn guard(&self, lock: loom::sync::MutexGuard<'static, ()>) -> MutexGuard<'_, T> {
        MutexGuard { value: self.value.try_lock().unwrap(), lock, mutex: self }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[derive(Debug, Default)]
pub struct Condvar(Slot<loom::sync::Condvar>);

impl Condvar {
    pub const fn new() -> Self {
        Self(Slot::new())
    }

    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        let MutexGuard { value, lock, mutex } = guard;
        drop(value);
        mutex.guard(self.0.get(Default::default).wait(lock).unwrap())
    }

    pub fn notify_one(&self) {
        self.0.get(Default::default).notify_one();
    }

    pub fn notify_all(&self) {
        self.0.get(Default::default).notify_all();
    }
}

pub struct OnceLock<T> {
    setting: Mutex<()>,
    is_set: AtomicBool,
    value: std::sync::OnceLock<T>,
}

impl<T> Default for OnceLock<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> OnceLock<T> {
    pub fn new() -> Self {
        Self { setting: Mutex::new(()), is_set: AtomicBool::new(false), value: Default::default() }
    }

    pub fn get(&self) -> Option<&T> {
        self.is_set.load(Acquire).then(|| self.value.get()).flatten()
    }

    pub fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let _setting = self.setting.lock();
        let value = self.value.get_or_init(make);
        self.is_set.store(true, Release);
        value
    }

    pub fn set(&self, value: T) -> Result<(), T> {
        let mut value = Some(value);
        self.get_or_init(|| value.take().unwrap());
        value.map_or(Ok(()), Err)
    }
}

/// A token that one thread gives and another waits for.
#[derive(Default)]
pub struct Token(Mutex<bool>, Condvar);

impl Token {
    pub fn give(&self) {
        *self.0.lock() = true;
        self.1.notify_all();
    }

    pub fn take(&self) {
        let mut given = self.0.lock();
        while !std::mem::take(&mut *given) {
            given = self.1.wait(given);
        }
    }
}
