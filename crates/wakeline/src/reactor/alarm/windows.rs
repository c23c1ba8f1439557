//! A high-resolution waitable timer, which is not tied to the 15.6 ms tick.

use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::time::Duration;
use std::{io, ptr};

use windows_sys::Win32::System::Threading::{
    CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, CreateWaitableTimerExW, INFINITE, SetWaitableTimer,
    TIMER_ALL_ACCESS, WaitForSingleObject,
};

pub(crate) struct System(OwnedHandle);

impl System {
    pub fn new() -> io::Result<Self> {
        // SAFETY: null asks for the default security and no name.
        let create = |flags| unsafe {
            CreateWaitableTimerExW(ptr::null(), ptr::null(), flags, TIMER_ALL_ACCESS)
        };
        // Before Windows 10 1803 there is only the coarse kind.
        let timer = [CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, 0]
            .into_iter()
            .map(create)
            .find(|timer| !timer.is_null());
        let timer = timer.ok_or_else(io::Error::last_os_error)?;
        // SAFETY: the handle is new, and ours.
        Ok(Self(unsafe { OwnedHandle::from_raw_handle(timer) }))
    }
}

impl super::Alarm for System {
    fn set(&self, after: Duration) {
        // A negative time is relative, in units of 100 ns.
        let due = -i64::try_from(after.as_nanos() / 100).unwrap_or(i64::MAX).max(1);
        // SAFETY: the handle is a live timer, and no completion routine is given.
        unsafe { SetWaitableTimer(self.0.as_raw_handle(), &due, 0, None, ptr::null(), 0) };
    }

    fn wait(&self) {
        // SAFETY: the handle is a live timer.
        unsafe { WaitForSingleObject(self.0.as_raw_handle(), INFINITE) };
    }
}
