//! Virtual time, and the alarm and the word wait that pass it.
//!
//! An alarm moves the clock to its deadline only if that is within the horizon. The backstop is
//! beyond it unless a model says otherwise, so a lost wake is a deadlock and not a delay.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::sync::{Condvar, Mutex};
use crate::{Line, Time};

static NOW: AtomicU64 = AtomicU64::new(0);
static HORIZON: AtomicU64 = AtomicU64::new(0);

pub(super) fn reset() {
    NOW.store(1, Relaxed);
    set_horizon(Duration::from_millis(10));
}

/// Lets the clock run for so long from its start. Call it before any alarm is set.
pub fn set_horizon(horizon: Duration) {
    HORIZON.store((Time::ZERO + horizon).as_nanos(), Relaxed);
}

pub fn now() -> Time {
    Time::from_nanos(NOW.load(Relaxed))
}

pub fn instant(_: Time) -> std::time::Instant {
    unreachable!("no model has a stamp")
}

pub fn is_short_of_a_core(_: Time) -> bool {
    false
}

fn pass_until(time: Time) {
    if NOW.fetch_max(time.as_nanos(), Relaxed) < time.as_nanos() {
        super::thread::yield_now();
    }
}

pub fn pause(_: &Line, _: u64, limit: Duration) {
    pass_until(now() + limit);
}

pub fn instruction() -> Option<&'static str> {
    None
}

pub trait Alarm: Send + Sync {
    fn set(&self, after: Duration);
    fn wait(&self);
}

#[derive(Default)]
pub struct System(Mutex<Option<Time>>, Condvar);

impl System {
    pub fn new() -> io::Result<Self> {
        Ok(Self::default())
    }
}

impl Alarm for System {
    fn set(&self, after: Duration) {
        *self.0.lock() = Some(now() + after);
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut deadline = self.0.lock();
        loop {
            if let Some(time) = deadline.take_if(|time| time.as_nanos() <= HORIZON.load(Relaxed)) {
                drop(deadline);
                return pass_until(time);
            }
            deadline = self.1.wait(deadline);
        }
    }
}

#[cfg(target_os = "linux")]
impl std::os::fd::AsRawFd for System {
    fn as_raw_fd(&self) -> std::os::fd::RawFd {
        unreachable!("no model has tokio for its host")
    }
}

pub fn io_uring() -> io::Result<Arc<dyn Alarm>> {
    Err(io::ErrorKind::Unsupported.into())
}
