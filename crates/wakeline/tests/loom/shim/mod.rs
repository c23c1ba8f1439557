//! What the real code gets in place of the system.

macro_rules! thread_local {
    ($($(#[$doc:meta])* static $name:ident: $type:ty = const { $value:expr });* $(;)?) => {$(
        static $name: $crate::sync::thread::LocalKey<$type> = {
            loom::thread_local!(static KEY: $type = $value);
            $crate::sync::thread::LocalKey(&KEY)
        };
    )*};
}

mod atomic;
pub mod backend;
#[path = "../../../src/backend/bells.rs"]
pub mod bells;
pub mod clock;
pub mod cpu;
pub mod cuda;
mod execution;
pub mod libc;
pub mod opencl;
pub mod sync;
pub mod thread;
#[cfg(feature = "vulkan")]
pub mod vulkan;

use std::sync::atomic::Ordering;

pub use execution::explore;

impl sync::AtomicU64 {
    pub fn fetch_max(&self, value: u64, order: Ordering) -> u64 {
        self.fetch_update(order, Ordering::Relaxed, |old| Some(old.max(value))).unwrap()
    }
}

/// Catches nothing, as loom reports by panicking.
pub mod unwind {
    pub fn catch<R>(_: impl std::fmt::Display, work: impl FnOnce() -> R) -> crate::Result<R> {
        Ok(work())
    }

    pub fn contain(work: impl FnOnce()) {
        work();
    }
}
