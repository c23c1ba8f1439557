//! A CPU stream: a list of work, which has a thread while it has some that can run.

use std::collections::VecDeque;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use wakeline_core::{Bell, Line, Port, Progress};

use super::Cores;
use super::task::{CpuTask, KeptTasks, Rerun};
use crate::common::bells::Bells;
use crate::support::now;
use crate::support::sync::{AtomicBool, Mutex, OnceLock};
use crate::support::unwind::contain;
use crate::{Error, Fence, List, Queue, Result, Stamp, Taken};

/// How long a stream's thread watches for more work before it sleeps. This is about what waking it
/// would cost, and enough for a waiter that spins to queue the next job.
const LINGER: Duration = Duration::from_micros(30);

enum CpuWork {
    Task(CpuTask),
    /// A kept list, with the value of its first task.
    Rerun(u64, Rerun),
    /// A wait for another stream to reach a value.
    Wait(Arc<Shared>, u64),
}

pub(super) struct CpuQueue(Arc<Shared>);

struct Shared {
    reached: Line,
    /// The first value that failed, and why. It is set before `reached` passes that value, and later work
    /// is skipped.
    fault: OnceLock<(u64, Error)>,
    state: Mutex<State>,
    /// A hint that `work` is not empty, for the lingering thread to watch.
    has_work: AtomicBool,
    cores: Arc<Cores>,
}

#[derive(Default)]
struct State {
    /// Each with the value that the counter has after it.
    work: VecDeque<(u64, CpuWork)>,
    last: u64,
    /// A thread drains `work`, or another stream's bell will start one.
    has_thread: bool,
    bells: Bells,
}

impl CpuQueue {
    pub fn new(cores: Arc<Cores>) -> Self {
        Self(Arc::new(Shared {
            reached: Line::new(0),
            fault: OnceLock::new(),
            state: Mutex::default(),
            has_work: AtomicBool::new(false),
            cores,
        }))
    }

    /// Queues `work`. A `value` that is not above the last leaves the counter where it is.
    fn push(&self, value: u64, work: CpuWork) {
        let mut state = self.0.state.lock();
        if matches!(work, CpuWork::Task(CpuTask::Nothing)) && state.last >= value {
            return;
        }
        state.last = state.last.max(value);
        let value = state.last;
        state.work.push_back((value, work));
        let has_thread = std::mem::replace(&mut state.has_thread, true);
        drop(state);
        if has_thread {
            self.0.has_work.store(true, Relaxed);
        } else {
            self.0.start();
        }
    }
}

impl Shared {
    fn start(self: &Arc<Self>) {
        let this = self.clone();
        self.cores.workers.spawn(move || this.drain());
    }

    fn drain(self: Arc<Self>) {
        while let Some((value, mut work)) = self.next() {
            // A wait is honoured even after a fault: those who wait for this stream rely on what it waited
            // for.
            if let CpuWork::Wait(other, awaited) = &work
                && other.reached.load() < *awaited
            {
                let (other, awaited) = (other.clone(), *awaited);
                self.state.lock().work.push_front((value, work));
                // This bell restarts the stream, so it goes ahead of those that run wakers, which may be
                // slow.
                return other.ring_at(awaited, &Bell::new(move |_| self.start()), true);
            }
            match &mut work {
                CpuWork::Task(task) => self.run(value, task),
                CpuWork::Rerun(first, rerun) => rerun.with_tasks(|tasks| {
                    (*first..).zip(tasks).for_each(|(value, task)| self.run(value, task));
                }),
                CpuWork::Wait(..) => self.advance(value),
            }
            contain(|| drop(work));
        }
    }

    fn next(&self) -> Option<(u64, CpuWork)> {
        self.has_work.store(false, Relaxed);
        if let Some(next) = self.state.lock().work.pop_front() {
            return Some(next);
        }
        let until = now() + LINGER;
        while self.cores.count > 1 && !self.has_work.load(Relaxed) && now() < until {
            std::hint::spin_loop();
        }
        let mut state = self.state.lock();
        state.has_thread = !state.work.is_empty();
        state.work.shrink_to(1024);
        state.work.pop_front()
    }

    /// Runs `task`, unless the stream has failed, and raises the counter to `value`.
    fn run(&self, value: u64, task: &CpuTask) {
        if self.fault.get().is_none()
            // SAFETY: the terms of `submit` hold until the counter passes this task.
            && let Err(error) = unsafe { task.run(&self.cores) }
        {
            _ = self.fault.set((value, error));
            self.reached.fail(NonZeroU32::MIN);
        }
        self.advance(value);
    }

    fn advance(&self, value: u64) {
        self.reached.store(value);
        let mut state = self.state.lock();
        while let Some((_, bell)) = state.bells.take_due(value) {
            drop(state);
            bell.ring(value);
            // Dropped before the lock is taken again, as the bell may hold the last reference to another
            // stream.
            drop(bell);
            state = self.state.lock();
        }
    }

    /// Rings `bell` once `value` is reached: `first` of the bells for that value, or else last.
    fn ring_at(&self, value: u64, bell: &Bell, first: bool) {
        let mut state = self.state.lock();
        if self.reached.load() >= value {
            drop(state);
            return bell.ring(value);
        }
        if first { state.bells.add_first(value, bell) } else { state.bells.add(value, bell) }
    }
}

impl Port for CpuQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        let progress = Progress::at(self.0.reached.load());
        // `reached` also flags a failure, so `fault` is read only then. That saves a spinning waiter a
        // second cache miss.
        match self.0.reached.error().and_then(|_| self.0.fault.get()) {
            Some((value, error)) => progress.failed_from(*value, error.clone()),
            None => progress,
        }
    }

    fn word(&self) -> Option<&Line> {
        Some(&self.0.reached)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.0.ring_at(value, bell, false);
        true
    }
}

impl Queue for CpuQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        if let Some(kept) = list.kept {
            let rerun = kept.native::<KeptTasks>().rerun(list.commands);
            self.push(list.last(), CpuWork::Rerun(list.first, rerun));
            return list.all_or_none(Ok(()));
        }
        let stopwatches = list.stopwatches;
        let queue = |value, command: &mut _| {
            let mut task = CpuTask::taking(command);
            if let Some(stopwatches) = stopwatches.filter(|_| command.is_work()) {
                let stamps = [Stamp::default(), Stamp::default()];
                stopwatches.add(value, stamps.clone());
                task = CpuTask::Timed(Box::new((task, stamps)));
            }
            self.push(value, CpuWork::Task(task));
            Ok(())
        };
        list.each(|| false, queue)
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        Ok(Box::new(CpuWork::Wait(self.0.clone(), value)))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.push(0, *fence.downcast().expect("a fence is of the same device"));
        Ok(())
    }
}
