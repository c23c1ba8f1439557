//! Decides whether an operation may go to the driver yet, and if not, holds the backlog until it may.
//! As in `feed`, all of this runs with the backlog's turn, and none of it blocks.

use std::sync::Arc;
use std::task::{Wake, Waker};

use wakeline_core::Bell;
use wakeline_hal::Error;
use wakeline_hal::support::role::{Role, Stall};
use wakeline_hal::support::unwind::catch;

use super::op::{Action, Need, Op};
use super::{Limits, StreamState};
use crate::reactor::{Completer, Owner, Point, Until, note_hold};

/// The most staged bytes that the driver may hold. Past this, or past the queue's depth, work stays in the
/// backlog.
const MOST_STAGED: usize = 256 << 20;

impl StreamState {
    /// Meets the operation's needs, and runs it if it is a call. False if it has to wait.
    #[inline]
    pub(super) fn prepare(self: &Arc<Self>, value: u64, op: &mut Op) -> bool {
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
                Action::Driver(_) | Action::Replay(_) => {
                    let room = self.room_in_driver().err().map(|earlier| self.counter.at(earlier));
                    let native_form = || match &op.action {
                        Action::Replay(replay) => replay.make_native_form(&self.device),
                        _ => None,
                    };
                    match room.map(Need::Order).or_else(|| native_form().map(Need::Outcome)) {
                        Some(need) => need,
                        None => return true,
                    }
                }
                Action::Call(_) if self.counter.retired() + 1 < value => {
                    Need::Outcome(self.counter.at(value - 1))
                }
                // Checks for a failure again: the work just seen to have retired may have failed since the
                // check above, and a failure is published before its retirement.
                Action::Call(_) if self.counter.failure().is_some() => return true,
                // Its value must not retire while the closure runs, even if a cancel fails it meanwhile.
                Action::Call(_) => Need::Data(self.start_call(value, &mut op.action)),
            });
        }
    }

    /// How much more the driver may be given. If it is full, the value to wait for before giving it more.
    #[inline]
    pub(super) fn room_in_driver(&self) -> Result<Limits, u64> {
        let depth = self.device.backend.depth();
        let is_full = self.queue.get().is_some_and(|queue| queue.is_full());
        let mut flight = self.flight.lock();
        let allowed = flight.run_ahead.as_mut().map(|limit| limit.room(self.counter.retired()));
        let allowed = allowed.unwrap_or(Ok(usize::MAX))?;
        let waited_for = if is_full || flight.weight >= depth {
            flight.commands.get(flight.commands.len() / 4)
        } else if flight.staged > MOST_STAGED {
            flight.commands.iter().find(|command| command.staged > 0)
        } else {
            None
        };
        waited_for.map_or(Ok(()), |command| Err(command.value))?;
        Ok(Limits {
            ops: allowed.min(depth - flight.weight),
            bytes: MOST_STAGED.saturating_sub(flight.staged),
        })
    }

    /// Takes the closure out of `action` and gives it to a worker.
    fn start_call(&self, value: u64, action: &mut Action) -> Point {
        let Action::Call(call) = std::mem::replace(action, Action::Nothing) else {
            unreachable!("only a call is started");
        };
        self.flight.lock().called = value;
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
                // A lost device need not be waited for: it only ever reads our memory, and nobody gets what
                // it has read.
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
                        self.trace_hold(Some(need));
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
        // Asks once for each value: the bell may ring before the counter can move, and asking again would
        // then loop.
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
        // A cancel may have come since the caller looked. The record is then past work that was skipped, and
        // the driver would run ours on what that never wrote.
        let is_skipped =
            !matches!(need, Need::Order(_)) && point.outcome(Until::Resolved) == Some(false);
        if is_skipped || ours.is_full() {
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
