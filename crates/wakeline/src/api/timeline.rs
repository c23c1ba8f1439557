//! A counter that the host signals.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::support::fork::Local;

use crate::reactor::{Counter, Owner, Until};
use crate::{Error, ErrorKind, Event};

/// A counter that the host signals, to hold streams or tasks until something is ready.
///
/// It starts at 0. Dropping the last handle fails every value not yet reached; events do not count
/// as handles.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let gate = wakeline::Timeline::new();
/// stream.wait_for(&gate.at(1))?;
/// let after = stream.record();
/// assert!(!after.is_complete()?);
/// gate.signal(1);
/// after.wait()?;
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone)]
pub struct Timeline(Arc<Local<TimelineHandle>>);

struct TimelineHandle(Arc<Counter>);

impl TimelineHandle {
    fn fail(&self, message: fmt::Arguments<'_>) {
        self.0.fail(0, &Error::new(ErrorKind::Timeline, message), Until::Retired);
    }
}

impl Timeline {
    /// A timeline at 0.
    pub fn new() -> Self {
        Self(Arc::new(Local::new(TimelineHandle(Counter::new(Owner::Other, None)))))
    }

    /// Raises the counter to `value`. Does nothing if it is there already, or has failed.
    pub fn signal(&self, value: u64) {
        if let Ok(handle) = self.0.get() {
            handle.0.advance(value);
        }
    }

    /// Fails every value not yet reached, with `reason` as the cause.
    pub fn fail(&self, reason: &str) {
        if let Ok(handle) = self.0.get() {
            handle.fail(format_args!("the timeline was failed: {reason}"));
        }
    }

    /// The event of the counter reaching `value`.
    pub fn at(&self, value: u64) -> Event {
        Event::at(self.0.0.at(value))
    }
}

impl Drop for TimelineHandle {
    fn drop(&mut self) {
        self.fail(format_args!("the timeline was dropped at {}", self.0.retired()));
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timeline").finish_non_exhaustive()
    }
}
