//! Hands a task's output to whoever awaits it.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::Cell;
use core::fmt;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use super::handle::Shared;
use super::tasks::Task;

enum Joiner {
    /// Named and not held by its waker, so that tasks which only await each other are a stall.
    Task(usize),
    Other(Waker),
}

struct State<T> {
    shared: Rc<Shared>,
    output: Cell<Option<T>>,
    joiner: Cell<Option<Joiner>>,
}

/// A future of a task's output. Dropping it leaves the task running.
///
/// It is never ready if the task panicked, or was dropped with its executor.
///
/// ```
/// use std::rc::Rc;
/// use wakeline_core::{ManualClock, executor::Executor};
///
/// let mut executor = Executor::new(Rc::new(ManualClock::new()));
/// let task = executor.handle().spawn(async { Rc::new("not Send") });
/// assert_eq!(*executor.run(task)?, "not Send");
/// # Ok::<(), wakeline_core::executor::Stalled>(())
/// ```
pub struct JoinHandle<T>(Rc<State<T>>);

pub(super) fn task<F: Future + 'static>(
    shared: Rc<Shared>,
    future: F,
) -> (Task, JoinHandle<F::Output>) {
    let state = Rc::new(State { shared, output: Cell::new(None), joiner: Cell::new(None) });
    let join = JoinHandle(state.clone());
    let task = async move {
        state.output.set(Some(future.await));
        match state.joiner.take() {
            Some(Joiner::Task(id)) => state.shared.tasks.borrow().wake(id),
            Some(Joiner::Other(waker)) => waker.wake(),
            None => {}
        }
    };
    (Box::pin(task), join)
}

impl<T> Future for JoinHandle<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        if let Some(output) = self.0.output.take() {
            return Poll::Ready(output);
        }
        let owner = self.0.shared.tasks.borrow().owner(cx.waker());
        let joiner = owner.map_or_else(|| Joiner::Other(cx.waker().clone()), Joiner::Task);
        self.0.joiner.set(Some(joiner));
        Poll::Pending
    }
}

impl<T> Drop for JoinHandle<T> {
    fn drop(&mut self) {
        self.0.joiner.set(None);
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").finish_non_exhaustive()
    }
}
