//! Owned Vulkan objects, and the driver's codes as errors.

use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk;

use super::gpu::Gpu;
use crate::common::exit::Busy;
use crate::{Error, ErrorKind, Result};

/// Names the call that an `ash` result came from.
pub(super) trait Call<T> {
    fn call(self, name: &'static str) -> Result<T>;
}

impl<T> Call<T> for VkResult<T> {
    #[inline]
    fn call(self, name: &'static str) -> Result<T> {
        self.map_err(|code| {
            let kind = match code {
                vk::Result::ERROR_OUT_OF_HOST_MEMORY
                | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
                | vk::Result::ERROR_MEMORY_MAP_FAILED
                | vk::Result::ERROR_TOO_MANY_OBJECTS => ErrorKind::OutOfMemory,
                vk::Result::ERROR_DEVICE_LOST => ErrorKind::DeviceLost,
                _ => ErrorKind::Driver,
            };
            Error::vendor(kind, name, code.as_raw().into(), &format!("VK_{code:?}"))
        })
    }
}

/// Holds up the process's exit, which destroys the statics of the driver and of its layers.
#[inline]
pub(super) fn in_driver() -> Result<Busy> {
    Busy::enter()
}

type Destroy<T> = unsafe fn(&ash::Device, T, Option<&vk::AllocationCallbacks<'_>>);

/// An object of a device, destroyed on drop. Its holder sees to it that no work uses it by then.
pub(super) struct Owned<T: Copy> {
    raw: T,
    destroy: Destroy<T>,
    pub gpu: Arc<Gpu>,
}

impl<T: Copy> Owned<T> {
    /// Takes over what a creating call has just given.
    pub fn new(gpu: &Arc<Gpu>, raw: T, destroy: Destroy<T>) -> Self {
        Self { raw, destroy, gpu: gpu.clone() }
    }

    #[inline]
    pub fn raw(&self) -> T {
        self.raw
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        let Some(_busy) = Busy::try_enter() else { return };
        // SAFETY: the object is ours and of this device, and no work uses it.
        unsafe { (self.destroy)(&self.gpu.device, self.raw, None) }
    }
}
