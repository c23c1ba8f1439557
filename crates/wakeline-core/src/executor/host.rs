//! What the executor needs from an operating system.

use core::task::Waker;

use crate::{Clock, Line, ManualClock, Time};

/// The executor's way to pass time. Both waits may return early: the executor looks again.
///
/// ```
/// use std::{rc::Rc, task::Waker, time::{Duration, Instant}};
/// use wakeline_core::{Clock, Time, executor::{Executor, Host}};
///
/// /// Never gives up the core, and so needs no interrupt.
/// struct Busy(Instant);
///
/// impl Clock for Busy {
///     fn now(&self) -> Time {
///         Time::ZERO + self.0.elapsed()
///     }
/// }
///
/// impl Host for Busy {
///     fn idle(&self, _until: Option<Time>) {}
///
///     fn interrupter(&self) -> Waker {
///         Waker::noop().clone()
///     }
/// }
///
/// let mut executor = Executor::new(Rc::new(Busy(Instant::now())));
/// executor.run(executor.handle().sleep(Duration::from_micros(10)))?;
/// # Ok::<(), wakeline_core::executor::Stalled>(())
/// ```
pub trait Host: Clock {
    /// Gives up the core until an interrupt, or until the deadline if there is one.
    fn idle(&self, until: Option<Time>);

    /// A waker with which any thread ends the current [`idle`](Self::idle), or the next one if
    /// none is under way.
    fn interrupter(&self) -> Waker;

    /// Keeps the core, and returns when `line` may have reached `value` or failed, or by `until`.
    fn watch(&self, line: &Line, value: u64, until: Time) {
        let _ = (line, value, until);
        core::hint::spin_loop();
    }
}

/// Jumps to each deadline. With none, the clock stands still and the thread spins until woken.
impl Host for ManualClock {
    fn idle(&self, until: Option<Time>) {
        match until {
            Some(until) => self.advance_to(until),
            None => core::hint::spin_loop(),
        }
    }

    fn interrupter(&self) -> Waker {
        Waker::noop().clone()
    }

    fn watch(&self, _: &Line, _: u64, until: Time) {
        self.advance_to(until);
    }
}
