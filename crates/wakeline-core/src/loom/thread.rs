//! Threads and thread-locals with the names of `std::thread`.

use std::boxed::Box;
use std::cell::Cell;
use std::io;
use std::string::String;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::vec::Vec;

pub use loom::thread::{JoinHandle, yield_now};
pub use loom::thread_local as loom_local;

use super::sync::Token;

/// In words. loom's own is too small for an unoptimised build.
const STACK: usize = 64 << 10;

static POSTPONED: Mutex<Postponed> = Mutex::new(Postponed { names: &[], bodies: Vec::new() });

struct Postponed {
    names: &'static [&'static str],
    /// What each such thread would have run, with its name.
    bodies: Vec<(String, Box<dyn FnOnce() + Send>)>,
}

/// Keeps threads with these names from starting in this execution. loom has five threads in all,
/// which is fewer than a device starts.
pub fn postpone(names: &'static [&'static str]) {
    *POSTPONED.lock().unwrap() = Postponed { names, bodies: Vec::new() };
}

/// Runs the first postponed thread of this name, if there is one, on the current thread.
pub fn stand_in_for(name: &str) {
    let first = POSTPONED.lock().unwrap().bodies.extract_if(.., |(its, _)| its == name).next();
    first.into_iter().for_each(|(_, body)| body());
}

#[derive(Default)]
pub struct Builder(String);

impl Builder {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn name(self, name: String) -> Self {
        Self(name)
    }

    /// Gives no handle, as the runtime joins none of its threads.
    pub fn spawn(self, work: impl FnOnce() + Send + 'static) -> io::Result<impl Sized> {
        if POSTPONED.lock().unwrap().names.contains(&&*self.0) {
            POSTPONED.lock().unwrap().bodies.push((self.0, Box::new(work)));
        } else {
            spawn(work);
        }
        Ok(())
    }
}

pub fn spawn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    loom::thread::Builder::new().stack_size(STACK).spawn(work).unwrap()
}

/// Not loom's, whose `unpark` also releases a thread that waits for a lock.
#[derive(Clone, Default)]
pub struct Thread(Arc<Token>);

impl Thread {
    pub fn unpark(&self) {
        self.0.give();
    }
}

pub fn current() -> Thread {
    loom::thread_local!(static CURRENT: Thread = Thread::default());
    CURRENT.with(Thread::clone)
}

pub fn park() {
    current().0.take();
}

pub fn park_timeout(_: Duration) {
    yield_now();
}

pub fn sleep(_: Duration) {
    yield_now();
}

pub struct LocalKey<T: 'static>(pub &'static loom::thread::LocalKey<T>);

impl<T> LocalKey<T> {
    pub fn try_with<R>(&self, work: impl FnOnce(&T) -> R) -> Result<R, loom::thread::AccessError> {
        self.0.try_with(work)
    }
}

impl<T> LocalKey<Cell<T>> {
    pub fn replace(&self, value: T) -> T {
        self.0.with(|cell| cell.replace(value))
    }

    pub fn set(&self, value: T) {
        self.replace(value);
    }
}

impl<T: Copy> LocalKey<Cell<T>> {
    pub fn get(&self) -> T {
        self.0.with(Cell::get)
    }
}

impl<T: Default> LocalKey<Cell<T>> {
    pub fn take(&self) -> T {
        self.0.with(Cell::take)
    }
}
