//! Hands entries to the driver, in order. All of this runs with the backlog's turn, on a caller's
//! thread or on the feeder's, and none of it blocks.

use std::mem::replace;
use std::sync::Arc;
use std::task::Wake;

use wakeline_hal::support::role::Role;
use wakeline_hal::support::sync::MutexGuard;
use wakeline_hal::{Command, Error, List, Queue, Result, Taken};

use super::backlog::{Entry, Limits, Released};
use super::held::{Held, check_allocated};
use super::op::{Action, Op};
use super::stream::{Flight, InFlight, StreamState};
use crate::reactor::Until;

/// The feeder moves on to another stream after about this many commands.
const BATCH: usize = 256;
/// A stream records at least this often, in operations and in staged bytes, to release memory.
const RECORD_EVERY: (u64, usize) = (256, 16 << 20);

enum Fed {
    Done,
    Blocked(Entry<Op>),
    /// A replay could go on, but has had its share of the feeder.
    Paused(Entry<Op>),
    /// The driver took nothing of the operation with this value and these bytes.
    Refused(u64, usize, Error),
}

/// One operation, which stages `bytes`.
fn one(bytes: usize) -> Limits {
    Limits { ops: 1, bytes }
}

impl Flight {
    #[inline]
    fn add(&mut self, work: InFlight) {
        self.submitted = work.value;
        self.weight += work.weight;
        self.staged += work.staged;
        self.staged_unrecorded += work.staged;
        self.commands.push_back(work);
    }

    /// Notes that the driver has all of an operation, which is the last that was fed.
    #[inline]
    fn end_op(&mut self) {
        if let Some(limit) = &mut self.run_ahead {
            limit.add(self.submitted);
        }
    }

    fn note_record(&mut self) {
        (self.recorded, self.staged_unrecorded) = (self.submitted, 0);
    }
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

    /// Feeds what is ready as one list of a burst. The caller keeps the turn, and then feeds a batch.
    pub(super) fn feed_in_burst(self: &Arc<Self>) {
        self.feed_ready(BATCH, true);
    }

    /// Feeds until the backlog is empty or held, or another stream should have the feeder. Then flushes,
    /// and gives up the turn.
    pub(super) fn feed_batch(self: &Arc<Self>) {
        let hold = self.flight.lock().hold.take();
        if hold.is_some() {
            self.trace_hold(None);
        }
        drop(hold);
        let start = self.flight.lock().submitted;
        // Records take no value, so the rounds are bounded too.
        for _ in 0..BATCH {
            let fed = (self.flight.lock().submitted - start) as usize;
            let Some(share) = BATCH.checked_sub(fed).filter(|share| *share > 0) else { break };
            self.feed_ready(share, false);
            let Some(entry) = self.backlog.pop() else { break };
            match self.feed(entry, share) {
                Fed::Done => {}
                Fed::Blocked(entry) => return self.hold(entry),
                Fed::Paused(entry) => {
                    self.backlog.put_back([entry].into_iter());
                    break;
                }
                Fed::Refused(value, bytes, error) => self.fail_refused(value, bytes, &error),
            }
        }
        self.flush();
        self.released(self.backlog.release());
    }

    /// Feeds the caller's own entry. If nothing can depend on it yet, it is `retractable`: a refusal by the
    /// driver is then returned to the caller, and does not fail the stream.
    pub(super) fn feed_directly(
        self: &Arc<Self>,
        entry: Entry<Op>,
        retractable: bool,
    ) -> Result<()> {
        let result = match self.feed(entry, usize::MAX) {
            Fed::Done => Ok(()),
            Fed::Paused(_) => unreachable!("a caller's share has no end"),
            Fed::Blocked(entry) => {
                self.hold(entry);
                return Ok(());
            }
            Fed::Refused(value, bytes, error) if retractable => {
                self.flight.lock().native_waits.retain(|(by, _)| *by != value);
                let is_taken_back = self.backlog.retract();
                let mut flight = self.take_off(one(bytes));
                if !is_taken_back {
                    flight.submitted = value;
                }
                Err(error)
            }
            Fed::Refused(value, bytes, error) => {
                self.fail_refused(value, bytes, &error);
                Ok(())
            }
        };
        self.flush();
        self.released(self.backlog.release());
        result
    }

    /// Fails the stream from a refused operation on, which then only keeps its place.
    fn fail_refused(&self, value: u64, bytes: usize, error: &Error) {
        self.fail(value, error);
        self.take_off(one(bytes)).submitted = value;
    }

    /// Takes `work` out of the backlog's load, and gives the flight in which to list it. A wait for the
    /// work can end once it is listed, and the waiter's next call must find its room free.
    #[inline]
    fn take_off(&self, work: Limits) -> MutexGuard<'_, Flight> {
        self.backlog.finish(work);
        self.flight.lock()
    }

    fn hold(self: &Arc<Self>, entry: Entry<Op>) {
        self.flush();
        let entry = self.strip_skipped(entry);
        self.released(self.backlog.hold(entry));
    }

    /// If the stream has failed, drops the work that it will skip, from `first` on. Those operations may
    /// have to wait long for their turn to retire, and their memory should not.
    fn strip_skipped(&self, mut first: Entry<Op>) -> Entry<Op> {
        let Some((from, _)) = self.counter.failure() else { return first };
        let mut skipped = Vec::new();
        let mut strip = |entry: &mut Entry<Op>| match entry {
            Entry::Op { value, op, .. } if *value >= from => {
                if let Action::Replay(replay) = &op.action {
                    *value += replay.left() as u64 - 1;
                }
                skipped.push((replace(&mut op.action, Action::Nothing), op.tracked.take()));
            }
            _ => {}
        };
        strip(&mut first);
        if !replace(&mut self.flight.lock().is_stripped, true) {
            self.backlog.for_each(strip);
        }
        skipped.into_iter().for_each(|(action, _)| self.discard(action));
        first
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

    pub(super) fn is_lost(&self, value: u64) -> bool {
        self.counter.outcome(value, Until::Retired) == Some(false)
    }

    /// Marks the values after the last record as lost. It follows a failure to record or to make the queue,
    /// after which the driver may never report them.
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
    pub(super) fn queue_for(&self, value: u64) -> Option<&dyn Queue> {
        if self.is_lost(value) {
            return None;
        }
        if self.queue.get().is_none() {
            let queue = self.device.backend.queue(&self.origin);
            _ = self.queue.set(queue.inspect_err(|error| self.lose_unrecorded(error)).ok()?);
        }
        self.queue.get().map(|queue| &**queue)
    }

    /// The queue, if the work of `value` is to run.
    #[inline]
    fn queue_to_run(&self, value: u64) -> Option<&dyn Queue> {
        self.queue_for(value).filter(|_| self.counter.outcome(value, Until::Resolved).is_none())
    }

    /// Feeds one entry. A replay pauses after `share` commands.
    fn feed(self: &Arc<Self>, entry: Entry<Op>, share: usize) -> Fed {
        let Entry::Op { value, bytes, mut op } = entry else {
            self.record_submitted();
            return Fed::Done;
        };
        if let Action::Replay(_) = op.action {
            return self.feed_replay(value, op, share);
        }
        if !self.prepare(value, &mut op) {
            return Fed::Blocked(Entry::Op { value, bytes, op });
        }
        let held = match (op.action, self.queue_to_run(value)) {
            (Action::Driver(mut command), Some(queue)) => {
                // SAFETY: the call validated the command. Its needs are met, which orders it after
                // all that it conflicts with, and it stays in flight until a query has passed it.
                let refusal = check_allocated(&command).err().or_else(|| unsafe {
                    self.offer(queue, List::of(value, &mut command), false).refusal
                });
                if let Some(error) = refusal {
                    self.device.note(&error);
                    self.discard(Action::Driver(command));
                    return Fed::Refused(value, bytes, error);
                }
                let mut held = Held::of(command);
                if let Some(tracked) = op.tracked {
                    held.0.extend(tracked.0);
                }
                Some(held)
            }
            (action, _) => {
                // Dropped before the value can retire, so that a wait for it finds the memory released.
                drop(op.tracked);
                self.discard(action);
                None
            }
        };
        tracing::trace!(stream = self.id, value, "submit");
        let mut flight = self.take_off(one(bytes));
        match held {
            Some(held) => {
                flight.add(InFlight { value, weight: 1, staged: bytes, held });
                flight.end_op();
            }
            None => flight.submitted = value,
        }
        self.record_if_due(flight);
        Fed::Done
    }

    /// Feeds the entries at the front that wait for nothing as one list, with up to `most` operations.
    fn feed_ready(self: &Arc<Self>, most: usize, in_burst: bool) {
        let Flight { submitted, recorded, .. } = *self.flight.lock();
        let (Some(queue), None) = (self.queue.get(), self.counter.failure()) else { return };
        let Ok(mut room) = self.room_in_driver() else { return };
        room.ops =
            room.ops.min(most).min((recorded + RECORD_EVERY.0).saturating_sub(submitted) as usize);
        room.bytes = room.bytes.min(RECORD_EVERY.1);

        // A record with nothing new before it ends the list, and `feed` then drops it.
        let mut is_recorded = recorded == submitted;
        let fits = |entry: &Entry<Op>| match entry {
            Entry::Record => !replace(&mut is_recorded, true),
            Entry::Op {
                bytes,
                op: Op { needs, action: Action::Driver(command), tracked: None },
                ..
            } if needs.is_empty()
                && !matches!(command, Command::Foreign { .. })
                && (room.ops > 0 && *bytes <= room.bytes)
                && check_allocated(command).is_ok() =>
            {
                (room.ops, room.bytes, is_recorded) = (room.ops - 1, room.bytes - bytes, false);
                true
            }
            Entry::Op { .. } => false,
        };
        // For each command, its value and its staged bytes.
        let (mut commands, mut notes) = (Vec::new(), Vec::new());
        self.backlog.pop_while(fits, |entry| {
            let (command, note) = match entry {
                Entry::Op { value, bytes, op: Op { action: Action::Driver(command), .. } } => {
                    (command, (value, bytes))
                }
                _ => (Command::Record, (0, 0)),
            };
            commands.push(command);
            notes.push(note);
        });
        if commands.is_empty() {
            return;
        }
        let list = List { in_burst, ..List::new(submitted + 1, &mut commands) };
        // SAFETY: as for a single command in `feed`. These have no needs.
        let Taken { count, refusal } = unsafe { self.offer(&**queue, list, false) };

        let done = Limits {
            ops: commands[..count].iter().filter(|it| !matches!(it, Command::Record)).count(),
            bytes: notes[..count].iter().map(|(_, staged)| staged).sum(),
        };
        let mut commands = commands.into_iter().zip(notes);
        let mut flight = self.take_off(done);
        for (command, (value, staged)) in commands.by_ref().take(count) {
            if let Command::Record = command {
                flight.note_record();
                continue;
            }
            flight.add(InFlight { value, weight: 1, staged, held: Held::of(command) });
            flight.end_op();
        }
        self.record_if_due(self.arm_notifications(queue.as_ref(), flight));
        for value in submitted + 1..=submitted + done.ops as u64 {
            tracing::trace!(stream = self.id, value, "submit");
        }
        match refusal.and_then(|error| Some((commands.next()?, error))) {
            Some(((Command::Record, _), error)) => self.lose_unrecorded(&error),
            Some(((_, (value, bytes)), error)) => {
                self.device.note(&error);
                self.fail_refused(value, bytes, &error);
            }
            None => {}
        }
        self.backlog.put_back(commands.map(|(command, (value, bytes))| match command {
            Command::Record => Entry::Record,
            command => Entry::Op { value, bytes, op: Op::new(Action::Driver(command)) },
        }));
    }

    /// Feeds a replay from the command that has the value `first`, in as many lists as it takes. A refusal
    /// fails the stream, as other streams may already depend on the replay.
    fn feed_replay(self: &Arc<Self>, first: u64, mut op: Op, share: usize) -> Fed {
        let mut value = first;
        loop {
            if value - first >= share as u64 {
                return Fed::Paused(Entry::Op { value, bytes: 0, op });
            }
            if !self.prepare(value, &mut op) {
                return Fed::Blocked(Entry::Op { value, bytes: 0, op });
            }
            let Action::Replay(replay) = &mut op.action else { unreachable!("it stays a replay") };
            let last = value + replay.left() as u64 - 1;
            let Some(queue) = self.queue_to_run(value) else {
                self.take_off(one(0)).submitted = last;
                return Fed::Done;
            };
            // A full driver gets room as its oldest list finishes. With at least four in it, the device
            // still has work while the feeder wakes.
            let depth = self.device.backend.depth();
            let most =
                depth.saturating_sub(self.flight.lock().weight).min(depth / 4).clamp(1, BATCH);
            // SAFETY: as for a single command in `feed`, with the needs of all the graph's buffers.
            let (work, refusal) = unsafe { replay.submit_part(self, queue, value, most) };
            value = last + 1 - replay.left() as u64;
            let mut flight = if value > last { self.take_off(one(0)) } else { self.flight.lock() };
            flight.submitted = value - 1;
            work.into_iter().for_each(|work| flight.add(work));
            if value > last {
                flight.end_op();
            }
            self.record_if_due(flight);
            if let Some(error) = refusal {
                self.device.note(&error);
                self.fail(value, &error);
            } else if replay.is_at_mark() {
                self.record_submitted();
            }
            if value > last {
                tracing::trace!(stream = self.id, value = last, "submit");
                return Fed::Done;
            }
        }
    }

    /// Records if much has been fed since the last record, so that its memory can be released.
    #[inline]
    fn record_if_due(self: &Arc<Self>, flight: MutexGuard<'_, Flight>) {
        let Flight { submitted, recorded, staged_unrecorded, .. } = *flight;
        let is_wanted = flight.run_ahead.as_ref().is_some_and(|it| it.wants_record(recorded));
        drop(flight);
        let much_staged = staged_unrecorded >= RECORD_EVERY.1;
        if much_staged || submitted - recorded >= RECORD_EVERY.0 {
            self.record_submitted();
            self.counter.refresh();
            if much_staged {
                self.sweep_after(submitted);
            }
        } else if is_wanted {
            self.record_submitted();
        }
    }

    /// Drops work that will not run. A closure goes to a worker, as its destructor may block.
    fn discard(&self, action: Action) {
        if matches!(action, Action::Call(_) | Action::Driver(Command::Foreign { .. })) {
            self.device.workers.spawn(|| drop(action));
        }
    }

    /// Records all that has been fed.
    pub(super) fn record_submitted(&self) {
        let Flight { submitted, recorded, .. } = *self.flight.lock();
        let Some(queue) = self.queue_for(submitted).filter(|_| submitted > recorded) else {
            return;
        };
        // SAFETY: a record names no memory.
        let taken = unsafe { queue.submit(List::of(submitted, &mut Command::Record)) };
        if let Some(error) = taken.refusal {
            return self.lose_unrecorded(&error);
        }
        let mut flight = self.flight.lock();
        flight.note_record();
        drop(self.arm_notifications(queue, flight));
    }

    /// Asks for the notifications that had to wait for a record. The lock is let go meanwhile.
    fn arm_notifications<'a>(
        &'a self,
        queue: &dyn Queue,
        mut flight: MutexGuard<'a, Flight>,
    ) -> MutexGuard<'a, Flight> {
        while let Some(&value) = flight.to_notify.first().filter(|it| **it <= flight.recorded) {
            flight.to_notify.remove(&value);
            drop(flight);
            if !queue.notify(value, &self.bell) {
                self.counter.poll_for(value);
            }
            flight = self.flight.lock();
        }
        flight
    }
}
