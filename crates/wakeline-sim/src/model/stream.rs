//! Streams, as the host sees them: queueing, querying and waiting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use parking_lot::{Condvar, MutexGuard};

use super::capture::RELAXED;
use super::order::{Clock, Point, Progress};
use super::worker::{self, Operation, Work};
use super::{Call, Code, DEINITIALIZED, Handle, PROGRESS, Result, World, stale, valid};

const NON_BLOCKING: u32 = 1;
const PER_THREAD: Handle = 2;
/// How many calls a stream takes behind an unfinished host function.
const BEHIND_HOST_FUNCTION: u64 = 114;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Created,
    /// It stays until its work is done.
    Destroyed,
    Legacy,
    PerThread(libc::pthread_t),
}

pub struct Stream {
    pub context: Handle,
    pub flags: u32,
    pub priority: i32,
    pub(super) kind: Kind,
    /// Chooses its hardware queue.
    pub(super) number: usize,
    /// The places of its host functions, of which the first ones may have finished.
    host_functions: VecDeque<u64>,
    /// All that has been queued on it, and all that this waits for.
    pub(super) tail: Clock,
    pub(super) last: Point,
    pub(super) queue: VecDeque<Operation>,
    pub(super) halted: bool,
    pub(super) has_thread: bool,
    /// Wakes its thread.
    pub(super) bell: Arc<Condvar>,
}

impl Stream {
    pub fn is_held(&self) -> bool {
        self.kind == Kind::Created
    }

    fn pending(&self) -> u64 {
        self.last.count - self.last.stream.done.load(SeqCst)
    }

    /// Its oldest unfinished host function, if no more calls fit behind that.
    fn crowded_host_function(&mut self) -> Option<Point> {
        let done = self.last.stream.done.load(SeqCst);
        self.host_functions.retain(|count| *count > done);
        let count = *self.host_functions.front()?;
        (self.last.count - count >= BEHIND_HOST_FUNCTION)
            .then(|| Point { count, ..self.last.clone() })
    }

    /// Whether its work waits for that of `other` with no event.
    fn joins(&self, other: &Self) -> bool {
        let has_legacy = (self.kind == Kind::Legacy) != (other.kind == Kind::Legacy);
        self.context == other.context && has_legacy && (self.flags | other.flags) == 0
    }
}

impl World {
    /// Stops the streams of a context for good. Their waits return `error`, or else stay blocked.
    pub(super) fn halt_streams(&mut self, context: Handle, error: Option<Code>) {
        for stream in self.streams.values_mut().filter(|stream| stream.context == context) {
            stream.halted = true;
            stream.last.stream.error.fetch_max(error.unwrap_or(0), SeqCst);
            stream.bell.notify_one();
        }
        PROGRESS.notify_all();
    }

    pub fn stream_mut(&mut self, handle: Handle) -> &mut Stream {
        let stream = self.streams.get_mut(&handle).filter(|stream| stream.kind != Kind::Destroyed);
        stream.unwrap_or_else(|| stale("stream", handle))
    }

    fn add_stream(&mut self, context: Handle, kind: Kind, flags: u32, priority: i32) -> Handle {
        let handle = self.new_handle();
        let stream = Stream {
            context,
            flags,
            priority,
            kind,
            number: self.context_mut(context).queues.admit(priority),
            host_functions: VecDeque::new(),
            tail: Clock::default(),
            last: Point { stream: Arc::new(Progress::default()), count: 0 },
            queue: VecDeque::new(),
            halted: self.is_poisoned(context),
            has_thread: false,
            bell: Arc::default(),
        };
        self.streams.insert(handle, stream);
        handle
    }
}

impl Call {
    pub fn create_stream(&mut self, flags: u32, priority: i32) -> Result<Handle> {
        let (context, (least, greatest)) = (self.healthy()?, self.api.priorities());
        valid(flags <= NON_BLOCKING)?;
        Ok(self.add_stream(context, Kind::Created, flags, priority.clamp(greatest, least)))
    }

    /// The stream that a handle means, which must be of the current context.
    pub fn resolve(&mut self, handle: Handle) -> Handle {
        if handle > PER_THREAD {
            let owner = self.stream_mut(handle).context;
            self.require_current("stream", owner);
            return handle;
        }
        let context = self.current();
        // SAFETY: no precondition.
        let thread = unsafe { libc::pthread_self() };
        let kind = if handle == PER_THREAD { Kind::PerThread(thread) } else { Kind::Legacy };
        let found = self.streams.iter().find(|(_, it)| it.context == context && it.kind == kind);
        let found = found.map(|(handle, _)| *handle);
        found.unwrap_or_else(|| self.add_stream(context, kind, 0, 0))
    }

    /// As [`resolve`](Self::resolve), or the context's fault.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        let stream = self.resolve(handle);
        self.healthy().map(|_| stream)
    }

    pub fn stream_context(&mut self, handle: Handle) -> Handle {
        if handle > PER_THREAD { self.stream_mut(handle).context } else { self.current() }
    }

    pub fn destroy_stream(&mut self, handle: Handle) -> Result {
        self.blocks("it may wait for the stream");
        let handle = self.resolve(handle);
        self.require_not_capturing(handle);
        let stream = self.stream_mut(handle);
        require!(stream.is_held(), "a default stream cannot be destroyed");
        stream.kind = Kind::Destroyed;
        stream.bell.notify_one();
        if !stream.has_thread {
            self.streams.remove(&handle);
        }
        self.healthy().map(drop)
    }

    /// Waits until the stream's launch queue has a free slot.
    pub fn stream_with_room(&mut self, handle: Handle) -> Result<Handle> {
        let handle = self.stream(handle)?;
        if std::mem::take(&mut self.settings.capture) {
            self.begin_capture(handle, RELAXED)?;
        }
        if let Some(function) = self.stream_mut(handle).crowded_host_function() {
            self.blocks("the queue behind a host function is full");
            let mut work = Clock::default();
            work.add(&function);
            self.wait_with_context_lock(&work);
        }
        loop {
            let (depth, stream) = (self.settings.depth, self.stream_mut(handle));
            if stream.pending() < depth {
                return Ok(handle);
            }
            let mut slot = Clock::default();
            slot.add(&Point { count: stream.last.count + 1 - depth, ..stream.last.clone() });
            self.blocks("the launch queue is full");
            self.wait(&slot, true)?;
        }
    }

    /// All that the next work on the stream comes after.
    pub(super) fn before(&self, handle: Handle) -> Clock {
        let stream = &self.streams[&handle];
        let mut before = stream.tail.clone();
        if stream.flags == 0 {
            for (handle, other) in self.streams.iter().filter(|(_, other)| stream.joins(other)) {
                self.require_not_capturing(*handle);
                before.merge(&other.tail);
            }
        }
        before
    }

    /// Queues `work` behind `after`, on a stream from [`stream_with_room`](Self::stream_with_room).
    /// Gives all that is done once it is. Captured work is dropped, unless the caller makes it a node.
    pub fn submit(&mut self, handle: Handle, work: Work, after: &Clock) -> Clock {
        if let Some(capture) = self.captures.get_mut(&handle) {
            capture.graph.dropped += 1;
            return Clock::default();
        }
        let mut before = self.before(handle);
        before.merge(after);
        let stream = self.stream_mut(handle);
        stream.last.count += 1;
        stream.tail = before.clone();
        stream.tail.add(&stream.last);
        let (context, tail, is_work) = (stream.context, stream.tail.clone(), work.is_work());
        if work.is_host_function() {
            stream.host_functions.push_back(stream.last.count);
        }
        let waits = work.is_host_function() || matches!(work, Work::Wait(..)) || !after.is_done();
        let behind = self.enter_hardware_queue(handle, waits);
        let stream = self.stream_mut(handle);
        stream.queue.push_back(Operation { before, behind, work });
        stream.bell.notify_one();
        if !std::mem::replace(&mut stream.has_thread, true) {
            worker::start(handle);
        }
        if is_work {
            self.context_mut(context).work.merge(&tail);
        }
        tail
    }

    /// Queues work that uses no memory or module.
    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        let stream = self.stream_with_room(stream)?;
        self.submit(stream, work, &Clock::default());
        Ok(())
    }

    pub fn query_stream(&mut self, handle: Handle) -> Result {
        let (stream, context) = (self.resolve(handle), self.current());
        self.require_not_capturing(stream);
        self.spoils_captures();
        let work = self.before(stream);
        self.query(context, &work)
    }

    pub fn synchronize_stream(&mut self, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        self.require_not_capturing(stream);
        let (work, sleeps) = (self.before(stream), self.context().sleeps());
        self.synchronize(&work, sleeps)
    }

    pub fn synchronize_context(&mut self) -> Result {
        let (context, mut work) = (self.healthy()?, Clock::default());
        for (handle, stream) in self.streams.iter().filter(|(_, it)| it.context == context) {
            self.require_not_capturing(*handle);
            work.merge(&stream.tail);
        }
        work.merge(&self.context().work);
        let sleeps = self.context().sleeps();
        self.synchronize(&work, sleeps)
    }

    pub(super) fn synchronize(&mut self, work: &Clock, sleeps: bool) -> Result {
        self.blocks("it waits for the device");
        self.spoils_captures();
        self.wait(work, sleeps).map(|()| work.reveal())
    }

    pub(super) fn wait(&mut self, work: &Clock, sleeps: bool) -> Result {
        while !work.is_done() {
            if let Some(code) = work.error().or(self.settings.exiting.then_some(DEINITIALIZED)) {
                return Err(code);
            } else if sleeps && !self.settings.spin {
                PROGRESS.wait(&mut self.world);
            } else {
                let spin =
                    || (0..100).take_while(|_| !work.is_done()).for_each(|_| thread::yield_now());
                MutexGuard::unlocked(&mut self.world, spin);
            }
        }
        Ok(())
    }
}
