//! Other libraries' streams. Each is adopted once, as that is what carries a mark and the timing of one step
//! to the next.
//!
//! A stream's Python object is held only while our records on it are unfinished. An adopted stream makes no
//! call on its handle while it is idle, so the owner may then destroy it. If the address goes to a new stream
//! of the context, the adopted one simply stands for that. OpenCL's queues are retained instead.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use wakeline::{Event, RawEvent, RawStream, Result, Stream};
use wakeline_hal::cuda::sys::{self, Api, Driver, Scope, fetch};

use crate::contexts::{Context, lock, pointer};

/// How many streams of a context stay adopted, unless more have work. PyTorch's pools have 32 for each
/// priority.
const MOST_STREAMS: usize = 128;

#[derive(Default)]
pub struct Streams {
    /// The most recently used is last.
    adopted: Mutex<Vec<Arc<Adopted>>>,
    /// The event that stands for a per-thread default stream, which cannot be adopted.
    per_thread: Mutex<Option<sys::Event>>,
}

pub struct Adopted {
    address: usize,
    stream: Stream,
    /// The object that keeps the handle valid. The lock also makes threads take turns, or one's record would
    /// be left to the feeder, and cover later work too.
    ///
    /// PyO3 puts off the release of an object that is dropped without the GIL until this thread has it again.
    owner: Mutex<Option<Py<PyAny>>>,
}

impl Adopted {
    /// Lets go of the owner, unless a record is unfinished or another thread is making one.
    pub fn release_if_idle(&self) {
        if let Ok(mut owner) = self.owner.try_lock() {
            owner.take_if(|_| self.stream.is_complete().unwrap_or(true));
        }
    }

    fn is_unused(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1 && self.owner.try_lock().is_ok_and(|owner| owner.is_none())
    }
}

impl Streams {
    /// Lets go of the owners that were left by marks and abandoned waits, if their work has finished.
    pub fn release_idle(&self) {
        let is_left = |it: &&Arc<Adopted>| Arc::strong_count(it) == 1 && !it.is_unused();
        let left = Vec::from_iter(lock(&self.adopted).iter().filter(is_left).cloned());
        left.iter().for_each(|adopted| adopted.release_if_idle());
    }

    fn find(&self, address: usize) -> Option<Arc<Adopted>> {
        let mut all = lock(&self.adopted);
        let place = all.iter().rposition(|adopted| adopted.address == address)?;
        all[place..].rotate_left(1);
        all.last().cloned()
    }
}

impl Context {
    fn scope(&self) -> Option<Scope> {
        Scope::of(self.device.raw())
    }

    /// The scope, if `address` names the calling thread's own default stream in it.
    fn per_thread(&self, address: usize) -> Option<Scope> {
        self.scope().filter(|scope| address == sys::PER_THREAD_STREAM.of(scope.api()) as usize)
    }

    fn adopt(&self, address: usize) -> Result<Arc<Adopted>> {
        // A stream that has failed, as one does that was capturing a graph, is adopted afresh.
        let known = self.streams.find(address);
        let works = |known: &&Arc<Adopted>| {
            let _turn = lock(&known.owner);
            known.stream.is_complete().is_ok()
        };
        if let Some(known) = known.as_ref().filter(works) {
            return Ok(known.clone());
        }
        let raw = match self.scope() {
            Some(scope) => scope.raw_stream(sys::Stream(pointer(address))),
            None => RawStream::opencl(pointer(address)),
        };
        // SAFETY: the handle is valid whenever it is used, as this module's comment explains.
        let stream = unsafe { self.device.adopt_stream(raw, ()) }?;
        let new = Arc::new(Adopted { address, stream, owner: Mutex::default() });
        let mut all = lock(&self.streams.adopted);
        let mut excess = (all.len() + 1).saturating_sub(MOST_STREAMS);
        let gone = Vec::from_iter(all.extract_if(.., |old| {
            let goes = old.address == address || (excess > 0 && old.is_unused());
            excess = excess.saturating_sub(goes.into());
            goes
        }));
        all.push(new.clone());
        drop(all);
        drop(gone);
        Ok(new)
    }

    fn with_stream<R>(
        &self,
        address: usize,
        owner: Py<PyAny>,
        work: impl FnOnce(&Stream) -> R,
    ) -> Result<(R, Arc<Adopted>)> {
        let adopted = self.adopt(address)?;
        let mut turn = lock(&adopted.owner);
        *turn = self.scope().map(|_| owner);
        let result = work(&adopted.stream);
        drop(turn);
        self.streams.release_idle();
        Ok((result, adopted))
    }

    /// The event of all that the stream has been given, and the stream if it was adopted.
    pub fn record(
        &self,
        address: usize,
        owner: Py<PyAny>,
    ) -> Result<(Event, Option<Arc<Adopted>>)> {
        match self.per_thread(address) {
            Some(scope) => Ok((self.record_per_thread(scope, address)?, None)),
            None => self
                .with_stream(address, owner, |it| it.record())
                .map(|(event, it)| (event, Some(it))),
        }
    }

    /// A mark changes no result, so on a per-thread default stream it is left out.
    pub fn mark(&self, address: usize, owner: Py<PyAny>) -> Result<()> {
        if self.per_thread(address).is_none() {
            self.with_stream(address, owner, |stream| stream.mark())?;
        }
        Ok(())
    }

    fn record_per_thread(&self, scope: Scope, address: usize) -> Result<Event> {
        let (mut kept, api) = (lock(&self.streams.per_thread), scope.api());
        // SAFETY: the context is valid, the event is of that context, and it is never destroyed.
        unsafe {
            let driver = Driver::get(api)?.bind(scope)?;
            let event = match *kept {
                Some(event) => event,
                None => {
                    *kept.insert(fetch(|it| driver.event_create(it, sys::EVENT_UNTIMED.flag(api)))?)
                }
            };
            driver.event_record(event, sys::Stream(pointer(address))).ok()?;
            Ok(self.relay.follow(raw_event(Some(api), event.0.expose_provenance())))
        }
    }
}

/// An event of CUDA or HIP, or else of OpenCL.
pub fn raw_event(api: Option<Api>, address: usize) -> RawEvent {
    let event = pointer(address);
    api.map_or(RawEvent::opencl(event), |api| api.pick(RawEvent::cuda(event), RawEvent::hip(event)))
}
