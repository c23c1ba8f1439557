//! How a breach ends the process, and the rules that depend on the calling thread alone.

use std::cell::Cell;
use std::ffi::CStr;
use std::fmt::Arguments;
use std::io::{Write, stderr};

/// The exit code of a process that broke a rule.
pub const BREACH: i32 = 86;

/// The threads that wakeline sets aside for calls that block.
const WORKERS: [&str; 7] = [
    "wakeline-alloc",
    "wakeline-chore",
    "wakeline-free",
    "wakeline-work",
    "wakeline-run",
    "wakeline-open",
    "wakeline-notify",
];

thread_local! {
    // None has a destructor, so they work while other thread-locals are dropped.
    /// What the thread is doing, for messages.
    pub static DOING: Cell<&'static str> = const { Cell::new("") };
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
    /// The thread stands for another library, which may block and copy pageable memory.
    pub static FOREIGN: Cell<bool> = const { Cell::new(false) };
}

macro_rules! breach {
    ($($message:tt)*) => { $crate::rules::end(format_args!($($message)*)) };
}

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        match $condition {
            true => (),
            false => breach!($($message)*),
        }
    };
}

fn say(message: Arguments) {
    let line = format!("wakeline-sim: {} on thread {:?}: {message}\n", DOING.get(), thread_name());
    _ = stderr().write_all(line.as_bytes());
}

/// Ends the process by a signal, as a crash in a driver does.
pub fn crash(why: &str) -> ! {
    say(format_args!("{why}"));
    std::process::abort()
}

pub fn end(message: Arguments) -> ! {
    say(message);
    // SAFETY: no precondition. Exit handlers are skipped, as they could call the driver.
    unsafe { libc::_exit(BREACH) }
}

pub fn may_block() -> bool {
    // The benchmark's baselines and probes block on purpose.
    let name = thread_name();
    FOREIGN.get() || WORKERS.contains(&&*name) || name.starts_with("bench-")
}

/// Asks the kernel, as this library's copy of `std` does not know the program's threads.
fn thread_name() -> String {
    let mut name = [0u8; 16];
    // SAFETY: the call writes at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned()
}
