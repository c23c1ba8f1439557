//! Tells the device's threads from the host's, pins them apart, and reads the host's CPU time.
//!
//! A driver's threads inherit the name of the thread that loads it, which is how they are told. They
//! are the device's only where they run the kernels. Beside a GPU they are part of the host's cost.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

const DEVICE: &str = "bench-device";

static ON_CPU: AtomicBool = AtomicBool::new(false);

/// Says whether the measured device runs its kernels on the host's processor. Only then do its
/// driver's threads count as the device's.
pub fn set_device_on_cpu(on_cpu: bool) {
    ON_CPU.store(on_cpu, Relaxed);
}

/// Leaves PoCL and lavapipe one thread each, unless the user has chosen a number.
///
/// # Safety
/// It sets environment variables, so the process must have no other thread.
pub unsafe fn one_thread_per_driver() {
    for (name, threads) in [("POCL_MAX_PTHREAD_COUNT", "1"), ("LP_NUM_THREADS", "0")] {
        if std::env::var_os(name).is_none() {
            // SAFETY: by this function's terms.
            unsafe { std::env::set_var(name, threads) };
        }
    }
}

/// Runs `work` on a thread that counts as the device's, as do the unnamed ones that it starts.
pub fn spawn_as_device<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> std::io::Result<std::thread::JoinHandle<T>> {
    std::thread::Builder::new().name(DEVICE.into()).spawn(work)
}

/// Opens a device on this thread, so that the threads which its driver starts can be told.
pub fn open_as_device<T>(open: impl FnOnce() -> T) -> T {
    #[cfg(target_os = "linux")]
    if let (Ok(own), Ok(theirs)) = (rustix::thread::name(), std::ffi::CString::new(os::DRIVER)) {
        _ = rustix::thread::set_name(&theirs);
        let opened = open();
        _ = rustix::thread::set_name(&own);
        return opened;
    }
    open()
}

/// The CPU time of each of the host's threads, where the system tells.
pub struct HostCpu(Option<HashMap<i32, Duration>>);

impl HostCpu {
    /// Takes a reading of the threads that exist now.
    pub fn now() -> Self {
        Self(os::host_times())
    }

    /// The CPU time that the same threads have used since. Only their clocks are read, so that
    /// measuring adds next to nothing.
    pub fn elapsed(&self) -> Option<Duration> {
        let used =
            |(thread, then): (&i32, &Duration)| Some(os::time(*thread)?.saturating_sub(*then));
        Some(self.0.as_ref()?.iter().filter_map(used).sum())
    }
}

pub use os::Pinning;

#[cfg(target_os = "linux")]
mod os {
    use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

    use super::*;

    pub const DRIVER: &str = "bench-driver";

    fn is_the_devices(name: &str) -> bool {
        let is_drivers = [DRIVER, "wakeline-cpu"].contains(&name) || name.starts_with("llvmpipe");
        name == DEVICE || is_drivers && ON_CPU.load(Relaxed)
    }

    /// Each thread's id, and whether it is the device's.
    fn threads() -> Option<Vec<(i32, bool)>> {
        let describe = |entry: std::fs::DirEntry| {
            let name = std::fs::read_to_string(entry.path().join("comm")).ok()?;
            Some((entry.file_name().to_str()?.parse().ok()?, is_the_devices(name.trim())))
        };
        Some(std::fs::read_dir("/proc/self/task").ok()?.flatten().filter_map(describe).collect())
    }

    pub fn time(thread: i32) -> Option<Duration> {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: `time` is valid to write. The id is Linux's encoding of a thread's CPU clock.
        let status = unsafe { libc::clock_gettime(!thread << 3 | 6, &mut time) };
        (status == 0).then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    pub fn host_times() -> Option<HashMap<i32, Duration>> {
        let host = threads()?.into_iter().filter(|(_, device)| !device);
        Some(host.filter_map(|(thread, _)| Some((thread, time(thread)?))).collect())
    }

    /// One core for the device, and the rest for the host.
    #[derive(Clone)]
    pub struct Pinning {
        host: CpuSet,
        device: CpuSet,
        /// How many cores the host has.
        pub host_cores: usize,
    }

    impl Pinning {
        /// Splits the cores that this thread may use. `None` if there is only one.
        pub fn new() -> Option<Self> {
            let mut host = sched_getaffinity(None).ok().filter(|cores| cores.count() > 1)?;
            let (last, mut device) =
                ((0..CpuSet::MAX_CPU).rfind(|core| host.is_set(*core))?, CpuSet::new());
            host.unset(last);
            device.set(last);
            Some(Self { host, device, host_cores: host.count() as usize })
        }

        /// Lets the calling thread use the device's core and the host's, until the next `apply`.
        pub fn release_this_thread(&self) {
            let mut all = self.host;
            (0..CpuSet::MAX_CPU)
                .filter(|core| self.device.is_set(*core))
                .for_each(|core| all.set(core));
            _ = sched_setaffinity(None, &all);
        }

        /// Pins the threads that exist now.
        pub fn apply(&self) {
            for (thread, device) in threads().unwrap_or_default() {
                // It fails only for a thread that has just ended.
                _ = sched_setaffinity(
                    Pid::from_raw(thread),
                    if device { &self.device } else { &self.host },
                );
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use super::*;

    pub fn time(_: i32) -> Option<Duration> {
        None
    }

    pub fn host_times() -> Option<HashMap<i32, Duration>> {
        None
    }

    /// Threads are pinned only on Linux.
    #[derive(Clone)]
    pub struct Pinning {
        /// How many cores the host has.
        pub host_cores: usize,
    }

    impl Pinning {
        /// Always `None`.
        pub fn new() -> Option<Self> {
            None
        }

        /// Does nothing.
        pub fn release_this_thread(&self) {}

        /// Does nothing.
        pub fn apply(&self) {}
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_drivers_thread_is_the_hosts_unless_it_runs_the_kernels() {
        let (started, id) = mpsc::channel();
        let (_stop, stopped) = mpsc::channel::<()>();
        open_as_device(|| {
            std::thread::spawn(move || {
                started.send(rustix::thread::gettid().as_raw_pid()).unwrap();
                _ = stopped.recv();
            })
        });
        let id = id.recv().unwrap();
        for on_cpu in [false, true] {
            set_device_on_cpu(on_cpu);
            assert_eq!(HostCpu::now().0.unwrap().contains_key(&id), !on_cpu);
        }
    }
}
