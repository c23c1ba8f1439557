//! Tells a back end that this thread is about to submit much small work.
//!
//! During a burst a queue may keep its commands from starting, even past a flush, so that they all
//! share one start. It lets them go at the burst's end, and sooner if anyone queries it, asks it for
//! a notification or takes a fence of it: the thread may have blocked in the user's code.

use std::cell::Cell;
use std::mem::ManuallyDrop;

type Ends = Vec<Box<dyn FnOnce()>>;

thread_local! {
    // With no destructor, so that it still works while other thread-locals are dropped.
    static ENDS: Cell<Option<ManuallyDrop<Ends>>> = const { Cell::new(None) };
}

/// Lasts until it is dropped. Holds what belongs to the burst around it.
pub struct Burst(Option<ManuallyDrop<Ends>>);

impl Burst {
    /// Begins one on this thread.
    pub fn begin() -> Self {
        Self(ENDS.replace(Some(ManuallyDrop::default())))
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        let ends = ENDS.replace(self.0.take());
        ends.into_iter().flat_map(ManuallyDrop::into_inner).for_each(|end| end());
    }
}

/// Whether this thread is in a burst.
pub fn is_on() -> bool {
    let ends = ENDS.take();
    let on = ends.is_some();
    ENDS.set(ends);
    on
}

/// Calls `end` when this thread's burst ends, or now if there is none.
pub fn at_end(end: impl FnOnce() + 'static) {
    let Some(mut ends) = ENDS.take() else { return end() };
    ends.push(Box::new(end));
    ENDS.set(Some(ends));
}
