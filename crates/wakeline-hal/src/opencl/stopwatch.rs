//! The times of a command, from its events.

use std::time::Duration;

use cl3::event::*;
use wakeline_core::Time;

use super::handle::Owned;
use crate::common::exit::Busy;
use crate::{Reading, Stopwatch};

/// The driver is asked only when the trace is written, so that a wait does not pay for it.
pub(super) struct ClStopwatch {
    /// The events of the command's first and last calls.
    pub events: [Owned; 2],
    /// The host's time just before the first was queued.
    pub queued: Time,
}

/// One of a finished event's times. A driver gives 0 for one that it has not noted.
pub(super) fn time(event: &Owned, which: u32) -> Option<Duration> {
    let nanos = get_event_profiling_info(event.raw(), which).ok()?;
    Some(Duration::from_nanos(nanos.into())).filter(|time| !time.is_zero())
}

impl Stopwatch for ClStopwatch {
    fn read(&self) -> Option<Reading> {
        let (_busy, [first, last]) = (Busy::call().ok()?, &self.events);
        Some(Reading {
            ran: time(first, CL_PROFILING_COMMAND_START)?..time(last, CL_PROFILING_COMMAND_END)?,
            clocks: time(first, CL_PROFILING_COMMAND_QUEUED).map(|device| (self.queued, device)),
        })
    }
}
