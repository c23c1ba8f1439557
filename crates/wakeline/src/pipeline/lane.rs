//! What an item is lent.

use std::fmt;
use std::sync::{Arc, Weak};

use super::tasks::Alarm;
use crate::{Device, Stream};
use wakeline_hal::support::sync::Mutex;

/// A stream and your state, lent to one item of a [`Pipeline`](crate::Pipeline).
///
/// It goes back when it is dropped, on any thread. Usually that is the end of the item's future.
///
/// - Drop it once the work is queued, and the next item may queue behind on the same stream. They
///   then share their waits, and a failure of the stream.
/// - Return it in the result, and the consumer can read the state with no copy. The pipeline waits
///   while all its lanes are held.
///
/// If its stream fails or its holder panics, it is replaced: the same id, with a new stream and a
/// new state. An item that only returns `Err` leaves it as it is.
///
/// ```
/// async fn round_trip(lane: wakeline::Lane, data: Vec<u8>) -> wakeline::Result<Vec<u8>> {
///     let download = lane.stream().download(&lane.stream().upload(&data)?);
///     drop(lane);
///     download.await
/// }
/// ```
pub struct Lane<S = ()> {
    pub(super) id: usize,
    pub(super) device_index: usize,
    pub(super) stream: Stream,
    /// `None` only on the way back.
    pub(super) state: Option<S>,
    pub(super) home: Weak<Home<S>>,
}

/// Where lanes come back to.
pub(super) struct Home<S> {
    /// Each lane's id, and its state unless it is to be replaced.
    pub returned: Mutex<Vec<(usize, Option<S>)>>,
    pub alarm: Arc<Alarm>,
}

const HAS_STATE: &str = "a lane has its state until it goes back";

impl<S> Lane<S> {
    /// Its number, which no other lane of the pipeline has. Ids count from 0, across all devices.
    pub fn id(&self) -> usize {
        self.id
    }

    /// Its stream, which no other lane has.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// The place of its device among those given to [`across`](crate::Pipeline::across), with
    /// which to look up that device's kernels.
    pub fn device_index(&self) -> usize {
        self.device_index
    }

    /// What [`Pipeline::state`](crate::Pipeline::state) made, as the last item left it.
    #[expect(clippy::missing_panics_doc, reason = "only a lane that is going back has no state")]
    pub fn state(&self) -> &S {
        self.state.as_ref().expect(HAS_STATE)
    }

    /// The state, to change.
    pub fn state_mut(&mut self) -> &mut S {
        self.parts().1
    }

    /// The stream and the state together, for a call that writes a buffer in the state.
    #[expect(clippy::missing_panics_doc, reason = "only a lane that is going back has no state")]
    pub fn parts(&mut self) -> (&Stream, &mut S) {
        (&self.stream, self.state.as_mut().expect(HAS_STATE))
    }

    /// Adds to the item's weight in [`depth_bytes`](crate::Pipeline::depth_bytes), for memory that
    /// it holds and the stream does not copy.
    pub fn charge(&self, bytes: usize) {
        self.stream.count_traffic(bytes);
    }

    /// Has the lane replaced. The item's result then neither waits for the work that is left on the
    /// stream nor shows its failure, which suits an item that has timed out or has fallen back.
    pub fn discard(mut self) {
        self.state = None;
    }
}

impl<S> Drop for Lane<S> {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        // A panic may have left the state half changed.
        let state = self.state.take_if(|_| !std::thread::panicking());
        home.returned.lock().push((self.id, state));
        home.alarm.ring(None);
    }
}

impl<S> fmt::Debug for Lane<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lane({} on {})", self.id, self.device().info())
    }
}
