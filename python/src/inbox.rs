//! Brings wakes and timers to one event loop, through two descriptors that it reads.
//!
//! A loop's own timers count milliseconds, and `call_soon_threadsafe` needs the GIL. Each wait is known here
//! by a number, its *token*, which the Python part maps to the future that its task sleeps on.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use wakeline_hal::support::fork::Local;

use crate::contexts::lock;
use crate::raise;

#[pyclass(frozen, module = "wakeline._native")]
pub struct Inbox(Local<Arc<Shared>>);

/// Wakers keep it, so a late wake never writes to a descriptor that has been closed.
struct Shared {
    /// An eventfd, which is readable while `woken` has tokens.
    bell: OwnedFd,
    woken: Mutex<Vec<u64>>,
    /// A timerfd, which is set for the first of `timers` or earlier.
    alarm: OwnedFd,
    timers: Mutex<BTreeSet<(Instant, u64)>>,
}

impl Shared {
    /// Also makes the alarm unreadable until then.
    fn set_alarm(&self, time: Option<Instant>) {
        // A setting of zero turns it off.
        let left = |time: Instant| (time - Instant::now()).max(Duration::from_nanos(1));
        let after = time.map(left).unwrap_or_default();
        let it_value =
            Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ };
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // This fails only for a bad descriptor or an out-of-range time.
        _ = timerfd_settime(&self.alarm, TimerfdTimerFlags::empty(), &setting);
    }

    fn add_timer(&self, time: Instant, token: u64) {
        let mut timers = lock(&self.timers);
        timers.insert((time, token));
        if timers.first() == Some(&(time, token)) {
            self.set_alarm(Some(time));
        }
    }
}

#[pymethods]
impl Inbox {
    #[new]
    fn new() -> std::io::Result<Self> {
        Ok(Self(Local::new(Arc::new(Shared {
            bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            alarm: timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?,
            woken: Mutex::default(),
            timers: Mutex::default(),
        }))))
    }

    #[getter]
    fn bell(&self) -> RawFd {
        self.0.bell.as_raw_fd()
    }

    #[getter]
    fn alarm(&self) -> RawFd {
        self.0.alarm.as_raw_fd()
    }

    /// The tokens that have been woken. Call it when the bell is readable.
    fn take_woken(&self) -> PyResult<Vec<u64>> {
        let shared = self.0.get().map_err(raise)?;
        // The bell is cleared first, so that it rings again for any token that comes after the list is taken.
        _ = rustix::io::read(&shared.bell, &mut [0; 8]);
        Ok(std::mem::take(&mut lock(&shared.woken)))
    }

    /// The tokens whose timers are due. Call it when the alarm is readable.
    fn take_due(&self) -> PyResult<Vec<u64>> {
        let shared = self.0.get().map_err(raise)?;
        let mut timers = lock(&shared.timers);
        let later = timers.split_off(&(Instant::now(), u64::MAX));
        shared.set_alarm(later.first().map(|(time, _)| *time));
        Ok(std::mem::replace(&mut *timers, later).into_iter().map(|(_, token)| token).collect())
    }

    /// Makes `token` due in `seconds`.
    fn wake_after(&self, token: u64, seconds: f64) -> PyResult<()> {
        self.0
            .get()
            .map_err(raise)?
            .add_timer(Instant::now() + Duration::from_secs_f64(seconds), token);
        Ok(())
    }
}

/// What a task is doing, as its waker sees it.
const RUNNING: u8 = 0;
const ASLEEP: u8 = 1;
const WOKEN: u8 = 2;

struct Signal {
    inbox: Arc<Shared>,
    token: u64,
    state: AtomicU8,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    /// A spin wakes its own task after each slice, which costs no system call here.
    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, AcqRel) == ASLEEP {
            lock(&self.inbox.woken).push(self.token);
            _ = rustix::io::write(&self.inbox.bell, &1u64.to_ne_bytes());
        }
    }
}

/// One wait's place in an inbox.
pub struct Seat {
    signal: Arc<Signal>,
    waker: Waker,
    timer: Option<Instant>,
}

impl Seat {
    pub fn new(inbox: &Inbox, token: u64) -> Self {
        let signal = Arc::new(Signal { inbox: Arc::clone(&inbox.0), token, state: RUNNING.into() });
        Self { waker: signal.clone().into(), signal, timer: None }
    }

    /// The context for a poll.
    pub fn begin_poll(&mut self) -> Context<'_> {
        self.cancel_timer();
        self.signal.state.swap(RUNNING, AcqRel);
        Context::from_waker(&self.waker)
    }

    /// Has the token delivered at the next wake, or at `timer`. False if a wake has come since the poll began.
    pub fn fall_asleep(&mut self, timer: Option<Instant>) -> bool {
        if self.signal.state.compare_exchange(RUNNING, ASLEEP, AcqRel, Acquire).is_err() {
            return false;
        }
        self.timer = timer.inspect(|time| self.signal.inbox.add_timer(*time, self.signal.token));
        true
    }

    /// The alarm is left set: one needless wake costs less than a system call at the end of a wait.
    fn cancel_timer(&mut self) {
        if let Some(time) = self.timer.take() {
            lock(&self.signal.inbox.timers).remove(&(time, self.signal.token));
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.cancel_timer();
    }
}
