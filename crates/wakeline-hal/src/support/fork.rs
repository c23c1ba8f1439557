//! Notices that a handle has crossed a `fork`.
//!
//! A child has none of our threads, and may have a lock that one of them held. So nothing that it
//! inherits may be used, or even dropped.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, ErrorKind, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// Names the process that something was made in.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// This process.
    #[inline]
    pub fn current() -> Self {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler touches only an atomic, which is allowed after a fork.
            WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(in_child)) });
        }
        Self(FORKS.load(Relaxed))
    }

    /// Whether it is this process, and not one that this is a fork of.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }

    /// Fails unless it is this process.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            return Ok(());
        }
        let message = "this process is a fork of the one that opened the device; \
                       open devices after forking, or exec a new program";
        Err(Error::new(ErrorKind::Forked, message))
    }
}

/// A value that a forked child leaks instead of dropping.
pub struct Local<T> {
    value: ManuallyDrop<T>,
    process: Process,
}

impl<T> Local<T> {
    /// Ties `value` to this process.
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), process: Process::current() }
    }

    /// Ties `value` to the same process as this.
    pub fn with<U>(&self, value: U) -> Local<U> {
        Local { value: ManuallyDrop::new(value), process: self.process }
    }

    /// Takes the value out, unless it was inherited.
    pub fn into_inner(self) -> Result<T> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is neither dropped nor used after this.
        this.process.check().map(|()| unsafe { ManuallyDrop::take(&mut this.value) })
    }

    /// The value, unless it was inherited.
    #[inline]
    pub fn get(&self) -> Result<&T> {
        self.process.check().map(|()| &*self.value)
    }
}

impl<T: Clone> Clone for Local<T> {
    fn clone(&self) -> Self {
        Self { value: self.value.clone(), process: self.process }
    }
}

impl<T> Deref for Local<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Local<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.process.is_current() {
            // SAFETY: the value is dropped nowhere else, and not used after this.
            unsafe { ManuallyDrop::drop(&mut self.value) }
        }
    }
}
