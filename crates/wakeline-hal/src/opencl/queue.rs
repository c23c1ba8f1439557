//! A command queue as a counter.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use cl3::command_queue::*;
use cl3::event::{
    CL_EVENT_COMMAND_EXECUTION_STATUS, CL_EVENT_COMMAND_QUEUE, CL_QUEUED, get_event_info,
    retain_event,
};
use wakeline_core::{Bell, Port, Progress, Time};

use super::Context;
use super::callback::{self, Wanted};
use super::calls::{Queued, State};
use super::command::Encoder;
use super::gate::Gate;
use super::handle::{Call, Owned};
use super::stopwatch::ClStopwatch;
use crate::common::exit::{self, Busy};
use crate::support::now;
use crate::support::sync::{Mutex, MutexGuard};
use crate::{
    Command, DeviceKind, Error, ErrorKind, Fence, Keep, List, Origin, Outside, Queue, RawEvent,
    RawStream, Result, Stopwatches, Taken, foreign_stream,
};

/// The bytes in copies of slices that a queue may hold before it takes no more work. No pool counts them.
const MOST_COPIED: usize = 64 << 20;

pub(super) struct ClQueue {
    /// Held across queries, but never where the driver may run a callback.
    state: Mutex<State>,
    queue: Owned,
    /// Set for another library's queue.
    _owner: Option<Keep>,
    context: Arc<Context>,
}

pub(super) fn create(context: &Owned, device: *mut c_void) -> Result<Owned> {
    // SAFETY: the device is the context's. This is the call that 1.2 and later versions all have.
    let queue = unsafe { create_command_queue(context.raw(), device, CL_QUEUE_PROFILING_ENABLE) };
    queue.call("clCreateCommandQueue").map(Owned::queue)
}

impl ClQueue {
    pub fn new(context: Arc<Context>, origin: &Origin) -> Result<Self> {
        let _busy = Busy::call()?;
        let (queue, owner) = match origin {
            Origin::New(_) => (create(&context.context, context.device)?, None),
            Origin::Adopted(raw, owner) => (adopt(&context, *raw)?, Some(owner.clone())),
        };
        Ok(Self { state: Mutex::default(), queue, _owner: owner, context })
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

impl Drop for ClQueue {
    fn drop(&mut self) {
        // The exit fails the queue with its work unfinished, and watches the events of first
        // launches for only as long as they live.
        if exit::has_begun() {
            std::mem::forget(std::mem::take(&mut *self.state.lock()));
        }
    }
}

impl Port for ClQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        let mut state = self.ungated();
        if !state.fault.is_fatal()
            && let Err(error) = Busy::call().and_then(|_busy| state.advance())
        {
            let from = state.reached + 1;
            state.fault.note(from, error.then_as(ErrorKind::DeviceLost, "work ended abnormally"));
        }
        state.fault.progress(state.reached)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let Ok(_busy) = Busy::call() else { return false };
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

impl ClQueue {
    /// Queues a command that is no record, behind `after` if it heeds that. `Err` has queued nothing.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    unsafe fn queue(
        &self,
        value: u64,
        command: &mut Command,
        after: Option<&Gate>,
        stopwatches: Option<&Stopwatches>,
    ) -> Result<MutexGuard<'_, State>> {
        let mut encoder = Encoder::new(&self.context, &self.queue);
        encoder.after = after.map(Gate::raw);
        let stamp = match command {
            Command::Stamp(stamp) if self.context.has_clock => Some((stamp.clone(), now())),
            _ => None,
        };
        let timed = stopwatches.filter(|_| self.context.has_clock && command.is_work());
        let timed = timed.map(|stopwatches| (stopwatches, now()));
        // SAFETY: by this function's terms.
        let result = unsafe { encoder.encode(command) };
        if let Some((stopwatches, queued)) = timed
            && let [Some(Ok(first)), Some(Ok(last))] =
                [encoder.events.first(), encoder.events.last()].map(|it| it.map(Owned::share_event))
        {
            stopwatches.add(value, ClStopwatch { events: [first, last], queued });
        }
        let Some(event) = encoder.events.pop() else { return result.map(|()| self.state.lock()) };
        let mut state = self.state.lock();
        state.release_spent();
        encoder.events.into_iter().for_each(|earlier| state.push(earlier, false));
        if let Err(error) = result {
            state.fault.note(value, error);
        }
        // Once the device is lost no query advances, so `value` is then never reached.
        let Encoder { copied, temporaries: _temporaries, .. } = encoder;
        state.calls.push_back(Queued {
            event,
            value,
            stamp,
            is_barrier: false,
            copied,
            _temporaries,
        });
        state.copied += copied;
        Ok(state)
    }

    fn record(&self, value: u64) {
        let state = &mut *self.state.lock();
        let unfinished = state.calls.len() > state.spent;
        match state.calls.back_mut() {
            Some(last) if unfinished => last.value = value,
            _ => state.reached = value,
        }
    }
}

impl Queue for ClQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        let busy = Busy::call();
        let (mut wants_gate, is_full) = (list.in_burst, Cell::new(false));
        let stopwatches = list.stopwatches;
        let queue = |value, command: &mut Command| {
            if let Command::Record = command {
                self.record(value);
                return Ok(());
            }
            busy.as_ref().map_err(Error::clone)?;
            // The queue runs in order, so only its first call need wait for the gate.
            let heeds = matches!(
                command,
                Command::Write { .. } | Command::Read { .. } | Command::Launch(_)
            );
            let is_first = heeds && std::mem::take(&mut wants_gate);
            let gate = is_first.then(|| Gate::current(&self.context)).flatten();
            // SAFETY: by this function's terms.
            let mut state = unsafe { self.queue(value, command, gate.as_deref(), stopwatches) }?;
            is_full.set(state.copied >= MOST_COPIED);
            if gate.is_some() {
                // No shut gate is lost here: the flush after the last burst has opened any earlier one.
                state.gate = gate;
            }
            Ok(())
        };
        list.each(|| is_full.get(), queue)
    }

    fn flush(&self) -> Result<()> {
        let _busy = Busy::call()?;
        drop(self.ungated());
        flush(self.queue.raw()).call("clFlush")
    }

    fn is_full(&self) -> bool {
        self.state.lock().copied >= MOST_COPIED
    }

    unsafe fn follow(&self, outside: Outside<'_>) -> Result<()> {
        let event = match outside {
            Outside::Event(RawEvent::OpenCl { event }) if !event.is_null() => event,
            other => return Err(other.refused()),
        };
        let _busy = Busy::call()?;
        // SAFETY: by this function's terms, and the new reference gets an owner.
        unsafe { retain_event(event) }.call("clRetainEvent")?;
        let event = Owned::event(event);
        let info = |name| get_event_info(event.raw(), name).call("clGetEventInfo");
        // A command need not start until its queue is flushed. A user event has no queue.
        let queue = isize::from(info(CL_EVENT_COMMAND_QUEUE)?);
        if queue != 0 && i32::from(info(CL_EVENT_COMMAND_EXECUTION_STATUS)?) == CL_QUEUED {
            flush(std::ptr::with_exposed_provenance_mut(queue as usize)).call("clFlush")?;
        }
        // The event is watched as if it were a call of ours, so nothing is queued in the driver.
        let mut state = self.state.lock();
        state.release_spent();
        state.push(event, false);
        state.follows = true;
        Ok(())
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        let _busy = Busy::call()?;
        let event = self.ungated().event_for(value)?;
        // Another queue may wait only for work that has been flushed.
        if event.is_some() {
            self.flush()?;
        }
        Ok(Box::new(event))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        let _busy = Busy::call()?;
        let fence = fence.downcast::<Option<Owned>>().expect("a fence is of the same device");
        let Some(event) = *fence else { return Ok(()) };
        // rusticl ends the commands of a flush together, so the barrier would hold earlier ones.
        self.flush()?;
        // SAFETY: the list is one live event of this context.
        let barrier = unsafe { enqueue_barrier_with_wait_list(self.queue.raw(), 1, &event.raw()) };
        self.state.lock().push(Owned::event(barrier.call("clEnqueueBarrierWithWaitList")?), true);
        Ok(())
    }
}
