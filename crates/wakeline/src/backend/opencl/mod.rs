//! OpenCL 1.2 and later, loaded at run time.
//!
//! It uses `cl3`, the thin layer under `opencl3`, whose own owners panic when a release fails.

mod command;
mod gate;
mod handle;
mod kernel;
mod memory;
mod queue;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, OnceLock, Weak};

use cl3::command_queue::{CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, get_command_queue_info};
use cl3::device::*;
use cl3::error_codes::{CL_DEVICE_NOT_FOUND, CL_PLATFORM_NOT_FOUND_KHR};
use cl3::info_type::InfoType;
use cl3::types::cl_device_id;
use gate::Gate;
use handle::{Call, Owned};

use super::cpu::Heap;
use super::{Backend, Found, Keep, Kernel, KernelInfo, Memory, Origin, Place, Queue, Region, exit};
use crate::fork::Process;
use crate::sync::Mutex;
use crate::{DeviceInfo, DeviceKind, Error, ErrorKind, RawDevice, Result, SLICE_ALIGN, Source};

/// What every object of one device needs, and keeps alive.
struct Context {
    /// Maps and unmaps pinned memory, so that this waits for no stream.
    mapper: Owned,
    context: Owned,
    device: cl_device_id,
    /// Sub-buffers start at multiples of this many bytes.
    align: usize,
    max_block: [usize; 3],
    local_memory: usize,
    max_buffer: usize,
    kind: DeviceKind,
    gate: Mutex<Weak<Gate>>,
    _owner: Option<Keep>,
}

impl Context {
    fn raw(&self) -> RawDevice {
        RawDevice::OpenCl { context: self.context.raw(), device: self.device }
    }
}

// SAFETY: OpenCL's objects may be used from any thread. Kernels, the exception, have a lock.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

struct OpenCl(Arc<Context>);

fn property<T: From<InfoType>>(device: cl_device_id, name: u32) -> Result<T> {
    get_device_info(device, name).call("clGetDeviceInfo").map(T::from)
}

fn size(device: cl_device_id, name: u32) -> Result<usize> {
    property::<u64>(device, name).map(|bytes| bytes.min(isize::MAX as u64) as usize)
}

pub(super) fn find() -> Result<Vec<Found>> {
    let found = |(device, info): (_, DeviceInfo)| {
        let kind = info.kind;
        Found { info, open: Box::new(move |_| open(device, kind, None)) }
    };
    Ok(list()?.into_iter().map(found).collect())
}

/// # Safety
/// The device is the context's, and both are valid while `owner` lives.
pub(super) unsafe fn adopt(
    context: *mut c_void,
    device: cl_device_id,
    owner: Keep,
) -> Result<Found> {
    // A sub-device is not listed, and takes the place of the first device.
    let index = list()?.iter().position(|(listed, _)| *listed == device).unwrap_or(0);
    let info @ DeviceInfo { kind, .. } = describe(device, index)?;
    // SAFETY: by this function's terms, and the new reference gets an owner.
    unsafe { cl3::context::retain_context(context) }.call("clRetainContext")?;
    let adopted = (Owned::context(context), owner);
    Ok(Found { info, open: Box::new(move |_| open(device, kind, Some(adopted))) })
}

/// # Safety
/// `queue` is valid.
pub(super) unsafe fn device_of(queue: *mut c_void) -> Result<RawDevice> {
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
    static FINDING: crate::sync::Mutex<()> = crate::sync::Mutex::new(());
    let _finding = FINDING.lock();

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
    let name = property::<String>(device, CL_DEVICE_NAME)?.trim().to_owned();
    let version = property::<String>(device, CL_DEVICE_VERSION)?;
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
    Ok(DeviceInfo {
        backend: "opencl",
        index,
        name,
        driver: format!(
            "{} {}",
            version.join(" ").trim(),
            property::<String>(device, CL_DRIVER_VERSION)?
        ),
        architecture: None,
        kind,
        integrated: property::<u32>(device, CL_DEVICE_HOST_UNIFIED_MEMORY)
            .is_ok_and(|unified| unified != 0),
        compute_units: property::<u32>(device, CL_DEVICE_MAX_COMPUTE_UNITS)? as usize,
        max_block_threads: property(device, CL_DEVICE_MAX_WORK_GROUP_SIZE)?,
        max_shared: size(device, CL_DEVICE_LOCAL_MEM_SIZE)?,
        memory: size(device, CL_DEVICE_GLOBAL_MEM_SIZE)?,
        max_buffer: size(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
    })
}

fn create_context(device: cl_device_id) -> Result<Owned> {
    let platform = property::<isize>(device, CL_DEVICE_PLATFORM)?;
    let properties = [cl3::context::CL_CONTEXT_PLATFORM, platform, 0];
    let context =
        cl3::context::create_context(&[device], properties.as_ptr(), None, ptr::null_mut());
    context.call("clCreateContext").map(Owned::context)
}

fn open(
    device: cl_device_id,
    kind: DeviceKind,
    adopted: Option<(Owned, Keep)>,
) -> Result<Arc<dyn Backend>> {
    let _busy = exit::Busy::enter()?;
    let (context, owner) = adopted.unzip();
    let context = context.map_or_else(|| create_context(device), Ok)?;
    exit::watch();
    let sides = property::<Vec<usize>>(device, CL_DEVICE_MAX_WORK_ITEM_SIZES)?;
    let align = (property::<u32>(device, CL_DEVICE_MEM_BASE_ADDR_ALIGN)? as usize / 8).max(1);
    #[cfg(test)]
    let align = align.max(tests::LEAST_ALIGN.get());
    Ok(Arc::new(OpenCl(Arc::new(Context {
        mapper: queue::create(&context, device)?,
        context,
        device,
        align,
        max_block: [0, 1, 2].map(|side| sides.get(side).copied().unwrap_or(1)),
        max_buffer: size(device, CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
        local_memory: size(device, CL_DEVICE_LOCAL_MEM_SIZE)?,
        kind,
        gate: Mutex::default(),
        _owner: owner,
    }))))
}

impl Backend for OpenCl {
    fn raw(&self) -> RawDevice {
        self.0.raw()
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        exit::watch_main_thread();
        Ok(Box::new(queue::ClQueue::new(self.0.clone(), origin)?))
    }

    fn depth(&self) -> usize {
        // OpenCL states no depth. A GPU's ring is known to block at about 1,000 commands, while a
        // driver on the CPU keeps a plain list.
        if self.0.kind == DeviceKind::Cpu { 16_384 } else { 512 }
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        // Pinned memory is padded, which would take the very largest past the device's limit.
        if place == Place::Host && bytes + SLICE_ALIGN > self.0.max_buffer {
            return Ok(Box::new(Heap::new(bytes)?));
        }
        Ok(Box::new(memory::ClMemory::new(self.0.clone(), place, bytes)?))
    }

    fn alloc_blocks(&self, place: Place) -> bool {
        place == Place::Host
    }

    fn fills(&self, _: &Region, pattern: &[u8]) -> bool {
        pattern.len().is_power_of_two() && pattern.len() <= command::MAX_PATTERN
    }

    fn build(&self, source: &Source) -> Result<Vec<(KernelInfo, Box<dyn Kernel>)>> {
        let _busy = exit::Busy::enter()?;
        let built = kernel::build(&self.0, source);
        exit::watch();
        built
    }
}
