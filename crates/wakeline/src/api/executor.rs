//! A small executor for one thread, which fills the gaps between device waits with other work.
//!
//! [`executor()`] makes one. Its tasks need not be `Send`, and can await [`Event`](crate::Event)s,
//! timers, [`Line`]s and any other future that needs no particular runtime.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Wake, Waker};
use std::time::Duration;

pub use wakeline_core::executor::{
    Executor, Handle, Host, JoinHandle, Reached, Sleep, Stalled, Usage, yield_now,
};
pub use wakeline_core::{Clock, ManualClock};
use wakeline_core::{Line, Time};

use wakeline_hal::support::now;

use crate::Result;
use crate::reactor::{Alarm, SystemAlarm, word};
use wakeline_hal::support::sync::AtomicBool;
use wakeline_hal::support::threads::refused;

/// Makes an executor for the current thread. It starts no thread of its own.
///
/// A forked child must make its own, as it would share its parent's timer.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let mut executor = wakeline::executor()?;
///
/// let meanwhile = executor.handle().spawn(async { (1..=10).sum::<u32>() });
/// let buffer = stream.upload(&[1u32, 2, 3])?;
/// assert_eq!(executor.run(stream.download(&buffer))??, [1, 2, 3]);
/// assert_eq!(executor.run(meanwhile)?, 55);
/// # Ok::<(), wakeline::Error>(())
/// ```
///
/// # Errors
/// The operating system refused a timer.
pub fn executor() -> Result<Executor> {
    let alarm = SystemAlarm::new().map_err(|why| refused("the executor's timer", why))?;
    tracing::debug!(word_wait = word::instruction(), "executor");
    let bed = Bed { alarm, interrupted: AtomicBool::new(false) };
    Ok(Executor::new(Rc::new(System(Arc::new(bed)))))
}

/// Where the executor's thread sleeps. An interrupt sets the alarm to now.
struct Bed {
    alarm: SystemAlarm,
    /// Remembers an interrupt, in case the thread then sets the alarm for its own sleep and so overwrites
    /// the interrupt's setting.
    interrupted: AtomicBool,
}

impl Wake for Bed {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.interrupted.store(true, SeqCst);
        self.alarm.set(Duration::ZERO);
    }
}

struct System(Arc<Bed>);

impl Clock for System {
    fn now(&self) -> Time {
        now()
    }
}

impl Host for System {
    fn idle(&self, until: Option<Time>) {
        let Bed { alarm, interrupted } = &*self.0;
        if let Some(until) = until {
            alarm.set(until - now());
        }
        if !interrupted.swap(false, SeqCst) {
            alarm.wait();
            interrupted.store(false, SeqCst);
        }
    }

    fn interrupter(&self) -> Waker {
        self.0.clone().into()
    }

    fn watch(&self, line: &Line, value: u64, until: Time) {
        word::pause(line, value, until - now());
    }
}
