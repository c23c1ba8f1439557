//! What models are written with. Each file of them imports all of this.

use std::pin::Pin;
pub use std::sync::Arc;
use std::sync::atomic::AtomicBool;
pub use std::sync::atomic::Ordering::Relaxed;
use std::task::Context;
pub use std::task::{Poll, Wake, Waker};
pub use std::time::Duration;

pub use loom::{explore as resume_exploring, stop_exploring};

pub use super::atomic::preempt_at_loads;
use super::execution::explore;
pub use super::sync::{self, Mutex, Token, thread};

std::thread_local!(static OTHER_FIRST: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });

/// Explores from both starting orders. From one alone, loom misses a load that races another
/// thread's store when that thread loads the same atomic first.
pub fn bounded(preemptions: Option<usize>, body: impl Fn() + Copy + Send + Sync + 'static) {
    for other_first in [false, true] {
        OTHER_FIRST.set(other_first);
        // On a thread of its own, as the first has a small stack.
        explore(preemptions, move || thread::spawn(body).join().unwrap());
    }
}

/// Explores every order.
pub fn model(body: impl Fn() + Copy + Send + Sync + 'static) {
    bounded(None, body);
}

/// Explores the orders with few preemptions, where there are too many in all.
pub fn large_model(body: impl Fn() + Copy + Send + Sync + 'static) {
    bounded(Some(2), body);
}

/// Starts a thread, which in one of the two orders goes first.
pub fn spawn(work: impl FnOnce() + Send + 'static) -> thread::JoinHandle<()> {
    let thread = thread::spawn(work);
    if OTHER_FIRST.get() {
        thread::yield_now();
    }
    thread
}

/// Runs `a` and `b` against each other.
pub fn race<T: Clone + Send + 'static, A: Send + 'static, B>(
    shared: &T,
    a: impl FnOnce(&T) -> A + Send + 'static,
    b: impl FnOnce(&T) -> B,
) -> (A, B) {
    let theirs = shared.clone();
    let other = thread::spawn(move || a(&theirs));
    if OTHER_FIRST.get() {
        thread::yield_now();
    }
    let b = b(shared);
    (other.join().unwrap(), b)
}

/// Data with no lock of its own. A model fails if nothing orders a write with another use.
#[derive(Default)]
pub struct Plain<T>(std::sync::Mutex<(loom::cell::Cell<()>, T)>);

impl<T: Clone> Plain<T> {
    pub fn get(&self) -> T {
        let (tracked, value) = &*self.0.lock().unwrap();
        tracked.get();
        value.clone()
    }

    pub fn change(&self, change: impl FnOnce(&mut T)) {
        let (tracked, value) = &mut *self.0.lock().unwrap();
        tracked.set(());
        change(value);
    }
}

/// Not one of loom's: it only records, and must add no ordering of its own.
#[derive(Default)]
pub struct Woken(pub AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        self.give();
    }
}

pub fn poll<F: Future + Unpin>(future: &mut F, waker: &Waker) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(waker))
}

/// Asks `port` to ring for `value`, which gives the token.
pub fn arm(port: &impl crate::Port, value: u64) -> Arc<Token> {
    let rung = Arc::new(Token::default());
    let token = rung.clone();
    let bell = crate::Bell::new(move |rung_with| {
        assert!(rung_with >= value);
        token.give();
    });
    assert!(port.notify(value, &bell));
    rung
}

/// Blocks until the token is given. Gives what a query then says has been reached, and has failed.
pub fn once_rung(port: &impl crate::Port, rung: &Token) -> (u64, Option<u64>) {
    rung.take();
    let progress = port.query();
    (progress.reached, progress.fault.map(|(from, _)| from))
}

/// Blocks until `port` rings for `value`, and gives the first value that a query says has failed.
pub fn await_value(port: &impl crate::Port, value: u64) -> Result<(), u64> {
    arm(port, value).take();
    loop {
        let progress = port.query();
        if progress.reached >= value {
            return progress.fault.map_or(Ok(()), |(from, _)| Err(from));
        }
        // OpenCL's queue believes a callback only once that has returned.
        thread::yield_now();
    }
}

/// Is ready once another thread has set a flag. Only its wake makes that store visible.
pub fn woken_from_afar(while_pending: impl Fn()) -> impl Future<Output = ()> {
    let (flag, mut started) = (Arc::new(sync::AtomicBool::new(false)), false);
    std::future::poll_fn(move |cx| {
        if !std::mem::replace(&mut started, true) {
            let (flag, waker) = (flag.clone(), cx.waker().clone());
            spawn(move || {
                waker.wake_by_ref();
                flag.store(true, Relaxed);
                waker.wake();
            });
        }
        if flag.load(Relaxed) {
            return Poll::Ready(());
        }
        while_pending();
        Poll::Pending
    })
}
