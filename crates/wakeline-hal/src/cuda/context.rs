//! What every object of one device needs, and keeps alive.

use std::ffi::c_int;
use std::sync::{Arc, OnceLock};

use wakeline_core::Time;

use super::activity::Activity;
use super::device::Hardware;
use super::events::{CudaEvent, Events};
use super::memory::DriverPool;
use super::releases::Releases;
use super::sleepiness::Sleepiness;
use super::sys::{self, Api, Bound, Driver, Scope, fetch};
use super::words::Words;
use crate::common::exit;
use crate::support::now;
use crate::support::threads::ThreadPool;
use crate::{Error, Keep, Result};

/// Whose the context is.
pub(super) enum Tenure {
    /// The one that the whole process shares. Its flags are left alone.
    Primary,
    /// Ours, with these flags.
    Own(u32),
    Adopted(Scope, #[expect(dead_code, reason = "it is only kept")] Keep),
}

pub(super) struct Context {
    pub driver: &'static Driver,
    pub scope: Scope,
    pub hardware: Hardware,
    /// The lowest and the highest priority of a stream.
    pub priorities: (c_int, c_int),
    /// Takes the pool's calls, the probes and the readings of the clock, and never any work.
    pub service: sys::Stream,
    pub pool: Option<DriverPool>,
    pub words: Option<Words>,
    pub events: Events,
    /// A thread for each stream that someone is waiting for.
    pub notifiers: ThreadPool,
    pub sleepiness: Sleepiness,
    pub activity: Arc<Activity>,
    pub releases: Releases,
    pub release_error: OnceLock<Error>,
    tenure: Tenure,
}

impl Context {
    pub fn open(driver: &'static Driver, hardware: Hardware, tenure: Tenure) -> Result<Self> {
        let notifiers = ThreadPool::start("wakeline-notify", usize::MAX)?;
        let scope = acquire(driver, hardware.device, &tenure)?;
        let mut this = Self {
            driver,
            scope,
            hardware,
            priorities: (0, 0),
            service: sys::Stream::default(),
            pool: None,
            words: None,
            events: Events::default(),
            notifiers,
            sleepiness: Sleepiness::new(),
            activity: Activity::of(scope),
            releases: Releases::default(),
            release_error: OnceLock::new(),
            tenure,
        };
        let bound = this.bind()?;
        // SAFETY: the context is current, and the calls only write to the places given.
        unsafe {
            if let (Api::Hip, Tenure::Own(flags)) = (driver.api, &this.tenure) {
                bound.set_device_flags(*flags).ok()?;
            }
            bound.priority_range(&mut this.priorities.0, &mut this.priorities.1).ok()?;
        }
        // HIP's streams of one priority share a few hardware queues, and so would hold this one up.
        this.service = new_stream(&bound, this.priorities.0)?;
        let optional = |what: &str, error: Error| {
            tracing::warn!(device = %this.hardware.info, %error, "going on without {what}");
        };
        if this.hardware.has_pools {
            let pool = DriverPool::new(&bound, this.hardware.device);
            this.pool = pool.map_err(|error| optional("a memory pool", error)).ok();
        }
        if this.hardware.has_stream_writes {
            let probed = Words::new(&bound)
                .and_then(|words| this.words.insert(words).probe(&bound, this.service));
            probed.unwrap_or_else(|error| optional("completion words", error));
        }
        if driver.api == Api::Hip
            && let Err(error) = this.sleepiness.probe(&this, &bound)
        {
            optional("knowing whether its waits spin", error);
        }
        *this.events.first_reading.lock() = this.read_clock(&bound);
        // The vendor's runtime has started its threads and registered its destructors by now.
        exit::watch();
        Ok(this)
    }

    #[inline]
    pub fn api(&self) -> Api {
        self.driver.api
    }

    #[inline]
    pub fn bind(&self) -> Result<Bound> {
        // SAFETY: we hold the context, and every caller drops the result before us.
        unsafe { self.driver.bind(self.scope) }
    }

    /// A [`reading`](super::marks::Timing::reading) of the clock for a timed mark that is about to be
    /// recorded. An unfinished reading is used again, so that readings cannot fill the service stream.
    pub fn read_clock(&self, driver: &Bound) -> Option<(Time, CudaEvent)> {
        let Context { events, service, .. } = self;
        let last = events.reading.lock().clone();
        // SAFETY: the handles are this context's.
        unsafe {
            let is_pending = |event: &CudaEvent| driver.event_query(event.raw).code != 0;
            if last.as_ref().is_some_and(|(_, event)| is_pending(event)) {
                return last;
            }
            let (event, host) = (events.take(driver, true).ok()?, now());
            // The event can go back among the spares at once, as it is not handed out while a clone lives.
            events.put(event.clone());
            driver.event_record(event.raw, *service).ok().ok()?;
            if sys::batches_launches() {
                _ = driver.stream_query(*service);
            }
            Some(events.reading.lock().insert((host, event)).clone())
        }
    }

    /// Releases an object. A failure only leaks it, and is kept for `close` to report.
    pub fn release(&self, release: impl FnOnce(&Bound) -> Result<()>) {
        self.note_release(self.bind().and_then(|bound| release(&bound)));
    }

    fn note_release(&self, result: Result<()>) {
        // A driver that is shutting down releases everything itself.
        let matters =
            |error: &Error| !exit::has_begun() && !self.driver.is(error, sys::SHUTTING_DOWN);
        if let Some(error) = result.err().filter(matters) {
            tracing::warn!(device = %self.hardware.info, %error, "a release failed");
            _ = self.release_error.set(error);
        }
    }
}

/// A stream that does not synchronise with the default one.
pub(super) fn new_stream(driver: &Bound, priority: c_int) -> Result<sys::Stream> {
    let flags = sys::NON_BLOCKING.flag(driver.api);
    // SAFETY: the call only writes the handle.
    fetch(|stream| unsafe { driver.stream_create(stream, flags, priority) })
}

fn acquire(driver: &Driver, device: c_int, tenure: &Tenure) -> Result<Scope> {
    let _busy = exit::Busy::call()?;
    // SAFETY: the calls only write the handle. A new context is current, and this thread is ours.
    unsafe {
        match (driver.api, tenure) {
            (_, Tenure::Adopted(scope, _)) => Ok(*scope),
            (Api::Hip, _) => Ok(Scope::Hip(device)),
            (Api::Cuda, Tenure::Primary) => {
                fetch(|context| driver.primary_retain(context, device)).map(Scope::Cuda)
            }
            (Api::Cuda, Tenure::Own(flags)) => {
                let context = fetch(|context| driver.context_create(context, *flags, device))?;
                _ = driver.set_context(sys::Context::default());
                Ok(Scope::Cuda(context))
            }
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let (pool, words) = (self.pool.take(), self.words.take());
        // SAFETY: every queue, allocation and module held this context, so nothing uses these.
        unsafe {
            self.events.take_all().for_each(|event| self.release(|d| d.event_destroy(event).ok()));
            pool.into_iter().for_each(|pool| self.release(|driver| pool.destroy(driver)));
            // Other devices may be at work in the same context.
            if let Some(words) = words
                && let Ok(_lull) = self.activity.lull(|| true)
            {
                self.release(|driver| words.destroy(driver));
            }
            if self.service != sys::Stream::default() {
                self.release(|driver| driver.stream_destroy(self.service).ok());
            }
            let Ok(_busy) = exit::Busy::call() else { return };
            self.note_release(match (self.scope, &self.tenure) {
                (Scope::Cuda(_), Tenure::Primary) => {
                    self.driver.primary_release(self.hardware.device).ok()
                }
                (Scope::Cuda(context), Tenure::Own(_)) => self.driver.context_destroy(context).ok(),
                _ => Ok(()),
            });
        }
    }
}
