//! The rig's layer over a queue.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use wakeline::{Error, ErrorKind, Result};
use wakeline_core::{Bell, Line, Port, Progress};
use wakeline_hal::{Command, Fence, List, Queue, Taken};

use super::{Fault, Live, Plot, RINGING, enter, error};

pub(super) struct RiggedQueue {
    inner: Box<dyn Queue>,
    state: Mutex<State>,
    flushed: Arc<AtomicU64>,
    plot: Arc<Plot>,
    rig: Live,
}

#[derive(Default)]
struct State {
    last: u64,
    unfinished: VecDeque<u64>,
    /// The value that has failed, or will once it is reached.
    doomed: Option<u64>,
    /// Each wait, with the last value before it.
    waits: Vec<(u64, Flushed)>,
}

/// How far another queue has been flushed, and how far it has to be.
type Flushed = (Arc<AtomicU64>, u64);

impl RiggedQueue {
    pub fn new(inner: Box<dyn Queue>, rig: Live) -> Self {
        Self { inner, state: Mutex::default(), flushed: Arc::default(), plot: Plot::new(), rig }
    }
}

impl Port for RiggedQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        enter(super::QUERY);
        let mut progress = self.inner.query();
        let mut state = self.state.lock().unwrap();
        state.waits.retain(|(_, (flushed, needed))| flushed.load(SeqCst) < *needed);
        if self.rig.holds_until_flush.is_set() {
            let unblocked = state.waits.first().map_or(u64::MAX, |(before, _)| *before);
            progress.reached = progress.reached.min(self.flushed.load(SeqCst)).min(unblocked);
        }
        let reached = progress.reached;
        while state.unfinished.front().is_some_and(|value| *value <= reached) {
            state.unfinished.pop_front();
        }
        match state.doomed.filter(|value| *value <= reached) {
            doomed if self.rig.lost.is_set() => {
                let real = progress.fault.as_ref().map(|(from, _)| *from);
                let from = doomed.into_iter().chain(real).fold(reached + 1, u64::min);
                progress.failed_from(from, error(ErrorKind::DeviceLost))
            }
            Some(value) => progress.failed_from(value, error(ErrorKind::Driver)),
            None => progress,
        }
    }

    fn word(&self) -> Option<&Line> {
        self.inner.word()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        enter("a notification");
        if self.rig.cannot_notify.is_set() {
            return false;
        }
        let (bell, rig) = (bell.clone(), Arc::clone(&self.rig));
        rig.armed.fetch_add(1, SeqCst);
        let watched = Bell::new(move |value| {
            rig.armed.fetch_sub(1, SeqCst);
            rig.callbacks.fetch_add(1, SeqCst);
            let outer = RINGING.replace(true);
            bell.ring(value);
            RINGING.set(outer);
            rig.callbacks.fetch_sub(1, SeqCst);
        });
        let armed = self.inner.notify(value, &watched);
        if !armed {
            self.rig.declined.set();
        }
        armed
    }
}

impl RiggedQueue {
    /// Plays the driver's part in taking the command of `value`, which the real one has yet to get.
    fn offer(&self, value: u64) -> Result<()> {
        enter("a submission");
        let rig = &self.rig;
        let is_held = || rig.submit_waits_for_callbacks.is_set() && rig.callbacks.load(SeqCst) > 0;
        if is_held() {
            rig.submits_held.add();
        }
        while is_held() {
            std::thread::yield_now();
        }
        let planted = self.plot.next();
        if rig.refuse_next_submit.take() || planted == Some(Fault::Refuse) {
            return Err(error(ErrorKind::Driver));
        }
        if rig.fail_next_command.take() || planted == Some(Fault::Fail) {
            self.state.lock().unwrap().doomed.get_or_insert(value);
        }
        Ok(())
    }

    /// Notes work up to `value` that is about to take one place in the driver's queue.
    fn count(&self, value: u64) {
        let mut state = self.state.lock().unwrap();
        state.last = value;
        state.unfinished.push_back(value);
        self.rig.deepest.fetch_max(state.unfinished.len(), SeqCst);
    }
}

impl Queue for RiggedQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        self.rig.lists.add();
        let in_burst = list.in_burst;
        let stopwatches = list.stopwatches.filter(|_| !self.rig.has_no_clock.is_set());
        if in_burst {
            self.rig.lists_in_bursts.add();
        }
        if list.kept.is_some() {
            // A native form is taken or refused whole, and may fail at any of its commands.
            if let Err(error) = (list.first..=list.last()).try_for_each(|value| self.offer(value)) {
                return list.all_or_none(Err(error));
            }
            self.count(list.last());
            self.rig.native_replays.add();
            // SAFETY: by this function's terms.
            return unsafe { self.inner.submit(list) };
        }
        let queue = |value, command: &mut Command| {
            let is_record = matches!(command, Command::Record);
            if is_record {
                enter("a record");
                self.rig.refuse_next_record.trip()?;
                self.rig.records.add();
                self.state.lock().unwrap().last = value;
            } else {
                self.offer(value)?;
                self.count(value);
            }
            // SAFETY: by this function's terms.
            unsafe {
                self.inner.submit(List { in_burst, stopwatches, ..List::of(value, command) })
            }
            .refusal
            .map_or(Ok(()), Err)?;
            if !is_record {
                self.rig.submissions.add();
            }
            Ok(())
        };
        list.each(|| self.is_full(), queue)
    }

    fn flush(&self) -> Result<()> {
        enter("a flush");
        self.rig.refuse_next_flush.trip()?;
        self.flushed.store(self.state.lock().unwrap().last, SeqCst);
        self.inner.flush()
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        enter("a fence");
        self.rig.refuse_next_fence.trip()?;
        Ok(Box::new((self.inner.fence(value)?, (self.flushed.clone(), value))))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        enter("a wait");
        let (fence, flushed) = *fence.downcast::<(Fence, Flushed)>().expect("the rig's own fence");
        let mut state = self.state.lock().unwrap();
        let before = state.last;
        state.waits.push((before, flushed));
        drop(state);
        self.inner.wait(fence).inspect(|()| self.rig.native_waits.add())
    }

    fn is_full(&self) -> bool {
        self.inner.is_full()
    }
}
