//! What tasks use to reach their executor.

use alloc::rc::Rc;
use alloc::sync::Arc;
use core::cell::RefCell;
use core::fmt;
use core::ops::Deref;
use core::panic::Location;
use core::task::Poll;
use core::time::Duration;

use super::lines::Lines;
use super::overslept::Overslept;
use super::tasks::Tasks;
use super::timers::Timers;
use super::wake::Signal;
use super::{Host, JoinHandle, Reached, Sleep, join};
use crate::{Estimator, Line, SpinCore, Time, WaitPlan};

/// No task is polled or dropped, and no waker is woken or dropped, while a cell is borrowed.
pub(super) struct Shared {
    pub host: Rc<dyn Host>,
    pub signal: Arc<Signal>,
    pub tasks: RefCell<Tasks>,
    pub timers: RefCell<Timers>,
    pub lines: RefCell<Lines>,
    pub plan: RefCell<WaitPlan>,
    pub estimator: RefCell<Estimator>,
    pub overslept: RefCell<Overslept>,
    pub core: SpinCore,
}

impl Shared {
    pub fn new(host: Rc<dyn Host>) -> Self {
        let signal = Arc::new(Signal::new(host.interrupter()));
        let tasks = RefCell::new(Tasks::new(signal.clone()));
        let (timers, lines, plan, estimator, overslept, core) = Default::default();
        Self { host, signal, tasks, timers, lines, plan, estimator, overslept, core }
    }
}

/// Spawns tasks on an [`Executor`](super::Executor), and makes its timers and line waits.
///
/// It is cheap to clone, and stays on the executor's thread. What it makes progresses only while
/// that executor runs.
///
/// ```
/// use std::{rc::Rc, time::Duration};
/// use wakeline_core::{ManualClock, Time, executor::Executor};
///
/// let mut executor = Executor::new(Rc::new(ManualClock::new()));
/// let handle = executor.handle();
/// let task = executor.handle().spawn(async move {
///     handle.sleep(Duration::from_secs(60)).await;
///     handle.now()
/// });
/// assert_eq!(executor.run(task), Ok(Time::ZERO + Duration::from_secs(60)));
/// ```
#[derive(Clone)]
pub struct Handle(pub(super) Rc<Shared>);

impl Handle {
    /// Adds a task, which runs whether or not it is joined. If the executor is gone, the task is
    /// dropped at once.
    pub fn spawn<F: IntoFuture + 'static>(&self, future: F) -> JoinHandle<F::Output> {
        let (task, join) = join::task(self.0.clone(), future.into_future());
        if !self.0.tasks.borrow().is_closed() {
            self.0.tasks.borrow_mut().insert(Some(task));
        }
        join
    }

    /// The time on the host's clock.
    pub fn now(&self) -> Time {
        self.0.host.now()
    }

    /// A future that is ready `duration` after this call.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        self.sleep_until(self.now() + duration)
    }

    /// A future that is ready from `deadline` on.
    pub fn sleep_until(&self, deadline: Time) -> Sleep {
        Sleep::new(self.0.clone(), deadline)
    }

    /// A future that is ready once `line` has reached `value`, in wrapping order, or has failed.
    /// `line` is any pointer that keeps it in place, such as an `Arc` or a `&'static Line`.
    ///
    /// The work is timed from this call, and durations are learnt for each call site. So call it
    /// right after submitting the work, even if it is awaited later.
    #[track_caller]
    pub fn reached(&self, line: impl Deref<Target = Line> + 'static, value: u64) -> Reached {
        Reached::new(self.0.clone(), Rc::new(line), value, Location::caller())
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handle").finish_non_exhaustive()
    }
}

/// Lets timers, lines and every other ready task have a turn.
///
/// ```
/// use std::{cell::Cell, rc::Rc};
/// use wakeline_core::{ManualClock, executor::{Executor, yield_now}};
///
/// let mut executor = Executor::new(Rc::new(ManualClock::new()));
/// let done = Rc::new(Cell::new(false));
/// let set = done.clone();
/// executor.handle().spawn(async move { set.set(true) });
/// executor.run(async {
///     while !done.get() {
///         yield_now().await;
///     }
/// })?;
/// # Ok::<(), wakeline_core::executor::Stalled>(())
/// ```
pub async fn yield_now() {
    let mut yielded = false;
    core::future::poll_fn(|cx| {
        if core::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
