//! What a pipeline needs to know of a stream that it has lent.

use std::sync::atomic::Ordering::Relaxed;

use crate::engine::Burst;
use crate::reactor::Until;
use crate::{Event, Result, Stream};

impl Stream {
    /// Returns an error if the stream is known to have failed.
    pub(crate) fn check(&self) -> Result<()> {
        self.state().check()
    }

    /// The event of all the work queued so far, unless that is known to have succeeded.
    pub(crate) fn unfinished(&self) -> Option<Event> {
        let state = self.0.get().ok().map(|handle| &handle.0);
        let outcome =
            state.and_then(|state| state.counter.outcome(state.backlog.count().0, Until::Resolved));
        (outcome != Some(true)).then(|| self.record())
    }

    /// The event of the allocations that the work queued so far needs. It does not wait for that work.
    pub(crate) fn allocated(&self) -> Event {
        let all = self.0.get().map(|handle| handle.0.allocations.lock().clone());
        Event::all(all.into_iter().flatten().map(Event::at))
    }

    pub(crate) fn join(&self, burst: &mut Burst) {
        self.0.get().iter().for_each(|handle| burst.add(&handle.0));
    }

    pub(crate) fn traffic(&self) -> usize {
        self.state().traffic.load(Relaxed)
    }

    pub(crate) fn count_traffic(&self, bytes: usize) {
        self.state().traffic.fetch_add(bytes, Relaxed);
    }
}
