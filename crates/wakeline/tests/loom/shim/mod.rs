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

pub use execution::explore;

/// Catches nothing, as loom reports by panicking.
pub mod unwind {
    pub fn catch<R>(_: impl std::fmt::Display, work: impl FnOnce() -> R) -> crate::Result<R> {
        Ok(work())
    }

    pub fn contain(work: impl FnOnce()) {
        work();
    }
}
