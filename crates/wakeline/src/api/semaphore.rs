//! Vulkan's timeline semaphores, as events.

use std::any::Any;
use std::fmt;

use wakeline_hal::keep;
use wakeline_hal::{AnyPort, extensions};

use crate::{Bell, Device, Error, Port, Progress, Result, Watch};

/// Another library's timeline semaphore. See [`Device::adopt_semaphore`].
pub struct Semaphore(AnyPort);

impl Device {
    /// Makes a `VkSemaphore` of this device awaitable, with the device's plan. Any stream can wait
    /// for its events too, in the backlog, so a late signal holds up no queue.
    ///
    /// ```no_run
    /// # async fn after_frame(device: wakeline::Device, raw: u64) -> wakeline::Result<()> {
    /// // SAFETY: the renderer never destroys its semaphore.
    /// let frames = unsafe { device.adopt_semaphore(raw, ()) }?;
    /// frames.at(7).await
    /// # }
    /// ```
    ///
    /// `owner` is dropped after the watch and its events. A value of `u64::MAX` fails the watch, as
    /// that is how some drivers release the waiters of a lost device.
    ///
    /// # Safety
    /// `semaphore` is a timeline semaphore of this device's `VkDevice`, and stays valid while
    /// `owner` lives.
    ///
    /// # Errors
    /// The device is not Vulkan's, or has failed.
    pub unsafe fn adopt_semaphore(
        &self,
        semaphore: u64,
        owner: impl Any + Send + Sync,
    ) -> Result<Watch<Semaphore>> {
        let backend = &***self.0.usable()?.backend;
        // SAFETY: by this function's terms.
        let port = unsafe { extensions::adopt_semaphore(backend, semaphore, keep(owner)) }?;
        Watch::with_plan(Semaphore(port), self.wait_plan().clone())
    }
}

impl Port for Semaphore {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.0.query()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.0.notify(value, bell)
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Semaphore").finish_non_exhaustive()
    }
}
