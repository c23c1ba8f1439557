//! What wakeline's crates are built on under `--cfg loom`, and what their models are written with.
//!
//! loom runs a *model*, which is a small test with a few threads, in each order that they could take.
//! It sees only its own primitives, so here are atomics, locks, threads and a clock that are made of
//! those. A wake that is lost shows as a deadlock, and so does a thread that never ends.
//!
//! The models are the `models` modules of this crate, `wakeline-hal` and `wakeline`, and `.ci/loom` runs them. This
//! module is in the lowest crate so that all three share one copy.
#![allow(
    missing_debug_implementations,
    clippy::exhaustive_structs,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc,
    reason = "only tests are built with it, and most of it mirrors the standard library"
)]

mod atomic;
pub mod clock;
mod execution;
pub mod kit;
pub mod sync;
pub mod thread;

/// Takes the place of the standard macro in a crate that imports this one with `#[macro_use]`.
#[doc(hidden)]
#[macro_export]
macro_rules! thread_local {
    ($($(#[$doc:meta])* static $name:ident: $type:ty = const { $value:expr });* $(;)?) => {$(
        static $name: $crate::loom::thread::LocalKey<$type> = {
            $crate::loom::thread::loom_local!(static KEY: $type = $value);
            $crate::loom::thread::LocalKey(&KEY)
        };
    )*};
}
