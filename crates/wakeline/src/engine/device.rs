//! What all handles of one device share.

use std::fmt;
use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};

use slab::Slab;
use wakeline_core::{Signature, WaitPlan};
use wakeline_hal::support::fork::Local;
use wakeline_hal::support::{Deferred, host_total, unique_id};
use wakeline_hal::{Backend, DeviceInfo, Error, ErrorKind, Language, Place, Result};

use super::GraphForm;
use super::backlog::Limits;
use super::pool::{Bounds, Pool};
use super::quota::Quota;
use super::stream::StreamState;
use super::variants::Compiling;
use crate::reactor::{Hosts, Pacer, Point, Reactor};
use crate::trace::{Listener, Tracer};
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::threads::ThreadPool;

/// What a user chooses for a device.
pub(crate) struct Settings {
    pub hosts: Hosts,
    /// Whether a caller's thread may submit.
    pub inline: bool,
    pub limits: Limits,
    pub graph_form: GraphForm,
    pub stream_limit: usize,
    pub memory_limit: usize,
    pub pool_limit: Option<usize>,
}

/// Keeps a device open. Two are equal if they came from the same opening.
#[derive(Clone)]
pub(crate) struct DeviceRef(pub Local<Arc<DeviceState>>);

/// Dropped once every handle is gone and every stream has drained, which ends the threads.
pub(crate) struct DeviceState {
    pub id: u64,
    pub info: DeviceInfo,
    /// See [`Found::compiles`](wakeline_hal::Found::compiles).
    pub compiles: &'static [Language],
    /// Whether a caller's thread may submit.
    pub inline: bool,
    pub limits: Limits,
    pub graph_form: GraphForm,
    pub pacer: Arc<Pacer>,
    pub tracer: Arc<Tracer>,
    pub streams: Mutex<Slab<Weak<StreamState>>>,
    pub(super) compiling: Compiling,
    /// Room for the user's streams.
    pub quota: Arc<Quota>,
    failure: OnceLock<Error>,
    /// Set once every stream has been given that failure.
    failure_spread: OnceLock<()>,
    /// The first failure of any of the user's streams, for `close`.
    pub first_fault: OnceLock<Error>,
    pub memory: Arc<Pool>,
    pub staging: Arc<Pool>,
    pub backend: Arc<Deferred<Arc<dyn Backend>>>,
    pub reactor: Reactor,
    /// Drains backlogs, and never blocks.
    pub feeder: ThreadPool,
    /// Runs `Device::run` closures, unless the feeder does.
    pub runner: Option<ThreadPool>,
    /// Runs builds and host calls, each on a thread of its own, as any may take any time.
    pub workers: Arc<ThreadPool>,
    /// Runs allocations that may block. They are kept apart from `chores`, whose threads may all be stuck
    /// in frees that wait for a long kernel.
    pub allocators: Arc<ThreadPool>,
    /// Releases the driver's objects. Last, as the fields above leave their releases to it.
    pub chores: Arc<ThreadPool>,
}

impl DeviceRef {
    /// Starts the runtime over an open `backend`.
    pub fn new(
        backend: Arc<dyn Backend>,
        info: DeviceInfo,
        compiles: &'static [Language],
        plan: WaitPlan,
        settings: Settings,
        feeder: ThreadPool,
    ) -> Result<Self> {
        let chores = Arc::new(ThreadPool::start("wakeline-chore", 4)?);
        let allocators = Arc::new(ThreadPool::start("wakeline-alloc", 4)?);
        let backend = Arc::new(Deferred::new(backend, &chores));
        let pacer = Arc::new(Pacer::new(plan));
        let tracer = pacer.tracer.clone();
        let pool = |place, total: usize| {
            let pooled = settings.pool_limit.unwrap_or((total / 4).min(1 << 30));
            let bounds = Bounds { total, largest: info.max_buffer.min(total), pooled };
            Pool::new(
                place,
                bounds,
                backend.clone(),
                allocators.clone(),
                chores.clone(),
                tracer.clone(),
            )
        };
        let inline = settings.inline;
        let state = DeviceState {
            id: unique_id(),
            memory: pool(Place::Device, info.memory.min(settings.memory_limit)),
            staging: pool(Place::Host, host_total()),
            info,
            compiles,
            inline,
            limits: settings.limits,
            graph_form: settings.graph_form,
            pacer,
            tracer,
            streams: Mutex::default(),
            compiling: Mutex::default(),
            quota: Quota::new(settings.stream_limit),
            failure: Default::default(),
            failure_spread: Default::default(),
            first_fault: Default::default(),
            reactor: Reactor::start(&settings.hosts)?,
            feeder,
            runner: inline.then(|| ThreadPool::start("wakeline-run", 1)).transpose()?,
            workers: Arc::new(ThreadPool::start("wakeline-work", usize::MAX)?),
            backend,
            allocators,
            chores,
        };
        if state.info.integrated {
            Pool::share_memory(&state.memory, &state.staging);
        }
        Ok(Self(Local::new(Arc::new(state))))
    }

    /// The device, if it can take new work.
    #[inline]
    pub fn usable(&self) -> Result<&DeviceState> {
        let state = self.0.get()?;
        state.check().map(|()| &**state)
    }

    /// Checks that `owner`, the device of `what`, is this one, which `user` is on.
    #[inline]
    pub fn check_owns(&self, owner: &Self, what: impl fmt::Display, user: &str) -> Result<()> {
        if self == owner {
            return Ok(());
        }
        let (ours, theirs) = (&self.info, &owner.info);
        let is_same = (ours.backend, ours.index) == (theirs.backend, theirs.index);
        let again = if is_same { "another device, opened separately as " } else { "" };
        Err(Error::invalid(format_args!("{what} of {theirs}, but the {user} is on {again}{ours}")))
    }
}

impl Deref for DeviceRef {
    type Target = DeviceState;

    #[inline]
    fn deref(&self) -> &DeviceState {
        &self.0
    }
}

impl PartialEq for DeviceRef {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for DeviceRef {}

impl DeviceState {
    pub fn live_streams(&self) -> Vec<Arc<StreamState>> {
        self.streams.lock().iter().filter_map(|(_, stream)| stream.upgrade()).collect()
    }

    /// For each stream, the point that retires last of all that has been queued, at `site`.
    pub fn ends_of_work(&self, site: Signature) -> Vec<Point> {
        self.live_streams().iter().map(|stream| stream.end_of_work(site)).collect()
    }

    /// A listener to this device's trace, which is not listening yet.
    pub fn listener(&self, summarizes: bool) -> Listener {
        Listener::new(self.id, format!("{} ({})", self.info, self.info.name), summarizes)
    }

    /// Begins to trace for `listener`.
    pub fn listen(&self, listener: Listener) {
        self.tracer.listen(listener);
        self.trace_memory();
    }

    /// Tells the tracer how much memory is in use now. Otherwise it only hears of changes.
    pub fn trace_memory(&self) {
        [&self.memory, &self.staging].into_iter().for_each(|pool| pool.trace());
    }

    /// Fails if the device has.
    #[inline]
    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Fails the device and all its streams, if `error` is fatal.
    pub fn note(&self, error: &Error) {
        // Every stream's queries report a lost device again, but the streams need failing only once.
        if error.kind() != ErrorKind::DeviceLost || self.failure_spread.get().is_some() {
            return;
        }
        let first =
            self.failure.get_or_init(|| error.then(format_args!("{} has failed", self.info)));
        for stream in self.live_streams() {
            stream.lose(0, first);
        }
        _ = self.failure_spread.set(());
    }
}
