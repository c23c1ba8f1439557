//! Makes a context current for a few calls, and puts back what the thread had.
//!
//! Nothing is cached per thread, as another library may switch contexts between any two calls.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::ops::Deref;

use super::{Api, CAPTURE_RELAXED, Context, Driver, fetch};
use crate::common::exit;
use crate::{RawDevice, RawStream, Result};

/// What the driver keeps current for each thread: CUDA's context, or HIP's device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Cuda(Context),
    Hip(c_int),
}

/// The driver, while a scope is current. The thread is also in the relaxed capture mode, so that
/// another library's graph capture neither forbids our calls nor is spoilt by them.
pub struct Bound {
    driver: &'static Driver,
    previous: Scope,
    switched: bool,
    capture_mode: Option<c_int>,
    /// A driver that has shut down may crash, and not say so.
    _busy: exit::Busy,
    _this_thread: PhantomData<*const ()>,
}

impl Scope {
    pub fn of(device: RawDevice) -> Option<Self> {
        match device {
            RawDevice::Cuda { context } => Some(Self::Cuda(Context(context))),
            RawDevice::Hip { device } => Some(Self::Hip(device)),
            _ => None,
        }
    }

    pub fn of_stream(stream: RawStream) -> Option<(Self, super::Stream)> {
        match stream {
            RawStream::Cuda { context, stream } => {
                Some((Self::Cuda(Context(context)), super::Stream(stream)))
            }
            RawStream::Hip { device, stream } => Some((Self::Hip(device), super::Stream(stream))),
            _ => None,
        }
    }

    pub fn api(self) -> Api {
        if let Self::Cuda(_) = self { Api::Cuda } else { Api::Hip }
    }

    pub fn raw(self) -> RawDevice {
        match self {
            Self::Cuda(context) => RawDevice::cuda(context.0),
            Self::Hip(device) => RawDevice::hip(device),
        }
    }

    pub fn raw_stream(self, stream: super::Stream) -> RawStream {
        match self {
            Self::Cuda(context) => RawStream::cuda(context.0, stream.0),
            Self::Hip(device) => RawStream::hip(device, stream.0),
        }
    }
}

impl Driver {
    #[inline]
    pub fn current(&self) -> Result<Scope> {
        // SAFETY: both only write to the place given.
        unsafe {
            match self.api {
                Api::Cuda => fetch(|context| self.current_context(context)).map(Scope::Cuda),
                Api::Hip => fetch(|device| self.current_device(device)).map(Scope::Hip),
            }
        }
    }

    /// # Safety
    /// The context is valid or null.
    #[inline]
    pub unsafe fn make_current(&self, scope: Scope) -> Result<()> {
        match scope {
            // SAFETY: by this function's terms.
            Scope::Cuda(context) => unsafe { self.set_context(context) }.ok(),
            // SAFETY: the driver checks the number.
            Scope::Hip(device) => unsafe { self.set_device(device) }.ok(),
        }
    }

    /// # Safety
    /// The context stays valid while the result lives.
    #[inline]
    pub unsafe fn bind(&'static self, scope: Scope) -> Result<Bound> {
        let _busy = exit::Busy::call()?;
        let previous = self.current()?;
        let (switched, mut mode) = (previous != scope, CAPTURE_RELAXED.of(self.api));
        // SAFETY: by this function's terms.
        let exchanged = unsafe {
            if switched {
                self.make_current(scope)?;
            }
            self.exchange_capture_mode(&mut mode).code == 0
        };
        let capture_mode = (exchanged && mode != CAPTURE_RELAXED.of(self.api)).then_some(mode);
        Ok(Bound {
            driver: self,
            previous,
            switched,
            capture_mode,
            _busy,
            _this_thread: PhantomData,
        })
    }
}

impl Bound {
    /// Runs the user's code, which may leave any context current.
    pub fn lend<R>(mut self, work: impl FnOnce() -> R) -> R {
        self.switched = true;
        work()
    }
}

impl Deref for Bound {
    type Target = Driver;

    #[inline]
    fn deref(&self) -> &Driver {
        self.driver
    }
}

impl Drop for Bound {
    #[inline]
    fn drop(&mut self) {
        if exit::has_begun() {
            return;
        }
        // SAFETY: both are what this thread had before.
        unsafe {
            if let Some(mode) = &mut self.capture_mode {
                _ = self.driver.exchange_capture_mode(mode);
            }
            if self.switched {
                _ = self.driver.make_current(self.previous);
            }
        }
    }
}
