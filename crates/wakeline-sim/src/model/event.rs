//! Events.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::order::Clock;
use super::{Api, Call, Handle, INVALID_HANDLE, Result, Work, World, stale, valid};

const BLOCKING_SYNC: u32 = 1;
const DISABLE_TIMING: u32 = 2;

#[derive(Clone)]
pub struct Event {
    pub context: Handle,
    flags: u32,
    /// Empty until it is recorded, so it reads as complete.
    work: Clock,
    time: Option<Arc<OnceLock<Instant>>>,
    captured: bool,
    /// How many threads are blocked on it.
    waiters: usize,
}

impl World {
    fn event_mut(&mut self, handle: Handle) -> &mut Event {
        self.events.get_mut(&handle).unwrap_or_else(|| stale("event", handle))
    }

    /// Its state now, which a later record does not change.
    fn recorded(&mut self, handle: Handle) -> Event {
        let event = self.event_mut(handle).clone();
        require!(!event.captured, "the event was recorded in a graph capture, and never happens");
        event
    }
}

impl Call {
    fn require_own_event(&mut self, handle: Handle) {
        let owner = self.event_mut(handle).context;
        self.require_current("event", owner);
    }

    fn lock_event(&mut self, handle: Handle) {
        if self.api == Api::Hip && self.event_mut(handle).waiters > 0 {
            self.blocks("another thread waits for the event, and holds its lock");
        }
    }

    pub fn create_event(&mut self, flags: u32) -> Result<Handle> {
        let context = self.healthy()?;
        // HIP adds flags for the scope of the release.
        valid(flags & !if self.api == Api::Hip { 0xc000_0007 } else { 7 } == 0)?;
        let event = Event {
            context,
            flags,
            work: Clock::default(),
            time: None,
            captured: false,
            waiters: 0,
        };
        let handle = self.new_handle();
        self.events.insert(handle, event);
        Ok(handle)
    }

    pub fn destroy_event(&mut self, handle: Handle) -> Result {
        self.blocks("it has been seen to wait for the device");
        self.require_own_event(handle);
        self.events.remove(&handle);
        self.healthy().map(drop)
    }

    pub fn record(&mut self, handle: Handle, stream: Handle) -> Result {
        self.require_own_event(handle);
        let (stream, time) = (self.stream_with_room(stream)?, Arc::new(OnceLock::new()));
        let work = self.submit(stream, Work::Stamp(time.clone()), &Clock::default());
        let captured = self.captures.contains_key(&stream);
        let event = self.event_mut(handle);
        (event.work, event.time, event.captured) = (work, Some(time), captured);
        Ok(())
    }

    /// The event may be of any context.
    pub fn wait_event(&mut self, stream: Handle, event: Handle, flags: u32) -> Result {
        let stream = self.stream_with_room(stream)?;
        valid(flags == 0)?;
        self.lock_event(event);
        if self.captures.contains_key(&stream) && self.event_mut(event).captured {
            return Ok(());
        }
        let event = self.recorded(event);
        self.require_not_capturing(stream);
        self.submit(stream, Work::Nothing, &event.work);
        Ok(())
    }

    /// Needs no current context: the header lists no error for the lack of one.
    pub fn query_event(&mut self, handle: Handle) -> Result {
        self.lock_event(handle);
        let event = self.recorded(handle);
        self.event_spoils_captures()?;
        self.query(event.context, &event.work)
    }

    pub fn synchronize_event(&mut self, handle: Handle) -> Result {
        self.require_own_event(handle);
        self.healthy()?;
        let event = self.recorded(handle);
        self.event_spoils_captures()?;
        let sleeps = match self.api {
            Api::Cuda => event.flags & BLOCKING_SYNC != 0,
            // Some versions compare all the flags, so that adding one loses the blocking wait.
            Api::Hip => event.flags == BLOCKING_SYNC || self.context().sleeps(),
        };
        self.event_mut(handle).waiters += 1;
        let result = self.synchronize(&event.work, sleeps);
        self.event_mut(handle).waiters -= 1;
        result
    }

    pub fn elapsed_millis(&mut self, start: Handle, end: Handle) -> Result<f32> {
        let [start, end] = [start, end].map(|handle| -> Result<Instant> {
            self.require_own_event(handle);
            let event = self.recorded(handle);
            let time = event.time.filter(|_| event.flags & DISABLE_TIMING == 0);
            let time = time.ok_or(INVALID_HANDLE)?;
            self.query(event.context, &event.work)?;
            Ok(*time.get().expect("a completed record has its time"))
        });
        let (start, end) = (start?, end?);
        Ok(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    }
}
