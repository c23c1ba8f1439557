//! Drives the wait machine for a line.

use alloc::rc::Rc;
use core::fmt;
use core::hash::{Hash, Hasher};
use core::panic::Location;
use core::pin::Pin;
use core::task::{Context, Poll, Waker};

use super::handle::Shared;
use super::lines::{LineRef, Phase, Place};
use super::timers::Timer;
use crate::{Ending, Finish, LineError, Report, Signature, Step, Time, Wait, Work};

/// The future of [`Handle::reached`](super::Handle::reached). Dropping it cancels only this wait.
///
/// It gives the line's error if the writer failed before the word reached the value.
///
/// ```
/// use std::{num::NonZeroU32, rc::Rc};
/// use wakeline_core::{Ending, Line, ManualClock, executor::Executor};
///
/// static LINE: Line = Line::new(1);
/// LINE.fail(NonZeroU32::MIN);
///
/// let mut executor = Executor::new(Rc::new(ManualClock::new()));
/// let handle = executor.handle();
/// let report = executor.run(handle.reached(&LINE, 1).key("decode").rows(32).report())??;
/// assert_eq!(report.ending, Ending::Immediate);
/// assert_eq!(executor.run(handle.reached(&LINE, 2))?.unwrap_err().code.get(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a wait does nothing unless it is awaited"]
pub struct Reached {
    shared: Rc<Shared>,
    line: LineRef,
    value: u64,
    started: Time,
    site: &'static Location<'static>,
    key: u64,
    rows: u64,
    /// A hash of the last three, made when the wait begins.
    work: u64,
    /// Whether its sleep looks at the line often enough to time the work.
    measuring: bool,
    machine: Option<Wait>,
    place: Option<Place>,
    /// Ends the machine's sleep, or its slice of spinning.
    timer: Option<Timer>,
    outcome: Option<Result<Report, LineError>>,
}

impl Reached {
    pub(super) fn new(
        shared: Rc<Shared>,
        line: LineRef,
        value: u64,
        site: &'static Location<'static>,
    ) -> Self {
        let started = shared.host.now();
        Self {
            shared,
            line,
            value,
            started,
            site,
            key: 0,
            rows: 0,
            work: 0,
            measuring: false,
            machine: None,
            place: None,
            timer: None,
            outcome: None,
        }
    }

    /// Tells this work from other work that is awaited at the same call site but takes another
    /// time. Durations are learnt for each key.
    pub fn key(mut self, key: impl Hash) -> Self {
        self.key = hash(key);
        self
    }

    /// Gives the batch size, which picks the plan's band. The forecast is fitted to it.
    pub fn rows(mut self, rows: usize) -> Self {
        self.rows = rows as u64;
        self
    }

    /// Awaits the line, and says how the wait went.
    ///
    /// # Errors
    /// The line failed before it reached the value.
    pub async fn report(mut self) -> Result<Report, LineError> {
        core::future::poll_fn(|cx| self.poll_report(cx.waker())).await
    }

    fn poll_report(&mut self, waker: &Waker) -> Poll<Result<Report, LineError>> {
        if self.outcome.is_none() {
            let now = self.shared.host.now();
            // The code first: a word read after it holds every store made before the failure.
            let error = self.line.error();
            if self.line.has_reached(self.value) {
                self.outcome = Some(Ok(self.end(now, true)));
            } else if let Some(error) = error {
                self.end(now, false);
                self.outcome = Some(Err(error));
            } else {
                self.step(now, waker);
            }
        }
        self.outcome.map_or(Poll::Pending, Poll::Ready)
    }

    fn step(&mut self, now: Time, waker: &Waker) {
        let shared = &self.shared;
        let machine = self.machine.get_or_insert_with(|| {
            self.work = hash((self.site, self.key, self.rows));
            self.measuring = shared.overslept.borrow().needs_measuring(self.work);
            let kind = Signature::of(&[hash((self.site, self.key))]);
            let work = Work { rows: self.rows, ..Work::new(kind, self.started) };
            Wait::new(&shared.plan.borrow(), work, now, &shared.estimator.borrow())
        });
        // Every look at a line is a full query. This only keeps a `flag` plan's period going.
        machine.should_query(now);
        let (phase, until) = match machine.step(now, false, &shared.core) {
            Step::Sleep(until) if self.measuring => {
                (Phase::Park { since: self.started }, Some(until))
            }
            Step::Sleep(until) => (Phase::Sleep, Some(until)),
            Step::Spin(until) => (Phase::Spin { until }, Some(until)),
            Step::Park | Step::Ready => {
                (Phase::Park { since: now - machine.report().parked }, None)
            }
        };
        self.timer = until.map(|until| Timer::set(shared, until, waker.clone()));
        self.place = Some(Place::join(shared, &self.line, self.value, phase, now, waker.clone()));
    }

    fn end(&mut self, now: Time, succeeded: bool) -> Report {
        self.timer = None;
        let finish = self.place.take().and_then(|place| place.finish());
        let Some(mut machine) = self.machine.take() else { return Report::default() };
        machine.step(now, true, &self.shared.core);
        if succeeded {
            let ending = machine.report().ending;
            self.shared.overslept.borrow_mut().observe(self.work, ending);
            let timed = self.measuring || ending != Ending::Sleep;
            let finish = if timed { Finish::Seen(finish.unwrap_or(now)) } else { Finish::Unknown };
            machine.learn(finish, &mut self.shared.estimator.borrow_mut());
        }
        machine.report()
    }
}

impl Future for Reached {
    type Output = Result<(), LineError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_report(cx.waker()).map_ok(drop)
    }
}

impl Drop for Reached {
    fn drop(&mut self) {
        if let Some(machine) = &mut self.machine {
            machine.cancel(&self.shared.core);
        }
    }
}

impl fmt::Debug for Reached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reached").field("value", &self.value).finish_non_exhaustive()
    }
}

/// FNV-1a, as `core` has no hasher that is not deprecated.
fn hash(value: impl Hash) -> u64 {
    struct Fnv(u64);

    impl Hasher for Fnv {
        fn write(&mut self, bytes: &[u8]) {
            for byte in bytes {
                self.0 = (self.0 ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
            }
        }

        fn finish(&self) -> u64 {
            self.0
        }
    }

    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    value.hash(&mut hasher);
    hasher.finish()
}
