//! What devices there are.

use std::fmt;

/// What a device is made of. It displays as `gpu`, `cpu` or `other`.
///
/// ```
/// # use wakeline_hal::{DeviceInfo, DeviceKind};
/// fn has_gpu(devices: &[DeviceInfo]) -> bool {
///     devices.iter().any(|info| info.kind == DeviceKind::Gpu)
/// }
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
/// # use wakeline_hal::DeviceInfo;
/// fn describe(info: &DeviceInfo) -> String {
///     format!("{info} is {}, with {} MiB", info.name, info.memory >> 20)
/// }
///
/// fn narrowest_float(info: &DeviceInfo) -> &str {
///     if info.float16 { "half" } else { "float" }
/// }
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
    /// The most bytes of a buffer that one argument of a kernel may have. Pass a longer buffer in slices.
    pub max_binding: usize,
    /// A slice that a kernel is given starts a multiple of this many bytes into its buffer. It is a
    /// power of two.
    ///
    /// It is 1 where kernels take plain addresses, as on the CPU, CUDA and HIP. A slice is still
    /// aligned for its own elements there, and a kernel that reads it as a wider type, such as
    /// `float4`, needs that type's alignment.
    ///
    /// An OpenCL device may want more than [`SLICE_ALIGN`](crate::SLICE_ALIGN). It takes multiples of
    /// that too, but the kernel then works on a copy of the slice.
    pub slice_align: usize,
    /// Whether kernels can compute with 16-bit floats: `half`, or `f16` in WGSL.
    pub float16: bool,
    /// Whether kernels can compute with 64-bit floats: `double`, or `f64` in WGSL.
    pub float64: bool,
    /// Whether kernels have atomic operations on 64-bit integers in buffers.
    pub int64_atomics: bool,
    /// Whether kernels have operations across a subgroup, which is also called a warp or a SIMD-group.
    pub subgroups: bool,
    /// The threads in a subgroup. It is `None` if there are no subgroups, or if the compiler chooses a
    /// size for each kernel, as on OpenCL.
    pub subgroup_size: Option<usize>,
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.backend, self.index))
    }
}
