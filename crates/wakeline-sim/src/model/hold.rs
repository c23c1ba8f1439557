//! How one call or stream holds up others: the context's lock, and shared hardware queues.

use std::collections::HashMap;

use super::order::{Clock, Point};
use super::{Api, Call, Handle, PROGRESS};

/// Parts of the names of the calls that touch only the thread's own state.
const LOCK_FREE: [&str; 6] =
    ["Current", "hipGetDevice", "hipSetDevice", "CaptureMode", "GetError", "LastError"];

/// A context's hardware queues. Each priority has its own, which its streams are given in turn.
#[derive(Default)]
pub struct HardwareQueues {
    streams: HashMap<i32, usize>,
    /// The last wait in each queue. No later operation of any stream gets past it.
    last_waits: HashMap<(i32, usize), Point>,
}

impl HardwareQueues {
    /// Gives a new stream its number.
    pub fn admit(&mut self, priority: i32) -> usize {
        let count = self.streams.entry(priority).or_default();
        *count += 1;
        *count
    }
}

impl Call {
    /// Waits while another thread holds the lock of the current context.
    pub(super) fn pass_context_lock(&mut self, name: &str) {
        let context = self.bound();
        while self.contexts.get(&context).is_some_and(|context| context.is_locked)
            && !LOCK_FREE.iter().any(|part| name.contains(part))
        {
            PROGRESS.wait(&mut self.world);
        }
    }

    /// Waits for `work`, and keeps every other thread's calls on the context waiting too.
    pub(super) fn wait_with_context_lock(&mut self, work: &Clock) {
        let context = self.current();
        if work.is_done() {
            return;
        }
        self.context_mut(context).is_locked = true;
        while !work.is_done() && !self.is_poisoned(context) && !self.settings.exiting {
            PROGRESS.wait(&mut self.world);
        }
        self.context_mut(context).is_locked = false;
        PROGRESS.notify_all();
    }

    /// What a free, a load and an unload do first. It teaches the host nothing, as no driver
    /// promises it.
    pub(super) fn wait_for_device(&mut self) {
        let (context, mut work) = (self.current(), Clock::default());
        let streams = self.streams.values().filter(|stream| stream.context == context);
        streams.for_each(|stream| work.merge(&stream.tail));
        self.wait_with_context_lock(&work);
    }

    /// Puts the stream's newest operation in its hardware queue, and gives the wait that it is
    /// behind there.
    pub(super) fn enter_hardware_queue(&mut self, stream: Handle, waits: bool) -> Option<Point> {
        let count = self.settings.queues.unwrap_or(if self.api == Api::Cuda { 8 } else { 4 });
        let stream = &self.streams[&stream];
        let (context, point) = (stream.context, stream.last.clone());
        let queue = (stream.priority, stream.number % count);
        let last_waits = &mut self.context_mut(context).queues.last_waits;
        if waits { last_waits.insert(queue, point) } else { last_waits.get(&queue).cloned() }
    }
}
