//! Saves up the small work of a pipeline's items, and hands it to the driver as one list for each stream.
//!
//! While a stream is in a burst, its operations gather in its backlog. They are fed when the burst ends,
//! and sooner if anything may depend on them: an item is the user's code, and may block.

use std::sync::Arc;

use wakeline_hal::Command;
use wakeline_hal::support::role::Role;

use super::StreamState;
use super::op::Action;

/// The most entries that a stream saves up. A longer list would save little more of the cost of starting
/// the device.
const MOST_SAVED: usize = 128;

/// The streams that are saving up their work. [`end`](Self::end) must follow before any wait.
#[derive(Default)]
pub(crate) struct Burst(Vec<Arc<StreamState>>);

impl Burst {
    /// Has `stream` save up its work, if that pays and the stream has no backlog.
    pub fn add(&mut self, stream: &Arc<StreamState>) {
        if stream.device.backend.gains_from_bursts() && stream.may_submit() && stream.backlog.save()
        {
            self.0.push(stream.clone());
        }
    }

    /// Gives the driver all the lists, and only then flushes, so that they start together.
    pub fn end(&mut self) {
        if self.0.is_empty() {
            return;
        }
        Role::Runtime.during(|| {
            self.0.retain(|stream| stream.backlog.take_saved());
            self.0.iter().for_each(StreamState::feed_in_burst);
            self.0.drain(..).for_each(|stream| stream.feed_batch());
        });
    }
}

impl Drop for Burst {
    fn drop(&mut self) {
        self.end();
    }
}

impl StreamState {
    /// Ends this stream's part in a burst, if it is in one.
    #[inline]
    pub(super) fn feed_saved(&self) {
        let Some(this) = self.backlog.is_saving().then(|| self.me.upgrade()).flatten() else {
            return;
        };
        match (this.backlog.take_saved(), this.may_submit()) {
            (true, true) => Role::Runtime.during(|| this.feed_batch()),
            (true, false) => this.schedule(),
            (false, _) => {}
        }
    }

    /// Ends this stream's part in a burst, if it cannot save an operation of `bytes` more.
    #[inline]
    pub(super) fn make_room_in_burst(&self, bytes: usize) {
        if self.backlog.is_saving() && !self.backlog.has_room_below(MOST_SAVED, bytes) {
            self.feed_saved();
        }
    }
}

impl Action {
    /// Whether it may run a closure. Such work is never left saved up, as its caller may block until
    /// the closure has run, with no call that we would see.
    #[inline]
    pub(super) fn may_run_a_closure(&self) -> bool {
        matches!(self, Self::Call(_) | Self::Replay(_) | Self::Driver(Command::Foreign { .. }))
    }
}
