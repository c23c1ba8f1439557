//! Events.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use wakeline_core::{Report, Signature, WaitPlan};

use wakeline_hal::Stamp;
use wakeline_hal::support::instant;

use super::block_on::block_until;
use crate::engine::Recorded;
use crate::reactor::{Counter, Hints, InClosure, Owner, Point, Until, Waiting};
use crate::{Error, ErrorKind, Result};
use wakeline_hal::support::fork::Local;
use wakeline_hal::support::role::Role;

/// A point in a stream or on a timeline. Await it, block on it, or make a stream wait for it.
///
/// It resolves once and for good. `Ok` means that the work before it and all that the work depended
/// on succeeded. Dropping an event cancels only the wait: the work still runs.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let _zeros = stream.zeros::<u8>(1 << 20)?;
/// let event = stream.record();
/// wakeline::block_on(event.clone())?;
/// assert!(event.is_complete()?);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[must_use = "an event does nothing unless it is awaited or waited for"]
pub struct Event {
    pub(crate) point: Point,
    pub(crate) extra: Extra,
    hints: Hints,
    waiting: Local<(Waiting, InClosure)>,
    /// Set once this future has been ready, so that polling it again counts no second wait.
    ended: bool,
}

#[derive(Clone)]
pub(crate) enum Extra {
    None,
    Timed(Stamp),
    /// The event stands for several points. Once its own point has succeeded, it moves on to these, from
    /// this index. It is only a list, so dropping it leaves nothing queued.
    Then(Arc<[(Point, Hints)]>, usize),
}

impl Extra {
    /// `first`, and then the points that are to follow it.
    fn points<'a>(&'a self, first: &'a Point) -> impl DoubleEndedIterator<Item = &'a Point> {
        let rest = if let Self::Then(all, next) = self { &all[*next..] } else { &[] };
        std::iter::once(first).chain(rest.iter().map(|(point, _)| point))
    }
}

impl Event {
    pub(crate) fn new((point, hints): Recorded) -> Self {
        let waiting = Local::new(Default::default());
        Self { point, extra: Extra::None, hints, waiting, ended: false }
    }

    /// An event of a counter that the host signals.
    pub(crate) fn at(point: Point) -> Self {
        Self::new((point, Hints::default()))
    }

    /// The event of all of `events`, which fails with the first of them that does.
    pub(crate) fn all(mut events: impl Iterator<Item = Self>) -> Self {
        let mut first =
            events.next().unwrap_or_else(|| Self::at(Counter::new(Owner::Other, None).at(0)));
        first.extra = Extra::Then(events.map(|event| (event.point, event.hints)).collect(), 0);
        first
    }

    /// The points that are yet to succeed, in the order in which they are waited for.
    pub(crate) fn points(&self) -> impl DoubleEndedIterator<Item = &Point> {
        self.extra.points(&self.point)
    }

    pub(crate) fn failed(error: &Error) -> Self {
        Self::at(Point::failed(error))
    }

    /// Tells this work from other work with the same kernels but another duration, such as a kernel
    /// whose mode is a scalar argument. Each key is learnt apart, so for a number that seldom repeats,
    /// use [`rows`](Self::rows).
    ///
    /// ```
    /// # let stream = wakeline::Device::open("cpu")?.stream()?;
    /// # let (mode, batch) = ("decode", [0; 8]);
    /// stream.record().key(mode).rows(batch.len()).wait()?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    pub fn key(mut self, key: impl Hash) -> Self {
        self.hints.key = BuildHasherDefault::<DefaultHasher>::default().hash_one(key);
        self
    }

    /// Gives the batch size, which picks the plan's band. The forecast is fitted to it, so a new size
    /// is predicted from those near it.
    pub fn rows(mut self, rows: usize) -> Self {
        self.hints.rows = rows as u64;
        self
    }

    /// Waits with `plan` in place of the device's. An event of a [`Timeline`](crate::Timeline) has no work to
    /// watch, and parks under any plan.
    ///
    /// ```
    /// # let stream = wakeline::Device::open("cpu")?.stream()?;
    /// // Nobody is in a hurry for this one.
    /// stream.record().plan(wakeline::WaitPlan::block()).wait()?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    pub fn plan(mut self, plan: WaitPlan) -> Self {
        self.hints.plan = Some(Arc::new(plan));
        self
    }

    /// Whether the work has finished, without waiting.
    ///
    /// # Errors
    /// The work has failed.
    pub fn is_complete(&self) -> Result<bool> {
        self.point.counter.process.check()?;
        let first_in_doubt = self.points().find(|point| point.query() != Some(true));
        first_in_doubt
            .map_or(Ok(true), |point| point.status(Until::Resolved).transpose().map(|_| false))
    }

    /// Blocks the thread until the work has finished.
    ///
    /// # Errors
    /// The work has failed, or this thread is needed to finish it.
    pub fn wait(&self) -> Result<()> {
        self.wait_until(None).map(drop)
    }

    /// Blocks the thread for at most `timeout`, and says whether the work has finished.
    ///
    /// # Errors
    /// As for [`wait`](Self::wait).
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        self.wait_until(Instant::now().checked_add(timeout))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<bool> {
        if Role::current() != Role::User && !self.is_complete()? {
            return Err(Error::new(
                ErrorKind::Deadlock,
                "a waker may not block a thread that is serving the device",
            ));
        }
        let mut event = self.clone();
        if deadline.is_none() {
            event.waiting.1 = InClosure::blocking();
        }
        block_until(pin!(event), deadline).transpose().map(|done| done.is_some())
    }

    /// The time on the device from `start` to this event. Both come from
    /// [`record_timed`](crate::Stream::record_timed) on one device.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let start = stream.record_timed();
    /// let _zeros = stream.zeros::<u8>(1 << 20)?;
    /// let end = stream.record_timed();
    /// end.wait()?;
    /// println!("the fill took {:?}", end.elapsed_since(&start)?);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// Either event is untimed, unfinished or failed, they are of different devices, or `start` is
    /// the later.
    pub fn elapsed_since(&self, start: &Event) -> Result<Duration> {
        let (device, end) = self.device_time("the end event")?;
        let (start_device, start) = start.device_time("the start event")?;
        if device != start_device {
            return Err(Error::invalid("the events are of different devices, whose clocks differ"));
        }
        end.checked_sub(start).ok_or_else(|| Error::invalid("the start event is after the end"))
    }

    /// When the device reached this event from [`record_timed`](crate::Stream::record_timed), on the
    /// host's clock. It errs on the early side, usually by a few microseconds.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let end = stream.record_timed();
    /// end.wait()?;
    /// println!("resumed {:?} after the work ended", end.finished_at()?.elapsed());
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The event is untimed, unfinished or failed. [`Unsupported`](ErrorKind::Unsupported) means that
    /// the driver cannot relate its clock to the host's, as on a Vulkan device that was adopted or
    /// lacks `VK_EXT_calibrated_timestamps`.
    pub fn finished_at(&self) -> Result<Instant> {
        let unsupported = || {
            let why = "the driver does not tell when work ended on the host's clock";
            Error::new(ErrorKind::Unsupported, why)
        };
        self.finished_stamp("the event")?.1.on_host().map(instant).ok_or_else(unsupported)
    }

    /// The device and the stamp of a timed event that has finished.
    fn finished_stamp(&self, which: &str) -> Result<(u64, &Stamp)> {
        let complete = self.is_complete()?;
        let why = match (&self.extra, &self.point.counter.owner) {
            (Extra::Timed(stamp), Owner::Stream { device, .. }) if complete => {
                return Ok((*device, stamp));
            }
            (Extra::Timed(_), _) => "has not finished; await it first",
            _ => "is not timed; make it with record_timed",
        };
        Err(Error::invalid(format_args!("{which} {why}")))
    }

    /// The device of a timed event, and the time on its clock.
    fn device_time(&self, which: &str) -> Result<(u64, Duration)> {
        let (device, stamp) = self.finished_stamp(which)?;
        let timeless = || Error::invalid(format_args!("{which} got no time from the driver"));
        Ok((device, stamp.get().ok_or_else(timeless)?))
    }

    /// Awaits the event, and says how the wait went.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let report = wakeline::block_on(stream.record().report())?;
    /// assert_eq!(report.ending, wakeline::Ending::Immediate);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The work has failed.
    pub async fn report(mut self) -> Result<Report> {
        std::future::poll_fn(|cx| self.poll_report(cx)).await
    }

    /// Polls for an event loop that has exact timers of its own, which saves a hop through our thread. If
    /// it also gives a time, the loop is to poll again then, unless it is woken first. It is for the Python
    /// package, and is not part of the stable API.
    #[doc(hidden)]
    pub fn poll_with_timer(&mut self, cx: &Context<'_>) -> (Poll<Result<()>>, Option<Instant>) {
        self.waiting.0.lends_timer = true;
        (self.poll_report(cx).map_ok(drop), self.waiting.0.lent_sleep().map(instant))
    }

    #[inline]
    pub(crate) fn poll_report(&mut self, cx: &Context<'_>) -> Poll<Result<Report>> {
        self.point.counter.process.check()?;
        let mut report = Report::default();
        while !self.ended {
            let (waiting, inside) = &mut *self.waiting;
            let points = || self.extra.points(&self.point).cloned().collect();
            inside.check(points, Until::Resolved, cx.waker())?;
            report = ready!(waiting.poll(&self.point, &self.hints, cx.waker()));
            self.ended = !self.move_on();
        }
        self.waiting.1.leave();
        let status = self.point.status(Until::Resolved).expect("a wait ends only once resolved");
        Poll::Ready(status.map(|()| report))
    }

    /// Goes from a point that has succeeded to the next that has yet to. False if there is none.
    #[inline]
    fn move_on(&mut self) -> bool {
        let Extra::Then(all, next) = &mut self.extra else { return false };
        while let Some((point, hints)) = all.get(*next).filter(|_| self.point.query() == Some(true))
        {
            *next += 1;
            if point.query() != Some(true) {
                (self.point, self.hints.total, self.hints.marks) =
                    (point.clone(), hints.total, hints.marks);
                return true;
            }
        }
        false
    }
}

impl Future for Event {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_report(cx).map_ok(drop)
    }
}

impl Clone for Event {
    /// The same point, with a wait of its own.
    fn clone(&self) -> Self {
        Self {
            extra: self.extra.clone(),
            hints: self.hints.clone(),
            ..Self::at(self.point.clone())
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event").field("value", &self.point.value).finish_non_exhaustive()
    }
}

/// What a future gives if it is polled again after handing over its value.
pub(crate) fn taken() -> Error {
    Error::invalid("this future has already given its value")
}

/// The signature of foreign work, of which only the call site is known.
#[track_caller]
pub(crate) fn call_site() -> Signature {
    let site = std::panic::Location::caller();
    Signature::of(&[site.file().as_ptr() as u64, site.line().into(), site.column().into()])
}

// An event is copied into each task that awaits it, so its size is much of what a crowd of waits costs.
const _: () = assert!(size_of::<Event>() <= 256);
