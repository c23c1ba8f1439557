//! The calls into Metal.
//!
//! A Rust thread has no autorelease pool, and any call may autorelease, even a release. So every
//! function here makes its calls inside a pool, and every object that outlives one is an [`Object`].

mod device;
mod library;
mod queue;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Deref;

pub(super) use device::{Buffer, Device};
pub(super) use library::Pipeline;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSError;
pub(super) use queue::Queue;

use super::error::Failure;

/// The error is the name of the call that gave nil.
pub(super) type Made<T> = Result<T, &'static str>;

/// Runs `work` inside an autorelease pool.
#[inline]
pub(super) fn pooled<R>(work: impl FnOnce() -> R) -> R {
    // The pool's own bound only keeps references to its objects from escaping, and we take none.
    autoreleasepool(|_| work())
}

/// A reference to an object of the protocol `P`, released inside a pool.
struct Object<P: ?Sized>(ManuallyDrop<Retained<ProtocolObject<P>>>);

// SAFETY: none of Metal's objects is tied to a thread. Command buffers and encoders take one thread
// at a time, which `Queue` sees to by using them only through `&mut self`. Of a buffer we read only
// constant properties, and the other protocols are declared thread-safe.
unsafe impl<P: ?Sized> Send for Object<P> {}
// SAFETY: as above.
unsafe impl<P: ?Sized> Sync for Object<P> {}

impl<P: ?Sized> Object<P> {
    fn new(object: Retained<ProtocolObject<P>>) -> Self {
        Self(ManuallyDrop::new(object))
    }

    /// # Safety
    /// `raw` is null, or a live object of the protocol.
    unsafe fn retain(raw: *mut c_void) -> Option<Self> {
        // SAFETY: by this function's terms.
        unsafe { Retained::retain(raw.cast()) }.map(Self::new)
    }

    fn raw(&self) -> *mut c_void {
        Retained::as_ptr(&self.0).cast_mut().cast()
    }
}

impl<P: ?Sized> Deref for Object<P> {
    type Target = ProtocolObject<P>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<P: ?Sized> Drop for Object<P> {
    fn drop(&mut self) {
        // SAFETY: the reference is dropped nowhere else, and not used after this.
        pooled(|| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

fn failure(error: &NSError) -> Failure {
    Failure { code: error.code() as i64, text: error.localizedDescription().to_string() }
}
