//! Parts that several back ends share.

pub mod bells;
#[cfg(any(
    feature = "opencl",
    all(feature = "metal", any(target_os = "macos", feature = "metal-model"))
))]
pub mod c_types;
#[cfg_attr(
    not(all(feature = "cuda", feature = "opencl")),
    allow(dead_code, reason = "each driver needs a part of it")
)]
pub mod exit;
#[cfg_attr(
    not(any(feature = "cuda", feature = "hip", feature = "opencl", feature = "vulkan")),
    allow(dead_code, reason = "a build may have no back end but the CPU")
)]
pub mod fault;
pub mod heap;
#[cfg(any(
    feature = "vulkan",
    all(feature = "metal", any(target_os = "macos", feature = "metal-model"))
))]
pub mod wgsl;
