//! Vulkan's handles.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Arc, Weak};

use crate::support::role::Role;
use crate::support::sync::Mutex;

/// A Vulkan device with one of its queues.
///
/// To be adopted, the instance must ask for Vulkan 1.2 or later, and the device must have
/// `timelineSemaphore` enabled, and all that [`features`](Self::features) names. From then on, use
/// the queue only inside [`with_queue`](Self::with_queue).
///
/// ```
/// # use wakeline_hal::{RawDevice, VulkanHandles};
/// # fn adopt([instance, physical, device, queue]: [*mut std::ffi::c_void; 4]) {
/// let handles = VulkanHandles::new(instance, physical, device, 0, queue);
/// let for_device_adopt = RawDevice::vulkan(handles);
/// handles.with_queue(|| { /* the renderer's own vkQueueSubmit */ });
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct VulkanHandles {
    /// The instance's `vkGetInstanceProcAddr`, or null for that of the system's loader.
    pub loader: *const c_void,
    /// A `VkInstance`.
    pub instance: *mut c_void,
    /// A `VkPhysicalDevice`.
    pub physical_device: *mut c_void,
    /// A `VkDevice`.
    pub device: *mut c_void,
    /// The family of the queue, which can compute. Buffers belong to it.
    pub queue_family: u32,
    /// A `VkQueue`.
    pub queue: *mut c_void,
    /// What kernels may use.
    pub features: VulkanFeatures,
}

// SAFETY: it only carries addresses, and Vulkan's objects are bound to no thread.
unsafe impl Send for VulkanHandles {}
// SAFETY: as above.
unsafe impl Sync for VulkanHandles {}

/// The optional features that a Vulkan device has enabled. The default is none.
///
/// ```
/// # use wakeline_hal as wakeline;
/// let mut features = wakeline::VulkanFeatures::default();
/// features.float64 = true;
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct VulkanFeatures {
    /// `shaderInt8`, with 8-bit access to storage and uniform buffers.
    pub int8: bool,
    /// `shaderInt16`, with 16-bit access to storage and uniform buffers.
    pub int16: bool,
    /// `shaderInt64`.
    pub int64: bool,
    /// `shaderBufferInt64Atomics` and `shaderSharedInt64Atomics`.
    pub int64_atomics: bool,
    /// `shaderBufferInt64Atomics` alone, which [`int64_atomics`](Self::int64_atomics) implies.
    pub int64_buffer_atomics: bool,
    /// `shaderFloat16`, with 16-bit access to storage and uniform buffers.
    pub float16: bool,
    /// `shaderFloat64`.
    pub float64: bool,
    /// `shaderIntegerDotProduct`.
    pub dot_product: bool,
    /// `maintenance4`.
    pub maintenance4: bool,
    /// `nullDescriptor`, with which a kernel can tell that a buffer is empty.
    pub null_descriptor: bool,
}

impl VulkanFeatures {
    #[cfg(feature = "vulkan")]
    pub(crate) fn any_int64_atomics(self) -> bool {
        self.int64_atomics || self.int64_buffer_atomics
    }
}

impl VulkanHandles {
    /// Handles that came from the system's loader, of a device with no optional feature.
    pub fn new(
        instance: *mut c_void,
        physical_device: *mut c_void,
        device: *mut c_void,
        queue_family: u32,
        queue: *mut c_void,
    ) -> Self {
        let (loader, features) = (std::ptr::null(), VulkanFeatures::default());
        Self { loader, instance, physical_device, device, queue_family, queue, features }
    }

    /// Sets the `vkGetInstanceProcAddr` that the instance came from.
    #[must_use]
    pub const fn loader(self, loader: *const c_void) -> Self {
        Self { loader, ..self }
    }

    /// Sets the features that the device was created with.
    #[must_use]
    pub const fn features(self, features: VulkanFeatures) -> Self {
        Self { features, ..self }
    }

    /// Runs `work` with the lock that Vulkan requires around each use of the queue, such as
    /// `vkQueueSubmit` or `vkQueuePresentKHR`. Our submissions block meanwhile, so `work` must be
    /// brief, and must not wait for a stream or call this again.
    pub fn with_queue<R>(&self, work: impl FnOnce() -> R) -> R {
        let lock = queue_lock(self.queue);
        let _turn = lock.lock();
        // In this role, whatever `work` queues or drops goes to the backlog, and so cannot deadlock on the
        // lock that we hold.
        Role::Callback.during(work)
    }
}

/// The lock of a `VkQueue`, which is the same for every device that has adopted it.
pub(crate) fn queue_lock(queue: *mut c_void) -> Arc<Mutex<()>> {
    static LOCKS: Mutex<BTreeMap<usize, Weak<Mutex<()>>>> = Mutex::new(BTreeMap::new());
    let mut locks = LOCKS.lock();
    locks.get(&queue.addr()).and_then(Weak::upgrade).unwrap_or_else(|| {
        let lock = Arc::default();
        locks.retain(|_, lock| lock.strong_count() > 0);
        locks.insert(queue.addr(), Arc::downgrade(&lock));
        lock
    })
}
