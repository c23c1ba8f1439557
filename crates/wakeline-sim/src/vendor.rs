//! The two vendors, their result codes, and the architectures of their devices.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

/// A `CUresult`, `hipError_t`, `nvrtcResult` or `hiprtcResult`.
pub type Code = i32;
pub type Result<T = ()> = std::result::Result<T, Code>;
/// Any of the vendors' opaque pointers.
pub type Handle = usize;

// Both vendors use these numbers.
pub const INVALID_VALUE: Code = 1;
pub const OUT_OF_MEMORY: Code = 2;
pub const DEINITIALIZED: Code = 4;
pub const INVALID_DEVICE: Code = 101;
pub const INVALID_IMAGE: Code = 200;
pub const INVALID_CONTEXT: Code = 201;
pub const NO_BINARY_FOR_GPU: Code = 209;
pub const INVALID_HANDLE: Code = 400;
pub const ILLEGAL_STATE: Code = 401;
pub const NOT_FOUND: Code = 500;
pub const NOT_READY: Code = 600;
pub const NOT_SUPPORTED: Code = 801;

/// How many devices each API has.
pub const COUNT: usize = 2;
pub const SM: [u32; COUNT] = [80, 90];
pub const GFX: [&str; COUNT] = ["gfx90a:sramecc+:xnack-", "gfx1100"];
