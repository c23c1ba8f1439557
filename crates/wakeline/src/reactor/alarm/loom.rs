//! The alarm of the loom models, which passes their virtual time.

use std::io;
use std::time::Duration;

use wakeline_core::Time;
use wakeline_core::loom::clock::{is_within_horizon, now, pass_until};
use wakeline_hal::support::sync::{Condvar, Mutex};

#[derive(Default)]
pub(crate) struct System(Mutex<Option<Time>>, Condvar);

impl System {
    pub fn new() -> io::Result<Self> {
        Ok(Self::default())
    }
}

impl super::Alarm for System {
    fn set(&self, after: Duration) {
        *self.0.lock() = Some(now() + after);
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut deadline = self.0.lock();
        loop {
            if let Some(time) = deadline.take_if(|time| is_within_horizon(*time)) {
                drop(deadline);
                return pass_until(time);
            }
            deadline = self.1.wait(deadline);
        }
    }
}
