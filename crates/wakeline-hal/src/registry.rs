//! The back ends of this build, and the way to each one's devices.

use crate::{DeviceInfo, Error, ErrorKind, Found, Keep, RawDevice, RawStream, Result};

/// The names of the back ends, in the order in which `auto` prefers their GPUs.
pub const NAMES: [&str; 6] = ["cuda", "hip", "metal", "vulkan", "opencl", "cpu"];

/// The devices of one back end: at least one, or the reason why there is none.
pub fn find(name: &str) -> Result<Vec<Found>> {
    match name {
        "cpu" => Ok(vec![crate::cpu::find()]),
        #[cfg(feature = "cuda")]
        "cuda" => crate::cuda::find(crate::cuda::sys::Api::Cuda),
        #[cfg(feature = "hip")]
        "hip" => crate::cuda::find(crate::cuda::sys::Api::Hip),
        #[cfg(feature = "opencl")]
        "opencl" => crate::opencl::find(),
        #[cfg(all(feature = "metal", target_os = "macos"))]
        "metal" => crate::metal::find(),
        #[cfg(not(target_os = "macos"))]
        "metal" => Err(Error::new(ErrorKind::NoDevice, "only macOS has it")),
        #[cfg(feature = "vulkan")]
        "vulkan" => crate::vulkan::find(),
        _ => Err(Error::new(ErrorKind::NoDevice, "not part of this build of wakeline")),
    }
}

/// Describes the devices of one back end, and loads no other back end's driver.
pub fn list(name: &str) -> Result<Vec<DeviceInfo>> {
    Ok(find(name)?.into_iter().map(|found| found.info).collect())
}

/// Wraps the owner of another library's handles, so that it is not dropped while the process exits.
pub fn keep(owner: impl std::any::Any + Send + Sync) -> Keep {
    std::sync::Arc::new(crate::common::exit::Guarded(Some(owner)))
}

/// The device behind another library's handles.
///
/// # Safety
/// The handles are valid while `owner` lives.
pub unsafe fn adopt(raw: RawDevice, owner: Keep) -> Result<Found> {
    #[cfg(any(feature = "cuda", feature = "hip"))]
    if let Some(scope) = crate::cuda::sys::Scope::of(raw) {
        // SAFETY: by this function's terms.
        return unsafe { crate::cuda::adopt(scope, owner) };
    }
    match (raw, owner) {
        #[cfg(feature = "opencl")]
        // SAFETY: by this function's terms.
        (RawDevice::OpenCl { context, device }, owner) => unsafe {
            crate::opencl::adopt(context, device, owner)
        },
        #[cfg(all(feature = "metal", target_os = "macos"))]
        // SAFETY: by this function's terms.
        (RawDevice::Metal { device }, owner) => unsafe { crate::metal::adopt(device, owner) },
        #[cfg(feature = "vulkan")]
        // SAFETY: by this function's terms.
        (RawDevice::Vulkan { handles }, owner) => unsafe { crate::vulkan::adopt(handles, owner) },
        _ => Err(cannot_adopt(raw)),
    }
}

/// The handles of the device that another library's stream is on.
///
/// # Safety
/// The stream's handles are valid.
pub unsafe fn device_of(raw: RawStream) -> Result<RawDevice> {
    match raw {
        RawStream::Cuda { context, .. } => Ok(RawDevice::cuda(context)),
        RawStream::Hip { device, .. } => Ok(RawDevice::hip(device)),
        #[cfg(feature = "opencl")]
        // SAFETY: by this function's terms.
        RawStream::OpenCl { queue } => unsafe { crate::opencl::device_of(queue) },
        #[cfg(all(feature = "metal", target_os = "macos"))]
        // SAFETY: by this function's terms.
        RawStream::Metal { queue, .. } => unsafe { crate::metal::device_of(queue) },
        RawStream::Vulkan { handles, .. } => Ok(RawDevice::vulkan(handles)),
        _ => Err(cannot_adopt(raw)),
    }
}

fn cannot_adopt(raw: impl std::fmt::Debug) -> Error {
    let why = "its back end has no handles, or is not part of this build";
    Error::new(ErrorKind::Unsupported, format_args!("cannot adopt {raw:?}: {why}"))
}
