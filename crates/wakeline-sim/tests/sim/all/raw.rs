//! Calls into the loaded simulator, as a program with no wakeline would make them.

use std::ffi::{CStr, CString, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Release};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::{fmt, ptr};

use libloading::Library;
use wakeline_sim::abi::PoolProperties;

pub const NOT_READY: i32 = 600;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Cuda,
    Hip,
}

impl fmt::Display for Api {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::Cuda { "cuda" } else { "hip" })
    }
}

/// The loaded library's function of this name. The linked copy, whose state is its own, gives the type.
pub fn loaded<F: Copy>(name: &str, _linked: F) -> F {
    // SAFETY: the library runs nothing when it is loaded.
    static LIBRARY: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libwakeline_sim.so.0") }.unwrap());
    // SAFETY: both copies were built from one source.
    *unsafe { LIBRARY.get(name) }.unwrap()
}

/// Calls one function, or the one of `api`, and gives what it returns.
macro_rules! call {
    (@any $argument:expr) => { _ };
    ($name:ident($($argument:expr),*)) => {{
        let linked: unsafe extern "C" fn($(call!(@any $argument)),*) -> _ = wakeline_sim::abi::$name;
        let function = $crate::all::raw::loaded(stringify!($name), linked);
        // SAFETY: tests pass valid host pointers, and the simulator checks the rest.
        unsafe { function($($argument),*) }
    }};
    ($api:expr, $cuda:ident | $hip:ident $arguments:tt) => {
        if $api == $crate::all::raw::Api::Cuda { call!($cuda $arguments) } else { call!($hip $arguments) }
    };
}

/// As `call`, where it must succeed.
macro_rules! ok {
    ($($call:tt)*) => { assert_eq!(call!($($call)*), 0, "{}", stringify!($($call)*)) };
}

/// Gives what `make` writes.
pub fn out<T: Default>(make: impl FnOnce(*mut T)) -> T {
    let mut value = T::default();
    make(&mut value);
    value
}

pub fn set(settings: &str) {
    let settings = CString::new(settings).unwrap();
    call!(wakeline_sim_set(settings.as_ptr()));
}

/// Runs `work` as another library would, which is free to block.
pub fn foreign<T>(work: impl FnOnce() -> T) -> T {
    set("foreign=on");
    let result = work();
    set("foreign=off");
    result
}

pub fn calls(function: &str) -> u64 {
    let function = CString::new(function).unwrap();
    call!(wakeline_sim_calls(function.as_ptr()))
}

/// The kinds of the live objects, separated by commas.
pub fn live() -> String {
    let mut text = [0u8; 1000];
    call!(wakeline_sim_live(text.as_mut_ptr().cast(), text.len()));
    CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy().into()
}

/// Holds a stream inside the driver until it is dropped.
pub struct Latch {
    _open: Sender<()>,
}

/// Opens the waits that [`Api::wait_for_word`] has queued.
pub fn signal(word: usize) {
    // SAFETY: it is live pinned memory.
    unsafe { AtomicU32::from_ptr(ptr::with_exposed_provenance_mut(word)) }.store(u32::MAX, Release);
}

impl Api {
    pub const BOTH: [Self; 2] = [Self::Cuda, Self::Hip];

    /// Makes a device current, for CUDA through its primary context, which stays retained.
    pub fn enter(self, device: i32) {
        ok!(self, cuInit | hipInit(0));
        match self {
            Self::Hip => ok!(hipSetDevice(device)),
            Self::Cuda => {
                let context = foreign(|| out(|it| ok!(cuDevicePrimaryCtxRetain(it, device))));
                ok!(cuCtxSetCurrent(context));
            }
        }
    }

    pub fn stream(self) -> usize {
        out(|it| ok!(self, cuStreamCreate | hipStreamCreateWithFlags(it, 1)))
    }

    /// An event whose wait sleeps, recorded now.
    pub fn record(self, stream: usize) -> usize {
        let event = out(|it| ok!(self, cuEventCreate | hipEventCreateWithFlags(it, 1)));
        ok!(self, cuEventRecord | hipEventRecord(event, stream));
        event
    }

    pub fn synchronize(self, stream: usize) {
        foreign(|| ok!(self, cuStreamSynchronize | hipStreamSynchronize(stream)));
    }

    pub fn alloc(self, bytes: usize) -> usize {
        foreign(|| out(|it| ok!(self, cuMemAlloc_v2 | hipMalloc(it, bytes))))
    }

    pub fn pinned(self, bytes: usize) -> usize {
        foreign(|| out(|it| ok!(self, cuMemHostAlloc | hipHostMalloc(it, bytes, 2))))
    }

    /// A pool on device 0, and an allocation from it.
    pub fn pooled(self, bytes: usize, stream: usize) -> (usize, usize) {
        let properties =
            PoolProperties { allocation_type: 1, location_type: 1, ..Default::default() };
        let pool = out(|it| ok!(self, cuMemPoolCreate | hipMemPoolCreate(it, &properties)));
        (
            pool,
            out(|it| {
                ok!(self, cuMemAllocFromPoolAsync | hipMallocFromPoolAsync(it, bytes, pool, stream))
            }),
        )
    }

    pub fn fill(self, address: usize, words: usize, stream: usize) {
        ok!(self, cuMemsetD32Async | hipMemsetD32Async(address, 7, words, stream));
    }

    pub fn read(self, address: usize, words: usize, stream: usize) -> Vec<u32> {
        let mut host = vec![0; words];
        let to = host.as_mut_ptr().expose_provenance();
        foreign(|| {
            ok!(self, cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to, address, words * 4, stream))
        });
        host
    }

    /// Holds the stream on the device, until the pinned `word` gets its [`signal`].
    pub fn wait_for_word(self, stream: usize, word: usize) {
        match self {
            Self::Cuda => ok!(cuStreamWaitValue32_v2(stream, word, u32::MAX, 0)),
            Self::Hip => ok!(hipStreamWaitValue32(stream, word, u32::MAX, 0, u32::MAX)),
        }
    }

    /// Holds the stream in a host function.
    pub fn hold(self, stream: usize) -> Latch {
        unsafe extern "C" fn wait(receiver: *mut c_void) {
            // SAFETY: it is the box from below, and the function runs at most once.
            _ = unsafe { Box::from_raw(receiver.cast::<Receiver<()>>()) }.recv();
        }
        let (_open, receiver) = channel();
        let receiver = Box::into_raw(Box::new(receiver)).cast();
        ok!(self, cuLaunchHostFunc | hipLaunchHostFunc(stream, Some(wait), receiver));
        Latch { _open }
    }

    /// Builds for the current device, and gives the module and its function `name`.
    pub fn build(self, source: &CStr, name: &CStr) -> (usize, usize) {
        foreign(|| {
            let (source, none) = (source.as_ptr(), ptr::null());
            let mut program = out(|it| {
                ok!(
                    self,
                    nvrtcCreateProgram
                        | hiprtcCreateProgram(it, source, ptr::null(), 0, none, none)
                );
            });
            ok!(self, nvrtcCompileProgram | hiprtcCompileProgram(program, 0, none));
            let mut code =
                vec![0; out(|it| ok!(self, nvrtcGetPTXSize | hiprtcGetCodeSize(program, it)))];
            ok!(self, nvrtcGetPTX | hiprtcGetCode(program, code.as_mut_ptr()));
            ok!(self, nvrtcDestroyProgram | hiprtcDestroyProgram(&mut program));
            let module =
                out(|it| ok!(self, cuModuleLoadData | hipModuleLoadData(it, code.as_ptr())));
            (
                module,
                out(|it| {
                    ok!(self, cuModuleGetFunction | hipModuleGetFunction(it, module, name.as_ptr()))
                }),
            )
        })
    }

    /// Launches `(n, y)` as one block of `n` threads.
    pub fn launch(self, function: usize, n: u32, y: usize, stream: usize) {
        let values = [(&raw const n).cast(), (&raw const y).cast()];
        let (values, extra) = (values.as_ptr(), ptr::null());
        ok!(
            self,
            cuLaunchKernel
                | hipModuleLaunchKernel(function, 1, 1, 1, n, 1, 1, 0, stream, values, extra)
        );
    }

    /// Adds 1 to `n` words with a new module, which it gives.
    pub fn bump(self, n: u32, y: usize, stream: usize) -> usize {
        let (module, bump) =
            self.build(c"__global__ void bump(unsigned n, unsigned *y) {}", c"_Z4bumpv");
        self.launch(bump, n, y, stream);
        module
    }
}
