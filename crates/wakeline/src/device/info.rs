//! What devices there are.

use std::fmt;

use crate::backend;

/// What a device is made of. It displays as `gpu`, `cpu` or `other`.
///
/// ```
/// use wakeline::DeviceKind;
///
/// let has_gpu = wakeline::devices().iter().any(|info| info.kind == DeviceKind::Gpu);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A real GPU.
    Gpu,
    /// The host's processor, directly or behind a driver.
    Cpu,
    /// Anything else, such as an accelerator or a simulator.
    Other,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
            Self::Other => "other",
        })
    }
}

/// A device that is present. It displays as its selector, such as `opencl:0`.
///
/// ```
/// let info = &wakeline::devices()[0];
/// let device = wakeline::Device::open(info.to_string())?;
/// assert_eq!(device.info(), info);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The back end, as in a selector.
    pub backend: &'static str,
    /// Its place among the back end's devices.
    pub index: usize,
    /// The vendor's name for it.
    pub name: String,
    /// The driver and its version.
    pub driver: String,
    /// What kernels are compiled for, such as `sm_90` or `gfx90a`, where the driver tells.
    pub architecture: Option<String>,
    /// What it is made of.
    pub kind: DeviceKind,
    /// Whether it shares the host's memory.
    pub integrated: bool,
    /// Its cores or multiprocessors.
    pub compute_units: usize,
    /// The most threads in a block. A kernel may allow fewer.
    pub max_block_threads: usize,
    /// The most bytes of shared memory for a block.
    pub max_shared: usize,
    /// Its memory, in bytes.
    pub memory: usize,
    /// The most bytes in one buffer.
    pub max_buffer: usize,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.backend, self.index))
    }
}

/// A back end, with its devices or the reason why it has none. [`backends`] lists them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendInfo {
    /// Its name, as in a selector.
    pub name: &'static str,
    /// Its devices, or why it is absent.
    pub devices: crate::Result<Vec<DeviceInfo>>,
}

/// Every back end, present or not. This loads the drivers, and may block.
///
/// ```
/// for backend in wakeline::backends() {
///     match backend.devices {
///         Ok(devices) => println!("{}: {} present", backend.name, devices.len()),
///         Err(why) => println!("{}: {why}", backend.name),
///     }
/// }
/// ```
pub fn backends() -> Vec<BackendInfo> {
    let describe = |name| BackendInfo { name, devices: backend::list(name) };
    backend::NAMES.into_iter().rev().map(describe).collect()
}

/// Every device that is present, starting with `cpu:0`. This loads the drivers, and may block.
///
/// ```
/// assert_eq!(wakeline::devices()[0].to_string(), "cpu:0");
/// ```
pub fn devices() -> Vec<DeviceInfo> {
    backends().into_iter().flat_map(|backend| backend.devices.unwrap_or_default()).collect()
}
