//! The records that a stream has in the driver, here called *marks*: how they are queried, and how a thread
//! sleeps on them to ring bells. They are not the marks of `Stream::mark`, though each of those is a
//! record.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use wakeline_core::{Bell, Line, Progress, Time};

use super::context::Context;
use super::events::CudaEvent;
use super::sys::{self, Bound};
use super::words::Word;
use crate::common::bells::Bells;
use crate::common::fault::Fault;
use crate::support::sync::{AtomicU64, Mutex};
use crate::{Error, ErrorKind, Keep, Result, Stamp};

/// After this many failed queries in a row, the stream can no longer be followed.
const MOST_FAILED_QUERIES: u32 = 3;
/// Early ROCm 7 refuses queries beside a global capture, even on a thread in the relaxed mode.
const SPOILT_CAPTURE: &str = "a graph capture made the driver refuse a query, and is probably \
    spoilt; capture in the thread-local or relaxed mode, or while no work is outstanding";

pub(super) struct CudaMarks {
    /// It is released with the marks, as HIP reaches an event's stream in each call on the event.
    pub stream: sys::Stream,
    /// Set if the stream is adopted.
    pub owner: Option<Keep>,
    /// Held across queries, but never across a wait or a ring.
    state: Mutex<State>,
    pub word: Option<Word>,
    /// The highest value for which no write to the word is queued. The word is not offered to waiters until
    /// it has reached this value.
    unwritten: AtomicU64,
    /// How many of the stream's calls have finished.
    pub finished_calls: AtomicU64,
    pub context: Arc<Context>,
}

#[derive(Default)]
struct State {
    marks: VecDeque<Mark>,
    reached: u64,
    fault: Fault,
    failed_queries: u32,
    bells: Bells,
    word_abandoned: bool,
    has_notifier: bool,
    /// The last blocking wait proved nothing, so the next request is refused and polled for.
    wait_failed: bool,
}

pub(super) struct Mark {
    /// The counter's value once the event has finished.
    pub value: u64,
    pub event: CudaEvent,
    /// On HIP, a second event for the notifier alone. A wait holds its event's lock throughout, and
    /// would block every query of the first.
    pub twin: Option<CudaEvent>,
    /// How many calls the stream has had, up to this one.
    pub calls: u64,
    pub timing: Option<Timing>,
}

/// What a timed mark has.
pub(super) struct Timing {
    pub stamp: Stamp,
    /// The driver has no clock to read, so this stands for one: an event that was recorded on an
    /// idle stream, and the host's time just before that.
    pub reading: Option<(Time, CudaEvent)>,
}

impl Mark {
    fn events(self) -> impl Iterator<Item = CudaEvent> {
        std::iter::once(self.event).chain(self.twin)
    }
}

impl CudaMarks {
    pub fn new(
        context: Arc<Context>,
        stream: sys::Stream,
        owner: Option<Keep>,
        has_word: bool,
    ) -> Self {
        Self {
            stream,
            owner,
            state: Mutex::default(),
            word: context.words.as_ref().filter(|_| has_word).and_then(|words| words.take()),
            unwritten: AtomicU64::new(0),
            finished_calls: AtomicU64::new(0),
            context,
        }
    }

    /// Adds a mark, before which the word was `written` or not.
    pub fn push(&self, mark: Mark, written: bool) {
        if !written {
            self.unwritten.fetch_max(mark.value, Relaxed);
        }
        self.state.lock().marks.push_back(mark);
    }

    /// Lets the last mark stand for `value`, as nothing has been queued since.
    pub fn extend(&self, value: u64) {
        let state = &mut *self.state.lock();
        let last = state.marks.back_mut().map_or(&mut state.reached, |last| &mut last.value);
        if value > *last {
            self.unwritten.fetch_max(value, Relaxed);
            *last = value;
        }
    }

    /// The value of the last mark.
    pub fn last(&self) -> u64 {
        let state = self.state.lock();
        state.marks.back().map_or(state.reached, |last| last.value)
    }

    /// Keeps the word from being reused, as a write to it may be queued that no mark follows.
    pub fn abandon_word(&self) {
        self.state.lock().word_abandoned = true;
    }

    /// Fails the stream from `value` on.
    pub fn fail(&self, value: u64, error: Error) {
        self.state.lock().fault.note(value, error);
    }

    /// The event that stands for `value`, unless it has been reached.
    pub fn event_for(&self, value: u64) -> Option<CudaEvent> {
        let state = self.state.lock();
        let mark = state.marks.get(state.marks.partition_point(|mark| mark.value < value));
        mark.filter(|_| state.reached < value).map(|mark| mark.event.clone())
    }

    /// Moves past the marks that have finished. Gives whether the driver says that one has not.
    fn advance(&self, state: &mut State) -> bool {
        if state.marks.is_empty() || state.fault.is_fatal() {
            return false;
        }
        let Err(mut error) = self.context.bind().and_then(|driver| self.retire(&driver, state))
        else {
            state.failed_queries = 0;
            return !state.marks.is_empty();
        };
        if self.context.driver.is_from_capture(&error) {
            // Queries work again once the capture has ended, so the stream is still followed.
            error = error.then(SPOILT_CAPTURE);
        } else {
            // Even a harmless error code may be the only sign that earlier work has failed.
            state.failed_queries += 1;
        }
        if state.failed_queries == MOST_FAILED_QUERIES {
            error = error.then_as(ErrorKind::DeviceLost, "the driver no longer answers queries");
        }
        state.fault.note(state.reached + 1, error);
        false
    }

    fn retire(&self, driver: &Bound, state: &mut State) -> Result<()> {
        // SAFETY: a mark's events are valid.
        let is_done = |event: &CudaEvent| driver.is_done(unsafe { driver.event_query(event.raw) });
        while state.marks.front().map_or(Ok(false), |mark| is_done(&mark.event))? {
            let mark = state.marks.pop_front().expect("just seen");
            let value = mark.value;
            if let Some(Timing { stamp, reading }) = &mark.timing
                && let Ok(time) = self.context.events.time(driver, &mark.event)
            {
                stamp.set(time);
                if let Some((host, event)) = reading {
                    // Both events came after `host`, so the first to finish is the nearer to it.
                    let finished = is_done(event).unwrap_or(false);
                    let read = finished.then(|| self.context.events.time(driver, event).ok());
                    let read = read.flatten().map_or(time, |read| read.min(time));
                    stamp.relate(self.context.events.relate(*host, read), read);
                }
            }
            // HIP only logs a write that it could not queue.
            if self.word.as_ref().is_some_and(|word| !word.line().has_reached(value)) {
                self.unwritten.fetch_max(value, Relaxed);
            }
            state.reached = value;
            self.finished_calls.store(mark.calls, Relaxed);
            mark.events().for_each(|event| self.context.events.put(event));
        }
        Ok(())
    }

    /// The event that the notifier may block on for the oldest mark.
    fn oldest<'a>(&self, state: &'a State) -> Option<&'a CudaEvent> {
        let mark = state.marks.front()?;
        self.context.api().pick(Some(&mark.event), mark.twin.as_ref())
    }

    /// Rings the bells as their values are reached, until none is left. It sleeps on the oldest
    /// mark, not on the first bell's, as a wait cannot be interrupted for an earlier request.
    fn ring_bells(&self) {
        let mut state = self.state.lock();
        while let Some(&(value, _)) = state.bells.front() {
            let oldest = self.oldest(&state).cloned();
            state.wait_failed |= oldest.is_none() && !state.marks.is_empty();
            let hopeless = state.fault.is_fatal() || state.wait_failed;
            let Some(event) = oldest.filter(|_| value > state.reached && !hopeless) else {
                let (reached, due) = (state.reached, state.bells.take_due(value));
                drop(state);
                due.into_iter().for_each(|(value, bell)| bell.ring(value.max(reached)));
                state = self.state.lock();
                continue;
            };
            drop(state);
            // The query below gives any error that matters.
            _ = self.context.bind().map(|driver| {
                // SAFETY: the event is valid, and is not recorded again while we hold it.
                self.context
                    .sleepiness
                    .measure(|| unsafe { driver.event_synchronize(event.raw) }.code)
            });
            state = self.state.lock();
            self.advance(&mut state);
            state.wait_failed = self.oldest(&state).is_some_and(|next| Arc::ptr_eq(next, &event));
        }
        state.has_notifier = false;
    }

    pub fn query(&self) -> Progress<Error> {
        let mut state = self.state.lock();
        self.advance(&mut state);
        state.fault.progress(state.reached)
    }

    /// Whether a mark is known to be unfinished. One that cannot be queried does not count, as it
    /// may have gone into a graph, and then never finishes.
    pub fn is_pending(&self) -> bool {
        self.advance(&mut self.state.lock())
    }

    #[inline]
    pub fn word(&self) -> Option<&Line> {
        self.word
            .as_ref()
            .map(Word::line)
            .filter(|line| line.has_reached(self.unwritten.load(Relaxed)))
    }

    pub fn notify(self: &Arc<Self>, value: u64, bell: &Bell) -> bool {
        let mut state = self.state.lock();
        if state.reached >= value || state.fault.is_fatal() {
            drop(state);
            bell.ring(value);
            return true;
        }
        if state.wait_failed || !self.context.sleepiness.sleeps() {
            // `wait_failed` is cleared, unless a notifier still runs: that needs it until it has rung every
            // bell.
            state.wait_failed &= state.has_notifier;
            return false;
        }
        state.bells.add(value, bell);
        if !std::mem::replace(&mut state.has_notifier, true) {
            drop(state);
            let marks = self.clone();
            self.context.notifiers.spawn(move || marks.ring_bells());
        }
        true
    }
}

impl Drop for CudaMarks {
    fn drop(&mut self) {
        let State { marks, word_abandoned, .. } = std::mem::take(&mut *self.state.lock());
        if let Some((words, word)) = self.context.words.as_ref().zip(self.word.take()) {
            // A write may still be queued before a mark that has not finished.
            if marks.is_empty() && !word_abandoned {
                words.put(word);
            }
        }
        marks.into_iter().flat_map(Mark::events).for_each(|event| self.context.events.put(event));
        if self.owner.is_none() {
            // SAFETY: the stream is ours. The driver lets what is still in it finish.
            self.context.release(|driver| unsafe { driver.stream_destroy(self.stream) }.ok());
        }
    }
}
