//! OpenCL's own calls, as another library would make them.

pub mod shim;

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use cl3::command_queue::enqueue_barrier_with_wait_list;
use cl3::device::{CL_DEVICE_PROFILING_TIMER_RESOLUTION, get_device_info};
use cl3::event::{create_user_event, retain_event, set_user_event_status};
use wakeline::{Raw, RawDevice, RawStream, Result, Stream};

use crate::context::{Outcome, skip};

/// Skips the case on an OpenCL device that has no timer.
pub fn needs_timer(stream: &Stream) -> Outcome {
    let RawDevice::OpenCl { device, .. } = stream.device().raw() else { return Ok(()) };
    match get_device_info(device, CL_DEVICE_PROFILING_TIMER_RESOLUTION).map(usize::from) {
        Ok(0) => skip("the device has no timer: CL_DEVICE_PROFILING_TIMER_RESOLUTION is 0"),
        _ => Ok(()),
    }
}

/// Another library's work, which is held until a case makes it fail.
pub struct Doomed(usize);

impl Doomed {
    /// Queues a barrier behind a user event, and hands both events to the stream. Intel's runtime
    /// for the CPU shows a failure only in the user event, and rusticl in nothing after the barrier.
    pub fn queue(stream: &Stream) -> Result<Self> {
        let RawDevice::OpenCl { context, .. } = stream.device().raw() else { unreachable!() };
        let cause = create_user_event(context).expect("a user event").expose_provenance();
        let work = move |raw: &Raw| {
            let RawStream::OpenCl { queue, .. } = raw.stream else { unreachable!() };
            let cause: *mut c_void = with_exposed_provenance_mut(cause);
            // SAFETY: the queue and both events are alive. One reference to each is never released,
            // as PoCL frees a failed event that nobody holds while it still uses it.
            unsafe {
                let barrier = enqueue_barrier_with_wait_list(queue, 1, &cause).expect("a barrier");
                for event in [cause, barrier] {
                    retain_event(event).expect("a reference");
                    raw.adopt_event(event);
                }
            }
            Ok(())
        };
        // SAFETY: the closure queues one barrier on the given stream.
        unsafe { stream.enqueue((), work) }.map(|()| Self(cause))
    }

    pub fn fail(self) {
        set_user_event_status(with_exposed_provenance_mut(self.0), -1).expect("a failed status");
    }
}
