//! Owned OpenCL objects, the driver's codes as errors, and its strings as text.

use std::ffi::c_void;

use cl3::error_codes::*;
use cl3::event::{CL_EVENT_COMMAND_EXECUTION_STATUS, CL_QUEUED, CL_SUBMITTED, get_event_info};
use cl3::info_type::InfoType;

use crate::common::exit::{Busy, FirstLaunch, LaunchStage};
use crate::{Error, ErrorKind, Result};

/// Names the call that a `cl3` result came from.
pub(super) trait Call<T> {
    fn call(self, name: &'static str) -> Result<T>;
}

impl<T> Call<T> for Result<T, i32> {
    #[inline]
    fn call(self, name: &'static str) -> Result<T> {
        self.map_err(|code| {
            let (kind, text) = match code {
                CL_MEM_OBJECT_ALLOCATION_FAILURE
                | CL_OUT_OF_HOST_MEMORY
                | CL_INVALID_BUFFER_SIZE => (ErrorKind::OutOfMemory, error_text(code)),
                CL_DEVICE_NOT_AVAILABLE => (ErrorKind::DeviceLost, error_text(code)),
                DLOPEN_FUNCTION_NOT_AVAILABLE => {
                    (ErrorKind::Driver, "a symbol missing from the OpenCL library")
                }
                _ => (ErrorKind::Driver, error_text(code)),
            };
            Error::vendor(kind, name, code.into(), text)
        })
    }
}

/// A string that the driver gave, up to its NUL. Wine asks for a longer buffer than it fills, and `cl3`
/// keeps the rest, which would spoil the last word.
pub(super) fn up_to_nul(answer: InfoType) -> String {
    String::from(answer).split('\0').take(1).collect()
}

/// One reference to an OpenCL object, released on drop.
pub(super) struct Owned {
    raw: *mut c_void,
    release: unsafe fn(*mut c_void) -> Result<(), i32>,
}

// SAFETY: OpenCL's objects may be used from any thread. Kernels, the exception, have a lock.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

macro_rules! owners {
    ($($kind:ident => $release:path),*) => {$(
        /// Takes over the reference that a creating call has just given.
        pub fn $kind(raw: *mut c_void) -> Self {
            Self { raw, release: $release }
        }
    )*};
}

impl Owned {
    owners! {
        context => cl3::context::release_context,
        queue => cl3::command_queue::release_command_queue,
        memory => cl3::memory::release_mem_object,
        program => cl3::program::release_program,
        kernel => cl3::kernel::release_kernel,
        event => cl3::event::release_event
    }

    /// Another reference to this, which is an event.
    pub fn share_event(&self) -> Result<Self> {
        // SAFETY: the event is alive, and the new reference gets an owner.
        unsafe { cl3::event::retain_event(self.raw) }.call("clRetainEvent")?;
        Ok(Self::event(self.raw))
    }

    #[inline]
    pub fn raw(&self) -> *mut c_void {
        self.raw
    }
}

impl FirstLaunch for Owned {
    fn stage(&self) -> LaunchStage {
        match get_event_info(self.raw, CL_EVENT_COMMAND_EXECUTION_STATUS).map(i32::from) {
            Ok(CL_QUEUED) => LaunchStage::Queued,
            Ok(CL_SUBMITTED) => LaunchStage::Compiling,
            _ => LaunchStage::Started,
        }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // Any object may hold the last reference to a program or a context.
        let Some(_busy) = Busy::try_enter() else { return };
        // SAFETY: the reference is ours, and not used again. A release that fails only leaks.
        _ = unsafe { (self.release)(self.raw) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_drivers_string_ends_at_its_first_nul() {
        let answer = InfoType::VecUchar(b"cl_khr_fp16 cl_khr_fp64\0\xff left over\0".to_vec());
        assert_eq!(up_to_nul(answer), "cl_khr_fp16 cl_khr_fp64");
    }
}
