//! Makes another engine's queue awaitable.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, OnceLock, Weak};

use wakeline_core::{Bell, Line, Load, Port, Tally, WaitPlan};

use wakeline_hal::support::now;

use super::event::call_site;
use super::selector::default_plan;
use crate::reactor::{Counter, Followed, Hints, Hosts, Link, Owner, Pacer, Point, Reactor, Until};
use crate::{Error, ErrorKind, Event, Result, Stats};
use wakeline_hal::support::fork::{Local, Process};
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::unwind::catch;

/// Gives the [`Event`]s of any [`Port`]: a [`Line`] that a device or a thread stores to, or a queue
/// of your own. They wait as a device's events do, and any stream can wait for them.
///
/// Values compare in wrapping order from where the port stood when the watch was made. Events keep
/// the port alive. A port's fault is an error of the kind [`ErrorKind::Other`], unless it is already
/// one of this crate's.
///
/// ```
/// use std::sync::Arc;
/// use wakeline::{Line, Watch};
///
/// let line = Arc::new(Line::new(0));
/// let watch = Watch::new(line.clone())?;
/// std::thread::spawn(move || line.store(3));
/// wakeline::block_on(watch.at(2))?;
/// # Ok::<(), wakeline::Error>(())
/// ```
// The counter is dropped last, and so is always the one to drop the port.
pub struct Watch<P>(Local<(Arc<Watched<P>>, Arc<Counter>)>);

struct Watched<P> {
    port: P,
    /// The port's value that corresponds to 0 on the counter.
    zero: u64,
    bell: OnceLock<Bell>,
    /// The highest value asked for, and the totals of the work up to it.
    last: Mutex<(u64, Tally)>,
    _reactor: Arc<Reactor>,
}

/// All watches of the process share one thread, which ends with the last of them.
fn shared_reactor() -> Result<Arc<Reactor>> {
    static SHARED: Mutex<Option<(Process, Weak<Reactor>)>> = Mutex::new(None);
    let mut shared = SHARED.lock();
    let ours = shared.as_ref().filter(|(process, _)| process.is_current());
    if let Some(reactor) = ours.and_then(|(_, reactor)| reactor.upgrade()) {
        return Ok(reactor);
    }
    let reactor = Arc::new(Reactor::start(&Hosts::default())?);
    *shared = Some((Process::current(), Arc::downgrade(&reactor)));
    Ok(reactor)
}

fn as_ours(error: impl fmt::Display + Any) -> Error {
    let ours = (&error as &dyn Any).downcast_ref::<Error>().cloned();
    ours.unwrap_or_else(|| Error::new(ErrorKind::Other, error))
}

/// Converts a port's `value` to the counter's. A value before `zero`, in wrapping order, becomes 0.
fn from_zero(zero: u64, value: u64) -> u64 {
    value.wrapping_sub(zero).cast_signed().max(0).cast_unsigned()
}

impl<P: Port<Error: fmt::Display> + Send + Sync + 'static> Watch<P> {
    /// Watches `port` with the plan in `WAKELINE_WAIT`, or else `auto`.
    ///
    /// # Errors
    /// `WAKELINE_WAIT` is wrong, or the system refuses a thread.
    pub fn new(port: P) -> Result<Self> {
        Self::with_plan(port, default_plan()?)
    }

    /// Watches `port` with `plan`.
    ///
    /// # Errors
    /// The system refuses a thread.
    pub fn with_plan(port: P, plan: WaitPlan) -> Result<Self> {
        let (reactor, progress) = (shared_reactor()?, port.query());
        // Values that have already failed must come after 0, which never fails.
        let failed = progress.fault.map(|(from, _)| from.wrapping_sub(1));
        let zero = failed
            .filter(|good| from_zero(*good, progress.reached) > 0)
            .unwrap_or(progress.reached);
        let watched = Arc::new(Watched {
            port,
            zero,
            bell: OnceLock::new(),
            last: Mutex::default(),
            _reactor: reactor.clone(),
        });
        let source: Arc<dyn Followed> = watched.clone();
        let mut link = Link::new(Arc::downgrade(&source), Arc::new(Pacer::new(plan)), &reactor);
        link.kept = Some(source);
        let counter = Counter::new(Owner::Other, Some(link));
        let bell = counter.bell();
        _ = watched.bell.set(Bell::new(move |value| bell.ring(from_zero(zero, value))));
        Ok(Self(Local::new((watched, counter))))
    }

    /// The event of the port reaching `value`. Call it when the work has just been queued: its
    /// duration counts from here, and is learnt for each call site and [`key`](Event::key).
    #[track_caller]
    pub fn at(&self, value: u64) -> Event {
        let (watched, counter) = match self.0.get() {
            Ok(inner) => inner,
            Err(error) => return Event::failed(&error),
        };
        let value = from_zero(watched.zero, value);
        let mut last = watched.last.lock();
        if value > last.0 {
            if let Some(link) = counter.link.as_ref().filter(|_| counter.retired() >= last.0) {
                link.restart(last.0, last.1, now());
            }
            *last = (value, last.1.then(Load::new(call_site(), value - last.0)));
            last.1.end_step();
        }
        Event::new((counter.at(value), Hints { total: last.1, ..Hints::default() }))
    }

    /// Queries the port and wakes those whose value it has reached. A thread that has just stored
    /// to a [`Line`] can call this, so that parked waiters need not wait for the next poll.
    pub fn refresh(&self) {
        if let Ok((_, counter)) = self.0.get() {
            counter.refresh();
        }
    }

    /// The port.
    pub fn port(&self) -> &P {
        &self.0.0.port
    }

    /// How its waits have gone. All zeros in a forked child.
    pub fn stats(&self) -> Stats {
        let link = self.0.get().ok().and_then(|(_, counter)| counter.link.as_ref());
        link.inspect(|link| link.book()).map(|link| link.pacer.stats()).unwrap_or_default()
    }
}

impl<P: Port<Error: fmt::Display> + Send + Sync + 'static> Followed for Watched<P> {
    fn settle(&self, counter: &Counter, _: u64) -> Option<Point> {
        let query = || {
            let progress = self.port.query();
            (progress.reached, progress.fault.map(|(from, why)| (from, as_ours(why))))
        };
        match catch("the port's query", query) {
            Ok((reached, fault)) => {
                fault.inspect(|(from, error)| {
                    counter.fail(from_zero(self.zero, *from), error, Until::Retired)
                });
                counter.advance(from_zero(self.zero, reached));
            }
            Err(panic) => counter.fail(0, &panic, Until::Retired),
        }
        None
    }

    fn notify(&self, value: u64) -> bool {
        let notify = |bell| self.port.notify(self.zero.wrapping_add(value), bell);
        catch("the port's notify", || self.bell.get().is_some_and(notify)).unwrap_or(false)
    }

    fn word(&self) -> Option<(&Line, u64)> {
        self.port.word().map(|word| (word, self.zero))
    }

    fn is_submitted(&self, _: u64) -> bool {
        true
    }
}

impl<P> Clone for Watch<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P> fmt::Debug for Watch<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Watch").finish_non_exhaustive()
    }
}
