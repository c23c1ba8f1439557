//! The executor, in virtual time.

mod glances;
mod lines;
mod stalls;
mod tasks;

use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use wakeline_core::ManualClock;
use wakeline_core::executor::{Executor, Handle};

const fn us(n: u64) -> Duration {
    Duration::from_micros(n)
}

fn start(plan: &str) -> (Executor, Handle, Rc<ManualClock>) {
    let clock = Rc::new(ManualClock::new());
    let executor = Executor::new(clock.clone()).wait(plan.parse().unwrap());
    let handle = executor.handle();
    (executor, handle, clock)
}

/// Polls `future` once with the task's waker, which must leave it pending.
async fn begin(future: &mut (impl Future + Unpin)) {
    std::future::poll_fn(|cx| {
        assert!(Pin::new(&mut *future).poll(cx).is_pending());
        Poll::Ready(())
    })
    .await;
}
