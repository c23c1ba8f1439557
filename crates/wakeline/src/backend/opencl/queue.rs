//! A command queue as a counter.
//!
//! Every call's event is kept and checked, because a later command may succeed after an earlier
//! one has failed. A record then needs no marker: the last event stands for its value.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use cl3::command_queue::*;
use cl3::error_codes::*;
use cl3::event::*;
use wakeline_core::{Bell, Line, Port, Progress, Time};

use super::Context;
use super::callback::{self, Wanted};
use super::command::Encoder;
use super::gate::Gate;
use super::handle::{Call, Owned};
use crate::backend::fault::Fault;
use crate::backend::{Command, Fence, Keep, Origin, Queue, Stamp, burst, foreign_stream};
use crate::reactor::now;
use crate::sync::{Mutex, MutexGuard};
use crate::{DeviceKind, Error, ErrorKind, RawStream, Result};

/// So many finished calls may wait for the next submission to release them, which keeps that off
/// the path from a completion to its waiter.
const MOST_SPENT: usize = 16;

/// A driver on the CPU runs callbacks promptly, so until one runs, calls are queried only this often.
const TRUST: Duration = Duration::from_micros(20);

pub(super) struct ClQueue {
    /// Held across queries, but never where the driver may run a callback.
    state: Mutex<State>,
    queue: Owned,
    /// Set for another library's queue.
    owner: Option<Keep>,
    context: Arc<Context>,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Queued>,
    /// How many of `calls` have finished.
    spent: usize,
    /// How many calls have been released. With its place in `calls`, this numbers a call from 1.
    released: u64,
    /// The number of the last call whose callback has run. Watching this spares a spinner from
    /// contending with the driver for the event, and a callback makes the results visible. It says
    /// nothing of success: PoCL passes `CL_COMPLETE` to a callback set on an event that has failed.
    heard: Arc<Line>,
    /// Until this time, the callback of the call with this number is left to tell of it and of those
    /// before it.
    trusted: (u64, Time),
    /// What its later calls may be waiting behind.
    gate: Option<Arc<Gate>>,
    reached: u64,
    fault: Fault,
    /// Whether a call has found no memory. A driver may fail the later ones for that.
    starved: bool,
}

struct Queued {
    event: Owned,
    /// The counter's value once this call has finished.
    value: u64,
    /// With the host's time just before the call, which the driver notes on the device's clock.
    stamp: Option<(Stamp, Time)>,
    _temporaries: Vec<Arc<Owned>>,
}

pub(super) fn create(context: &Owned, device: *mut c_void) -> Result<Owned> {
    // SAFETY: the device is the context's. This is the call that 1.2 and later versions all have.
    let queue = unsafe { create_command_queue(context.raw(), device, CL_QUEUE_PROFILING_ENABLE) };
    queue.call("clCreateCommandQueue").map(Owned::queue)
}

/// The error of a command that has ended with `code`.
fn abnormal(kind: ErrorKind, code: i32) -> Error {
    Error::vendor(kind, "a queued command", code.into(), error_text(code))
}

impl State {
    fn last(&self) -> u64 {
        self.calls.back().map_or(0, |call| call.value).max(self.reached)
    }

    fn release_spent(&mut self) {
        self.released += self.spent as u64;
        self.calls.drain(..std::mem::take(&mut self.spent));
        self.calls.shrink_to(self.calls.len().max(512) * 2);
    }

    /// Adds a call that does not move the counter by itself.
    fn push(&mut self, event: Owned) {
        self.calls.push_back(Queued {
            event,
            value: self.last(),
            stamp: None,
            _temporaries: Vec::new(),
        });
    }

    fn number(&self, place: usize) -> u64 {
        self.released + place as u64 + 1
    }

    fn place_of(&self, value: u64) -> usize {
        self.calls.partition_point(|call| call.value < value)
    }

    /// A reference to the event that stands for `value`, unless it has been reached.
    fn event_for(&self, value: u64) -> Result<Option<Owned>> {
        let call = self.calls.get(self.place_of(value));
        call.filter(|_| self.reached < value).map(|call| call.event.share_event()).transpose()
    }

    /// Moves past the calls that have ended. One that found no memory has not run, and fails only
    /// this queue. Any other error is fatal: what a context does after that is up to the driver.
    fn advance(&mut self) -> Result<()> {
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
                Ok(code @ CL_MEM_OBJECT_ALLOCATION_FAILURE) => {
                    let before = finished.checked_sub(1).map_or(0, |at| self.calls[at].value);
                    let from = before.max(self.reached) + 1;
                    self.fault.note(from, abnormal(ErrorKind::OutOfMemory, code));
                    self.starved = true;
                }
                Ok(CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) if self.starved => {}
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
                let time = |of| {
                    let nanos = get_event_profiling_info(event.raw(), of).ok()?;
                    Some(Duration::from_nanos(nanos.into()))
                };
                time(CL_PROFILING_COMMAND_END).inspect(|end| stamp.set(*end));
                let on_device = time(CL_PROFILING_COMMAND_QUEUED).filter(|time| !time.is_zero());
                on_device.inspect(|time| stamp.relate(*queued, *time));
            }
            self.spent = finished;
            if finished > MOST_SPENT {
                self.release_spent();
            }
        }
        failure.map_or(Ok(()), Err)
    }
}

impl ClQueue {
    pub fn new(context: Arc<Context>, origin: &Origin) -> Result<Self> {
        let (queue, owner) = match origin {
            Origin::New(_) => (create(&context.context, context.device)?, None),
            Origin::Adopted(raw, owner) => (adopt(&context, *raw)?, Some(owner.clone())),
        };
        Ok(Self { state: Mutex::default(), queue, owner, context })
    }

    /// The gate that `command` is to wait for, unless an earlier call already does.
    fn gate_for(&self, command: &Command) -> Option<Arc<Gate>> {
        if matches!(command, Command::Foreign { .. }) {
            // Whoever has the raw queue may follow it without us.
            drop(self.ungated());
            return None;
        }
        let heeds =
            matches!(command, Command::Write { .. } | Command::Read { .. } | Command::Launch(_));
        if !heeds || self.owner.is_some() || !burst::is_on() {
            return None;
        }
        if self.state.lock().gate.as_ref().is_some_and(|gate| gate.is_shut()) {
            return None;
        }
        drop(self.ungated());
        Gate::current(&self.context)
    }

    /// The state, once no call waits behind a gate.
    fn ungated(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock();
        while let Some(gate) = state.gate.take() {
            drop(state);
            let opened = gate.open();
            drop(gate);
            state = self.state.lock();
            if let Err(error) = opened {
                let from = state.reached + 1;
                state
                    .fault
                    .note(from, error.then_as(ErrorKind::DeviceLost, "work cannot be started"));
            }
        }
        state
    }
}

fn adopt(context: &Context, raw: RawStream) -> Result<Owned> {
    let queue = match raw {
        // SAFETY: an adopted queue is valid.
        RawStream::OpenCl { queue } if unsafe { super::device_of(queue) }? == context.raw() => {
            queue
        }
        _ => return Err(foreign_stream(raw, context.raw())),
    };
    let properties = get_command_queue_info(queue, CL_QUEUE_PROPERTIES);
    let properties = u64::from(properties.call("clGetCommandQueueInfo")?);
    if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
        return Err(Error::invalid("cannot adopt an out-of-order queue: a stream runs in order"));
    }
    // SAFETY: the queue is valid, and the new reference gets an owner.
    unsafe { retain_command_queue(queue) }.call("clRetainCommandQueue")?;
    Ok(Owned::queue(queue))
}

impl Port for ClQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        let mut state = self.ungated();
        if !state.fault.is_fatal()
            && let Err(error) = state.advance()
        {
            let from = state.reached + 1;
            state.fault.note(from, error.then_as(ErrorKind::DeviceLost, "work ended abnormally"));
        }
        state.fault.progress(state.reached)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let mut state = self.ungated();
        let Ok(event) = state.event_for(value) else { return false };
        let heard = (state.number(state.place_of(value)), state.heard.clone());
        if self.context.kind == DeviceKind::Cpu {
            state.trusted = (heard.0, Time::ZERO);
        }
        drop(state);
        let Some(event) = event else {
            bell.ring(value);
            return true;
        };
        let shares_thread = self.context.kind != DeviceKind::Cpu;
        callback::request(&event, Wanted { value, bell: bell.clone(), heard, shares_thread })
    }
}

impl Queue for ClQueue {
    unsafe fn submit(&self, value: u64, command: &mut Command) -> Result<()> {
        let mut encoder = Encoder::new(&self.context, &self.queue);
        let gate = self.gate_for(command);
        encoder.after = gate.as_deref().map(Gate::raw);
        let stamp = match command {
            Command::Stamp(stamp) if self.context.has_clock => Some((stamp.clone(), now())),
            _ => None,
        };
        // SAFETY: by this function's terms.
        let result = unsafe { encoder.encode(command) };
        let Some(event) = encoder.events.pop() else { return result };
        let mut state = self.state.lock();
        state.release_spent();
        if gate.is_some() {
            state.gate = gate;
        }
        encoder.events.into_iter().for_each(|earlier| state.push(earlier));
        if let Err(error) = result {
            state.fault.note(value, error);
        }
        // Once the device is lost no query advances, so `value` is then never reached.
        state.calls.push_back(Queued { event, value, stamp, _temporaries: encoder.temporaries });
        Ok(())
    }

    fn record(&self, value: u64) -> Result<()> {
        let state = &mut *self.state.lock();
        let unfinished = state.calls.len() > state.spent;
        match state.calls.back_mut() {
            Some(last) if unfinished => last.value = value,
            _ => state.reached = value,
        }
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        flush(self.queue.raw()).call("clFlush")
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        let event = self.ungated().event_for(value)?;
        // Another queue may wait only for work that has been flushed.
        if event.is_some() {
            self.flush()?;
        }
        Ok(Box::new(event))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        let fence = fence.downcast::<Option<Owned>>().expect("a fence is of the same device");
        let Some(event) = *fence else { return Ok(()) };
        // rusticl ends the commands of a flush together, so the barrier would hold earlier ones.
        self.flush()?;
        // SAFETY: the list is one live event of this context.
        let barrier = unsafe { enqueue_barrier_with_wait_list(self.queue.raw(), 1, &event.raw()) };
        self.state.lock().push(Owned::event(barrier.call("clEnqueueBarrierWithWaitList")?));
        Ok(())
    }
}
