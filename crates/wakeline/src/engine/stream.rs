//! What the handles of one stream share, and the caller's side of queueing.
//!
//! Each operation gets the next value of the counter. It then passes from the backlog, through
//! `feed`, into the driver and the list of work in flight, which `retire` empties.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use wakeline_core::{Bell, Signature, Time};

use wakeline_hal::support::{now, unique_id};
use wakeline_hal::{Command, Error, ErrorKind, Origin, Priority, Queue, Result, Stamp};

use super::DeviceRef;
use super::backlog::{Backlog, Cost, Limits, Route};
use super::held::Held;
use super::op::{Action, Need, Op};
use super::quota::Permit;
use super::retire::release_after;
use super::tracking::Use;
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
    /// The runtime's own streams take none, so a full device can still allocate and copy.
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
    /// The last value that a sweep was asked for.
    pub(super) swept: AtomicU64,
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
    /// Staged bytes in `commands`, and those among them since the last record.
    pub staged: usize,
    pub staged_unrecorded: usize,
    /// Needs that were left to the driver, each with the value that has it. Settling one brings
    /// the other stream up to date, which also releases what that stream holds.
    pub native_waits: VecDeque<(u64, Need)>,
    /// Values to notify at, once they have been recorded.
    pub to_notify: BTreeSet<u64>,
    /// The place in line of the entry that holds up the backlog, and what it waits for there.
    pub hold: Option<(Waiter, Until)>,
    /// The last value at which the driver was asked to say that it has room again.
    pub room_asked: u64,
}

pub(super) struct InFlight {
    pub value: u64,
    pub staged: usize,
    pub held: Held,
}

impl StreamState {
    /// With no `origin`, the stream is the runtime's own.
    pub fn new(device: &DeviceRef, origin: Option<Origin>) -> Result<Arc<Self>> {
        let (internal, origin) =
            (origin.is_none(), origin.unwrap_or(Origin::New(Priority::Normal)));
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
                device: device.clone(),
            }
        });
        shared.streams.lock()[core.slot] = core.me.clone();
        // A failure before this line did not find the stream in the list.
        shared.check().map(|()| core)
    }

    /// The stream behind `counter`, if it is one's and has not drained.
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

    fn may_submit(&self) -> bool {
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

    /// Queues an operation that stages `bytes`. `Err` queues nothing.
    pub(super) fn submit(
        self: &Arc<Self>,
        mut op: Op,
        uses: &[Use<'_>],
        bytes: usize,
        exempt: bool,
    ) -> Result<()> {
        let uses = uses.iter().filter(|(span, _)| span.bytes > 0);
        let counter = &self.counter;
        for (span, access) in uses.clone() {
            span.allocation.gather(*access, counter, &mut op.needs)?;
        }
        for need in &op.needs {
            match (need, &need.point().counter.owner) {
                (Need::Data(allocation) | Need::Order(allocation), Owner::Other) => {
                    self.note_allocation(allocation)
                }
                _ => _ = Self::of(&need.point().counter).map(|it| it.cover(need.point().value)),
            }
        }
        let time = now();
        if time - Time::from_nanos(self.last_call.load(Relaxed)) > PAUSE
            && self.backlog.count().0 > counter.retired()
        {
            counter.refresh();
        }
        self.last_call.store(time.as_nanos(), Relaxed);

        let cost = Cost { bytes, load: op.action.load(), exempt };
        let ((value, before), route) =
            self.backlog.push(op, cost, self.may_submit()).map_err(|(op, load)| {
                contain(|| drop(op));
                self.full(load)
            })?;
        if let Some(link) = counter.link.as_ref().filter(|_| counter.retired() + 1 == value) {
            link.restart(value - 1, before, time);
        }
        self.follow(route)?;
        for (span, access) in uses {
            span.allocation.note(*access, counter, value);
        }
        if self.marker().is_some_and(|marker| marker.is_due(value)) {
            self.cover(value);
        }
        Ok(())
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
        self.submit(Op { needs, action: Action::Nothing }, &[], 0, false)
    }

    /// Queues `closure`, which was given at `site`, to run on a worker.
    pub fn call(
        self: &Arc<Self>,
        closure: Box<dyn FnOnce() + Send>,
        site: Signature,
    ) -> Result<()> {
        let op = Op { needs: Vec::new(), action: Action::Call(closure) };
        self.follow_foreign(site).and_then(|()| self.check())?;
        self.submit(op, &[], 0, false)
    }

    /// Like [`record`](Self::record), and has the device's time put into `stamp`.
    pub fn record_timed(self: &Arc<Self>, stamp: Stamp) -> Recorded {
        let op = Op { needs: Vec::new(), action: Action::Driver(Command::Stamp(stamp)) };
        let queued = self.check().and_then(|()| self.submit(op, &[], 0, true));
        queued.map_or_else(|error| refused(&error), |()| self.record())
    }

    /// How many operations have been queued and have neither finished nor failed.
    pub fn pending_ops(self: &Arc<Self>) -> u64 {
        let last = self.record().0.value;
        self.counter.refresh();
        let last_good = self.counter.failure().map_or(last, |(from, _)| last.min(from - 1));
        last_good.saturating_sub(self.counter.retired())
    }

    /// Makes sure that the counter will show when `value` has been reached, or the last value if that
    /// is less. Returns the value that was recorded. Unlike an operation's value, it is never withdrawn
    /// when the driver refuses a call.
    pub(super) fn cover(self: &Arc<Self>, value: u64) -> u64 {
        let ((last, _), route) = self.backlog.record(value, self.may_submit());
        // Only an operation can be refused.
        _ = self.follow(route);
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
        let foreign = Command::Foreign { buffers: Vec::new(), closure: None, site };
        let op = Op { needs: Vec::new(), action: Action::Driver(foreign) };
        self.submit(op, &[], 0, true)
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

    /// For the device: the event of [`record_all`](Self::record_all).
    pub fn outcome_of_work(self: &Arc<Self>, site: Signature) -> Recorded {
        let event = self.record_all(site);
        self.outlive_foreign(&event.0);
        event
    }

    /// For the device: the point that retires last of all that has been queued, even if the stream
    /// has failed.
    pub fn end_of_work(self: &Arc<Self>, site: Signature) -> Point {
        // A stream that refuses this has only our own work to show.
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
        _ = self.follow(route);
        // A device can fail under an idle stream, and that has to show too.
        let failed_from = self.counter.failure().map_or(0, |(from, _)| from);
        let marks = self.marker().map(Marker::placed).unwrap_or_default();
        (self.counter.at(value.max(failed_from)), Hints { total, marks, ..Hints::default() })
    }

    #[inline]
    fn follow(self: &Arc<Self>, route: Route<Op>) -> Result<()> {
        match route {
            Route::Direct(entry) => {
                return Role::Runtime.during(|| self.feed_directly(entry));
            }
            Route::Schedule => self.schedule(),
            Route::Queued => {}
        }
        Ok(())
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
        tracing::warn!(device = %self.device.info, stream = self.id, value, %error, "fault");
        if !self.internal {
            self.device.first_fault.get_or_init(|| error.clone());
        }
        self.counter.fail(value, error, until);
        self.room.fail(0, error, Until::Retired);
        // A hold on something that the stream no longer needs may never end.
        if let Some(this) = self.me.upgrade() {
            std::task::Wake::wake(this);
        }
    }
}
