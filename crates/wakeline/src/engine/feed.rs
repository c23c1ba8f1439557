//! Hands entries to the driver, in order. All of this runs with the backlog's turn, on a caller's
//! thread or on the feeder's, and none of it blocks.

use std::sync::Arc;
use std::task::{Wake, Waker};

use wakeline_core::Bell;

use wakeline_hal::{Command, Error, Queue, Result};

use super::backlog::{Entry, Released};
use super::held::Held;
use super::op::{Action, Need, Op};
use super::stream::{Flight, InFlight, StreamState};
use crate::reactor::{Completer, Owner, Point, Until, note_hold};
use wakeline_hal::support::role::{Role, Stall};
use wakeline_hal::support::unwind::catch;

/// The feeder moves on to another stream after this many entries.
const BATCH: usize = 256;
/// A stream records at least this often, in operations and in staged bytes, to release memory.
const RECORD_EVERY: (u64, usize) = (256, 16 << 20);
/// The most staged bytes in the driver. Beyond it, and the queue's depth, work stays in the backlog.
const MOST_STAGED: usize = 256 << 20;

enum Fed {
    /// With the bytes of the operation, if it was one.
    Done(Option<usize>),
    Blocked(Entry<Op>),
    /// The driver took nothing of the operation with this value and these bytes.
    Refused(u64, usize, Error),
}

impl Wake for StreamState {
    fn wake(self: Arc<Self>) {
        if self.backlog.wake() {
            self.schedule();
        }
    }
}

impl StreamState {
    pub(super) fn schedule(self: &Arc<Self>) {
        let this = self.clone();
        self.device.feeder.spawn(move || {
            this.device.backend.bound(|| Role::Runtime.during(|| this.feed_batch()));
        });
    }

    fn feed_batch(self: &Arc<Self>) {
        let hold = self.flight.lock().hold.take();
        drop(hold);
        let mut done = None;
        for _ in 0..BATCH {
            let Some(entry) = self.backlog.pop(done.take()) else { break };
            done = match self.feed(entry) {
                Fed::Done(bytes) => bytes,
                Fed::Blocked(entry) => return self.hold(entry),
                Fed::Refused(value, bytes, error) => {
                    self.fail(value, &error);
                    self.flight.lock().submitted = value;
                    Some(bytes)
                }
            };
        }
        self.flush();
        self.released(self.backlog.release(done));
    }

    /// Feeds the caller's own entry. A refusal is then the caller's, and leaves the stream well.
    pub(super) fn feed_directly(self: &Arc<Self>, entry: Entry<Op>) -> Result<()> {
        let (done, result) = match self.feed(entry) {
            Fed::Done(bytes) => (bytes, Ok(())),
            Fed::Blocked(entry) => {
                self.hold(entry);
                return Ok(());
            }
            Fed::Refused(value, bytes, error) => {
                self.flight.lock().native_waits.retain(|(by, _)| *by != value);
                if !self.backlog.retract() {
                    self.flight.lock().submitted = value;
                }
                (Some(bytes), Err(error))
            }
        };
        self.flush();
        self.released(self.backlog.release(done));
        result
    }

    fn hold(self: &Arc<Self>, entry: Entry<Op>) {
        self.flush();
        self.released(self.backlog.hold(entry));
    }

    #[inline]
    fn released(self: &Arc<Self>, released: Released) {
        if released.schedule {
            self.schedule();
        }
        if let Some(left) = released.left {
            self.room.advance(left);
        }
    }

    fn is_lost(&self, value: u64) -> bool {
        self.counter.outcome(value, Until::Retired) == Some(false)
    }

    /// Gives up on all that no record covers, after a call without which it may never show.
    fn lose_unrecorded(&self, error: &Error) {
        self.device.note(error);
        let recorded = self.flight.lock().recorded;
        self.lose(recorded + 1, error);
    }

    fn flush(&self) {
        let Some(queue) = self.queue.get().filter(|_| self.device.check().is_ok()) else {
            return;
        };
        if let Err(error) = queue.flush() {
            // Not even recorded work is sure to start now.
            self.device.note(&error);
            self.lose(0, &error);
        }
    }

    /// The queue, unless the stream is lost at `value`.
    #[inline]
    fn queue_for(&self, value: u64) -> Option<&dyn Queue> {
        if self.is_lost(value) {
            return None;
        }
        if self.queue.get().is_none() {
            let queue = self.device.backend.queue(&self.origin);
            _ = self.queue.set(queue.inspect_err(|error| self.lose_unrecorded(error)).ok()?);
        }
        self.queue.get().map(|queue| &**queue)
    }

    fn feed(self: &Arc<Self>, entry: Entry<Op>) -> Fed {
        let Entry::Op { value, bytes, mut op } = entry else {
            self.record_submitted();
            return Fed::Done(None);
        };
        if !self.prepare(value, &mut op) {
            return Fed::Blocked(Entry::Op { value, bytes, op });
        }
        let queue = self
            .queue_for(value)
            .filter(|_| self.counter.outcome(value, Until::Resolved).is_none());
        let held = match (op.action, queue) {
            (Action::Driver(mut command), Some(queue)) => {
                let allocated = Held::check_allocated(&command);
                // SAFETY: the call validated the command. Its needs are met, which orders it after
                // all that it conflicts with, and it stays in flight until a query has passed it.
                let submit = |()| unsafe { queue.submit(value, &mut command) };
                if let Err(error) = allocated.and_then(submit) {
                    self.device.note(&error);
                    self.discard(Action::Driver(command));
                    return Fed::Refused(value, bytes, error);
                }
                Some(Held::of(command))
            }
            (action, _) => {
                self.discard(action);
                None
            }
        };
        tracing::trace!(stream = self.id, value, "submit");
        let mut flight = self.flight.lock();
        flight.submitted = value;
        if let Some(held) = held {
            flight.commands.push_back(InFlight { value, staged: bytes, held });
            flight.staged += bytes;
            flight.staged_unrecorded += bytes;
        }
        let much_staged = flight.staged_unrecorded >= RECORD_EVERY.1;
        if much_staged || value - flight.recorded >= RECORD_EVERY.0 {
            drop(flight);
            self.record_submitted();
            self.counter.refresh();
            if much_staged {
                self.sweep_after(value);
            }
        }
        Fed::Done(Some(bytes))
    }

    /// Drops work that will not run. A closure goes to a worker, as its destructor may block.
    fn discard(&self, action: Action) {
        if matches!(action, Action::Call(_) | Action::Driver(Command::Foreign { .. })) {
            self.device.workers.spawn(|| drop(action));
        }
    }

    /// Records all that has been fed, and arms the notifications that waited for that.
    fn record_submitted(&self) {
        let Flight { submitted, recorded, .. } = *self.flight.lock();
        let Some(queue) = self.queue_for(submitted).filter(|_| submitted > recorded) else {
            return;
        };
        if let Err(error) = queue.record(submitted) {
            return self.lose_unrecorded(&error);
        }
        let mut flight = self.flight.lock();
        (flight.recorded, flight.staged_unrecorded) = (submitted, 0);
        while flight.to_notify.first().is_some_and(|value| *value <= submitted) {
            let value = flight.to_notify.pop_first().unwrap_or(submitted);
            drop(flight);
            if !queue.notify(value, &self.bell) {
                self.counter.poll_for(value);
            }
            flight = self.flight.lock();
        }
    }

    /// Meets the operation's needs, and runs it if it is a call. False if it has to wait.
    #[inline]
    fn prepare(self: &Arc<Self>, value: u64, op: &mut Op) -> bool {
        loop {
            if !op.needs.is_empty() {
                // Whoever needs the earlier work must not have to wait for this hold.
                self.record_submitted();
            }
            while let Some(need) = op.needs.last() {
                if !self.meet(value, need) {
                    return false;
                }
                op.needs.pop();
            }
            if self.counter.outcome(value, Until::Resolved).is_some() {
                return true;
            }
            op.needs.push(match &op.action {
                Action::Nothing => return true,
                Action::Driver(_) => match self.room_in_driver() {
                    Some(earlier) => Need::Order(self.counter.at(earlier)),
                    None => return true,
                },
                Action::Call(_) if self.counter.retired() + 1 < value => {
                    Need::Outcome(self.counter.at(value - 1))
                }
                // Looked at again: a failure is published before the retirement just seen.
                Action::Call(_) if self.counter.failure().is_some() => return true,
                Action::Call(_) => Need::Outcome(self.start_call(value, &mut op.action)),
            });
        }
    }

    /// If the driver is full, the value to wait for before giving it more.
    fn room_in_driver(&self) -> Option<u64> {
        let depth = self.device.backend.depth();
        let is_full = self.queue.get().is_some_and(|queue| queue.is_full());
        let flight = self.flight.lock();
        let waited_for = if is_full || flight.commands.len() >= depth {
            flight.commands.get(flight.commands.len() / 4)
        } else if flight.staged > MOST_STAGED {
            flight.commands.iter().find(|command| command.staged > 0)
        } else {
            None
        };
        waited_for.map(|command| command.value)
    }

    /// Takes the closure out of `action` and gives it to a worker.
    fn start_call(&self, value: u64, action: &mut Action) -> Point {
        let Action::Call(call) = std::mem::replace(action, Action::Nothing) else {
            unreachable!("only a call is started");
        };
        let (completer, done) = Completer::new(Owner::Other);
        let stall = Stall::Call { stream: self.id, value };
        let device = self.device.clone();
        self.device.workers.spawn(move || {
            let call = || device.backend.bound(|| stall.during(call));
            completer.complete(catch("a host call", call));
        });
        done
    }

    /// Whether `need` is met, or left to the driver. If not, the backlog is woken when it may be.
    fn meet(self: &Arc<Self>, value: u64, need: &Need) -> bool {
        let point = need.point();
        let mut refreshed = false;
        loop {
            let failed = self.counter.outcome(value, Until::Resolved).is_some();
            let until = match need {
                _ if self.is_lost(value) => return true,
                Need::Outcome(_) if failed => return true,
                Need::Outcome(_) | Need::Data(_) if !failed => Until::Resolved,
                _ => Until::Retired,
            };
            match point.status(until) {
                Some(Ok(())) => return true,
                // Another device only ever reads our memory, and nobody gets what a lost one has read.
                Some(Err(_)) if until == Until::Retired && self.is_elsewhere(point) => return true,
                Some(Err(error)) if until == Until::Retired => {
                    self.lose(value, &dependency(&error))
                }
                Some(Err(error)) => self.fail(value, &dependency(&error)),
                None if !failed && self.wait_natively(value, need) => return true,
                None if !refreshed => {
                    point.counter.refresh();
                    refreshed = true;
                }
                None => {
                    let waiter = point.counter.wait(point.value, until, Waker::from(self.clone()));
                    if let Some(waiter) = waiter {
                        let earlier = self.flight.lock().hold.replace((waiter, until));
                        drop(earlier);
                        if matches!(need, Need::Order(_))
                            && Arc::ptr_eq(&point.counter, &self.counter)
                        {
                            self.wake_for_room(point.value);
                        }
                        note_hold(&self.counter, point, until);
                        return false;
                    }
                }
            }
        }
    }

    /// Has the driver itself wake the backlog once it has passed `value`. The backlog's place among the
    /// counter's waiters may be behind slow wakers, and the device would run dry meanwhile.
    fn wake_for_room(&self, value: u64) {
        // Only once, as a bell may ring before the counter can move.
        if std::mem::replace(&mut self.flight.lock().room_asked, value) == value {
            return;
        }
        let me = self.me.clone();
        let bell = Bell::new(move |_| {
            Role::Callback.during(|| me.upgrade().into_iter().for_each(Wake::wake))
        });
        // If the driver declines, the waiter is still there.
        self.queue_for(value).inspect(|queue| _ = queue.notify(value, &bell));
    }

    fn is_elsewhere(&self, point: &Point) -> bool {
        matches!(point.counter.owner, Owner::Stream { device, .. } if device != self.device.id)
    }

    /// Lets the driver do the waiting, if the point is a sibling's and the driver has it.
    fn wait_natively(&self, value: u64, need: &Need) -> bool {
        let point = need.point();
        if self.flight.lock().native_waits.len() >= self.device.backend.depth() {
            return false;
        }
        let sibling = Self::of(&point.counter).filter(|other| {
            other.id != self.id
                && other.device == self.device
                && other.flight.lock().recorded >= point.value
        });
        let theirs = sibling.as_ref().and_then(|sibling| sibling.queue.get());
        let (Some(theirs), Some(ours)) = (theirs, self.queue_for(value)) else { return false };
        if ours.is_full() {
            return false;
        }
        if let Err(error) = theirs.fence(point.value).and_then(|fence| ours.wait(fence)) {
            self.device.note(&error);
            return false;
        }
        self.flight.lock().native_waits.push_back((value, need.clone()));
        true
    }
}

/// The error of work whose dependency failed with `error`.
pub(super) fn dependency(error: &Error) -> Error {
    error.then("work that the stream waited for has failed")
}
