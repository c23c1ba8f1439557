//! Moves the release of an object to a worker.

use std::sync::{Arc, Weak};

use crate::support::sync::Mutex;
use crate::support::threads::ThreadPool;
use crate::support::unwind::contain;

/// A driver's object, which a worker releases: a release may block, and drops happen anywhere.
pub struct Deferred<T: Send + 'static> {
    value: Option<T>,
    /// Weak, so that a leaked object keeps no thread alive. Once the pool has been dropped, only its last
    /// jobs still drop such objects, and they release them in place.
    workers: Weak<ThreadPool>,
}

impl<T: Send + 'static> Deferred<T> {
    /// Leaves the release of `value` to `workers`.
    pub fn new(value: T, workers: &Arc<ThreadPool>) -> Self {
        Self { value: Some(value), workers: Arc::downgrade(workers) }
    }

    /// Releases it on this thread, which is a worker.
    pub fn release_here(mut self) {
        self.workers = Weak::new();
    }
}

impl<T: Send + 'static> std::ops::Deref for Deferred<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("taken only by drop")
    }
}

impl<T: Send + 'static> Drop for Deferred<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        match self.workers.upgrade() {
            Some(workers) => workers.spawn(|| drop(value)),
            None => contain(|| drop(value)),
        }
    }
}

/// Releases an object that has outlived its workers. All such share one thread while any is left.
/// If the system has no thread to give, the object is leaked.
pub fn release_orphan(value: impl Send + 'static) {
    static SHARED: Mutex<Weak<ThreadPool>> = Mutex::new(Weak::new());
    let mut shared = SHARED.lock();
    let start = || ThreadPool::start("wakeline-chore", 1).ok().map(Arc::new);
    let Some(worker) = shared.upgrade().or_else(start) else { return std::mem::forget(value) };
    *shared = Arc::downgrade(&worker);
    drop(shared);
    worker.clone().spawn(|| drop((value, worker)));
}
