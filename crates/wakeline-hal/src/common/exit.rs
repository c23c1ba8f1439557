//! Keeps the driver and its compiler from running while the process exits.
//!
//! `exit` destroys the statics of every library, and stops no thread. A driver that is in LLVM then
//! crashes: in our build or release, or on its own thread for a kernel's first launch. CUDA and HIP
//! can crash in any call. So an exit handler refuses more of those, and waits a bounded time for
//! the ones under way.
//!
//! Handlers run newest first, and a library registers a static's destructor when it first uses the
//! static: LLVM in a build, and Vulkan's validation layer in any call. So while other threads are in
//! the driver, no handler is sure to be the newest. With glibc, an exit on the main thread first
//! destroys that thread's thread-locals, and the last of those does our handler's work. For any
//! other exit, the handler is registered again after the calls that are known to make statics.
//!
//! Either way, the exiting thread has lost its thread-locals by then, and a driver such as Oclgrind
//! uses its own in every call. So the handler makes its driver calls on a new thread.

#[cfg(all(test, loom))]
pub(crate) mod models;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use crate::support::fork::Process;
use crate::support::sync::{AtomicBool, AtomicUsize, Mutex, thread};
use crate::{Error, ErrorKind, Result};

/// The longest that an exit waits for the compiler.
const COMPILING: Duration = Duration::from_secs(30);
/// The longest that an exit waits for a call or a first launch that is behind other work, which may never
/// end.
const QUEUED: Duration = Duration::from_secs(2);
/// The longest that an exit waits for the handler's thread, in case one of its calls never returns.
const STUCK: Duration = Duration::from_secs(40);
/// The most times that our handler is registered, as the C library never frees a registration.
const MOST_HANDLERS: usize = 1024;

static EXITING: AtomicBool = AtomicBool::new(false);
static BUSY: AtomicUsize = AtomicUsize::new(0);
/// Like `BUSY`, for calls that may be waiting for the device.
static CALLING: AtomicUsize = AtomicUsize::new(0);
static FIRST_LAUNCHES: Mutex<Vec<Weak<dyn FirstLaunch>>> = Mutex::new(Vec::new());
/// The process that the counts above are of.
static OWNER: OnceLock<Process> = OnceLock::new();

/// The hook of [`before_exit`], and the process that set it.
static LAST_WORDS: OnceLock<(extern "C" fn(), Process)> = OnceLock::new();

/// A launch for which the driver may compile on a thread of its own.
pub(crate) trait FirstLaunch: Send + Sync {
    fn stage(&self) -> LaunchStage;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LaunchStage {
    /// Behind other work.
    Queued,
    Compiling,
    Started,
}

/// Once the exit has begun, every device counts as lost.
pub(crate) fn too_late() -> Error {
    Error::new(ErrorKind::DeviceLost, "the process is exiting")
}

/// Holds up the exit while it lives.
pub(crate) struct Busy(&'static AtomicUsize);

impl Busy {
    /// `None` once the process is exiting.
    #[inline]
    pub fn try_enter() -> Option<Self> {
        Some(Self::count(&BUSY)).filter(|_| !has_begun())
    }

    #[inline]
    fn count(calls: &'static AtomicUsize) -> Self {
        OWNER.get_or_init(Process::current);
        calls.fetch_add(1, SeqCst);
        Self(calls)
    }

    /// Holds up the exit for a short time only, for a call that may be waiting for the device. The caller
    /// must check [`has_begun`] afterwards, and make no call if it is true.
    #[inline]
    pub fn briefly() -> Self {
        Self::count(&CALLING)
    }

    /// As [`briefly`](Self::briefly), unless it is too late.
    #[inline]
    pub fn call() -> Result<Self> {
        Some(Self::briefly()).filter(|_| !has_begun()).ok_or_else(too_late)
    }

    pub fn enter() -> Result<Self> {
        Self::try_enter().ok_or_else(too_late)
    }

    /// Goes on holding up the exit until `launch` has started, or is dropped.
    pub fn until_started(self, launch: &Arc<impl FirstLaunch + 'static>) {
        let mut launches = FIRST_LAUNCHES.lock();
        launches.retain(|launch| launch.strong_count() > 0);
        launches.push(Arc::downgrade(launch) as _);
    }
}

impl Drop for Busy {
    #[inline]
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// Another library's object. Its drop may call the driver, so the exit waits for it or leaks it.
pub(crate) struct Guarded<T>(pub Option<T>);

impl<T> Drop for Guarded<T> {
    fn drop(&mut self) {
        match Busy::call() {
            Ok(_busy) => self.0 = None,
            Err(_) => std::mem::forget(self.0.take()),
        }
    }
}

/// Whether the process is exiting.
#[inline]
pub(crate) fn has_begun() -> bool {
    EXITING.load(SeqCst)
}

/// Has `hook` called when the process exits, while drivers may still be called. There is one hook, which
/// may be called more than once, on any thread, and in a forked child too.
pub fn before_exit(hook: extern "C" fn()) {
    if LAST_WORDS.set((hook, Process::current())).is_err() {
        return;
    }
    #[cfg(not(unix))]
    {
        unsafe extern "C" {
            safe fn atexit(hook: extern "C" fn()) -> std::ffi::c_int;
        }
        atexit(hook);
    }
    watch();
}

/// Puts our handler ahead of the destructors that the driver has registered so far.
pub(crate) fn watch() {
    // A loom model calls the handler itself. At the real exit, loom's atomics could not be used.
    if cfg!(loom) {
        return;
    }
    static HANDLERS: AtomicUsize = AtomicUsize::new(0);
    if HANDLERS.fetch_add(1, SeqCst) < MOST_HANDLERS {
        register();
    }
    watch_main_thread();
}

/// Makes an exit on the main thread wait for our driver calls before any exit handler runs. It is for glibc
/// only: another C library may destroy that thread's thread-locals while the process goes on, or not at
/// all.
fn watch_main_thread() {
    #[cfg(all(target_os = "linux", target_env = "gnu", not(loom)))]
    {
        struct Hook;
        impl Drop for Hook {
            fn drop(&mut self) {
                // SAFETY: neither call has any terms.
                if unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() } {
                    on_exit();
                }
            }
        }
        thread_local!(static HOOK: Hook = const { Hook });
        extern "C" fn set_hook() {
            _ = HOOK.try_with(|_| ());
        }
        // Set before `main`, as that thread may never call us. Thread-locals are destroyed newest
        // first, so the program's own can then still use a device in their destructors.
        // SAFETY: the section is a list of C functions, and this one needs nothing of `main`'s.
        #[unsafe(link_section = ".init_array")]
        #[used]
        static AT_START: extern "C" fn() = set_hook;
        // In a library that another thread has loaded, this is the main thread's only chance.
        set_hook();
    }
}

fn register() {
    // Windows ends the other threads before it destroys a library's statics.
    #[cfg(unix)]
    // SAFETY: the handler does not unwind or exit.
    unsafe {
        libc::atexit(on_exit)
    };
}

#[cfg_attr(not(unix), expect(dead_code, reason = "it is registered only on Unix"))]
extern "C" fn on_exit() {
    // The handler also runs in forked children, and in programs that have no driver and no hook.
    let mut users = OWNER.get().into_iter().chain(LAST_WORDS.get().map(|(_, process)| process));
    if users.any(|process| process.is_current()) && !has_begun() {
        let (ended, end) = mpsc::channel::<()>();
        let work = move || {
            wind_down();
            drop(ended);
        };
        if let Ok(thread) = std::thread::Builder::new().name("wakeline-exit".into()).spawn(work)
            && end.recv_timeout(STUCK) == Err(RecvTimeoutError::Disconnected)
        {
            // Its own thread-locals must be destroyed before the drivers' statics are.
            return drop(thread.join());
        }
    }
    // If that thread could not start or is stuck, calls from here are a lesser risk than no wait at all.
    wind_down();
}

/// Calls the hook of [`before_exit`], refuses more driver calls, and waits for those under way.
fn wind_down() {
    LAST_WORDS.get().inspect(|(hook, _)| hook());
    // A forked child has none of the threads that were busy.
    if OWNER.get().is_some_and(|owner| !owner.is_current()) || EXITING.swap(true, SeqCst) {
        return;
    }
    let (start, mut compiling_at) = (Instant::now(), Instant::now());
    while start.elapsed() < COMPILING {
        let busy = BUSY.load(SeqCst) > 0;
        let launches: Vec<_> = FIRST_LAUNCHES.lock().iter().filter_map(Weak::upgrade).collect();
        let stages: Vec<_> = launches.iter().map(|launch| launch.stage()).collect();
        let queued = CALLING.load(SeqCst) > 0 || stages.contains(&LaunchStage::Queued);
        if busy || stages.contains(&LaunchStage::Compiling) {
            compiling_at = Instant::now();
        } else if !queued || compiling_at.elapsed() > QUEUED {
            return;
        }
        thread::sleep(Duration::from_millis(1));
    }
}
