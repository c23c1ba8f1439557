//! OpenCL 1.2 and later, loaded at run time.
//!
//! It uses `cl3`, the thin layer under `opencl3`, whose own owners panic when a release fails.

mod callback;
mod calls;
mod command;
mod device;
mod gate;
mod handle;
mod kernel;
mod memory;
#[cfg(all(test, loom))]
pub(crate) mod models;
mod params;
mod probe;
mod queue;
mod stopwatch;
mod view;

use std::ptr;
use std::sync::{Arc, Weak};

use cl3::device::*;
use cl3::types::cl_device_id;
pub(super) use device::{adopt, device_of, find};
use device::{property, size, string};
use gate::Gate;
use handle::{Call, Owned};

use crate::common::exit;
use crate::common::heap::Heap;
use crate::support::sync::Mutex;
use crate::{
    Backend, Built, Code, DeviceKind, Keep, Memory, Origin, Place, Queue, RawBuffer, RawDevice,
    Region, Result, SLICE_ALIGN,
};

/// What every object of one device needs, and keeps alive.
struct Context {
    /// Maps pinned memory and gives a buffer its first use, so that these wait for no stream. Only
    /// workers use it, and one at a time: it runs in order anyway, and Oclgrind's queues have no lock.
    mapper: Mutex<Owned>,
    context: Owned,
    device: cl_device_id,
    /// Sub-buffers start at multiples of this many bytes.
    align: usize,
    /// Whether a sub-buffer may be released while its parent is in use. PoCL 7.1 crashes.
    releases_views: bool,
    /// Whether the copy of a rectangle may name a sub-buffer. PoCL 3.1 crashes.
    copies_rects_of_views: bool,
    /// Whether a command that names a buffer visits all its sub-buffers, and one that names a sub-buffer as
    /// large does not. On PoCL 7.1 that takes 45 ms for 4,000 of them.
    visits_views: bool,
    /// The option that chooses the newest OpenCL C of the device, unless the user has chosen one.
    language: &'static str,
    /// Whether its events have times. rusticl 22.3 has no timer, and gives constants.
    has_clock: bool,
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
    let version = string(device, CL_DEVICE_VERSION)?;
    let pocl = view::pocl_version(&version, &string(device, CL_DRIVER_VERSION)?);
    Ok(Arc::new(OpenCl(Arc::new(Context {
        mapper: Mutex::new(queue::create(&context, device)?),
        context,
        device,
        align: device::sub_buffer_align(device)?,
        // PoCL 3.1 and 7.1 have been tried, and those between are taken to have the faults of both.
        releases_views: pocl.is_none_or(|major| major <= 3),
        copies_rects_of_views: pocl.is_none_or(|major| major >= 7),
        visits_views: kind == DeviceKind::Cpu && pocl.is_some_and(|major| major >= 7),
        has_clock: property::<usize>(device, CL_DEVICE_PROFILING_TIMER_RESOLUTION)
            .is_ok_and(|nanos| nanos > 0),
        language: kernel::language(&version),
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
        Ok(Box::new(queue::ClQueue::new(self.0.clone(), origin)?))
    }

    fn depth(&self) -> usize {
        // OpenCL states no depth. A GPU's ring is known to block at about 1,000 commands, while a
        // driver on the CPU keeps a plain list.
        if self.0.kind == DeviceKind::Cpu { 16_384 } else { 512 }
    }

    fn notifies_anywhere(&self) -> bool {
        true
    }

    fn gains_from_bursts(&self) -> bool {
        self.0.kind == DeviceKind::Cpu
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        // Pinned memory is padded, which would take the very largest past the device's limit.
        if place == Place::Host && bytes + SLICE_ALIGN > self.0.max_buffer {
            return Ok(Box::new(Heap::new(bytes)?));
        }
        Ok(Box::new(memory::ClMemory::new(self.0.clone(), place, bytes)?))
    }

    fn alloc_blocks(&self, place: Place, _: usize) -> bool {
        place == Place::Host || self.0.kind == DeviceKind::Gpu
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        // SAFETY: by this function's terms.
        Ok((Box::new(unsafe { memory::ClMemory::imported(self.0.clone(), raw) }?), raw.offset))
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        let _busy = exit::Busy::call()?;
        view::export(region)
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        pattern.len().is_power_of_two() && pattern.len() <= command::MAX_PATTERN
    }

    fn build(&self, source: &Code) -> Result<Built> {
        let _busy = exit::Busy::enter()?;
        let built = kernel::build(&self.0, source);
        exit::watch();
        built
    }
}
