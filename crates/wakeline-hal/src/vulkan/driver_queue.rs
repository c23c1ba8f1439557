//! One of the driver's queues, and how much it may be given.
//!
//! amdgpu blocks a submission once a queue has 32 unfinished ones, whichever streams they are of.
//! So on a GPU they are counted, and a stream parks a batch for which there is no room.

use std::collections::VecDeque;
use std::sync::Arc;

use ash::vk;

use super::gpu::{Gpu, pointer};
use super::handle::in_driver;
use super::timeline::Signal;
use crate::Result;
use crate::contract::queue_lock;
use crate::support::sync::Mutex;

/// The most unfinished batches on a GPU's queue. It leaves some of amdgpu's 32 for other libraries, and for
/// batches that cannot be parked.
const MOST_UNFINISHED: usize = 24;

pub(super) struct DriverQueue {
    pub queue: vk::Queue,
    lock: Arc<Mutex<()>>,
    /// The batches that may be unfinished, oldest first. A driver on the CPU has no limit.
    unfinished: Option<Mutex<VecDeque<Signal>>>,
    line: Reservation,
}

/// Held by each stream that waits for room.
#[derive(Clone, Default)]
pub(super) struct Reservation(Arc<()>);

/// What right a batch has to room.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Claim {
    /// It goes behind the streams that wait, or one busy stream could starve them.
    New,
    /// Its stream has waited.
    Waited,
    /// It is submitted even if that blocks.
    Forced,
}

impl DriverQueue {
    pub fn new(gpu: &Gpu, queue: vk::Queue) -> Arc<Self> {
        let unfinished = (!gpu.is_software()).then(Mutex::default);
        let (lock, line) = (queue_lock(pointer(queue)), Reservation::default());
        Arc::new(Self { queue, lock, unfinished, line })
    }

    pub fn ticket(&self) -> Reservation {
        self.line.clone()
    }

    /// Whether it has no room, as far as has been read.
    pub fn is_full(&self) -> bool {
        self.unfinished.as_ref().is_some_and(|list| prune(&mut list.lock()) >= MOST_UNFINISHED)
    }

    /// Calls `submit` with the queue's lock, or gives the end of a batch to wait for first.
    /// `submit` gives the end of its own.
    pub fn admit(
        &self,
        claim: Claim,
        submit: impl FnOnce() -> Result<Signal>,
    ) -> Result<Option<Signal>> {
        let _turn = self.lock.lock();
        let Some(list) = &self.unfinished else { return submit().map(|_| None) };
        let oldest = || list.lock().front().cloned();
        if self.is_full() {
            // An error is for the queries to report.
            oldest().inspect(|(timeline, _)| _ = timeline.read());
        }
        let others_wait = claim == Claim::New && Arc::strong_count(&self.line.0) > 1;
        if (self.is_full() || others_wait)
            && claim != Claim::Forced
            && let Some(oldest) = oldest()
        {
            return Ok(Some(oldest));
        }
        let end = submit()?;
        list.lock().push_back(end);
        Ok(None)
    }

    /// Waits for the queue of a lost device, and says whether nothing on it is pending any more.
    pub fn drain(&self, gpu: &Gpu) -> bool {
        let Ok(_busy) = in_driver() else { return false };
        let _turn = self.lock.lock();
        // SAFETY: the queue is locked.
        let waited = unsafe { gpu.device.queue_wait_idle(self.queue) };
        matches!(waited, Ok(()) | Err(vk::Result::ERROR_DEVICE_LOST))
    }
}

/// Forgets the batches that are known to have finished, and counts the rest.
fn prune(list: &mut VecDeque<Signal>) -> usize {
    while list.front().is_some_and(|(timeline, number)| timeline.has_seen(*number)) {
        list.pop_front();
    }
    list.len()
}
