//! Lists the devices and describes them.

use std::ffi::c_int;
use std::sync::Arc;

use super::context::{Context, Tenure};
use super::image::text;
use super::sys::{self, Api, Constant, Driver, Scope, fetch};
use crate::common::exit;
use crate::support::threads;
use crate::{
    Backend, DeviceInfo, DeviceKind, Error, ErrorKind, Found, Keep, Language, Opening, Result,
};

/// What the back end needs to know of a device, beyond what users are told.
#[derive(Clone)]
pub(super) struct Hardware {
    pub device: c_int,
    pub info: DeviceInfo,
    /// CUDA's compute capability, as in 90 for 9.0.
    pub capability: c_int,
    pub max_block: [usize; 3],
    pub max_blocks: [usize; 3],
    pub has_pools: bool,
    pub has_stream_writes: bool,
}

fn compiles(api: Api) -> &'static [Language] {
    match api {
        Api::Cuda => &[Language::Cuda],
        Api::Hip => &[Language::Hip],
    }
}

pub(crate) fn find(api: Api) -> Result<Vec<Found>> {
    let driver = Driver::get(api)?;
    let found = |hardware: Hardware| Found {
        compiles: compiles(api),
        info: hardware.info.clone(),
        open: Box::new(move |Opening { own_context, .. }| {
            open(driver, hardware, own_context.map_or(Tenure::Primary, Tenure::Own))
        }),
    };
    Ok(list(driver)?.into_iter().map(found).collect())
}

/// # Safety
/// The context is valid while `owner` lives.
pub(crate) unsafe fn adopt(scope: Scope, owner: Keep) -> Result<Found> {
    let driver = Driver::get(scope.api())?;
    if scope == Scope::Cuda(sys::Context::default()) {
        return Err(Error::invalid("cannot adopt a null context"));
    }
    // SAFETY: by this function's terms.
    let bound = unsafe { driver.bind(scope) }?;
    // SAFETY: the call only writes the device.
    let device = fetch(|device| unsafe { bound.current_device(device) })?;
    let hardware = list(driver)?.into_iter().find(|hardware| hardware.device == device);
    let hardware =
        hardware.ok_or_else(|| Error::new(ErrorKind::NoDevice, "its device is not listed"))?;
    Ok(Found {
        compiles: compiles(scope.api()),
        info: hardware.info.clone(),
        open: Box::new(move |_| open(driver, hardware, Tenure::Adopted(scope, owner))),
    })
}

/// Opens the device on a thread of its own, since making a context also makes it current.
fn open(driver: &'static Driver, hardware: Hardware, tenure: Tenure) -> Result<Arc<dyn Backend>> {
    let thread = std::thread::Builder::new().name("wakeline-open".into());
    let opening = thread.spawn(move || Context::open(driver, hardware, tenure));
    let opened = opening.map_err(|error| threads::refused("a thread", error))?.join();
    Ok(Arc::new(super::Cuda(Arc::new(
        opened.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
    ))))
}

fn list(driver: &Driver) -> Result<Vec<Hardware>> {
    let _busy = exit::Busy::call()?;
    // SAFETY: the call only writes the count.
    let count = fetch(|count| unsafe { driver.device_count(count) });
    match count {
        Ok(count @ 1..) => (0..count).map(|index| describe(driver, index)).collect(),
        Err(error) if !driver.is(&error, sys::NO_DEVICE) => Err(error),
        _ => Err(Error::new(ErrorKind::NoDevice, "the driver loaded, but found no GPU")),
    }
}

fn describe(driver: &Driver, index: c_int) -> Result<Hardware> {
    let (api, (major, minor), mut name) = (driver.api, driver.version, [0u8; 256]);
    // SAFETY: these only write to the places given, of which `name` has more room than is stated.
    let (device, memory) = unsafe {
        let device = fetch(|device| driver.device_get(device, index))?;
        driver.device_name(name.as_mut_ptr().cast(), 255, device).ok()?;
        (device, fetch(|bytes| driver.device_memory(bytes, device))?)
    };
    let attribute = |name: Constant| {
        // SAFETY: the call only writes the value.
        fetch(|value| unsafe { driver.device_attribute(value, name.of(api), device) })
    };
    // HIP gives -1 for a limit of 2³² − 1.
    let size = |name| attribute(name).map(|size| size.cast_unsigned() as usize);
    let has = |name| attribute(name).is_ok_and(|has| has != 0);
    let (capability, architecture) = match api {
        Api::Cuda => {
            let capability =
                attribute(sys::CAPABILITY_MAJOR)? * 10 + attribute(sys::CAPABILITY_MINOR)?;
            (capability, Some(format!("sm_{capability}")))
        }
        Api::Hip => (0, hip_architecture(driver, device)),
    };
    let info = DeviceInfo {
        backend: api.name(),
        index: index as usize,
        name: text(&name),
        driver: format!("{} {major}.{minor}", api.pick("CUDA", "HIP")),
        architecture,
        kind: DeviceKind::Gpu,
        integrated: has(sys::INTEGRATED),
        compute_units: size(sys::MULTIPROCESSORS)?,
        max_block_threads: size(sys::MAX_THREADS)?,
        max_shared: size(sys::MAX_SHARED)?,
        memory,
        max_buffer: memory,
        max_binding: memory,
        slice_align: 1,
        float16: api == Api::Hip || capability >= 53,
        // Every GPU that CUDA 12 or ROCm 5 runs on has these.
        float64: true,
        int64_atomics: true,
        subgroups: true,
        subgroup_size: Some(size(sys::WARP_SIZE)?),
    };
    Ok(Hardware {
        device,
        info,
        capability,
        max_block: [size(sys::MAX_BLOCK_X)?, size(sys::MAX_BLOCK_Y)?, size(sys::MAX_BLOCK_Z)?],
        max_blocks: [size(sys::MAX_GRID_X)?, size(sys::MAX_GRID_Y)?, size(sys::MAX_GRID_Z)?],
        // ROCm 5 calls its pools unfinished.
        has_pools: has(sys::HAS_POOLS)
            && (api == Api::Cuda || major >= 6)
            && driver.functions.pool_alloc.is_some()
            && driver.functions.pool_free.is_some(),
        has_stream_writes: api == Api::Hip || has(sys::HAS_STREAM_WRITES),
    })
}

/// Such as `gfx90a:sramecc+:xnack-`. No attribute gives it in every version.
fn hip_architecture(driver: &Driver, device: c_int) -> Option<String> {
    let mut properties = sys::HipProperties([0; _]);
    // SAFETY: there is room for the properties of any version.
    let (status, offset) = unsafe {
        match driver.version.0 {
            5 => (driver.hip_5_properties(&mut properties, device), sys::ARCHITECTURE_OFFSETS.0),
            _ => (driver.hip_properties(&mut properties, device), sys::ARCHITECTURE_OFFSETS.1),
        }
    };
    status.ok().ok().map(|()| text(&properties.0[offset..])).filter(|name| name.starts_with("gfx"))
}
