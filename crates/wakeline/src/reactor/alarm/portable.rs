//! A condition variable, for systems with nothing better.

use std::io;
use std::sync::{Condvar, PoisonError};
use std::time::{Duration, Instant};

use wakeline_hal::support::sync::Mutex;

#[derive(Default)]
pub(crate) struct System {
    deadline: Mutex<Option<Instant>>,
    changed: Condvar,
}

impl System {
    pub fn new() -> io::Result<Self> {
        Ok(Self::default())
    }
}

impl super::Alarm for System {
    fn set(&self, after: Duration) {
        *self.deadline.lock() = Some(Instant::now() + after);
        self.changed.notify_one();
    }

    fn wait(&self) {
        let mut deadline = self.deadline.lock();
        loop {
            let left =
                deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            if left.is_zero() {
                return *deadline = None;
            }
            let woken = self.changed.wait_timeout(deadline, left);
            deadline = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}
