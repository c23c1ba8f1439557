//! The back ends of wakeline.

mod common;
mod contract;
mod cpu;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod cuda;
pub mod extensions;
#[cfg(all(feature = "metal", any(target_os = "macos", feature = "metal-model")))]
mod metal;
#[cfg(feature = "opencl")]
mod opencl;
mod registry;
pub mod support;
#[cfg(feature = "vulkan")]
mod vulkan;

pub use contract::*;
#[cfg(all(feature = "metal-model", not(target_os = "macos")))]
#[doc(hidden)]
pub use metal::native as metal_model;
pub use registry::*;
pub use support::error::{Error, ErrorKind, Result};
