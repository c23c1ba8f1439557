//! The back ends of wakeline.

mod common;
mod contract;
mod cpu;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub mod cuda;
pub mod extensions;
#[cfg(all(feature = "metal", any(target_os = "macos", test)))]
mod metal;
#[cfg(feature = "opencl")]
mod opencl;
mod registry;
pub mod support;
#[cfg(feature = "vulkan")]
mod vulkan;

pub use common::burst;
pub use contract::*;
pub use registry::*;
pub use support::error::{Error, ErrorKind, Result};
