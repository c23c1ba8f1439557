//! The context's events, which are reused as destroying one may block, and its clock.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use wakeline_core::Time;

use super::sys::{self, Api, Bound, fetch};
use crate::Result;
use crate::support::sync::Mutex;

/// The driver gives the time between two events as an `f32`. Within this many milliseconds of the
/// reference, that is finer than the device's own clock.
const PRECISE: f32 = 500.0;
/// The time given to the first stamp, far enough from 0 for those that turn out to be earlier.
const ORIGIN: Duration = Duration::from_secs(1 << 30);
/// The device's clock gains less than one part in this many on the host's.
const DRIFT: u32 = 1000;

/// A shared event. It is not reused for another record while any clone lives.
pub(super) type CudaEvent = Arc<EventHandle>;

pub(super) struct EventHandle {
    pub raw: sys::Event,
    timed: bool,
}

#[derive(Default)]
pub(super) struct Events {
    /// The untimed ones, and the timed ones.
    spare: [Mutex<VecDeque<CudaEvent>>; 2],
    /// A finished timed event, and its time.
    reference: Mutex<Option<(CudaEvent, Duration)>>,
    /// The latest reading of the clock for a timed mark.
    pub reading: Mutex<Option<(Time, CudaEvent)>>,
    /// The reading from when the device was opened, which none of its work can have delayed.
    pub first_reading: Mutex<Option<(Time, CudaEvent)>>,
    /// The reading that was delayed least, on the host's clock and on the device's.
    best_reading: Mutex<Option<(Time, Duration)>>,
}

impl Events {
    /// An event that a thread can sleep on. It goes back through [`put`](Self::put).
    pub fn take(&self, driver: &Bound, timed: bool) -> Result<CudaEvent> {
        let mut spare = self.spare[usize::from(timed)].lock();
        let unused = spare.iter_mut().position(|event| Arc::get_mut(event).is_some());
        if let Some(event) = unused.and_then(|place| spare.remove(place)) {
            return Ok(event);
        }
        drop(spare);
        // HIP sleeps only on an event whose flags are exactly the blocking one.
        let untimed = !timed && driver.api == Api::Cuda;
        let flags = sys::EVENT_BLOCKING.flag(driver.api)
            | if untimed { sys::EVENT_UNTIMED.flag(driver.api) } else { 0 };
        // SAFETY: the call only writes the handle.
        let raw = fetch(|event| unsafe { driver.event_create(event, flags) })?;
        Ok(Arc::new(EventHandle { raw, timed }))
    }

    pub fn put(&self, event: CudaEvent) {
        self.spare[usize::from(event.timed)].lock().push_back(event);
    }

    /// All that have been put back, for the context to destroy.
    pub fn take_all(&self) -> impl Iterator<Item = sys::Event> {
        self.spare
            .iter()
            .flat_map(|spare| std::mem::take(&mut *spare.lock()))
            .map(|event| event.raw)
    }

    /// When a finished timed event finished. The driver has no clock, only differences.
    pub fn time(&self, driver: &Bound, event: &CudaEvent) -> Result<Duration> {
        let mut reference = self.reference.lock();
        if let Some((host, first)) = self.first_reading.lock().take()
            // SAFETY: the event is valid.
            && unsafe { driver.event_query(first.raw) }.code == 0
        {
            *reference = Some((first, ORIGIN));
            self.relate(host, ORIGIN);
        }
        let Some((start, at)) = &*reference else {
            return Ok(reference.insert((event.clone(), ORIGIN)).1);
        };
        // SAFETY: both events are valid, and the call only writes the time.
        let millis = fetch(|millis| unsafe { driver.event_elapsed(millis, start.raw, event.raw) })?;
        let gap = Duration::try_from_secs_f64(f64::from(millis.abs()) / 1e3).unwrap_or_default();
        let time = if millis < 0.0 { at.saturating_sub(gap) } else { at.saturating_add(gap) };
        if millis.abs() > PRECISE {
            *reference = Some((event.clone(), time));
        }
        Ok(time)
    }

    /// The host's time when the device's clock read `device`, which was after `host`. A reading that
    /// shares a hardware queue with other work is delayed by it, and then an older one says more.
    pub fn relate(&self, host: Time, device: Duration) -> Time {
        let mut best = self.best_reading.lock();
        if let Some((best_host, best_device)) = *best {
            let Some(age) = device.checked_sub(best_device) else { return host };
            let earliest = best_host + (age - age / DRIFT);
            if earliest > host {
                return earliest;
            }
        }
        best.insert((host, device)).0
    }
}
