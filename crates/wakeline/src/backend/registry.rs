//! The back ends of this build, and the way to each one's devices.

use std::sync::Arc;

use super::{Backend, Keep};
use crate::{DeviceInfo, Error, ErrorKind, RawDevice, RawStream, Result};

/// A device that is present, and the way to open it.
pub(crate) struct Found {
    pub info: DeviceInfo,
    pub open: Open,
}

pub(crate) type Open = Box<dyn FnOnce(Opening) -> Result<Arc<dyn Backend>>>;

/// The builder's settings that concern a back end.
#[derive(Clone, Copy, Default)]
pub(crate) struct Opening {
    pub own_context: Option<u32>,
}

/// The names of the back ends, in the order in which `auto` prefers their GPUs.
pub const NAMES: [&str; 6] = ["cuda", "hip", "metal", "vulkan", "opencl", "cpu"];

/// The devices of one back end: at least one, or the reason why there is none.
pub(crate) fn find(name: &str) -> Result<Vec<Found>> {
    match name {
        "cpu" => Ok(vec![super::cpu::find()]),
        #[cfg(feature = "cuda")]
        "cuda" => super::cuda::find(super::cuda::sys::Api::Cuda),
        #[cfg(feature = "hip")]
        "hip" => super::cuda::find(super::cuda::sys::Api::Hip),
        #[cfg(feature = "opencl")]
        "opencl" => super::opencl::find(),
        #[cfg(all(feature = "metal", target_os = "macos"))]
        "metal" => super::metal::find(),
        #[cfg(not(target_os = "macos"))]
        "metal" => Err(Error::new(ErrorKind::NoDevice, "only macOS has it")),
        #[cfg(feature = "vulkan")]
        "vulkan" => super::vulkan::find(),
        _ => Err(Error::new(ErrorKind::NoDevice, "not part of this build of wakeline")),
    }
}

/// Describes the devices of one back end, and loads no other back end's driver.
pub fn list(name: &str) -> Result<Vec<DeviceInfo>> {
    Ok(find(name)?.into_iter().map(|found| found.info).collect())
}

/// The device behind another library's handles.
///
/// # Safety
/// The handles are valid while `owner` lives.
pub(crate) unsafe fn adopt(raw: RawDevice, owner: Keep) -> Result<Found> {
    #[cfg(any(feature = "cuda", feature = "hip"))]
    if let Some(scope) = super::cuda::sys::Scope::of(raw) {
        // SAFETY: by this function's terms.
        return unsafe { super::cuda::adopt(scope, owner) };
    }
    match (raw, owner) {
        #[cfg(feature = "opencl")]
        // SAFETY: by this function's terms.
        (RawDevice::OpenCl { context, device }, owner) => unsafe {
            super::opencl::adopt(context, device, owner)
        },
        #[cfg(all(feature = "metal", target_os = "macos"))]
        // SAFETY: by this function's terms.
        (RawDevice::Metal { device }, owner) => unsafe { super::metal::adopt(device, owner) },
        #[cfg(feature = "vulkan")]
        // SAFETY: by this function's terms.
        (RawDevice::Vulkan { handles }, owner) => unsafe { super::vulkan::adopt(handles, owner) },
        _ => Err(cannot_adopt(raw)),
    }
}

/// The handles of the device that another library's stream is on.
///
/// # Safety
/// The stream's handles are valid.
pub(crate) unsafe fn device_of(raw: RawStream) -> Result<RawDevice> {
    match raw {
        RawStream::Cuda { context, .. } => Ok(RawDevice::cuda(context)),
        RawStream::Hip { device, .. } => Ok(RawDevice::hip(device)),
        #[cfg(feature = "opencl")]
        // SAFETY: by this function's terms.
        RawStream::OpenCl { queue } => unsafe { super::opencl::device_of(queue) },
        #[cfg(all(feature = "metal", target_os = "macos"))]
        // SAFETY: by this function's terms.
        RawStream::Metal { queue, .. } => unsafe { super::metal::device_of(queue) },
        RawStream::Vulkan { handles, .. } => Ok(RawDevice::vulkan(handles)),
        _ => Err(cannot_adopt(raw)),
    }
}

pub(crate) fn cannot_adopt(raw: impl std::fmt::Debug) -> Error {
    let why = "its back end has no handles, or is not part of this build";
    Error::new(ErrorKind::Unsupported, format_args!("cannot adopt {raw:?}: {why}"))
}
