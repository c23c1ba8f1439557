//! What the handles of one stream share, and the caller's side of queueing.
//!
//! Each operation gets the next value of the counter. It then passes from the backlog, through
//! `feed`, into the driver and the list of work in flight, which `retire` empties.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use smallvec::SmallVec;
use wakeline_core::{Bell, Load, Signature, Time};

use wakeline_hal::support::{now, unique_id};
use wakeline_hal::{Command, Error, ErrorKind, Origin, Priority, Queue, Result, Stamp};

use super::DeviceRef;
use super::backlog::{Backlog, Cost, Limits, Route};
use super::held::Held;
use super::op::{Action, Need, Op};
use super::quota::Permit;
use super::replay::Replayed;
use super::retire::release_after;
use super::run_ahead::RunAhead;
use super::tracking::{Access, Allocation, Use, merge};
use crate::reactor::{Counter, Hints, Link, Marker, Owner, Point, Until, Waiter};
use wakeline_hal::support::role::{Role, may_call_driver};
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::unwind::contain;

/// After a pause this long, a call checks whether the stream has gone idle meanwhile.
const PAUSE: Duration = Duration::from_micros(200);

/// A point of a stream, with what a wait for it can know of the work before it.
pub(crate) type Recorded = (Point, Hints);

fn refused(error: &Error) -> Recorded {
    (Point::failed(error), Hints::default())
}

pub(crate) struct StreamState {
    pub(super) me: Weak<Self>,
    pub id: u64,
    /// Whether it is the runtime's own, and so no part of the user's work.
    pub internal: bool,
    /// Its place under the device's stream limit. The runtime's own streams take none, so a device at the
    /// limit can still allocate and copy.
    _permit: Option<Permit>,
    pub(super) origin: Origin,
    /// Its key in the device's list of streams.
    pub(super) slot: usize,
    pub counter: Arc<Counter>,
    /// Counts the operations that have left the backlog, while anyone waits for room.
    pub room: Arc<Counter>,
    pub(super) bell: Bell,
    pub backlog: Backlog<Op>,
    /// Unset for a stream made on a driver's thread, until the feeder first needs it.
    pub(super) queue: OnceLock<Box<dyn Queue>>,
    pub(super) flight: Mutex<Flight>,
    last_call: AtomicU64,
    /// The bytes queued to and from the host, wrapping. A pipeline weighs its items by this.
    pub traffic: AtomicUsize,
    /// The allocations on workers that its work has needed, from the oldest not known to have succeeded.
    pub allocations: Mutex<VecDeque<Point>>,
    /// The last value given to `sweep_after`, so that a repeated call adds no second waiter.
    pub(super) swept: AtomicU64,
    /// Unset until it replays a graph, as most streams never do.
    pub(super) graphs: OnceLock<Box<Mutex<Replayed>>>,
    pub device: DeviceRef,
}

/// What the driver has. The lock is never held across a driver call or a wake. Finished commands
/// are dropped under it, which takes the locks of pools and of workers.
#[derive(Default)]
pub(super) struct Flight {
    /// Everything up to here has been fed. Like `recorded`, only the thread with the turn sets it.
    pub submitted: u64,
    pub recorded: u64,
    pub commands: VecDeque<InFlight>,
    /// The sum of their weights.
    pub weight: usize,
    /// Staged bytes in `commands`, and those among them since the last record.
    pub staged: usize,
    pub staged_unrecorded: usize,
    /// Needs that the driver waits for natively, each with the value of the operation that has the need.
    /// Learning the outcome of one queries the other stream, which also releases what that stream holds.
    pub native_waits: VecDeque<(u64, Need)>,
    /// Values to notify at, once they have been recorded.
    pub to_notify: BTreeSet<u64>,
    /// While the backlog is held: its waiter on the counter that it needs, and what it waits for there.
    pub hold: Option<(Waiter, Until)>,
    /// The last value at which the driver was asked to say that it has room again.
    pub room_asked: u64,
    /// The value of the last host call that has been given to a worker.
    pub called: u64,
    pub run_ahead: Option<Box<RunAhead>>,
    /// Whether the backlog has let go of the work that a failure skips.
    pub is_stripped: bool,
}

/// One command, or several of a replay, that the driver has.
pub(super) struct InFlight {
    /// The value of the last.
    pub value: u64,
    /// How much of the queue's depth they take.
    pub weight: usize,
    pub staged: usize,
    pub held: Held,
}

impl StreamState {
    /// With no `origin`, the stream is the runtime's own.
    pub fn new(device: &DeviceRef, origin: Option<Origin>) -> Result<Arc<Self>> {
        Self::open(device, origin.is_none(), origin.unwrap_or(Origin::New(Priority::Normal)))
    }

    pub(super) fn open(device: &DeviceRef, internal: bool, origin: Origin) -> Result<Arc<Self>> {
        let shared = device.usable()?;
        let permit = (!internal).then(|| shared.quota.take()).transpose()?;
        let queue = may_call_driver().then(|| shared.backend.queue(&origin)).transpose();
        let queue = queue.inspect_err(|error| shared.note(error))?;
        let id = unique_id();
        let core = Arc::new_cyclic(|me: &Weak<Self>| {
            let mut link = Link::new(me.clone(), shared.pacer.clone(), &shared.reactor);
            link.marker = Some(Marker::new(shared.backend.notifies_anywhere()));
            let counter = Counter::new(Owner::Stream { device: shared.id, stream: id }, Some(link));
            Self {
                me: me.clone(),
                id,
                internal,
                _permit: permit,
                origin,
                slot: shared.streams.lock().insert(Weak::new()),
                bell: counter.bell(),
                room: Counter::new(Owner::Backlog(Arc::downgrade(&counter)), None),
                counter,
                backlog: Backlog::new(shared.limits),
                queue: queue.map_or_else(OnceLock::new, OnceLock::from),
                flight: Mutex::default(),
                last_call: AtomicU64::new(0),
                traffic: AtomicUsize::new(0),
                allocations: Mutex::default(),
                swept: AtomicU64::new(0),
                graphs: OnceLock::new(),
                device: device.clone(),
            }
        });
        shared.streams.lock()[core.slot] = core.me.clone();
        // A failure before this line did not find the stream in the list.
        shared.check().map(|()| core)
    }

    /// The stream that `counter` belongs to, if it is a stream's counter and that stream is still alive.
    pub(super) fn of(counter: &Counter) -> Option<Arc<Self>> {
        let source: Arc<dyn std::any::Any + Send + Sync> = counter.source()?;
        source.downcast().ok()
    }

    /// Fails if the stream has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.counter.process.check()?;
        self.counter.failure().map_or(Ok(()), |(_, error)| Err(error.then("the stream has failed")))
    }

    #[inline]
    fn marker(&self) -> Option<&Marker> {
        self.counter.link.as_ref()?.marker.as_ref()
    }

    pub(super) fn may_submit(&self) -> bool {
        self.device.inline && may_call_driver()
    }

    pub(super) fn full(&self, load: Limits) -> Error {
        let Limits { ops, bytes } = self.device.limits;
        let message = format_args!(
            "the stream's backlog is full, with {} of {ops} operations and {} of {bytes} bytes; \
             await reserve() for room",
            load.ops, load.bytes
        );
        Error::new(ErrorKind::BacklogFull, message)
    }

    /// Whether the backlog would admit `more` now. See [`Backlog::room`].
    pub fn room_for(&self, more: Limits) -> Result<(), (Limits, u64)> {
        self.backlog.room(more).or_else(|_| {
            // Work that was only being saved up must not be in the way.
            self.feed_saved();
            self.backlog.room(more)
        })
    }

    /// Queues an operation that stages `bytes`. `Err` queues nothing.
    pub(super) fn submit(
        self: &Arc<Self>,
        mut op: Op,
        uses: &[Use<'_>],
        bytes: usize,
        exempt: bool,
    ) -> Result<()> {
        let uses = uses.iter().filter(|(span, _)| span.bytes > 0);
        let cost = Cost { bytes, loads: &[op.action.load()], exempt };
        if uses.clone().any(|(span, _)| span.allocation.is_in_a_graph()) {
            let mut uses = uses.map(|(span, access)| (&**span.allocation, *access)).collect();
            merge(&mut uses);
            return self.submit_at_once(op, &uses, cost).map(drop);
        }
        for (span, access) in uses.clone() {
            span.allocation.uses().gather(*access, &self.counter, &mut op.needs)?;
        }
        op.needs.iter().for_each(|need| self.make_known(need));
        self.make_room_in_burst(bytes);
        let is_urgent = op.action.may_run_a_closure();
        let time = self.catch_up();
        let (value, route) = self.push(op, cost, time).map_err(|full| self.refuse(full))?;
        self.follow(route, true)?;
        for (span, access) in uses {
            span.allocation.uses().note(*access, &self.counter, value);
        }
        self.mark_if_due(value);
        if is_urgent {
            self.feed_saved();
        }
        Ok(())
    }

    /// Like [`submit`](Self::submit), for buffers that a replay on another thread may use meanwhile. They
    /// all stay locked from the look at their last uses until this one is noted, so that two
    /// operations are in one order on every buffer that they share. Gives the operation's last value.
    ///
    /// `uses` has each buffer once, in the order of their addresses.
    pub(super) fn submit_at_once(
        self: &Arc<Self>,
        mut op: Op,
        uses: &[(&Allocation, Access)],
        cost: Cost<'_>,
    ) -> Result<u64> {
        self.make_room_in_burst(cost.bytes);
        let is_urgent = op.action.may_run_a_closure();
        let (time, is_replay) = (self.catch_up(), matches!(op.action, Action::Replay(_)));
        let mut locked: SmallVec<[_; 8]> =
            uses.iter().map(|(allocation, access)| (allocation.uses(), *access)).collect();
        for (uses, access) in &locked {
            uses.gather(*access, &self.counter, &mut op.needs)?;
        }
        let needs = op.needs.clone();
        let pushed = self.push(op, cost, time);
        if let Ok((last, _)) = pushed {
            locked.iter_mut().for_each(|(uses, access)| uses.note(*access, &self.counter, last));
        }
        // What follows may call the driver or a destructor.
        drop(locked);
        let (last, route) = pushed.map_err(|full| self.refuse(full))?;
        needs.iter().for_each(|need| self.make_known(need));
        self.follow(route, false)?;
        if !is_replay {
            self.mark_if_due(last);
        }
        if is_urgent {
            self.feed_saved();
        }
        Ok(last)
    }

    /// Has another stream record the value that an operation needs of it. The only other thing that a
    /// buffer can need is its allocation on a worker, which is listed for pipelines.
    fn make_known(&self, need: &Need) {
        let Point { counter, value } = need.point();
        match counter.owner {
            Owner::Allocation => self.note_allocation(need.point()),
            _ => _ = Self::of(counter).map(|it| it.cover(*value)),
        }
    }

    /// Finds out whether the stream has gone idle, if it has had no call for a while. Gives the time.
    #[inline]
    fn catch_up(&self) -> Time {
        let time = now();
        if time - Time::from_nanos(self.last_call.load(Relaxed)) > PAUSE
            && self.backlog.count().0 > self.counter.retired()
        {
            self.counter.refresh();
        }
        self.last_call.store(time.as_nanos(), Relaxed);
        time
    }

    /// Puts `op`, which was called for at `time`, into the backlog. Gives its last value.
    #[inline]
    #[expect(clippy::result_large_err, reason = "the route that it otherwise gives is as large")]
    fn push(&self, op: Op, cost: Cost<'_>, time: Time) -> Result<(u64, Route<Op>), (Op, Limits)> {
        let more = cost.loads.len() as u64 - 1;
        // A replay's mark is within it, so it has to be known before the replay is fed.
        let place_mark = |op: &mut Op, first| {
            if let Action::Replay(replay) = &mut op.action {
                let mark = self.marker().and_then(|marker| marker.due_within(first, first + more));
                replay.mark = mark.map(|value| (value + 1 - first) as usize);
            }
        };
        let ((first, before), route) =
            self.backlog.push(op, cost, self.may_submit(), place_mark)?;
        if let Some(link) =
            self.counter.link.as_ref().filter(|_| self.counter.retired() + 1 == first)
        {
            link.restart(first - 1, before, time);
        }
        self.trace_call(first, time);
        Ok((first + more, route))
    }

    /// Drops an operation for which the backlog has no room, and says why.
    fn refuse(&self, (op, load): (Op, Limits)) -> Error {
        contain(|| drop(op));
        self.full(load)
    }

    #[inline]
    fn mark_if_due(self: &Arc<Self>, value: u64) {
        if self.marker().is_some_and(|marker| marker.due_within(value, value).is_some()) {
            self.cover(value);
        }
    }

    fn note_allocation(&self, allocation: &Point) {
        let mut all = self.allocations.lock();
        while all.pop_front_if(|oldest| oldest.outcome(Until::Resolved) == Some(true)).is_some() {}
        all.push_back(allocation.clone());
    }

    /// Queues a wait for `points`. The first of them to fail is the cause that the stream reports.
    pub fn wait_for<'a>(
        self: &Arc<Self>,
        points: impl DoubleEndedIterator<Item = &'a Point>,
    ) -> Result<()> {
        // Needs are met from the last.
        let needs = points.rev().cloned().map(Need::Outcome).collect();
        self.submit(Op::after(needs, Action::Nothing), &[], 0, false)
    }

    /// Queues `closure`, which was given at `site`, to run on a worker.
    pub fn call(
        self: &Arc<Self>,
        closure: Box<dyn FnOnce() + Send>,
        site: Signature,
    ) -> Result<()> {
        let op = Op::new(Action::Call(closure));
        self.follow_foreign(site).and_then(|()| self.check())?;
        self.submit(op, &[], 0, false)
    }

    /// Like [`record`](Self::record), and has the device's time put into `stamp`.
    pub fn record_timed(self: &Arc<Self>, stamp: Stamp) -> Recorded {
        let op = Op::new(Action::Driver(Command::Stamp(stamp)));
        let queued = self.check().and_then(|()| self.submit(op, &[], 0, true));
        queued.map_or_else(|error| refused(&error), |()| self.record())
    }

    /// How many operations have been queued and have neither finished nor failed.
    pub fn pending_ops(self: &Arc<Self>) -> u64 {
        let last = self.record().0.value;
        self.counter.refresh();
        let last_good = self.counter.failure().map_or(last, |(from, _)| last.min(from - 1));
        // Locked first, as another thread's replay forgets the voided values that have retired.
        let replayed = self.graphs.get().map(|it| it.lock());
        let retired = self.counter.retired();
        let voided = replayed.map_or(0, |it| it.voided_values(retired, last_good));
        last_good.saturating_sub(retired) - voided
    }

    /// Makes sure that the counter will show when `value` has been reached, or the last value if that
    /// is less. Returns the value that was recorded. Unlike an operation's value, it is never withdrawn
    /// when the driver refuses a call.
    pub(super) fn cover(self: &Arc<Self>, value: u64) -> u64 {
        let ((last, _), route) = self.backlog.record(value, self.may_submit());
        // There is no error to handle: `follow` returns only the refusal of an operation, and this is a
        // record.
        _ = self.follow(route, false);
        value.min(last)
    }

    /// If the stream is adopted, queues an operation that stands for the other library's work so
    /// far, of which only the `site` that waits for it is known.
    #[inline]
    pub(super) fn follow_foreign(self: &Arc<Self>, site: Signature) -> Result<()> {
        if let Origin::New(_) = self.origin {
            return Ok(());
        }
        self.check()?;
        let foreign = Command::Foreign { args: Vec::new(), closure: None, site };
        let op = Op::new(Action::Driver(foreign));
        self.submit(op, &[], 0, true)
    }

    /// Queues an operation that does nothing, but is forecast as the work of the `site` that has waited
    /// for it since `time`. Returns its event.
    pub(super) fn stand_in(self: &Arc<Self>, site: Signature, time: Time) -> Result<Recorded> {
        let cost = Cost { bytes: 0, loads: &[Load::new(site, 0)], exempt: true };
        let pushed = self.push(Op::new(Action::Nothing), cost, time);
        self.follow(pushed.map_err(|full| self.refuse(full))?.1, false).map(|()| self.record())
    }

    /// The event of all that has been queued, by us or by another library.
    pub fn record_all(self: &Arc<Self>, site: Signature) -> Recorded {
        self.follow_foreign(site).map_or_else(|error| refused(&error), |()| self.record())
    }

    /// Marks the end of all that has been queued, by us or by another library.
    pub fn mark(self: &Arc<Self>, site: Signature) {
        // What goes wrong here goes wrong for the record at the end too, which reports it.
        if self.check().and_then(|()| self.follow_foreign(site)).is_ok() {
            let value = self.cover(self.backlog.count().0);
            self.marker().inspect(|marker| marker.give(value));
        }
    }

    /// For `Device::synchronize`: the event of [`record_all`](Self::record_all).
    pub fn outcome_of_work(self: &Arc<Self>, site: Signature) -> Recorded {
        let event = self.record_all(site);
        self.outlive_foreign(&event.0);
        event
    }

    /// For `Device::close`: the point that retires last of all that has been queued, even if the stream has
    /// failed.
    pub fn end_of_work(self: &Arc<Self>, site: Signature) -> Point {
        // If the stream refuses this, the point covers only our own work.
        _ = self.follow_foreign(site);
        let end = self.counter.at(self.cover(u64::MAX));
        self.outlive_foreign(&end);
        end
    }

    /// Keeps an adopted stream until `point`, which the device may have queued after the last
    /// handle was dropped.
    fn outlive_foreign(&self, point: &Point) {
        if let Origin::Adopted(..) = self.origin {
            release_after(point);
        }
    }

    /// The event of all that we have queued.
    pub fn record(self: &Arc<Self>) -> Recorded {
        if let Err(error) = self.counter.process.check() {
            return refused(&error);
        }
        let ((value, total), route) = self.backlog.record(u64::MAX, self.may_submit());
        _ = self.follow(route, false);
        // A device can fail under an idle stream, and that has to show too.
        let failed_from = self.counter.failure().map_or(0, |(from, _)| from);
        let marks = self.marker().map(Marker::placed).unwrap_or_default();
        (self.counter.at(value.max(failed_from)), Hints { total, marks, ..Hints::default() })
    }

    #[inline]
    fn follow(self: &Arc<Self>, route: Route<Op>, retractable: bool) -> Result<()> {
        match route {
            Route::Direct(entry) => {
                return Role::Runtime.during(|| self.feed_directly(entry, retractable));
            }
            Route::Schedule => self.schedule(),
            Route::Queued => {}
        }
        Ok(())
    }

    /// Fails the stream from the first operation that has not been started.
    pub fn cancel(&self) {
        let Flight { submitted, called, .. } = *self.flight.lock();
        // Work that is being fed just now may run all the same, as any work may behind a failure.
        let error = Error::new(ErrorKind::Cancelled, "the stream was cancelled");
        self.fail(submitted.max(called) + 1, &error);
    }

    /// Limits the operations that the driver has at once.
    pub fn run_ahead(&self, most: usize) {
        let mut flight = self.flight.lock();
        let ends = flight.commands.iter().map(|command| command.value).collect();
        flight.run_ahead = (most < usize::MAX).then(|| Box::new(RunAhead::new(most, ends)));
    }

    /// Fails the stream from `value` on. What is in the driver still retires.
    pub(super) fn fail(&self, value: u64, error: &Error) {
        self.end(value, error, Until::Resolved);
    }

    /// Fails the stream from `value` on, and gives up on knowing when that work retires.
    pub fn lose(&self, value: u64, error: &Error) {
        self.end(value, error, Until::Retired);
    }

    fn end(&self, value: u64, error: &Error, until: Until) {
        if self.counter.outcome(value.max(self.counter.retired() + 1), until) == Some(false) {
            return;
        }
        // What the user asked for is no fault.
        if error.kind() != ErrorKind::Cancelled {
            tracing::warn!(device = %self.device.info, stream = self.id, value, %error, "fault");
            if !self.internal {
                self.device.first_fault.get_or_init(|| error.clone());
            }
        }
        self.counter.fail(value, error, until);
        self.room.fail(0, error, Until::Retired);
        // Wakes the backlog, which may be held for something that it no longer needs and that never comes.
        if let Some(this) = self.me.upgrade() {
            std::task::Wake::wake(this);
        }
    }
}
