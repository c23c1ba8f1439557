//! Loads Vulkan, and finds out what devices there are.

use std::ffi::{CStr, FromBytesUntilNulError};
use std::sync::OnceLock;

use ash::{amd, khr, nv, vk};

use super::features::{self, Offered};
use super::handle::Call;
use crate::common::exit;
use crate::support::fork::Process;
use crate::{DeviceInfo, DeviceKind, Error, ErrorKind, Result, SLICE_ALIGN};

fn absent(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::NoDevice, why)
}

/// The system's loader. It is never unloaded.
pub(super) fn loader() -> Result<&'static ash::Entry> {
    // Drivers start threads, and a forked child has none of those.
    static LOADED_IN: OnceLock<Process> = OnceLock::new();
    LOADED_IN.get_or_init(Process::current).check()?;
    static LOADER: OnceLock<Result<ash::Entry>> = OnceLock::new();
    let load = || {
        // SAFETY: loading the system's own library is as safe as linking it.
        let loaded = unsafe { ash::Entry::load() };
        loaded.map_err(|why| absent(format_args!("the Vulkan library did not load ({why})")))
    };
    LOADER.get_or_init(load).as_ref().map_err(Error::clone)
}

/// The process's one instance. Making it loads every driver, so it is kept.
pub(super) fn shared() -> Result<&'static ash::Instance> {
    static INSTANCE: OnceLock<Result<ash::Instance>> = OnceLock::new();
    let loader = loader()?;
    INSTANCE.get_or_init(|| create(loader)).as_ref().map_err(Error::clone)
}

fn create(loader: &ash::Entry) -> Result<ash::Instance> {
    // SAFETY: the call has no terms.
    let offered = unsafe { loader.enumerate_instance_extension_properties(None) };
    let offered = offered.call("vkEnumerateInstanceExtensionProperties")?;
    let application =
        vk::ApplicationInfo::default().engine_name(c"wakeline").api_version(vk::API_VERSION_1_3);
    let mut info = vk::InstanceCreateInfo::default().application_info(&application);
    // Without it the loader hides drivers that are layered on another API, such as MoltenVK.
    let portability = [khr::portability_enumeration::NAME.as_ptr()];
    if has(&offered, khr::portability_enumeration::NAME) {
        let flags = vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        info = info.flags(flags).enabled_extension_names(&portability);
    }
    // SAFETY: all that `info` points to outlives the call.
    let created = unsafe { loader.create_instance(&info, None) };
    exit::watch();
    if created.as_ref().is_err_and(|code| *code == vk::Result::ERROR_INCOMPATIBLE_DRIVER) {
        return Err(absent("the Vulkan library loaded, but no driver is installed"));
    }
    created.call("vkCreateInstance")
}

pub(super) fn has(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

/// A physical device that has what we need.
#[derive(Clone)]
pub(super) struct Adapter {
    pub physical: vk::PhysicalDevice,
    pub info: DeviceInfo,
    pub version: u32,
    pub limits: vk::PhysicalDeviceLimits,
    pub families: Vec<vk::QueueFamilyProperties>,
    pub extensions: Vec<vk::ExtensionProperties>,
    /// Whether a wait for any of several semaphores sleeps. Where Mesa emulates timelines, as on
    /// lavapipe, it spins. Only the kernel's own timelines can be exported, which tells them apart.
    pub sleeps_on_many: bool,
}

/// The usable devices, with discrete GPUs first and software last.
pub(super) fn list(instance: &ash::Instance) -> Result<Vec<Adapter>> {
    // SAFETY: the instance is alive.
    let all = unsafe { instance.enumerate_physical_devices() };
    let mut why = absent("the Vulkan library loaded, but no driver has a device");
    // One old or broken device must not hide the others.
    let usable = |physical| describe(instance, physical).map_err(|error| why = error).ok();
    let mut found: Vec<_> =
        all.call("vkEnumeratePhysicalDevices")?.into_iter().filter_map(usable).collect();
    found.sort_by_key(|Adapter { info, .. }| (info.kind != DeviceKind::Gpu, info.integrated));
    found.iter_mut().enumerate().for_each(|(index, adapter)| adapter.info.index = index);
    if found.is_empty() { Err(why) } else { Ok(found) }
}

fn text(text: Result<&CStr, FromBytesUntilNulError>) -> String {
    text.unwrap_or_default().to_string_lossy().trim().to_owned()
}

/// `physical` is one of the instance's.
pub(super) fn describe(instance: &ash::Instance, physical: vk::PhysicalDevice) -> Result<Adapter> {
    // SAFETY: the device is the instance's, and these calls only read.
    let (basic, families, memory, extensions) = unsafe {
        (
            instance.get_physical_device_properties(physical),
            instance.get_physical_device_queue_family_properties(physical),
            instance.get_physical_device_memory_properties(physical),
            instance.enumerate_device_extension_properties(physical),
        )
    };
    let extensions = extensions.call("vkEnumerateDeviceExtensionProperties")?;
    let (name, version, limits) =
        (text(basic.device_name_as_c_str()), basic.api_version, basic.limits);
    let api =
        format!("Vulkan {}.{}", vk::api_version_major(version), vk::api_version_minor(version));
    if version < vk::API_VERSION_1_2 {
        return Err(absent(format_args!("{name} has {api}, and 1.2 or later is needed")));
    }
    if !families.iter().any(|family| family.queue_flags.contains(vk::QueueFlags::COMPUTE)) {
        return Err(absent(format_args!("{name} has no compute queue")));
    }

    let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
    let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
    let mut v13 = vk::PhysicalDeviceVulkan13Properties::default().max_buffer_size(u64::MAX);
    let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
    let mut radeon = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
    let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut v11).push_next(&mut v12);
    if version >= vk::API_VERSION_1_3 {
        all = all.push_next(&mut v13);
    }
    if has(&extensions, nv::shader_sm_builtins::NAME) {
        all = all.push_next(&mut nvidia);
    }
    if has(&extensions, amd::shader_core_properties2::NAME) {
        all = all.push_next(&mut radeon);
    }
    // SAFETY: the device knows each structure in the chain.
    unsafe { instance.get_physical_device_properties2(physical, &mut all) };

    use vk::PhysicalDeviceType as Type;
    let kind = match basic.device_type {
        Type::DISCRETE_GPU | Type::INTEGRATED_GPU | Type::VIRTUAL_GPU => DeviceKind::Gpu,
        Type::CPU => DeviceKind::Cpu,
        _ => DeviceKind::Other,
    };
    let local = |heap: &&vk::MemoryHeap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
    let heap = memory.memory_heaps_as_slice().iter().filter(local).map(|heap| heap.size).max();
    let heap = heap.unwrap_or(0).min(isize::MAX as u64);
    let driver = [v12.driver_name_as_c_str(), v12.driver_info_as_c_str()].map(text).join(" ");
    let largest = v11.max_memory_allocation_size.min(v13.max_buffer_size);
    // A buffer is made of whole words, and the one that stages it is padded.
    let max_buffer = heap.min(largest.saturating_sub(SLICE_ALIGN as u64)) as usize & !3;
    let subgroups = features::has_subgroups(&v11);
    let mut info = DeviceInfo {
        backend: "vulkan",
        index: 0,
        name,
        driver: format!("{api} {driver}"),
        architecture: None,
        kind,
        integrated: matches!(basic.device_type, Type::INTEGRATED_GPU | Type::CPU),
        compute_units: match kind {
            DeviceKind::Cpu => std::thread::available_parallelism().map_or(1, usize::from),
            _ => nvidia.shader_sm_count.max(radeon.active_compute_unit_count).max(1) as usize,
        },
        max_block_threads: limits.max_compute_work_group_invocations as usize,
        max_shared: limits.max_compute_shared_memory_size as usize,
        memory: heap as usize,
        max_buffer,
        max_binding: max_buffer.min(limits.max_storage_buffer_range as usize & !3),
        // A shader sees whole words, so a slice must not start within one.
        slice_align: limits.min_storage_buffer_offset_alignment.max(4) as usize,
        float16: false,
        float64: false,
        int64_atomics: false,
        subgroups,
        subgroup_size: subgroups.then_some(v11.subgroup_size as usize),
    };
    features::claim(&mut info, Offered::query(instance, physical, version, &extensions).features);
    let sleeps_on_many = exports_timelines(instance, physical);
    Ok(Adapter { physical, info, version, limits, families, extensions, sleeps_on_many })
}

fn exports_timelines(instance: &ash::Instance, physical: vk::PhysicalDevice) -> bool {
    use vk::ExternalSemaphoreHandleTypeFlags as Handle;
    let mut timeline =
        vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
    let asked = vk::PhysicalDeviceExternalSemaphoreInfo::default()
        .handle_type(if cfg!(windows) { Handle::OPAQUE_WIN32 } else { Handle::OPAQUE_FD })
        .push_next(&mut timeline);
    let mut told = vk::ExternalSemaphoreProperties::default();
    // SAFETY: the device is the instance's, and has Vulkan 1.2.
    unsafe {
        instance.get_physical_device_external_semaphore_properties(physical, &asked, &mut told)
    };
    told.external_semaphore_features.contains(vk::ExternalSemaphoreFeatureFlags::EXPORTABLE)
}
