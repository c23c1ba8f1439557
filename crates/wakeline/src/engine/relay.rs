//! Turns other libraries' events into points of our own streams.
//!
//! Each unfinished event gets a stream to itself, so that a slow one holds up no other. The driver is
//! called on the caller's thread in every threading mode, as the event may be recorded again or
//! destroyed as soon as the call returns.

use std::sync::Mutex;

use wakeline_core::Signature;
use wakeline_hal::support::now;
use wakeline_hal::support::role::may_call_driver;
use wakeline_hal::{Error, ErrorKind, Origin, Outside, Priority, Queue, RawEvent, Result};

use super::{DeviceRef, Recorded, StreamHandle, StreamState};
use crate::reactor::{Followed, Until};

/// How many streams are kept for reuse. CUDA has at most this many hardware queues.
const KEPT: usize = 32;

pub(crate) struct RelayState {
    pub device: DeviceRef,
    /// A slot is locked while a call uses its stream. The lock is only ever tried, so nobody waits for it.
    slots: [Mutex<Option<Leg>>; KEPT],
}

/// One of the relay's streams, with the last thing that it was given to follow.
struct Leg {
    stream: StreamHandle,
    event: Option<RawEvent>,
    end: Recorded,
}

impl Leg {
    /// Whether the queue can be called now: the feeder has finished with it, and it has room.
    fn takes_more(&self) -> bool {
        let stream = &self.stream.0;
        stream.is_submitted(self.end.0.value) && stream.queue.get().is_some_and(|it| !it.is_full())
    }
}

impl RelayState {
    pub fn new(device: DeviceRef) -> Self {
        Self { device, slots: Default::default() }
    }

    /// The point that is reached when `outside` has finished. `site` names the kind of work.
    ///
    /// # Safety
    /// The terms of [`Queue::follow`].
    pub unsafe fn follow(&self, outside: Outside<'_>, site: Signature) -> Result<Recorded> {
        self.device.usable()?;
        if !may_call_driver() {
            let why = "a waker may not follow an event on a driver's thread, which may not call the driver";
            return Err(Error::new(ErrorKind::Deadlock, why));
        }
        let event = if let Outside::Event(event) = outside { Some(event) } else { None };
        let slots = || self.slots.iter().filter_map(|slot| slot.try_lock().ok());
        let has_same = |leg: &Leg| leg.event == event;
        // An OpenCL event is never recorded again, and the stream keeps its address from being reused.
        if let Some(RawEvent::OpenCl { .. }) = event {
            let is_open =
                |leg: &&Leg| has_same(leg) && leg.end.0.outcome(Until::Resolved).is_none();
            if let Some(end) = slots().find_map(|it| Some(it.as_ref().filter(is_open)?.end.clone()))
            {
                return Ok(end);
            }
        }
        // The first idle stream is taken, as a driver hands out its hardware queues in turn. With none,
        // repeated waits for one event share a stream, so that they cannot use up streams and threads. So do
        // all that have no event, as their repeats cannot be told apart.
        let slot = slots()
            .find(|slot| slot.as_ref().is_none_or(|leg| leg.end.0.query().is_some()))
            .or_else(|| {
                slots().find(|slot| slot.as_ref().is_some_and(|it| has_same(it) && it.takes_more()))
            });
        let (mut slot, reused) = match slot {
            Some(mut slot) => {
                let reused =
                    slot.take().filter(|leg| leg.stream.0.check().is_ok() && leg.takes_more());
                (Some(slot), reused)
            }
            // The stream that is pushed out lives on until its event has finished.
            None => (slots().next_back(), None),
        };
        let stream = match reused {
            Some(leg) => leg.stream,
            // Streams of another priority have hardware queues of their own, where our waits hold up
            // none of the other library's ordinary work.
            None => {
                StreamHandle(StreamState::open(&self.device, true, Origin::New(Priority::High))?)
            }
        };
        let time = now();
        let queue: &dyn Queue = &**stream.0.queue.get().expect("this thread may call the driver");
        // SAFETY: by this function's terms. Nobody else is submitting to the queue, by `takes_more`.
        unsafe { queue.follow(outside) }.inspect_err(|error| self.device.note(error))?;
        let end = stream.0.stand_in(site, time)?;
        if let Some(slot) = &mut slot {
            **slot = Some(Leg { stream, event, end: end.clone() });
        }
        Ok(end)
    }
}
