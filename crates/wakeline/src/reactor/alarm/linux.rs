//! A timerfd, which unlike a sleep is exempt from the thread's timer slack.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

pub(crate) struct System(OwnedFd);

impl System {
    pub fn new() -> io::Result<Self> {
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?))
    }
}

impl super::Alarm for System {
    fn set(&self, after: Duration) {
        // Zero would disarm it.
        let after = after.max(Duration::from_nanos(1));
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec { tv_sec: after.as_secs() as _, tv_nsec: after.subsec_nanos() as _ },
        };
        // This fails only for a bad descriptor or an out-of-range time.
        _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    fn wait(&self) {
        _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsRawFd for System {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
