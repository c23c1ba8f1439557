//! A queue's unfinished calls, and how they end.
//!
//! Every call's event is kept and checked, because a later command may succeed after an earlier
//! one has failed. A record then needs no marker: the last event stands for its value.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use cl3::error_codes::*;
use cl3::event::*;
use wakeline_core::{Line, Time};

use super::gate::Gate;
use super::handle::{Call, Owned};
use super::stopwatch::time;
use crate::common::fault::Fault;
use crate::support::now;
use crate::{Error, ErrorKind, Result, Stamp};

/// Up to this many finished calls may wait for the next submission to release them, which keeps the release
/// off the path from a completion to its waiter.
const MOST_SPENT: usize = 16;

const DEPENDENCY_FAILED: i32 = CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST;

/// A driver on the CPU runs callbacks promptly, so until one runs, calls are queried only this often.
const TRUST: Duration = Duration::from_micros(20);

#[derive(Default)]
pub(super) struct State {
    pub calls: VecDeque<Queued>,
    /// How many of `calls` have finished.
    pub spent: usize,
    /// How many calls have been released. With its place in `calls`, this numbers a call from 1.
    released: u64,
    /// The number of the last call whose callback has run. Watching this spares a spinner from
    /// contending with the driver for the event, and a callback makes the results visible. It says
    /// nothing of success: PoCL passes `CL_COMPLETE` to a callback set on an event that has failed.
    pub heard: Arc<Line>,
    /// A call's number and a deadline. Until the deadline, that call and earlier ones are not queried
    /// unless a callback has reported them.
    pub trusted: (u64, Time),
    /// The gate of a burst, if the queue's later calls may be waiting behind one.
    pub gate: Option<Arc<Gate>>,
    pub reached: u64,
    pub fault: Fault,
    /// Whether a call has failed for a cause that is known. A driver may fail later ones for that.
    excused: bool,
    /// Whether the calls are another library's events. The failure of one says nothing of our own work.
    pub follows: bool,
    /// The sum of `copied` over `calls`.
    pub copied: usize,
}

pub(super) struct Queued {
    pub event: Owned,
    /// The counter's value once this call has finished.
    pub value: u64,
    /// For a timed record: its stamp, and the host's time just before the call was queued. The driver notes
    /// that same moment on the device's clock.
    pub stamp: Option<(Stamp, Time)>,
    /// Whether it waits for another queue, whose own query tells how that work went.
    pub is_barrier: bool,
    /// The bytes of its temporaries that are copies of slices.
    pub copied: usize,
    pub _temporaries: Vec<Arc<Owned>>,
}

/// The error of a command that has ended with `code`.
fn abnormal(kind: ErrorKind, code: i32) -> Error {
    Error::vendor(kind, "a queued command", code.into(), error_text(code))
}

impl State {
    fn last(&self) -> u64 {
        self.calls.back().map_or(0, |call| call.value).max(self.reached)
    }

    #[inline]
    pub fn release_spent(&mut self) {
        if self.spent == 0 {
            return;
        }
        self.released += self.spent as u64;
        let spent = self.calls.drain(..std::mem::take(&mut self.spent));
        self.copied -= spent.map(|call| call.copied).sum::<usize>();
        self.calls.shrink_to(self.calls.len().max(512) * 2);
    }

    /// Adds a call that does not move the counter by itself.
    pub fn push(&mut self, event: Owned, is_barrier: bool) {
        self.calls.push_back(Queued {
            event,
            value: self.last(),
            stamp: None,
            is_barrier,
            copied: 0,
            _temporaries: Vec::new(),
        });
    }

    pub fn number(&self, place: usize) -> u64 {
        self.released + place as u64 + 1
    }

    pub fn place_of(&self, value: u64) -> usize {
        self.calls.partition_point(|call| call.value < value)
    }

    /// A reference to the event that stands for `value`, unless it has been reached.
    pub fn event_for(&self, value: u64) -> Result<Option<Owned>> {
        let call = self.calls.get(self.place_of(value));
        call.filter(|_| self.reached < value).map(|call| call.event.share_event()).transpose()
    }

    /// Fails the command of the call at `place`, and all later ones.
    fn fail_from(&mut self, place: usize, error: Error) {
        let before = place.checked_sub(1).map_or(0, |at| self.calls[at].value);
        self.fault.note(before.max(self.reached) + 1, error);
        self.excused = true;
    }

    /// Moves past the calls that have ended. One that found no memory has not run, and fails only
    /// this queue. Any other error is fatal: what a context does after that is up to the driver.
    pub fn advance(&mut self) -> Result<()> {
        let (mut finished, mut failure, heard) = (self.spent, None, self.heard.load());
        let mut last_good = None;
        let mut looked = false;
        while let Some(call) = self.calls.get(finished) {
            if heard < self.number(finished) && self.number(finished) <= self.trusted.0 && !looked {
                let now = now();
                if now < self.trusted.1 {
                    break;
                }
                (self.trusted.1, looked) = (now + TRUST, true);
            }
            let status = get_event_info(call.event.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS);
            match status.call("clGetEventInfo").map(i32::from) {
                Ok(CL_COMPLETE) => last_good = Some(finished),
                Ok(1..) => break,
                Ok(DEPENDENCY_FAILED) if call.is_barrier => self.excused = true,
                Ok(code @ DEPENDENCY_FAILED) if self.excused => {
                    self.fail_from(finished, abnormal(ErrorKind::Driver, code));
                }
                Ok(code @ CL_MEM_OBJECT_ALLOCATION_FAILURE) => {
                    self.fail_from(finished, abnormal(ErrorKind::OutOfMemory, code));
                }
                Ok(code) if self.follows => {
                    self.fail_from(finished, abnormal(ErrorKind::Driver, code));
                }
                failed => {
                    let driver = |code| abnormal(ErrorKind::Driver, code);
                    failure = Some(failed.map_or_else(|error| error, driver));
                    break;
                }
            }
            finished += 1;
        }
        if let Some(last) = last_good.filter(|last| self.number(*last) != heard) {
            // Seeing the status does not make the results visible, but this does, without blocking.
            wait_for_events(&[self.calls[last].event.raw()]).call("clWaitForEvents")?;
        }
        if finished > self.spent {
            self.reached = self.calls[finished - 1].value;
            for Queued { event, stamp, .. } in self.calls.range(self.spent..finished) {
                let Some((stamp, queued)) = stamp else { continue };
                time(event, CL_PROFILING_COMMAND_END).inspect(|end| stamp.set(*end));
                time(event, CL_PROFILING_COMMAND_QUEUED).inspect(|at| stamp.relate(*queued, *at));
            }
            self.spent = finished;
            if finished > MOST_SPENT || self.copied > 0 {
                self.release_spent();
            }
        }
        failure.map_or(Ok(()), Err)
    }
}
