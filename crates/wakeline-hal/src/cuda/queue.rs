//! A stream as a counter: what is put into it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use wakeline_core::{Bell, Line, Port, Progress};

use super::activity::CallCount;
use super::command::Encoder;
use super::context::{Context, new_stream};
use super::events::CudaEvent;
use super::graph::{Chain, KeptGraph};
use super::marks::{CudaMarks, Mark, Timing};
use super::sys::{self, Api, Bound, Scope};
use crate::{
    Command, Error, Fence, List, Origin, Outside, Priority, Queue, RawEvent, RawStream, Result,
    Stamp, Stopwatches, Taken, foreign_stream,
};

/// A launch blocks once about 1,000 calls are pending on a stream. Writes, records and waits are
/// counted as well, and this leaves room for the longest command or graph, and for some foreign work.
pub(super) const MOST_CALLS: usize = 640;

/// The atomics are only set by the thread whose turn it is to submit.
pub(super) struct CudaQueue {
    tally: Arc<CallCount>,
    /// How many calls the stream had at its last mark, and at its last flush.
    marked: AtomicU64,
    flushed: AtomicU64,
    /// See [`DriverPool::order`](super::memory::DriverPool::order).
    allocations_seen: AtomicU64,
    /// Whether other code has had the handle, and so may have begun a graph capture on it.
    exposed: AtomicBool,
    /// Set once a graph may have taken a command, and so may use its memory at any later time. No
    /// mark is made after that, so the runtime never sees the command finish, and leaks what it holds.
    captured: OnceLock<Error>,
    marks: Arc<CudaMarks>,
}

impl CudaQueue {
    pub fn new(context: Arc<Context>, origin: &Origin) -> Result<Self> {
        let (driver, (lowest, highest)) = (context.bind()?, context.priorities);
        let (stream, owner) = match origin {
            Origin::New(Priority::Low) => (new_stream(&driver, lowest)?, None),
            Origin::New(Priority::Normal) => (new_stream(&driver, 0)?, None),
            Origin::New(Priority::High) => (new_stream(&driver, highest)?, None),
            Origin::Adopted(raw, owner) => (adopt(&context, &driver, *raw)?, Some(owner.clone())),
        };
        let exposed = AtomicBool::new(owner.is_some());
        // A graph that took a write to the word would repeat it after the word has been freed.
        let has_word = !owner
            .as_ref()
            .is_some_and(|owner| owner.is::<crate::common::exit::Guarded<super::SafeOwner>>());
        let marks = Arc::new(CudaMarks::new(context, stream, owner, has_word));
        Ok(Self {
            tally: marks.context.activity.add(marks.clone()),
            marked: AtomicU64::new(0),
            flushed: AtomicU64::new(0),
            allocations_seen: AtomicU64::new(0),
            exposed,
            captured: OnceLock::new(),
            marks,
        })
    }

    /// The driver, if what is now put into the stream will run.
    #[inline]
    fn bind(&self) -> Result<Bound> {
        let driver = self.marks.context.bind()?;
        if self.exposed.load(Relaxed) {
            self.captured.get().map_or(Ok(()), |error| Err(error.clone()))?;
            refuse_capture(&driver, self.marks.stream)?;
        }
        Ok(driver)
    }

    #[inline]
    fn count(&self, calls: u64) -> u64 {
        let calls = self.tally.calls.load(Relaxed) + calls;
        self.tally.calls.store(calls, Relaxed);
        calls
    }

    /// Queues a mark for `value`. The word comes first, so that it has been written, and may be
    /// reused, once the event has finished. A timed mark has none, which would add to the time.
    fn mark(&self, driver: &Bound, value: u64, stamp: Option<Stamp>) -> Result<()> {
        let context @ Context { events, .. } = &*self.marks.context;
        let event = events.take(driver, stamp.is_some())?;
        let timing = stamp.map(|stamp| Timing { stamp, reading: context.read_clock(driver) });
        // SAFETY: the handles are this context's, and the word is mapped and the stream's own.
        let (written, recorded) = unsafe {
            let word = self.marks.word.as_ref().filter(|_| timing.is_none());
            let written = word.is_some_and(|word| {
                driver.stream_write(self.marks.stream, word.device, value, 0).code == 0
            });
            (written, driver.event_record(event.raw, self.marks.stream).ok())
        };
        self.count(u64::from(written) + 1);
        // An event that went into a capture which has begun meanwhile never finishes.
        let is_adopted = self.marks.owner.is_some();
        let is_queued =
            || if is_adopted { refuse_capture(driver, self.marks.stream) } else { Ok(()) };
        if let Err(error) = recorded.and_then(|()| is_queued()) {
            self.marks.abandon_word();
            events.put(event);
            return Err(error);
        }
        let twin = self.twin(driver);
        let calls = self.count(twin.is_some().into());
        self.marked.store(calls, Relaxed);
        self.marks.push(Mark { value, event, twin, calls, timing }, written);
        Ok(())
    }

    /// Records a mark's [`twin`](Mark::twin), if it needs one. Without it, the mark is polled for.
    fn twin(&self, driver: &Bound) -> Option<CudaEvent> {
        let Context { events, sleepiness, .. } = &*self.marks.context;
        if driver.api != Api::Hip || !sleepiness.sleeps() {
            return None;
        }
        let twin = events.take(driver, false).ok()?;
        // SAFETY: the handles are this context's.
        if unsafe { driver.event_record(twin.raw, self.marks.stream) }.code != 0 {
            events.put(twin);
            return None;
        }
        Some(twin)
    }

    /// Has `work` put the commands from the value `first` on into the stream, after which the counter may show
    /// `passed`. `Err` means that none of them is there. They are no stamps or records.
    #[inline]
    fn encode(
        &self,
        driver: &Bound,
        [first, passed]: [u64; 2],
        is_closure: bool,
        work: impl FnOnce(&mut Encoder<'_>) -> Result<()>,
    ) -> Result<()> {
        let context = &*self.marks.context;
        if let Some(pool) = &context.pool {
            let mut seen = self.allocations_seen.load(Relaxed);
            // SAFETY: the stream is this context's.
            self.count(unsafe { pool.order(driver, self.marks.stream, &mut seen) }?.into());
            self.allocations_seen.store(seen, Relaxed);
        }
        let mut encoder = Encoder { context, driver, stream: self.marks.stream, calls: 0 };
        let _closure = is_closure.then(|| context.activity.enter_closure(&self.tally));
        let mut result = work(&mut encoder);
        let (calls, is_adopted) = (self.count(encoder.calls), self.marks.owner.is_some());
        if is_closure {
            self.exposed.store(true, Relaxed);
            self.tally.after_closure.store(calls, Relaxed);
        }
        if (is_closure || is_adopted) && encoder.calls > 0 {
            // A closure may have left another context current. It or the stream's owner may have
            // begun a capture, which would then have this command.
            let driver = self.bind().inspect_err(|error| _ = self.captured.set(error.clone()));
            // The owner may also begin one later, and then no record could cover this command.
            let mark = |driver| if is_adopted { self.mark(&driver, passed, None) } else { Ok(()) };
            result = result.and(driver.and_then(mark));
        }
        match result {
            Err(error) if encoder.calls > 0 => {
                self.marks.fail(first, error);
                Ok(())
            }
            result => result,
        }
    }

    /// Queues the commands one by one.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    #[inline]
    unsafe fn submit_each(&self, list: List<'_>) -> Taken {
        let (mut bound, timed) = (None, list.stopwatches);
        let mut queue = |value, command: &mut Command| {
            let is_marked = self.tally.calls.load(Relaxed) == self.marked.load(Relaxed);
            if is_marked && matches!(command, Command::Record) {
                self.marks.extend(value);
                return Ok(());
            }
            // Where other code may begin a capture, each command has to look for one.
            bound.take_if(|_| self.exposed.load(Relaxed));
            let driver = match &bound {
                Some(driver) => driver,
                None => bound.insert(self.bind()?),
            };
            // The counter must not pass a timed command before the stamp that follows it.
            let passed = value - u64::from(timed.is_some() && command.is_work());
            match command {
                Command::Stamp(stamp) => self.mark(driver, value, Some(stamp.clone())),
                Command::Record | Command::Foreign { closure: None, .. } => {
                    self.mark(driver, passed, None)
                }
                _ => {
                    let is_closure = matches!(command, Command::Foreign { .. });
                    // SAFETY: by this function's terms.
                    self.encode(driver, [value, passed], is_closure, |it| unsafe {
                        it.encode(command)
                    })
                }
            }
        };
        list.each(
            || self.is_full(),
            |value, command| Stopwatches::between_stamps(timed, value, command, &mut queue),
        )
    }

    /// Launches `chain` in place of the commands, unless it cannot be given their values.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`], and the chain was made of these commands.
    unsafe fn submit_chain(&self, chain: &Chain, list: List<'_>) -> Taken {
        let launched = self.bind().and_then(|driver| {
            if !chain.update(&driver, list.commands)? {
                return Ok(false);
            }
            // SAFETY: the graph now does what the commands do.
            let launch = |it: &mut Encoder<'_>| unsafe {
                it.launch_graph(chain.executable, list.commands.len())
            };
            self.encode(&driver, [list.first, list.last()], false, launch).map(|()| true)
        });
        match launched {
            // SAFETY: by this function's terms.
            Ok(false) => unsafe { self.submit_each(list) },
            launched => list.all_or_none(launched.map(drop)),
        }
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        self.marks.context.activity.remove(&self.tally);
    }
}

fn adopt(context: &Context, driver: &Bound, raw: RawStream) -> Result<sys::Stream> {
    let ours = Scope::of_stream(raw).filter(|(scope, _)| *scope == context.scope);
    let (_, stream) = ours.ok_or_else(|| foreign_stream(raw, context.scope.raw()))?;
    if stream.0.addr() == sys::PER_THREAD_STREAM.of(driver.api) as usize {
        return Err(Error::invalid(
            "cannot adopt the per-thread default stream: on our threads it is another stream",
        ));
    }
    refuse_capture(driver, stream).map(|()| stream)
}

pub(super) fn refuse_capture(driver: &Bound, stream: sys::Stream) -> Result<()> {
    let mut status = sys::NOT_CAPTURING.of(driver.api);
    // SAFETY: the stream is valid, and the call only writes the status.
    unsafe { driver.capture_status(stream, &mut status) }.if_supported()?;
    if status != sys::NOT_CAPTURING.of(driver.api) {
        return Err(Error::invalid(
            "the stream is capturing a graph, so its work is not running and cannot be awaited; \
             end the capture first",
        ));
    }
    Ok(())
}

impl Port for CudaQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.marks.query()
    }

    fn word(&self) -> Option<&Line> {
        self.marks.word()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.marks.notify(value, bell)
    }
}

impl Queue for CudaQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        let Some(KeptGraph(runs)) = list.kept.map(|kept| kept.native()) else {
            // SAFETY: by this function's terms.
            return unsafe { self.submit_each(list) };
        };
        for (run, chain) in runs {
            if run.start > 0 && self.is_full() {
                return Taken { count: run.start, refusal: None };
            }
            let (first, commands) =
                (list.first + run.start as u64, &mut list.commands[run.clone()]);
            let part = List { in_burst: list.in_burst, ..List::new(first, commands) };
            // SAFETY: by this function's terms. The chain was made of these commands.
            let Taken { count, refusal } = unsafe {
                match chain {
                    Some(chain) => self.submit_chain(chain, part),
                    None => self.submit_each(part),
                }
            };
            if count < run.len() {
                return Taken { count: run.start + count, refusal };
            }
        }
        list.all_or_none(Ok(()))
    }

    fn flush(&self) -> Result<()> {
        let calls = self.tally.calls.load(Relaxed);
        if !sys::batches_launches() || self.flushed.swap(calls, Relaxed) == calls {
            return Ok(());
        }
        // A query would spoil a capture. Any other error also reaches the next query of a mark.
        if let Ok(driver) = self.bind() {
            // SAFETY: the stream is valid.
            _ = unsafe { driver.stream_query(self.marks.stream) };
        }
        Ok(())
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        Ok(Box::new(self.marks.event_for(value)))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        let fence = fence.downcast::<Option<CudaEvent>>().expect("a fence is of the same device");
        let Some(event) = *fence else { return Ok(()) };
        let driver = self.bind()?;
        // SAFETY: both are valid, and the driver keeps the state that the event has now.
        unsafe { driver.stream_wait(self.marks.stream, event.raw, 0) }.ok()?;
        self.count(1);
        if self.marks.owner.is_some() {
            // An adopted stream gets a mark after each call, as its owner may begin a capture later. If
            // this fails, the next record tries again.
            _ = self.mark(&driver, self.marks.last(), None);
        }
        Ok(())
    }

    unsafe fn follow(&self, outside: Outside<'_>) -> Result<()> {
        let (driver, CudaMarks { context, stream, .. }) = (self.bind()?, &*self.marks);
        match (outside, driver.api) {
            (Outside::Event(RawEvent::Cuda { event }), Api::Cuda)
            | (Outside::Event(RawEvent::Hip { event }), Api::Hip)
                if !event.is_null() =>
            // SAFETY: by this function's terms. The wait keeps the state that the event has now.
            unsafe {
                // A finished event needs no wait, which could be held up in a shared hardware queue.
                if driver.is_done(driver.event_query(sys::Event(event)))? {
                    return Ok(());
                }
                driver.stream_wait(*stream, sys::Event(event), 0).ok()?;
            },
            (Outside::Ordered(order), _) => {
                // A wait for captured work draws this stream into the capture.
                self.exposed.store(true, Relaxed);
                driver.lend(|| order(context.scope.raw_stream(*stream)))?;
                self.bind()?;
            }
            (other, _) => return Err(other.refused()),
        }
        self.count(1);
        Ok(())
    }

    fn is_full(&self) -> bool {
        let finished = self.marks.finished_calls.load(Relaxed);
        self.tally.calls.load(Relaxed).saturating_sub(finished) >= MOST_CALLS as u64
    }
}
