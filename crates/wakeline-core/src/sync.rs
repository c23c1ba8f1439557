//! The atomics that shared state is built from. Under `cfg(loom)` they are the model checker's.

#[cfg(not(loom))]
pub(crate) use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

#[cfg(loom)]
pub(crate) use crate::loom::sync::{AtomicBool, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};
