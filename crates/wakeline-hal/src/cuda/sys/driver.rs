//! The driver's library: its functions, how it is found, and its errors.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, OnceLock};

use super::table::{Explain, MISSING, open};
use super::*;
use crate::common::exit;
use crate::support::fork::Process;
use crate::{Error, ErrorKind, Result};

functions! {
    Functions of Driver {
        required {
            init(flags: c_uint) = "cuInit" | "hipInit";
            get_version(version: *mut c_int) = "cuDriverGetVersion" | "hipRuntimeGetVersion";
            cuda_error_name(code: c_int, name: *mut *const c_char) = "cuGetErrorName" | "";
            take_last_error() = "" | "hipGetLastError";
            device_count(count: *mut c_int) = "cuDeviceGetCount" | "hipGetDeviceCount";
            device_get(device: *mut c_int, index: c_int) = "cuDeviceGet" | "hipDeviceGet";
            device_name(name: *mut c_char, room: c_int, device: c_int) = "cuDeviceGetName" | "hipDeviceGetName";
            device_attribute(value: *mut c_int, attribute: c_int, device: c_int) = "cuDeviceGetAttribute" | "hipDeviceGetAttribute";
            device_memory(bytes: *mut usize, device: c_int) = "cuDeviceTotalMem_v2" | "hipDeviceTotalMem";

            primary_retain(context: *mut Context, device: c_int) = "cuDevicePrimaryCtxRetain" | "";
            primary_release(device: c_int) = "cuDevicePrimaryCtxRelease_v2" | "";
            context_create(context: *mut Context, flags: c_uint, device: c_int) = "cuCtxCreate_v2" | "";
            context_destroy(context: Context) = "cuCtxDestroy_v2" | "";
            current_context(context: *mut Context) = "cuCtxGetCurrent" | "";
            set_context(context: Context) = "cuCtxSetCurrent" | "";
            current_device(device: *mut c_int) = "cuCtxGetDevice" | "hipGetDevice";
            set_device(device: c_int) = "" | "hipSetDevice";
            set_device_flags(flags: c_uint) = "" | "hipSetDeviceFlags";
            reset_persisting_l2() = "cuCtxResetPersistingL2Cache" | "";

            memory_info(free: *mut usize, total: *mut usize) = "cuMemGetInfo_v2" | "hipMemGetInfo";
            alloc(address: *mut Address, bytes: usize) = "cuMemAlloc_v2" | "hipMalloc";
            free(address: Address) = "cuMemFree_v2" | "hipFree";
            host_alloc(host: *mut *mut c_void, bytes: usize, flags: c_uint) = "cuMemHostAlloc" | "hipHostMalloc";
            host_free(host: *mut c_void) = "cuMemFreeHost" | "hipHostFree";
            host_address(address: *mut Address, host: *mut c_void, flags: c_uint) = "cuMemHostGetDevicePointer_v2" | "hipHostGetDevicePointer";

            write(to: Address, from: *const c_void, bytes: usize, stream: Stream) = "cuMemcpyHtoDAsync_v2" | "hipMemcpyHtoDAsync";
            read(to: *mut c_void, from: Address, bytes: usize, stream: Stream) = "cuMemcpyDtoHAsync_v2" | "hipMemcpyDtoHAsync";
            copy(to: Address, from: Address, bytes: usize, stream: Stream) = "cuMemcpyDtoDAsync_v2" | "hipMemcpyDtoDAsync";
            cuda_copy_3d(copy: *const Copy3d, stream: Stream) = "cuMemcpy3DAsync_v2" | "";
            hip_copy_2d(to: Address, to_pitch: usize, from: Address, from_pitch: usize, width: usize, rows: usize, kind: c_int, stream: Stream) = "" | "hipMemcpy2DAsync";
            cuda_copy_peer(to: Address, to_context: Context, from: Address, from_context: Context, bytes: usize, stream: Stream) = "cuMemcpyPeerAsync" | "";
            hip_copy_peer(to: Address, to_device: c_int, from: Address, from_device: c_int, bytes: usize, stream: Stream) = "" | "hipMemcpyPeerAsync";
            fill_8(to: Address, value: u8, count: usize, stream: Stream) = "cuMemsetD8Async" | "hipMemsetD8Async";
            fill_16(to: Address, value: u16, count: usize, stream: Stream) = "cuMemsetD16Async" | "hipMemsetD16Async";
            fill_32(to: Address, value: u32, count: usize, stream: Stream) = "cuMemsetD32Async" | "hipMemsetD32Async";

            priority_range(lowest: *mut c_int, highest: *mut c_int) = "cuCtxGetStreamPriorityRange" | "hipDeviceGetStreamPriorityRange";
            stream_create(stream: *mut Stream, flags: c_uint, priority: c_int) = "cuStreamCreateWithPriority" | "hipStreamCreateWithPriority";
            stream_destroy(stream: Stream) = "cuStreamDestroy_v2" | "hipStreamDestroy";
            stream_query(stream: Stream) = "cuStreamQuery" | "hipStreamQuery";
            stream_synchronize(stream: Stream) = "cuStreamSynchronize" | "hipStreamSynchronize";
            stream_wait(stream: Stream, event: Event, flags: c_uint) = "cuStreamWaitEvent" | "hipStreamWaitEvent";
            stream_callback(stream: Stream, callback: StreamCallback, data: *mut c_void, flags: c_uint) = "" | "hipStreamAddCallback";

            event_create(event: *mut Event, flags: c_uint) = "cuEventCreate" | "hipEventCreateWithFlags";
            event_destroy(event: Event) = "cuEventDestroy_v2" | "hipEventDestroy";
            event_record(event: Event, stream: Stream) = "cuEventRecord" | "hipEventRecord";
            event_query(event: Event) = "cuEventQuery" | "hipEventQuery";
            event_synchronize(event: Event) = "cuEventSynchronize" | "hipEventSynchronize";
            event_elapsed(millis: *mut f32, start: Event, end: Event) = "cuEventElapsedTime" | "hipEventElapsedTime";

            cuda_module_load(module: *mut Module, image: *const c_void, count: c_uint, options: *mut c_int, values: *mut *mut c_void) = "cuModuleLoadDataEx" | "";
            hip_module_load(module: *mut Module, image: *const c_void) = "" | "hipModuleLoadData";
            module_unload(module: Module) = "cuModuleUnload" | "hipModuleUnload";
            module_global(address: *mut Address, bytes: *mut usize, module: Module, name: *const c_char) = "cuModuleGetGlobal_v2" | "hipModuleGetGlobal";
            module_function(function: *mut Function, module: Module, name: *const c_char) = "cuModuleGetFunction" | "hipModuleGetFunction";
            function_attribute(value: *mut c_int, attribute: c_int, function: Function) = "cuFuncGetAttribute" | "hipFuncGetAttribute";
            set_function_attribute(function: Function, attribute: c_int, value: c_int) = "cuFuncSetAttribute" | "";
            cuda_best_block(blocks: *mut c_int, threads: *mut c_int, function: Function, shared_for: SharedSize, shared: usize, most: c_int) = "cuOccupancyMaxPotentialBlockSize" | "";
            hip_best_block(blocks: *mut c_int, threads: *mut c_int, function: Function, shared: usize, most: c_int) = "" | "hipModuleOccupancyMaxPotentialBlockSize";
            launch(function: Function, blocks_x: c_uint, blocks_y: c_uint, blocks_z: c_uint, x: c_uint, y: c_uint, z: c_uint, shared: c_uint, stream: Stream, args: *mut *mut c_void, extra: *mut *mut c_void) = "cuLaunchKernel" | "hipModuleLaunchKernel";
        }
        optional {
            hip_5_properties(properties: *mut HipProperties, device: c_int) = "" | "hipGetDeviceProperties";
            hip_properties(properties: *mut HipProperties, device: c_int) = "" | "hipGetDevicePropertiesR0600";
            stream_write(stream: Stream, word: Address, value: u64, flags: c_uint) = "cuStreamWriteValue64_v2" | "hipStreamWriteValue64";
            cuda_wait_word(stream: Stream, word: Address, value: u32, flags: c_uint) = "cuStreamWaitValue32_v2" | "";
            hip_wait_word(stream: Stream, word: Address, value: u32, flags: c_uint, mask: u32) = "" | "hipStreamWaitValue32";
            host_function(stream: Stream, function: HostFunction, data: *mut c_void) = "cuLaunchHostFunc" | "hipLaunchHostFunc";

            stream_context(stream: Stream, context: *mut Context) = "cuStreamGetCtx" | "";
            context_id(context: Context, id: *mut u64) = "cuCtxGetId" | "";

            exchange_capture_mode(mode: *mut c_int) = "cuThreadExchangeStreamCaptureMode" | "hipThreadExchangeStreamCaptureMode";
            capture_status(stream: Stream, status: *mut c_int) = "cuStreamIsCapturing" | "hipStreamIsCapturing";

            pool_create(pool: *mut Pool, props: *const PoolProps) = "cuMemPoolCreate" | "hipMemPoolCreate";
            pool_destroy(pool: Pool) = "cuMemPoolDestroy" | "hipMemPoolDestroy";
            pool_set(pool: Pool, attribute: c_int, value: *mut c_void) = "cuMemPoolSetAttribute" | "hipMemPoolSetAttribute";
            pool_trim(pool: Pool, kept: usize) = "cuMemPoolTrimTo" | "hipMemPoolTrimTo";
            pool_alloc(address: *mut Address, bytes: usize, pool: Pool, stream: Stream) = "cuMemAllocFromPoolAsync" | "hipMallocFromPoolAsync";
            pool_free(address: Address, stream: Stream) = "cuMemFreeAsync" | "hipFreeAsync";

            graph_create(graph: *mut Graph, flags: c_uint) = "cuGraphCreate" | "";
            graph_destroy(graph: Graph) = "cuGraphDestroy" | "";
            add_kernel(node: *mut Node, graph: Graph, after: *const Node, count: usize, params: *const KernelParams) = "cuGraphAddKernelNode_v2" | "";
            add_copy(node: *mut Node, graph: Graph, after: *const Node, count: usize, params: *const Copy3d, context: Context) = "cuGraphAddMemcpyNode" | "";
            add_fill(node: *mut Node, graph: Graph, after: *const Node, count: usize, params: *const FillParams, context: Context) = "cuGraphAddMemsetNode" | "";
            instantiate(executable: *mut Executable, graph: Graph, flags: u64) = "cuGraphInstantiateWithFlags" | "";
            update_kernel(executable: Executable, node: Node, params: *const KernelParams) = "cuGraphExecKernelNodeSetParams_v2" | "";
            update_copy(executable: Executable, node: Node, params: *const Copy3d, context: Context) = "cuGraphExecMemcpyNodeSetParams" | "";
            update_fill(executable: Executable, node: Node, params: *const FillParams, context: Context) = "cuGraphExecMemsetNodeSetParams" | "";
            graph_launch(executable: Executable, stream: Stream) = "cuGraphLaunch" | "";
            executable_destroy(executable: Executable) = "cuGraphExecDestroy" | "";

            function_count(count: *mut c_uint, module: Module) = "cuModuleGetFunctionCount" | "";
            list_functions(functions: *mut Function, count: c_uint, module: Module) = "cuModuleEnumerateFunctions" | "";
            function_name(name: *mut *const c_char, function: Function) = "cuFuncGetName" | "";
            function_load(function: Function) = "cuFuncLoad" | "";
            function_param(function: Function, index: usize, offset: *mut usize, size: *mut usize) = "cuFuncGetParamInfo" | "";
        }
    }
}

/// The one function that returns no code.
pub(super) const HIP_ERROR_NAME: &str = "hipGetErrorName";

/// A loaded and initialised driver.
pub struct Driver {
    pub api: Api,
    /// Its major and minor version.
    pub version: (c_int, c_int),
    pub(crate) functions: Functions,
    pub(super) library: &'static libloading::Library,
    hip_error_name: Option<unsafe extern "C" fn(c_int) -> *const c_char>,
    process: Process,
}

/// The folders of the vendor's SDK, where its libraries may be though the loader does not look.
pub(crate) fn sdk_folders(api: Api, below: &str) -> Vec<PathBuf> {
    let variables = api.pick(["CUDA_PATH", "CUDA_HOME"], ["ROCM_PATH", "HIP_PATH"]);
    let usual = cfg!(unix).then(|| api.pick("/usr/local/cuda", "/opt/rocm").into());
    let roots = variables.into_iter().filter_map(std::env::var_os).chain(usual).map(PathBuf::from);
    // A relative one would load code from wherever the program was started.
    roots.filter(|root| root.is_absolute()).map(|root| root.join(below)).collect()
}

/// The file of the HIP runtime that the process already has, on Linux. PyTorch brings its own, under a
/// name that we would not try, and a second runtime would not know its streams and events.
fn loaded_hip() -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let is_hip = |file: &&str| file.rsplit('/').take(1).any(|name| name.starts_with("libamdhip64"));
    files.find(is_hip).map(Into::into)
}

/// Whether the driver holds launches back until a query, as on Windows, under WSL too.
pub fn batches_launches() -> bool {
    static BATCHES: LazyLock<bool> =
        LazyLock::new(|| cfg!(windows) || Path::new("/dev/dxg").exists());
    *BATCHES
}

impl Driver {
    /// The driver, which is loaded on first use, or the reason why there is none. May block.
    pub fn get(api: Api) -> Result<&'static Self> {
        static DRIVERS: [OnceLock<Result<Driver>>; 2] = [OnceLock::new(), OnceLock::new()];
        let driver = DRIVERS[api as usize].get_or_init(|| Self::load(api));
        let driver = driver.as_ref().map_err(Error::clone)?;
        driver.process.check().map(|()| driver)
    }

    fn load(api: Api) -> Result<Self> {
        let (names, folders): (&[&str], _) = match api {
            _ if !cfg!(all(any(target_os = "linux", windows), target_pointer_width = "64")) => {
                (&[], Vec::new())
            }
            Api::Cuda if cfg!(windows) => (&["nvcuda.dll"], Vec::new()),
            // The name with no version comes last, as it may be the toolkit's stub.
            Api::Cuda => {
                (&["libcuda.so.1", "/usr/lib/wsl/lib/libcuda.so.1", "libcuda.so"], Vec::new())
            }
            Api::Hip if cfg!(windows) => {
                (&["amdhip64_7.dll", "amdhip64_6.dll", "amdhip64.dll"], sdk_folders(api, "bin"))
            }
            Api::Hip => (
                &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
                sdk_folders(api, "lib"),
            ),
        };
        let loaded = (api == Api::Hip && !names.is_empty()).then(loaded_hip).flatten();
        let names: Vec<_> =
            loaded.into_iter().chain(names.iter().map(|it| it.to_string())).collect();
        let _busy = exit::Busy::call()?;
        let (library, file) = open(&names, &folders)?;
        let mut driver = Self {
            api,
            version: (0, 0),
            functions: Functions::load(api, library),
            library,
            // SAFETY: the symbol has this type, and its library is never unloaded.
            hip_error_name: unsafe { library.get(HIP_ERROR_NAME) }.ok().map(|symbol| *symbol),
            process: Process::current(),
        };
        driver.functions.check(api, &file)?;
        // SAFETY: neither call has any terms but a place to write.
        let version = unsafe {
            driver.init(0).ok().map_err(|error| driver.not_started(&file, &error))?;
            fetch(|version| driver.get_version(version))?
        };
        exit::watch();
        driver.version = api.pick(
            (version / 1000, version % 1000 / 10),
            (version / 10_000_000, version / 100_000 % 100),
        );
        let (name, least) = api.pick(("CUDA", 12), ("HIP", 5));
        if driver.version.0 < least {
            let (major, minor) = driver.version;
            let message =
                format_args!("{file} has {name} {major}.{minor}, and {least} or later is needed");
            return Err(Error::new(ErrorKind::NoDevice, message));
        }
        Ok(driver)
    }

    /// One that lacks every function, for a model to put its own in.
    #[cfg(all(test, loom, unix))]
    pub(crate) fn empty(api: Api) -> Self {
        let library = Box::leak(Box::new(libloading::os::unix::Library::this().into()));
        let (functions, process) = (Functions::load(api, library), Process::current());
        Self { api, version: (0, 0), functions, library, hip_error_name: None, process }
    }

    fn not_started(&self, file: &str, error: &Error) -> Error {
        let is = |codes: &[Constant]| codes.iter().any(|code| self.is(error, *code));
        let why = if is(&[STUB]) {
            "is a stub from the CUDA toolkit, not a driver"
        } else if is(&[NO_DEVICE, INVALID_DEVICE]) {
            "loaded, but found no GPU"
        } else if is(&[UNAVAILABLE]) {
            "loaded, but the GPU is reserved for another process"
        } else if is(&[DRIVER_MISMATCH, COMPAT_MISMATCH]) {
            "does not match the kernel's driver; a reboot may mend that"
        } else {
            "loaded, but did not start"
        };
        error.then_as(ErrorKind::NoDevice, format_args!("{file} {why}")).as_first_cause()
    }

    #[inline]
    fn status(&self, call: &'static str, code: c_int) -> Status<'_> {
        // HIP keeps the last code for the thread, where another library would take it for its own.
        // From version 7, "not ready" leaves that library's real error in place.
        if code > 0
            && let Some(take) = self.functions.take_last_error
            && (code != NOT_READY.of(self.api) || self.version.0 < 7)
        {
            // SAFETY: it has no terms.
            unsafe { take() };
        }
        Status { library: self, call, code }
    }

    /// Whether `error` began as this code.
    pub fn is(&self, error: &Error, code: Constant) -> bool {
        error.code() == Some(code.of(self.api).into())
    }

    /// Whether `error` is the refusal of a call because of a graph capture.
    pub fn is_from_capture(&self, error: &Error) -> bool {
        let [first, last] = [FIRST_CAPTURE_ERROR, LAST_CAPTURE_ERROR].map(|code| code.of(self.api));
        error.code().is_some_and(|code| (first.into()..=last.into()).contains(&code))
    }

    /// The answer to a query.
    #[inline]
    pub fn is_done(&self, query: Status<'_>) -> Result<bool> {
        if query.code == NOT_READY.of(self.api) {
            return Ok(false);
        }
        query.ok().map(|()| true)
    }

    /// Holds the stream until the 32-bit `word` is at least `value`. Unlike a host function, this
    /// leaves the whole of the stream's queue free to fill.
    ///
    /// # Safety
    /// The stream is valid, and the word is pinned memory that outlives the wait.
    pub unsafe fn wait_for_word(&self, stream: Stream, word: Address, value: u32) -> Result<()> {
        // SAFETY: by this function's terms. In both APIs, flag 0 is the comparison "at least".
        unsafe {
            match self.api {
                Api::Cuda => self.cuda_wait_word(stream, word, value, 0).ok(),
                Api::Hip => self.hip_wait_word(stream, word, value, 0, u32::MAX).ok(),
            }
        }
    }

    /// Queues a call of `function` on one of the driver's threads.
    ///
    /// # Safety
    /// The stream is valid, and `function` makes no driver call.
    pub unsafe fn call_on_host(
        &self,
        stream: Stream,
        function: Box<dyn FnOnce() + Send>,
    ) -> Result<()> {
        extern "C" fn run(function: *mut c_void) {
            // SAFETY: this is the box that was leaked below, and the driver calls once at most.
            (unsafe { Box::from_raw(function.cast::<Box<dyn FnOnce() + Send>>()) })();
        }
        extern "C" fn run_callback(_: Stream, _: c_int, function: *mut c_void) {
            run(function);
        }
        let data = Box::into_raw(Box::new(function)).cast();
        // SAFETY: by this function's terms. ROCm 5.2 has only the second form.
        unsafe {
            match self.functions.host_function {
                Some(_) => self.host_function(stream, run, data).ok(),
                None => self.stream_callback(stream, run_callback, data, 0).ok(),
            }
        }
    }
}

impl Explain for Driver {
    fn explain(&self, code: c_int) -> (ErrorKind, String) {
        let is = |known: &Constant| known.of(self.api) == code;
        let kind = match code {
            _ if FATAL.iter().any(is) => ErrorKind::DeviceLost,
            _ if is(&OUT_OF_MEMORY) => ErrorKind::OutOfMemory,
            _ if is(&NOT_SUPPORTED) => ErrorKind::Unsupported,
            _ => ErrorKind::Driver,
        };
        let mut name = std::ptr::null();
        // SAFETY: both take any code, and give a static string or leave the null.
        let name = unsafe {
            match self.hip_error_name.filter(|_| self.api == Api::Hip) {
                Some(error_name) => name = error_name(code),
                None => _ = self.cuda_error_name(code, &mut name),
            }
            (!name.is_null()).then(|| CStr::from_ptr(name).to_string_lossy().into())
        };
        (kind, name.unwrap_or_else(|| "an error".into()))
    }
}
