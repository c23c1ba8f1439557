//! Finds and describes the devices.

use std::ffi::c_void;
use std::ptr;
use std::sync::OnceLock;

use cl3::command_queue::{CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, get_command_queue_info};
use cl3::device::*;
use cl3::error_codes::{CL_DEVICE_NOT_FOUND, CL_PLATFORM_NOT_FOUND_KHR};
use cl3::info_type::InfoType;
use cl3::types::cl_device_id;

use super::handle::{Call, Owned, up_to_nul};
use super::open;
use crate::common::exit::Busy;
use crate::support::fork::Process;
use crate::{DeviceInfo, DeviceKind, Error, ErrorKind, Found, Keep, Language, RawDevice, Result};

pub(super) fn property<T: From<InfoType>>(device: cl_device_id, name: u32) -> Result<T> {
    get_device_info(device, name).call("clGetDeviceInfo").map(T::from)
}

pub(super) fn string(device: cl_device_id, name: u32) -> Result<String> {
    property(device, name).map(up_to_nul)
}

pub(super) fn size(device: cl_device_id, name: u32) -> Result<usize> {
    property::<u64>(device, name).map(|bytes| bytes.min(isize::MAX as u64) as usize)
}

pub(crate) fn find() -> Result<Vec<Found>> {
    let found = |(device, info): (_, DeviceInfo)| {
        let kind = info.kind;
        Found {
            info,
            compiles: &[Language::OpenCl],
            open: Box::new(move |_| open(device, kind, None)),
        }
    };
    Ok(list()?.into_iter().map(found).collect())
}

/// # Safety
/// The device is the context's, and both are valid while `owner` lives.
pub(crate) unsafe fn adopt(
    context: *mut c_void,
    device: cl_device_id,
    owner: Keep,
) -> Result<Found> {
    let _busy = Busy::call()?;
    // A sub-device is not listed, and takes the place of the first device.
    let index = list()?.iter().position(|(listed, _)| *listed == device).unwrap_or(0);
    let info @ DeviceInfo { kind, .. } = describe(device, index)?;
    // SAFETY: by this function's terms, and the new reference gets an owner.
    unsafe { cl3::context::retain_context(context) }.call("clRetainContext")?;
    let adopted = (Owned::context(context), owner);
    Ok(Found {
        info,
        compiles: &[Language::OpenCl],
        open: Box::new(move |_| open(device, kind, Some(adopted))),
    })
}

/// # Safety
/// `queue` is valid.
pub(crate) unsafe fn device_of(queue: *mut c_void) -> Result<RawDevice> {
    let _busy = Busy::call()?;
    let handle = |name| {
        let address = get_command_queue_info(queue, name).call("clGetCommandQueueInfo");
        address.map(|address| ptr::with_exposed_provenance_mut(isize::from(address) as usize))
    };
    Ok(RawDevice::OpenCl { context: handle(CL_QUEUE_CONTEXT)?, device: handle(CL_QUEUE_DEVICE)? })
}

fn list() -> Result<Vec<(cl_device_id, DeviceInfo)>> {
    // Drivers start threads when they load, and a forked child has none of those.
    static LOADED_IN: OnceLock<Process> = OnceLock::new();
    LOADED_IN.get_or_init(Process::current).check()?;
    // Some drivers are not safe to start from two threads at once.
    static FINDING: crate::support::sync::Mutex<()> = crate::support::sync::Mutex::new(());
    let (_finding, _busy) = (FINDING.lock(), Busy::enter()?);

    let absent = |why: &str| Error::new(ErrorKind::NoDevice, why);
    if let Err(error) = cl3::load_library() {
        return Err(absent(&format!("the OpenCL library did not load ({error})")));
    }
    let platforms = match cl3::platform::get_platform_ids() {
        Err(CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        platforms => platforms.call("clGetPlatformIDs")?,
    };
    let (mut found, mut why) =
        (Vec::new(), absent("the OpenCL library loaded, but no driver is installed"));
    for platform in platforms {
        let devices = match get_device_ids(platform, CL_DEVICE_TYPE_ALL) {
            Ok(devices) if devices.is_empty() => Err(CL_DEVICE_NOT_FOUND),
            devices => devices,
        };
        // One broken driver or device must not hide the others.
        for device in
            devices.call("clGetDeviceIDs").map_err(|error| why = error).unwrap_or_default()
        {
            match describe(device, found.len()) {
                Ok(info) => found.push((device, info)),
                Err(error) => why = error,
            }
        }
    }
    if found.is_empty() { Err(why) } else { Ok(found) }
}

fn describe(device: cl_device_id, index: usize) -> Result<DeviceInfo> {
    let name = string(device, CL_DEVICE_NAME)?.trim().to_owned();
    let version = string(device, CL_DEVICE_VERSION)?;
    if version.starts_with("OpenCL 1.0") || version.starts_with("OpenCL 1.1") {
        let message = format_args!("{name} has {version}, and 1.2 or later is needed");
        return Err(Error::new(ErrorKind::NoDevice, message));
    }
    // A simulator claims to be of every type.
    let kind = match property::<u64>(device, CL_DEVICE_TYPE)? & !CL_DEVICE_TYPE_DEFAULT {
        CL_DEVICE_TYPE_GPU => DeviceKind::Gpu,
        CL_DEVICE_TYPE_CPU => DeviceKind::Cpu,
        _ => DeviceKind::Other,
    };
    let version: Vec<_> =
        version.split([' ', '(']).filter(|word| !word.is_empty()).take(3).collect();
    let extensions = string(device, CL_DEVICE_EXTENSIONS)?;
    let has = |wanted| extensions.split_whitespace().any(|extension| extension == wanted);
    let max_buffer = size(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE)?;
    Ok(DeviceInfo {
        backend: "opencl",
        index,
        name,
        driver: format!("{} {}", version.join(" ").trim(), string(device, CL_DRIVER_VERSION)?),
        architecture: None,
        kind,
        integrated: property::<u32>(device, CL_DEVICE_HOST_UNIFIED_MEMORY)
            .is_ok_and(|unified| unified != 0),
        compute_units: property::<u32>(device, CL_DEVICE_MAX_COMPUTE_UNITS)? as usize,
        max_block_threads: property(device, CL_DEVICE_MAX_WORK_GROUP_SIZE)?,
        max_shared: size(device, CL_DEVICE_LOCAL_MEM_SIZE)?,
        memory: size(device, CL_DEVICE_GLOBAL_MEM_SIZE)?,
        max_buffer,
        max_binding: max_buffer,
        slice_align: sub_buffer_align(device)?,
        float16: has("cl_khr_fp16"),
        float64: has("cl_khr_fp64"),
        int64_atomics: has("cl_khr_int64_base_atomics") && has("cl_khr_int64_extended_atomics"),
        // From OpenCL 2.1 on, a device may have them without listing an extension.
        subgroups: has("cl_khr_subgroups")
            || has("cl_intel_subgroups")
            || property::<u32>(device, CL_DEVICE_MAX_NUM_SUB_GROUPS).is_ok_and(|most| most > 0),
        subgroup_size: None,
    })
}

/// Sub-buffers start at multiples of this many bytes.
pub(super) fn sub_buffer_align(device: cl_device_id) -> Result<usize> {
    let bits = property::<u32>(device, CL_DEVICE_MEM_BASE_ADDR_ALIGN)?;
    Ok((bits as usize / 8).next_power_of_two())
}
