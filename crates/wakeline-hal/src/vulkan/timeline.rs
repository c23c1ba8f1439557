//! Timeline semaphores: the one of each stream, and those of other libraries.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use ash::vk;
use wakeline_core::{Bell, Port, Progress};

use super::gpu::Gpu;
use super::handle::{Call, Owned, in_driver};
use super::waiter::{self, Asked, Then, WaitThread};
use crate::support::sync::AtomicU64;
use crate::{Error, ErrorKind, Keep, Result};

/// One value of a timeline.
pub(super) type Signal = (Arc<VkTimeline>, u64);

pub(super) struct VkTimeline {
    semaphore: Owned<vk::Semaphore>,
    /// The highest value that has been read.
    seen: AtomicU64,
    /// The highest value that it can rightly have.
    promised: AtomicU64,
    /// Nothing past this will ever be signalled.
    pub last: AtomicU64,
    /// Set if it is another library's.
    owner: Option<Keep>,
}

impl VkTimeline {
    /// One of our own, at 0.
    pub fn new(gpu: &Arc<Gpu>) -> Result<Arc<Self>> {
        let _busy = in_driver()?;
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device has timeline semaphores enabled.
        let raw = unsafe { gpu.device.create_semaphore(&info, None) }.call("vkCreateSemaphore")?;
        let semaphore = Owned::new(gpu, raw, ash::Device::destroy_semaphore);
        let [seen, promised, last] = [0, 0, u64::MAX].map(AtomicU64::new);
        Ok(Arc::new(Self { semaphore, seen, promised, last, owner: None }))
    }

    #[inline]
    pub fn raw(&self) -> vk::Semaphore {
        self.semaphore.raw()
    }

    /// Comes before the submission that will signal `value`.
    pub fn promise(&self, value: u64) {
        self.promised.store(value, Release);
    }

    /// Whether an earlier read has shown `value`.
    #[inline]
    pub fn has_seen(&self, value: u64) -> bool {
        self.seen.load(Acquire) >= value
    }

    /// What the driver says of its value, unchecked.
    #[inline]
    pub fn glance(&self) -> Result<u64> {
        // SAFETY: the semaphore is a live timeline of the device.
        unsafe { self.semaphore.gpu.device.get_semaphore_counter_value(self.raw()) }
            .call("vkGetSemaphoreCounterValue")
    }

    /// Its value, or the loss of the device.
    #[inline]
    pub fn read(&self) -> Result<u64> {
        let (_busy, gpu) = (in_driver()?, &self.semaphore.gpu);
        let value = gpu.note(self.glance())?;
        // Some drivers release the waiters of a lost device in this way.
        if value > self.promised.load(Acquire) {
            let why = format_args!("a semaphore jumped to {value}, as when the device is reset");
            let jumped = Err(Error::new(ErrorKind::DeviceLost, why));
            // Another library may have signalled that itself, which says nothing of our work.
            return if self.owner.is_some() { jumped } else { gpu.note(jumped) };
        }
        if !self.has_seen(value) {
            // A reset signals the work that it cancels. Mesa asks the kernel about resets only in
            // a wait, so one that cannot block comes before the value is believed.
            self.wait(value, 0)?;
        }
        if let Some(lost) = gpu.lost.get() {
            return Err(lost.clone());
        }
        if !self.has_seen(value) {
            self.seen.fetch_max(value, AcqRel);
        }
        Ok(value)
    }

    /// Sleeps until it has reached `value`, or `nanos` have passed.
    pub fn wait(&self, value: u64, nanos: u64) -> Result<()> {
        wait_for_any(&self.semaphore.gpu, &[self.raw()], &[value], nanos)
    }

    /// Raises it from the host. Calls come in the order of their values, and hold up the exit.
    pub fn signal(&self, value: u64) -> Result<()> {
        let (gpu, info) = (&self.semaphore.gpu, vk::SemaphoreSignalInfo::default());
        // SAFETY: the value is above the current one, and no queue signals this semaphore.
        let signalled =
            unsafe { gpu.device.signal_semaphore(&info.semaphore(self.raw()).value(value)) };
        gpu.note(signalled.call("vkSignalSemaphore"))
    }
}

impl Drop for VkTimeline {
    fn drop(&mut self) {
        self.owner.take().into_iter().for_each(waiter::release);
    }
}

/// Sleeps until one of the semaphores, which are alive, has its value, or `nanos` have passed.
pub(super) fn wait_for_any(
    gpu: &Gpu,
    semaphores: &[vk::Semaphore],
    values: &[u64],
    nanos: u64,
) -> Result<()> {
    // The exit is not held up for long by work that may never end.
    drop(in_driver()?);
    let info = vk::SemaphoreWaitInfo::default().semaphores(semaphores).values(values);
    // SAFETY: the semaphores are live timelines of the device, with a value each.
    match unsafe { gpu.device.wait_semaphores(&info.flags(vk::SemaphoreWaitFlags::ANY), nanos) } {
        Err(vk::Result::TIMEOUT) => Ok(()),
        waited => gpu.note(waited.call("vkWaitSemaphores")),
    }
}

/// Another library's semaphore, as a port.
pub(super) struct Adopted {
    timeline: Arc<VkTimeline>,
    waiter: Arc<WaitThread>,
}

impl Adopted {
    /// # Safety
    /// `raw` is a timeline semaphore of the device, and valid while `owner` lives.
    pub unsafe fn new(
        gpu: &Arc<Gpu>,
        waiter: Arc<WaitThread>,
        raw: vk::Semaphore,
        owner: Keep,
    ) -> Self {
        let semaphore = Owned::new(gpu, raw, |_, _, _| ());
        let [seen, promised, last] = [0, u64::MAX - 1, u64::MAX].map(AtomicU64::new);
        let timeline = VkTimeline { semaphore, seen, promised, last, owner: Some(owner) };
        Self { timeline: Arc::new(timeline), waiter }
    }
}

impl Port for Adopted {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.timeline.read().map(Progress::at).unwrap_or_else(|error| {
            let seen = self.timeline.seen.load(Acquire);
            Progress::at(seen).failed_from(seen.wrapping_add(1), error)
        })
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        if !self.waiter.watches(None) {
            return false;
        }
        if self.waiter.ask(&self.timeline, value, Then::Ring(bell.clone(), value)) == Asked::Over {
            bell.ring(value);
        }
        true
    }
}

impl Drop for Adopted {
    fn drop(&mut self) {
        // Drops the waiting thread's requests, as the values that they are for may never come.
        self.waiter.forget(&self.timeline);
    }
}
