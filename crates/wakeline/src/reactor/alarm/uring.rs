//! An io_uring timeout.
//!
//! A completion is delivered through the thread that submitted its request. So the waiting thread
//! submits the one timeout, and other threads only move it.

use std::io::{
    self,
    ErrorKind::{Interrupted, OutOfMemory, WouldBlock},
};
use std::time::{Duration, Instant};

use io_uring::opcode::{Timeout, TimeoutUpdate};
use io_uring::squeue::{Entry, Flags};
use io_uring::types::Timespec;
use io_uring::{EnterFlags, IoUring};

use wakeline_hal::support::sync::Mutex;

const TIMEOUT: u64 = 1;
const NEVER: Duration = Duration::from_secs(1 << 30);

pub(super) struct Uring {
    ring: IoUring,
    /// Also guards both of the ring's queues.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    deadline: Option<Instant>,
    in_kernel: bool,
    /// Here, not on a stack, in case a request that names it stays queued after a failed submit.
    time: Timespec,
}

impl Uring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::new(8)?;
        if !ring.params().is_feature_skip_cqe_on_success() {
            return Err(io::Error::other("it needs Linux 5.17"));
        }
        Ok(Self { ring, state: Mutex::default() })
    }

    fn submit(
        &self,
        state: &mut State,
        after: Duration,
        request: impl FnOnce(*const Timespec) -> Entry,
    ) -> bool {
        state.time = after.into();
        // SAFETY: `state` proves that we hold the queue's lock, and its time outlives the ring.
        let pushed = unsafe { self.ring.submission_shared().push(&request(&state.time)) };
        // A passing shortage must not lose the alarm. The request stays queued for the next try.
        while self
            .ring
            .submit()
            .is_err_and(|error| matches!(error.kind(), Interrupted | WouldBlock | OutOfMemory))
        {
            std::thread::yield_now();
        }
        // SAFETY: as above.
        pushed.is_ok() && unsafe { self.ring.submission_shared() }.is_empty()
    }
}

impl super::Alarm for Uring {
    fn set(&self, after: Duration) {
        let mut state = self.state.lock();
        state.deadline = Some(Instant::now() + after);
        if state.in_kernel {
            // If it has just expired, this fails, and `wait` submits a new one from the deadline.
            let update =
                |time| TimeoutUpdate::new(TIMEOUT, time).build().flags(Flags::SKIP_SUCCESS);
            self.submit(&mut state, after, update);
        }
    }

    fn wait(&self) {
        let mut state = self.state.lock();
        if !state.in_kernel {
            let left = state
                .deadline
                .take()
                .map_or(NEVER, |at| at.saturating_duration_since(Instant::now()));
            state.in_kernel =
                self.submit(&mut state, left, |time| Timeout::new(time).build().user_data(TIMEOUT));
        }
        let submitted = state.in_kernel;
        drop(state);
        if submitted {
            // SAFETY: nothing is submitted, and no argument is given.
            _ = unsafe {
                self.ring.submitter().enter::<()>(0, 1, EnterFlags::GETEVENTS.bits(), None)
            };
        } else {
            // The ring has refused the timeout. The caller sets the alarm again.
            std::thread::sleep(Duration::from_millis(1));
        }
        let mut state = self.state.lock();
        // SAFETY: we hold the queue's lock.
        if unsafe { self.ring.completion_shared() }
            .filter(|done| done.user_data() == TIMEOUT)
            .count()
            > 0
        {
            state.in_kernel = false;
            state.deadline.take_if(|at| *at <= Instant::now());
        }
    }
}
