//! The device's one waiting thread. It rings bells, and submits batches that were left open or
//! parked.
//!
//! It sleeps in one of two ways:
//! - on all the semaphores that are asked about, and one more that interrupts it;
//! - where such a wait would spin, on the oldest unfinished batch of the device's only queue. A
//!   queue signals in order, so nothing that is asked about can come sooner, and no interrupt is
//!   needed.
//!
//! While the driver has nothing for it to wait for, it sleeps on a condition variable.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use ash::vk;
use wakeline_core::Bell;

use super::gpu::Gpu;
use super::queue::Batcher;
use super::timeline::{Signal, VkTimeline, wait_for_any};
use crate::common::exit::{Busy, FirstLaunch, LaunchStage};
use crate::support::sync::{AtomicBool, Condvar, Mutex, MutexGuard, thread};
use crate::support::threads::refused;
use crate::support::unwind::contain;
use crate::{Keep, Result};

/// Once more batches than this are listed, each submission checks whether the oldest has finished, so that
/// the list stays short when nobody waits.
const LONG_LIST: usize = 64;

const THREAD: &str = "wakeline-vulkan";

/// Drops another library's object. Its destructor may panic or block, so the waiting thread leaves
/// that to another.
pub(super) fn release(owner: Keep) {
    let work = move || contain(|| drop(owner));
    if std::thread::current().name() != Some(THREAD) {
        return work();
    }
    // With no thread to be had, the closure is dropped here.
    contain(|| _ = thread::Builder::new().name("wakeline-chore".into()).spawn(work));
}

/// Dropping it ends the thread.
pub(super) struct WaitThread(Arc<Shared>);

/// What to do once a value is reached, or the device is lost.
pub(super) enum Then {
    Ring(Bell, u64),
    Resume(Weak<Batcher>),
    Unpark(Weak<Batcher>),
}

#[derive(PartialEq, Eq)]
pub(super) enum Asked {
    Noted,
    /// There is nothing to wait for, and the request was dropped.
    Over,
}

struct Shared {
    gpu: Arc<Gpu>,
    way: Way,
    state: Mutex<State>,
    asked: Condvar,
    in_driver: AtomicBool,
}

/// A sleep that ended during the exit would return through layers whose statics are gone. So the
/// exit interrupts it, or where it cannot, waits for it as for a queued launch.
impl FirstLaunch for Shared {
    fn stage(&self) -> LaunchStage {
        if !self.in_driver.load(SeqCst) {
            return LaunchStage::Started;
        }
        self.interrupt(&mut self.state.lock());
        LaunchStage::Queued
    }
}

enum Way {
    OnAny { interrupt: Arc<VkTimeline> },
    InOrder { queue: vk::Queue },
}

#[derive(Default)]
struct State {
    requests: Vec<(Signal, Then)>,
    /// For [`Way::InOrder`]: the queue's batches that may be unfinished.
    submitted: VecDeque<Signal>,
    sleep: Sleep,
    interrupts: u64,
    closed: bool,
}

#[derive(Default, PartialEq, Eq)]
enum Sleep {
    /// It will look at the requests again without being told.
    #[default]
    None,
    Idle,
    /// It has taken its list of semaphores, and has not been interrupted since.
    OnList,
}

impl WaitThread {
    /// `queue` is the device's first.
    pub fn start(gpu: &Arc<Gpu>, queue: vk::Queue) -> Result<Self> {
        let way = match gpu.adapter.sleeps_on_many {
            true => Way::OnAny { interrupt: VkTimeline::new(gpu)? },
            false => Way::InOrder { queue },
        };
        let (state, asked, in_driver) = Default::default();
        let shared = Arc::new(Shared { gpu: gpu.clone(), way, state, asked, in_driver });
        Busy::enter()?.until_started(&shared);
        let (theirs, builder) = (shared.clone(), thread::Builder::new().name(THREAD.into()));
        builder.spawn(move || theirs.work()).map_err(|error| refused("a thread", error))?;
        Ok(Self(shared))
    }

    /// Whether it can wait for the batches of `queue`, or with none, for any semaphore.
    pub fn watches(&self, queue: Option<vk::Queue>) -> bool {
        match self.0.way {
            Way::OnAny { .. } => true,
            Way::InOrder { queue: only } => queue == Some(only),
        }
    }

    /// Tells it of a batch, with the lock of `queue` still held.
    pub fn submitted(&self, queue: vk::Queue, timeline: &Arc<VkTimeline>, number: u64) {
        if matches!(self.0.way, Way::InOrder { queue: only } if only == queue) {
            let mut state = self.0.state.lock();
            if state.submitted.len() > LONG_LIST {
                _ = state.submitted[0].0.read();
            }
            state.oldest();
            state.submitted.push_back((timeline.clone(), number));
            if state.sleep == Sleep::Idle && !state.requests.is_empty() {
                self.0.rouse(state);
            }
        }
    }

    /// Has the thread do `then` at `value`, on a timeline that it [watches](Self::watches).
    pub fn ask(&self, timeline: &Arc<VkTimeline>, value: u64, then: Then) -> Asked {
        let mut state = self.0.state.lock();
        let value = value.min(timeline.last.load(Relaxed));
        // Under the lock, or the thread might go to sleep on a later batch in between.
        if timeline.read().ok().is_none_or(|reached| reached >= value) {
            return Asked::Over;
        }
        state.requests.push(((timeline.clone(), value), then));
        self.0.rouse(state);
        Asked::Noted
    }

    /// Notes that `timeline` ends at `last`, which then stands for all later values.
    pub fn cut_short(&self, timeline: &Arc<VkTimeline>, last: u64) {
        let mut state = self.0.state.lock();
        timeline.last.store(last, Relaxed);
        for ((asked, value), _) in &mut state.requests {
            if Arc::ptr_eq(asked, timeline) {
                *value = last.min(*value);
            }
        }
        self.0.rouse(state);
    }

    /// Drops the requests about `timeline`.
    pub fn forget(&self, timeline: &Arc<VkTimeline>) {
        let mut state = self.0.state.lock();
        state.requests.retain(|((asked, _), _)| !Arc::ptr_eq(asked, timeline));
        self.0.rouse(state);
    }
}

impl Drop for WaitThread {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        self.0.rouse(state);
    }
}

impl State {
    /// The oldest batch that is not known to have finished.
    fn oldest(&mut self) -> Option<&Signal> {
        while self.submitted.front().is_some_and(|(timeline, number)| timeline.has_seen(*number)) {
            self.submitted.pop_front();
        }
        self.submitted.front()
    }
}

impl Shared {
    /// Makes the thread look at the state again.
    fn rouse(&self, mut state: MutexGuard<'_, State>) {
        if state.sleep == Sleep::Idle {
            state.sleep = Sleep::None;
            drop(state);
            self.asked.notify_one();
        } else if let Some(_busy) = Busy::try_enter() {
            self.interrupt(&mut state);
        }
    }

    /// Ends a sleep in the driver, if the way of waiting allows that.
    fn interrupt(&self, state: &mut State) {
        if let (Sleep::OnList, Way::OnAny { interrupt }) = (&state.sleep, &self.way) {
            (state.sleep, state.interrupts) = (Sleep::None, state.interrupts + 1);
            // If it fails, the runtime's slow query stands in for the bell.
            _ = interrupt.signal(state.interrupts);
        }
    }

    /// Whether no request is due, and there is nothing in the driver to sleep on for one. A parked
    /// batch may never be submitted, as a failed device's streams are dropped with theirs.
    fn is_idle(&self, state: &mut State) -> bool {
        state.requests.is_empty()
            || matches!(self.way, Way::InOrder { .. })
                && state.oldest().is_none()
                && !state.requests.iter().any(|((timeline, value), _)| timeline.has_seen(*value))
    }

    fn work(&self) {
        let (mut points, mut due) = (Vec::<Signal>::new(), Vec::new());
        let (mut semaphores, mut values) = (Vec::new(), Vec::new());
        loop {
            let mut state = self.state.lock();
            while !state.closed && self.is_idle(&mut state) {
                state.sleep = Sleep::Idle;
                state = self.asked.wait(state);
            }
            if state.closed {
                return;
            }
            state.sleep = Sleep::OnList;
            let (oldest, interrupt_at) = (state.oldest().cloned(), state.interrupts + 1);
            points.extend(state.requests.iter().map(|(point, _)| point.clone()));
            drop(state);
            // The lowest value of each timeline.
            points.sort_unstable_by_key(|(timeline, value)| (timeline.raw(), *value));
            points.dedup_by_key(|(timeline, _)| timeline.raw());

            self.in_driver.store(true, SeqCst);
            let slept = match (&self.way, &oldest) {
                _ if points.iter().any(|(timeline, value)| timeline.has_seen(*value)) => Ok(()),
                (Way::OnAny { interrupt }, _) => {
                    let all = points.iter().map(|(timeline, value)| (timeline.raw(), *value));
                    semaphores.clear();
                    values.clear();
                    for (semaphore, value) in all.chain([(interrupt.raw(), interrupt_at)]) {
                        semaphores.push(semaphore);
                        values.push(value);
                    }
                    wait_for_any(&self.gpu, &semaphores, &values, u64::MAX)
                }
                (Way::InOrder { .. }, Some((timeline, number))) => timeline.wait(*number, u64::MAX),
                (Way::InOrder { .. }, None) => Ok(()),
            };
            self.in_driver.store(false, SeqCst);
            // A wait does not say which semaphore ended it. In order, only the oldest can have.
            let read = |(timeline, _): &Signal| timeline.read().map(drop);
            let failed = match &oldest {
                Some(oldest) => slept.and_then(|()| read(oldest)).is_err(),
                None => slept.and_then(|()| points.iter().try_for_each(read)).is_err(),
            };
            let mut state = self.state.lock();
            state.sleep = Sleep::None;
            let is_due =
                |((timeline, value), _): &mut (Signal, Then)| failed || timeline.has_seen(*value);
            due.extend(state.requests.extract_if(.., is_due));
            drop(state);
            for (_, then) in due.drain(..) {
                match then {
                    Then::Ring(bell, value) => bell.ring(value),
                    Then::Resume(stream) => stream.upgrade().iter().for_each(Batcher::resume),
                    Then::Unpark(stream) => stream.upgrade().iter().for_each(Batcher::unpark),
                }
            }
            points.clear();
        }
    }
}
