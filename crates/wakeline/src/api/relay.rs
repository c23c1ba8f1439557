//! Events that another library made.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::Outside;
use wakeline_hal::support::fork::Local;

use super::event::call_site;
use crate::engine::RelayState;
use crate::{Device, Event, RawEvent, RawStream, Result};

/// Makes another library's CUDA, HIP or OpenCL events awaitable. Make one with [`Device::relay`], and
/// keep it: it holds the streams that do the waiting. Clones share those.
///
/// ```
/// use wakeline::{RawEvent, Relay};
///
/// async fn finished(relay: &Relay, theirs: usize) -> wakeline::Result<()> {
///     // SAFETY: `theirs` is a `cudaEvent_t` of the relay's context, which nobody destroys meanwhile.
///     let event = unsafe { relay.follow(RawEvent::cuda(theirs as _)) };
///     // From here on it may be recorded again, or destroyed.
///     event.await
/// }
/// ```
#[derive(Clone)]
pub struct Relay(Local<Arc<RelayState>>);

impl Device {
    /// A [`Relay`] for the events of this device's context. Its waits use the device's plan, and count
    /// in the device's [`stats`](Self::stats).
    pub fn relay(&self) -> Relay {
        Relay(Local::new(Arc::new(RelayState::new(self.0.clone()))))
    }
}

impl Relay {
    /// Our event for the work that `event` stands for now. Recording that again or destroying it later
    /// changes nothing, and one that was never recorded counts as finished. The work's duration counts
    /// from this call, and is learnt for each call site and [`key`](Event::key).
    ///
    /// A slow event holds up no other on OpenCL. On CUDA and HIP each unfinished one takes a stream,
    /// even if nobody awaits it any more, so that holds while the hardware has a queue for each: by
    /// default 8 on CUDA, and 4 on HIP.
    ///
    /// The result fails with the driver's error if the work does. It also fails if `event` is null or of
    /// another back end: the CPU device, Vulkan and Metal have no such events. For Vulkan, see
    /// [`Device::adopt_semaphore`].
    ///
    /// # Safety
    /// `event` is valid during the call, and is of the device's context.
    #[track_caller]
    pub unsafe fn follow(&self, event: RawEvent) -> Event {
        // SAFETY: by this function's terms.
        unsafe { self.event_of(Outside::Event(event)) }
    }

    /// On CUDA and HIP, our event for the work that `order` makes the given stream wait for, as a DLPack
    /// producer does. It is for the Python package, and is not part of the stable API.
    ///
    /// # Safety
    /// `order` only queues a few waits on the stream, and does not keep it.
    #[doc(hidden)]
    #[track_caller]
    pub unsafe fn follow_ordered(&self, mut order: impl FnMut(RawStream) -> Result<()>) -> Event {
        // SAFETY: it is no event, so there are no terms but this function's.
        unsafe { self.event_of(Outside::Ordered(&mut order)) }
    }

    /// # Safety
    /// An event is valid during the call.
    #[track_caller]
    unsafe fn event_of(&self, outside: Outside<'_>) -> Event {
        let site = call_site();
        // SAFETY: by this function's terms.
        let end = self.0.get().and_then(|state| unsafe { state.follow(outside, site) });
        end.map_or_else(|error| Event::failed(&error), Event::new)
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Relay({})", self.0.device.info)
    }
}
