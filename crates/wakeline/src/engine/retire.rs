//! Follows the driver's progress, and lets go of what it has finished with.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Wake;

use wakeline_core::Line;

use wakeline_hal::{Origin, Priority};

use super::needs::dependency;
use super::op::Need;
use super::stream::{Flight, InFlight, StreamState};
use crate::reactor::{Counter, Followed, Point, Until};
use wakeline_hal::support::role::Role;
use wakeline_hal::support::unwind::contain;

impl Followed for StreamState {
    fn settle(&self, _: &Counter, limit: u64) -> Option<Point> {
        self.feed_saved();
        let progress = self.queue.get()?.query();
        let Some((from, error)) = progress.fault else {
            let news = progress.reached > self.counter.retired();
            return news.then(|| self.publish(progress.reached.min(limit)))?;
        };
        self.fail(from, &error);
        // Published before `note` can fail the whole device, so that the work before the fault stays good.
        let unsettled = self.publish(progress.reached.min(limit));
        self.device.note(&error);
        unsettled
    }

    fn rehearse(&self) {
        // The clone is dropped under the lock, or it could keep the memory of a command that has been
        // reported finished.
        self.flight.lock().commands.iter().take(1).for_each(|first| drop(first.held.clone()));
        self.publish(0);
    }

    fn notify(&self, value: u64) -> bool {
        self.feed_saved();
        let mut flight = self.flight.lock();
        if value > flight.recorded {
            flight.to_notify.insert(value);
            return true;
        }
        drop(flight);
        self.queue.get().is_some_and(|queue| queue.notify(value, &self.bell))
    }

    fn word(&self) -> Option<(&Line, u64)> {
        self.queue.get()?.word().map(|word| (word, 0))
    }

    fn is_submitted(&self, value: u64) -> bool {
        self.flight.lock().recorded >= value
    }

    fn hold_before(&self, value: u64) -> Option<(Point, Until)> {
        let flight = self.flight.lock();
        let (waiter, until) = flight.hold.as_ref().filter(|_| value > flight.submitted)?;
        // Failed work needs no outcome any more, though the feeder has yet to see that.
        let has_failed = self.counter.outcome(flight.submitted + 1, Until::Resolved).is_some();
        (*until == Until::Retired || !has_failed).then(|| (waiter.point(), *until))
    }
}

impl Flight {
    fn has_finished(&self, reached: u64) -> bool {
        self.commands.front().is_some_and(|first| first.value <= reached)
    }

    /// The oldest command, if the driver has finished with it.
    fn take_finished(&mut self, reached: u64) -> Option<InFlight> {
        let done = self.commands.pop_front_if(|first| first.value <= reached)?;
        self.staged -= done.staged;
        self.weight -= done.weight;
        if self.commands.is_empty() && self.commands.capacity() > 1024 {
            self.commands = VecDeque::new();
        }
        Some(done)
    }
}

impl StreamState {
    /// Publishes that the driver has reached `reached`, as far as the outcome is known.
    fn publish(&self, reached: u64) -> Option<Point> {
        let mut flight = self.flight.lock();
        // A command can finish before the thread that submitted it has put it in the list.
        let mut reached = reached.min(flight.submitted);
        let mut unsettled = None;
        while let Some((by, need)) = flight.native_waits.front().filter(|(by, _)| *by <= reached) {
            let (by, point, inherits) = (*by, need.point(), !matches!(need, Need::Order(_)));
            match point.status(Until::Resolved) {
                None => {
                    (reached, unsettled) = (by - 1, Some(point.clone()));
                    break;
                }
                // The wait stays listed until the failure is published, so that no other thread can advance
                // the counter past it as a success.
                Some(Err(error))
                    if inherits && self.counter.outcome(by, Until::Resolved).is_none() =>
                {
                    drop(flight);
                    self.fail(by, &dependency(&error));
                    flight = self.flight.lock();
                }
                Some(_) => drop(flight.native_waits.pop_front()),
            }
        }
        loop {
            // Dropped under the lock, or another thread could end a wait while we still held its memory.
            // The drop only fills a pool or queues a chore: it runs no driver's or user's code.
            drop(flight.take_finished(reached));
            let more = flight.has_finished(reached);
            drop(flight);
            if !more {
                break;
            }
            flight = self.flight.lock();
        }
        self.counter.advance(reached);
        unsettled
    }

    /// Keeps the stream alive until `value` has retired, and then releases its work, even if nobody waits.
    /// A record must already cover `value`.
    pub(super) fn sweep_after(self: &Arc<Self>, value: u64) {
        if self.swept.swap(value, Relaxed) != value {
            Arc::new(Sweep { stream: self.clone(), value }).wait();
        }
    }
}

/// Sees to it that what the work up to `point` holds is released, with no further call.
pub(crate) fn release_after(point: &Point) {
    if point.counter.retired() < point.counter.knowable(point.value)
        && let Some(stream) = StreamState::of(&point.counter)
    {
        stream.sweep_after(stream.cover(point.value));
    }
}

/// What a user's clones of a stream share. The stream outlives it until its work is done.
pub(crate) struct StreamHandle(pub Arc<StreamState>);

impl Drop for StreamHandle {
    fn drop(&mut self) {
        release_after(&self.0.counter.at(self.0.backlog.count().0));
    }
}

struct Sweep {
    stream: Arc<StreamState>,
    value: u64,
}

impl Sweep {
    fn wait(self: Arc<Self>) {
        // On a stream that is lost partway, the work before that still has to be followed.
        let counter = &self.stream.counter;
        while !self.is_over()
            && counter
                .enter(counter.knowable(self.value), Until::Retired, self.clone().into())
                .is_none()
        {}
    }

    fn is_over(&self) -> bool {
        self.stream.counter.retired() >= self.stream.counter.knowable(self.value)
    }
}

impl Wake for Sweep {
    fn wake(self: Arc<Self>) {
        if self.is_over() {
            return;
        }
        self.stream.device.clone().feeder.spawn(move || {
            Role::Runtime.during(|| self.stream.counter.refresh());
            self.wait();
        });
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        let (device, counter) = (self.device.clone(), self.counter.clone());
        counter.link.iter().for_each(|link| link.book());
        device.streams.lock().remove(self.slot);
        let (queue, mut commands) =
            (self.queue.take(), std::mem::take(&mut self.flight.lock().commands));
        let origin = std::mem::replace(&mut self.origin, Origin::New(Priority::Normal));
        self.device.chores.spawn(move || {
            // Wakes any waiters that were left for the reactor's next visit, as the reactor may end with
            // this stream.
            counter.advance(0);
            // Only a lost stream has work left. What the driver may still be using is leaked.
            let reached = queue
                .as_ref()
                .filter(|_| !commands.is_empty())
                .map_or(0, |queue| queue.query().reached);
            commands.drain(..).filter(|command| command.value > reached).for_each(std::mem::forget);
            contain(|| drop((queue, origin)));
            drop(device);
        });
    }
}
