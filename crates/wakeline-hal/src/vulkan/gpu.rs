//! A logical device: one that we create, or another library's.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::Arc;

use ash::vk::Handle;
use ash::{ext, khr, vk};

use super::clock::DeviceClock;
use super::features::{self, Offered, every};
use super::handle::Call;
use super::instance::{self, Adapter};
use super::memory::Heaps;
use crate::common::exit::Busy;
use crate::support::sync::OnceLock;
use crate::{DeviceKind, Error, ErrorKind, Keep, Result, VulkanHandles};

/// Streams share at most this many of the driver's queues. Each costs time and memory to make.
const MOST_QUEUES: u32 = 4;

/// What every object of one device needs, and keeps alive.
pub(super) struct Gpu {
    pub device: ash::Device,
    pub handles: VulkanHandles,
    pub adapter: Adapter,
    pub heaps: ManuallyDrop<Heaps>,
    /// Set by the first call that shows a loss: later calls may succeed.
    pub lost: OnceLock<Error>,
    pub clock: DeviceClock,
    /// Reads the device's clock, if the extension for that is known to be enabled.
    calibrator: Option<ext::calibrated_timestamps::Device>,
    /// Set if the device is another library's. Otherwise it is ours to destroy.
    owner: Option<Keep>,
}

/// A dispatchable handle, as the public types hold it.
pub(super) fn pointer(handle: impl Handle) -> *mut c_void {
    ptr::with_exposed_provenance_mut(handle.as_raw() as usize)
}

pub(super) fn handle<H: Handle>(pointer: *mut c_void) -> H {
    H::from_raw(pointer.expose_provenance() as u64)
}

/// The family to compute on: one with timestamps, and then one that drawing does not share.
fn best_family(adapter: &Adapter) -> u32 {
    let rank = |(_, family): &(u32, &vk::QueueFamilyProperties)| {
        let has = |flag| family.queue_flags.contains(flag);
        let timed = family.timestamp_valid_bits > 0;
        (!has(vk::QueueFlags::COMPUTE), !timed, has(vk::QueueFlags::GRAPHICS))
    };
    (0..).zip(&adapter.families).min_by_key(rank).map_or(0, |(index, _)| index)
}

/// Whether a device that offers calibrated timestamps has its own clock among them.
fn shows_clock(instance: &ash::Instance, physical: vk::PhysicalDevice) -> Result<bool> {
    let extension = ext::calibrated_timestamps::Instance::new(instance::loader()?, instance);
    // SAFETY: the device is the instance's, and offers the extension.
    let clocks = unsafe { extension.get_physical_device_calibrateable_time_domains(physical) };
    Ok(clocks.is_ok_and(|clocks| clocks.contains(&vk::TimeDomainEXT::DEVICE)))
}

impl Gpu {
    /// A device of our own, with its queues.
    pub fn create(adapter: Adapter) -> Result<(Arc<Self>, Vec<vk::Queue>)> {
        let (instance, physical) = (instance::shared()?, adapter.physical);
        let offers = |extension| instance::has(&adapter.extensions, extension);
        let Offered { features, has11, has12, words, bytes } =
            Offered::query(instance, physical, adapter.version, &adapter.extensions);
        let is13 = adapter.version >= vk::API_VERSION_1_3;
        let use10 = vk::PhysicalDeviceFeatures::default()
            .shader_int16(features.int16)
            .shader_int64(features.int64)
            .shader_float64(features.float64);
        let mut use11 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(words)
            .uniform_and_storage_buffer16_bit_access(words)
            .storage_push_constant16(every(&[has11.storage_push_constant16]))
            .variable_pointers_storage_buffer(every(&[has11.variable_pointers_storage_buffer]))
            .variable_pointers(every(&[has11.variable_pointers]));
        let mut use12 = vk::PhysicalDeviceVulkan12Features::default()
            .timeline_semaphore(true)
            .shader_int8(features.int8)
            .storage_buffer8_bit_access(bytes)
            .uniform_and_storage_buffer8_bit_access(bytes)
            .storage_push_constant8(every(&[has12.storage_push_constant8]))
            .shader_float16(features.float16)
            .shader_buffer_int64_atomics(features.int64_buffer_atomics)
            .shader_shared_int64_atomics(features.int64_atomics)
            .shader_subgroup_extended_types(true)
            .uniform_buffer_standard_layout(true)
            .scalar_block_layout(every(&[has12.scalar_block_layout]))
            .vulkan_memory_model(every(&[
                has12.vulkan_memory_model,
                has12.vulkan_memory_model_device_scope,
            ]))
            .vulkan_memory_model_device_scope(every(&[has12.vulkan_memory_model_device_scope]));
        let mut use13 = vk::PhysicalDeviceVulkan13Features::default()
            .shader_integer_dot_product(true)
            .maintenance4(true);
        let mut nulls = vk::PhysicalDeviceRobustness2FeaturesEXT::default().null_descriptor(true);

        let family = best_family(&adapter);
        // One thread cannot sleep on several queues unless it can sleep on several semaphores.
        let most = if adapter.sleeps_on_many { MOST_QUEUES } else { 1 };
        let count = adapter.families[family as usize].queue_count.min(most);
        let priorities = vec![0.5; count as usize];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(family)
            .queue_priorities(&priorities)];
        let has_clock =
            offers(ext::calibrated_timestamps::NAME) && shows_clock(instance, physical)?;
        // A device that offers it must have it enabled.
        let subset = khr::portability_subset::NAME;
        let extensions = [
            (offers(subset), subset),
            (features.null_descriptor, ext::robustness2::NAME),
            (has_clock, ext::calibrated_timestamps::NAME),
        ];
        let extensions: Vec<_> =
            extensions.iter().filter_map(|(used, name)| used.then_some(name.as_ptr())).collect();
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_extension_names(&extensions)
            .enabled_features(&use10)
            .push_next(&mut use11)
            .push_next(&mut use12);
        if is13 {
            info = info.push_next(&mut use13);
        }
        if features.null_descriptor {
            info = info.push_next(&mut nulls);
        }
        // SAFETY: it asks only for what the device offers, or its version of Vulkan requires of it.
        let device =
            unsafe { instance.create_device(physical, &info, None) }.call("vkCreateDevice")?;
        // SAFETY: the device was made with these queues.
        let queue = |index| unsafe { device.get_device_queue(family, index) };
        let queues: Vec<_> = (0..count).map(queue).collect();
        let [instance_at, physical_at, device_at, queue_at] = [
            pointer(instance.handle()),
            pointer(physical),
            pointer(device.handle()),
            pointer(queues[0]),
        ];
        let handles = VulkanHandles::new(instance_at, physical_at, device_at, family, queue_at)
            .loader(instance::loader()?.static_fn().get_instance_proc_addr as *const c_void)
            .features(features);
        let clock = has_clock.then(|| ext::calibrated_timestamps::Device::new(instance, &device));
        Ok((Self::new(instance, device, handles, adapter, clock, None)?, queues))
    }

    /// Wraps another library's device.
    ///
    /// # Safety
    /// The handles are valid while `owner` lives.
    pub unsafe fn adopt(mut handles: VulkanHandles, owner: Keep) -> Result<Arc<Self>> {
        let all = [handles.instance, handles.physical_device, handles.device, handles.queue];
        if all.contains(&ptr::null_mut()) {
            return Err(Error::invalid(format_args!("cannot adopt {handles:?}: a handle is null")));
        }
        if handles.loader.is_null() {
            handles.loader = instance::loader()?.static_fn().get_instance_proc_addr as _;
        }
        // SAFETY: by this function's terms, the loader is the instance's `vkGetInstanceProcAddr`.
        let instance = unsafe {
            let get_instance_proc_addr =
                std::mem::transmute::<*const c_void, vk::PFN_vkGetInstanceProcAddr>(handles.loader);
            ash::Instance::load(&ash::StaticFn { get_instance_proc_addr }, handle(handles.instance))
        };
        let physical = handle(handles.physical_device);
        let listed = instance::list(&instance)?.into_iter().find(|one| one.physical == physical);
        let mut adapter = listed.map_or_else(|| instance::describe(&instance, physical), Ok)?;
        // Kernels have only what the other library has enabled.
        features::claim(&mut adapter.info, handles.features);
        let family = adapter.families.get(handles.queue_family as usize);
        if !family.is_some_and(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE)) {
            let (name, family) = (&adapter.info.name, handles.queue_family);
            let why = format_args!("cannot adopt {name}: queue family {family} cannot compute");
            return Err(Error::invalid(why));
        }
        // SAFETY: by this function's terms.
        let (device, waits) = unsafe {
            let device = handle(handles.device);
            let waits = instance.get_device_proc_addr(device, c"vkWaitSemaphores".as_ptr());
            (ash::Device::load(instance.fp_v1_0(), device), waits)
        };
        if waits.is_none() {
            let why = "cannot adopt the device: its instance must ask for Vulkan 1.2 or later";
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        Self::new(&instance, device, handles, adapter, None, Some(owner))
    }

    pub fn new(
        instance: &ash::Instance,
        device: ash::Device,
        handles: VulkanHandles,
        adapter: Adapter,
        calibrator: Option<ext::calibrated_timestamps::Device>,
        owner: Option<Keep>,
    ) -> Result<Arc<Self>> {
        let heaps = ManuallyDrop::new(Heaps::new(instance, &device, adapter.physical)?);
        let bits = adapter.families[handles.queue_family as usize].timestamp_valid_bits;
        let (clock, lost) =
            (DeviceClock::new(bits, adapter.limits.timestamp_period), OnceLock::new());
        Ok(Arc::new(Self { device, handles, adapter, heaps, lost, clock, calibrator, owner }))
    }

    /// The ticks that a timestamp would have now.
    pub fn read_clock(&self) -> Option<u64> {
        let clock =
            [vk::CalibratedTimestampInfoEXT::default().time_domain(vk::TimeDomainEXT::DEVICE)];
        // SAFETY: the extension is enabled, and the device lists this clock.
        unsafe { self.calibrator.as_ref()?.get_calibrated_timestamps(&clock) }.ok()?.0.pop()
    }

    /// Whether the driver runs on the CPU, with no watchdog, no reset and no limit on its queue.
    #[inline]
    pub fn is_software(&self) -> bool {
        self.adapter.info.kind == DeviceKind::Cpu
    }

    /// The alignment of the memory for a uniform, which a kernel may read as a storage buffer instead.
    pub fn uniform_align(&self) -> usize {
        let limits = &self.adapter.limits;
        let align = limits.min_uniform_buffer_offset_alignment;
        align.max(limits.min_storage_buffer_offset_alignment).max(4) as usize
    }

    /// Passes `result` on, and remembers it if it is the loss of the device.
    #[inline]
    pub fn note<T>(&self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| {
            if error.kind() == ErrorKind::DeviceLost {
                self.lost.get_or_init(|| error.clone());
            }
        })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let Some(_busy) = Busy::try_enter() else { return };
        // SAFETY: the heaps are not used again. Every object and batch keeps this alive, so none
        // is left and the queues are idle.
        unsafe {
            ManuallyDrop::drop(&mut self.heaps);
            if self.owner.is_none() {
                self.device.destroy_device(None);
            }
        }
    }
}
