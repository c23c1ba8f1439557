//! The part of the CUDA driver API and of HIP that we use, under one set of names.
//!
//! The two agree in most signatures and differ in most numbers. Every signature, constant and
//! layout here is declared through a macro, which also lists it for the check in `headers.rs`.
#![allow(missing_docs, reason = "each item is its vendor's, whose name stands beside it")]
#![allow(clippy::missing_safety_doc, reason = "each function has its vendor's terms")]
#![allow(clippy::too_many_arguments, reason = "the signatures are the vendors'")]

#[macro_use]
mod table;
mod bind;
mod compiler;
mod driver;
#[cfg(all(test, target_os = "linux"))]
mod headers;
mod toolkit;

use std::ffi::{c_int, c_uint, c_void};

pub use bind::{Bound, Scope};
pub(super) use compiler::Compiler;
pub use compiler::find_compiler;
pub use driver::{Driver, batches_launches};
pub use table::{Status, fetch};

/// Whose names and numbers to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

impl Api {
    #[inline]
    pub fn pick<T>(self, cuda: T, hip: T) -> T {
        if self == Self::Cuda { cuda } else { hip }
    }

    /// The back end's name in a selector.
    pub fn name(self) -> &'static str {
        self.pick("cuda", "hip")
    }
}

handles! {
    Context = "CUcontext" | "";
    Stream = "CUstream" | "hipStream_t";
    Event = "CUevent" | "hipEvent_t";
    Module = "CUmodule" | "hipModule_t";
    Function = "CUfunction" | "hipFunction_t";
    Pool = "CUmemoryPool" | "hipMemPool_t";
    Graph = "CUgraph" | "";
    Node = "CUgraphNode" | "";
    Executable = "CUgraphExec" | "";
    Program = "nvrtcProgram" | "hiprtcProgram";
    Address = "CUdeviceptr" | "hipDeviceptr_t";
}

impl Address {
    #[must_use]
    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_byte_add(bytes))
    }
}

pub type HostFunction = extern "C" fn(*mut c_void);
pub type StreamCallback = extern "C" fn(Stream, c_int, *mut c_void);
pub type SharedSize = Option<extern "C" fn(c_int) -> usize>;

/// A number that each API has its own value for. One that an API lacks is -1 there.
#[derive(Clone, Copy)]
pub struct Constant(c_int, c_int);

impl Constant {
    #[inline]
    pub fn of(self, api: Api) -> c_int {
        api.pick(self.0, self.1)
    }

    pub fn flag(self, api: Api) -> c_uint {
        self.of(api).cast_unsigned()
    }
}

constants! {
    OUT_OF_MEMORY = "CUDA_ERROR_OUT_OF_MEMORY" 2 | "hipErrorOutOfMemory" 2;
    SHUTTING_DOWN = "CUDA_ERROR_DEINITIALIZED" 4 | "hipErrorDeinitialized" 4;
    STUB = "CUDA_ERROR_STUB_LIBRARY" 34 | "" -1;
    UNAVAILABLE = "CUDA_ERROR_DEVICE_UNAVAILABLE" 46 | "" -1;
    NO_DEVICE = "CUDA_ERROR_NO_DEVICE" 100 | "hipErrorNoDevice" 100;
    INVALID_DEVICE = "CUDA_ERROR_INVALID_DEVICE" 101 | "hipErrorInvalidDevice" 101;
    NOT_FOUND = "CUDA_ERROR_NOT_FOUND" 500 | "hipErrorNotFound" 500;
    NOT_READY = "CUDA_ERROR_NOT_READY" 600 | "hipErrorNotReady" 600;
    NOT_SUPPORTED = "CUDA_ERROR_NOT_SUPPORTED" 801 | "hipErrorNotSupported" 801;
    DRIVER_MISMATCH = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" 803 | "" -1;
    COMPAT_MISMATCH = "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE" 804 | "" -1;
    FIRST_CAPTURE_ERROR = "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED" 900 | "hipErrorStreamCaptureUnsupported" 900;
    LAST_CAPTURE_ERROR = "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD" 908 | "hipErrorStreamCaptureWrongThread" 908;
    INVALID_VALUE = "CUDA_ERROR_INVALID_VALUE" 1 | "hipErrorInvalidValue" 1;

    ECC = "CUDA_ERROR_ECC_UNCORRECTABLE" 214 | "hipErrorECCNotCorrectable" 214;
    CONTAINED = "CUDA_ERROR_CONTAINED" 226 | "" -1;
    ILLEGAL_ADDRESS = "CUDA_ERROR_ILLEGAL_ADDRESS" 700 | "hipErrorIllegalAddress" 700;
    TIMEOUT = "CUDA_ERROR_LAUNCH_TIMEOUT" 702 | "hipErrorLaunchTimeOut" 702;
    DESTROYED = "CUDA_ERROR_CONTEXT_IS_DESTROYED" 709 | "hipErrorContextIsDestroyed" 709;
    ASSERT = "CUDA_ERROR_ASSERT" 710 | "hipErrorAssert" 710;
    STACK = "CUDA_ERROR_HARDWARE_STACK_ERROR" 714 | "" -1;
    ILLEGAL_INSTRUCTION = "CUDA_ERROR_ILLEGAL_INSTRUCTION" 715 | "" -1;
    MISALIGNED = "CUDA_ERROR_MISALIGNED_ADDRESS" 716 | "" -1;
    ADDRESS_SPACE = "CUDA_ERROR_INVALID_ADDRESS_SPACE" 717 | "" -1;
    INVALID_PC = "CUDA_ERROR_INVALID_PC" 718 | "" -1;
    LAUNCH_FAILED = "CUDA_ERROR_LAUNCH_FAILED" 719 | "hipErrorLaunchFailure" 719;
    TENSOR_LEAK = "CUDA_ERROR_TENSOR_MEMORY_LEAK" 721 | "" -1;
    MPS_ENDED = "CUDA_ERROR_MPS_CLIENT_TERMINATED" 810 | "" -1;
    EXTERNAL_DEVICE = "CUDA_ERROR_EXTERNAL_DEVICE" 911 | "" -1;

    MAX_THREADS = "CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK" 1 | "hipDeviceAttributeMaxThreadsPerBlock" 56;
    MAX_BLOCK_X = "CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X" 2 | "hipDeviceAttributeMaxBlockDimX" 26;
    MAX_BLOCK_Y = "CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y" 3 | "hipDeviceAttributeMaxBlockDimY" 27;
    MAX_BLOCK_Z = "CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z" 4 | "hipDeviceAttributeMaxBlockDimZ" 28;
    MAX_GRID_X = "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X" 5 | "hipDeviceAttributeMaxGridDimX" 29;
    MAX_GRID_Y = "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y" 6 | "hipDeviceAttributeMaxGridDimY" 30;
    MAX_GRID_Z = "CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z" 7 | "hipDeviceAttributeMaxGridDimZ" 31;
    WARP_SIZE = "CU_DEVICE_ATTRIBUTE_WARP_SIZE" 10 | "hipDeviceAttributeWarpSize" 87;
    MULTIPROCESSORS = "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT" 16 | "hipDeviceAttributeMultiprocessorCount" 63;
    INTEGRATED = "CU_DEVICE_ATTRIBUTE_INTEGRATED" 18 | "hipDeviceAttributeIntegrated" 16;
    CAPABILITY_MAJOR = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR" 75 | "" -1;
    CAPABILITY_MINOR = "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR" 76 | "" -1;
    MAX_SHARED = "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN" 97 | "hipDeviceAttributeMaxSharedMemoryPerBlock" 74;
    HAS_POOLS = "CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED" 115 | "hipDeviceAttributeMemoryPoolsSupported" 88;
    HAS_STREAM_WRITES = "CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS" 122 | "" -1;

    KERNEL_MAX_THREADS = "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK" 0 | "HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK" 0;
    KERNEL_SHARED = "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES" 1 | "HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES" 1;
    KERNEL_MAX_DYNAMIC_SHARED = "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES" 8 | "" -1;
    JIT_LOG = "CU_JIT_ERROR_LOG_BUFFER" 5 | "" -1;
    JIT_LOG_SIZE = "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES" 6 | "" -1;

    NON_BLOCKING = "CU_STREAM_NON_BLOCKING" 1 | "hipStreamNonBlocking" 1;
    PER_THREAD_STREAM = "CU_STREAM_PER_THREAD" 2 | "hipStreamPerThread" 2;
    CAPTURE_RELAXED = "CU_STREAM_CAPTURE_MODE_RELAXED" 2 | "hipStreamCaptureModeRelaxed" 2;
    NOT_CAPTURING = "CU_STREAM_CAPTURE_STATUS_NONE" 0 | "hipStreamCaptureStatusNone" 0;
    EVENT_BLOCKING = "CU_EVENT_BLOCKING_SYNC" 1 | "hipEventBlockingSync" 1;
    EVENT_UNTIMED = "CU_EVENT_DISABLE_TIMING" 2 | "hipEventDisableTiming" 2;

    HOST_PORTABLE = "CU_MEMHOSTALLOC_PORTABLE" 1 | "hipHostMallocPortable" 1;
    HOST_MAPPED = "CU_MEMHOSTALLOC_DEVICEMAP" 2 | "hipHostMallocMapped | hipHostMallocCoherent" 0x4000_0002;
    POOL_PINNED = "CU_MEM_ALLOCATION_TYPE_PINNED" 1 | "hipMemAllocationTypePinned" 1;
    POOL_ON_DEVICE = "CU_MEM_LOCATION_TYPE_DEVICE" 1 | "hipMemLocationTypeDevice" 1;
    POOL_THRESHOLD = "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD" 4 | "hipMemPoolAttrReleaseThreshold" 4;
    DEVICE_MEMORY = "CU_MEMORYTYPE_DEVICE" 2 | "" -1;
    DEVICE_TO_DEVICE = "" -1 | "hipMemcpyDeviceToDevice" 3;
}

/// The errors after which a context takes no more work.
const FATAL: [Constant; 16] = [
    SHUTTING_DOWN,
    ECC,
    CONTAINED,
    ILLEGAL_ADDRESS,
    TIMEOUT,
    DESTROYED,
    ASSERT,
    STACK,
    ILLEGAL_INSTRUCTION,
    MISALIGNED,
    ADDRESS_SPACE,
    INVALID_PC,
    LAUNCH_FAILED,
    TENSOR_LEAK,
    MPS_ENDED,
    EXTERNAL_DEVICE,
];

layouts! {
    PoolProps = "CUmemPoolProps" | "hipMemPoolProps" {
        kind: c_int = "allocType",
        handle_types: c_int = "handleTypes",
        location_kind: c_int = "location.type",
        location: c_int = "location.id",
        security: usize = "win32SecurityAttributes",
        // Later versions give some of this names, and all take zeros.
        reserved: [u64; 8] = "",
    }

    Copy3d = "CUDA_MEMCPY3D" | "" {
        from_origin: [usize; 4] = "",
        from_kind: c_int = "srcMemoryType",
        from_host: usize = "srcHost",
        from: Address = "srcDevice",
        from_array: [usize; 2] = "",
        from_pitch: usize = "srcPitch",
        from_height: usize = "srcHeight",
        to_origin: [usize; 4] = "",
        to_kind: c_int = "dstMemoryType",
        to_host: usize = "dstHost",
        to: Address = "dstDevice",
        to_array: [usize; 2] = "",
        to_pitch: usize = "dstPitch",
        to_height: usize = "dstHeight",
        width: usize = "WidthInBytes",
        height: usize = "Height",
        depth: usize = "Depth",
    }

    KernelParams = "CUDA_KERNEL_NODE_PARAMS_v2" | "" {
        function: Function = "func",
        blocks_x: c_uint = "gridDimX",
        blocks_y: c_uint = "gridDimY",
        blocks_z: c_uint = "gridDimZ",
        x: c_uint = "blockDimX",
        y: c_uint = "blockDimY",
        z: c_uint = "blockDimZ",
        shared: c_uint = "sharedMemBytes",
        args: *mut *mut c_void = "kernelParams",
        extra: *mut *mut c_void = "extra",
        // These two are read only if there is no function.
        kernel: usize = "kern",
        context: Context = "ctx",
    }

    FillParams = "CUDA_MEMSET_NODE_PARAMS_v1" | "" {
        to: Address = "dst",
        pitch: usize = "pitch",
        value: c_uint = "value",
        element: c_uint = "elementSize",
        width: usize = "width",
        height: usize = "height",
    }
}

/// Room for HIP's device properties in any version, of which we read only the architecture.
#[repr(C, align(8))]
pub struct HipProperties(pub [u8; 4096]);

/// Where `gcnArchName` is in the properties of ROCm 5, and in those of later versions.
pub const ARCHITECTURE_OFFSETS: (usize, usize) = (396, 1160);
