//! A kqueue timer, marked critical so that the system does not merge it with others.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;
use std::{io, ptr};

pub(crate) struct System(OwnedFd);

fn timer(nanos: isize) -> libc::kevent {
    libc::kevent {
        ident: 0,
        filter: libc::EVFILT_TIMER,
        flags: libc::EV_ADD | libc::EV_ONESHOT,
        fflags: libc::NOTE_NSECONDS | libc::NOTE_CRITICAL,
        data: nanos,
        udata: ptr::null_mut(),
    }
}

impl System {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes nothing.
        match unsafe { libc::kqueue() } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: the descriptor is new, and ours.
            queue => Ok(Self(unsafe { OwnedFd::from_raw_fd(queue) })),
        }
    }
}

impl super::Alarm for System {
    fn set(&self, after: Duration) {
        let change = timer(after.as_nanos().try_into().unwrap_or(isize::MAX));
        // SAFETY: one change is given, and no event is asked for. Adding it again resets it.
        unsafe { libc::kevent(self.0.as_raw_fd(), &change, 1, ptr::null_mut(), 0, ptr::null()) };
    }

    fn wait(&self) {
        let mut event = timer(0);
        // SAFETY: no change is given, and there is room for the one event asked for.
        unsafe { libc::kevent(self.0.as_raw_fd(), ptr::null(), 0, &mut event, 1, ptr::null()) };
    }
}
