//! A layer over any real back end, which misbehaves on request and watches the runtime's conduct.

mod plot;
mod queue;

use std::any::Any;
use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

pub use plot::{Fault, Plot};
use wakeline::{DeviceBuilder, Error, ErrorKind, RawBuffer, RawDevice, Result};
use wakeline_hal::{
    Backend, Built, Code, Command, Hole, Keeper, Kept, Memory, Origin, Place, Queue, Region,
};

use crate::context::{Outcome, Stop};
use crate::gate::Door;
use crate::support::Count;

/// The call that the rig's errors name.
pub const CALL: &str = "riggedCall";

thread_local! {
    static RINGING: Cell<bool> = const { Cell::new(false) };
}

/// The first driver call or drop that was made on a ringing thread.
static BREACH: OnceLock<&str> = OnceLock::new();

/// Whether this thread is inside a rigged driver's callback.
pub fn is_ringing() -> bool {
    RINGING.get()
}

const QUERY: &str = "a query";

static CALLS: AtomicUsize = AtomicUsize::new(0);
static QUERIES: AtomicUsize = AtomicUsize::new(0);

/// How often any rigged driver has been entered, other than by the reactor, whose visits go by the clock.
pub fn calls() -> usize {
    CALLS.load(SeqCst)
}

/// How many of the [`calls`] were queries. An operation makes one if it follows a pause, so a slow run has more.
pub fn queries() -> usize {
    QUERIES.load(SeqCst)
}

fn enter(call: &'static str) {
    if std::thread::current().name() != Some("wakeline-react") {
        CALLS.fetch_add(1, SeqCst);
        QUERIES.fetch_add((call == QUERY).into(), SeqCst);
    }
    if is_ringing() {
        _ = BREACH.set(call);
    }
}

/// Checked at the end of every case.
pub fn check_rules() -> Outcome {
    BREACH.get().map_or(Ok(()), |call| {
        Err(Stop::Fail(format!("the driver was entered from its own callback, for {call}")))
    })
}

fn error(kind: ErrorKind) -> Error {
    Error::vendor(kind, CALL, -42, "a planted fault")
}

#[derive(Default)]
pub struct Switch(AtomicBool);

impl Switch {
    pub fn set(&self) {
        self.0.store(true, SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }

    fn take(&self) -> bool {
        self.0.swap(false, SeqCst)
    }

    /// An error, once for each time that it is set.
    fn trip(&self) -> Result<()> {
        if self.take() { Err(error(ErrorKind::Driver)) } else { Ok(()) }
    }
}

#[derive(Default)]
pub struct Rig {
    /// Work shows no progress until its queue, and each that it waits for, has been flushed.
    pub holds_until_flush: Switch,
    /// A submission blocks while any callback runs.
    pub submit_waits_for_callbacks: Switch,
    /// The driver asks for a pipeline's work in bursts, whether or not the real one does.
    pub gains_from_bursts: Switch,
    /// The driver times no command of a trace.
    pub has_no_clock: Switch,
    /// Notifications cannot be armed.
    pub cannot_notify: Switch,
    /// Set by the rig, once the driver itself has declined to arm one.
    pub declined: Switch,
    /// The device has failed for good. Only a query shows it.
    pub lost: Switch,
    /// The next command completes as usual, but has failed.
    pub fail_next_command: Switch,
    pub refuse_next_submit: Switch,
    pub refuse_next_record: Switch,
    pub refuse_next_flush: Switch,
    pub refuse_next_fence: Switch,
    pub refuse_next_alloc: Switch,
    pub refuse_next_native_form: Switch,
    pub refuse_next_queue: Switch,
    pub panic_in_next_free: Switch,
    /// Allocations say that they may block, and pass `allocs`.
    pub allocs_block: Switch,
    pub allocs: Door,
    pub builds: Door,
    pub frees: Door,
    /// Replaces the depth of the queues.
    pub depth: OnceLock<usize>,
    /// The most commands that one queue has held unfinished.
    pub deepest: AtomicUsize,
    pub allocations: Count,
    /// The commands that the driver has taken one by one.
    pub submissions: Count,
    pub records: Count,
    /// The lists that the driver has been offered, and those that came in a native form.
    pub lists: Count,
    pub native_replays: Count,
    /// The lists that came in a burst.
    pub lists_in_bursts: Count,
    /// The native forms that have been made.
    pub native_forms: Count,
    /// Submissions that have had to wait for a callback.
    pub submits_held: Count,
    /// Builds that have reached the real compiler, and those that it has finished.
    pub builds_begun: Count,
    pub builds_ended: Count,
    pub native_waits: Count,
    /// Requests for a notification that have not been rung.
    pub armed: AtomicUsize,
    callbacks: AtomicUsize,
    live: AtomicUsize,
}

impl Rig {
    pub fn install(self: &Arc<Self>, builder: DeviceBuilder) -> DeviceBuilder {
        let rig = Live::new(self);
        // SAFETY: the rig refuses and delays, and leaves memory and progress to the real back end.
        unsafe { builder.wrap(move |inner| Arc::new(Rigged { inner, rig })) }
    }

    /// How many of the driver's devices, queues and allocations exist.
    pub fn live(&self) -> usize {
        self.live.load(SeqCst)
    }
}

/// The rig, as held by one of the driver's objects.
struct Live(Arc<Rig>);

impl Live {
    fn new(rig: &Arc<Rig>) -> Self {
        rig.live.fetch_add(1, SeqCst);
        Self(rig.clone())
    }
}

impl std::ops::Deref for Live {
    type Target = Arc<Rig>;

    fn deref(&self) -> &Arc<Rig> {
        &self.0
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        enter("a release");
        self.live.fetch_sub(1, SeqCst);
    }
}

struct Rigged<T> {
    inner: T,
    rig: Live,
}

impl Backend for Rigged<Arc<dyn Backend>> {
    fn raw(&self) -> RawDevice {
        self.inner.raw()
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        enter("a new queue");
        self.rig.refuse_next_queue.trip()?;
        Ok(Box::new(queue::RiggedQueue::new(self.inner.queue(origin)?, Live::new(&self.rig))))
    }

    fn depth(&self) -> usize {
        self.rig.depth.get().copied().unwrap_or_else(|| self.inner.depth())
    }

    fn gains_from_bursts(&self) -> bool {
        self.rig.gains_from_bursts.is_set() || self.inner.gains_from_bursts()
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        enter("an allocation");
        self.rig.allocs.pass();
        self.rig.refuse_next_alloc.trip()?;
        let inner = self.inner.alloc(place, bytes)?;
        self.rig.allocations.add();
        Ok(Box::new(RiggedMemory(Rigged { inner, rig: Live::new(&self.rig) })))
    }

    fn alloc_blocks(&self, place: Place, bytes: usize) -> bool {
        self.rig.allocs_block.is_set() || self.inner.alloc_blocks(place, bytes)
    }

    fn build(&self, source: &Code) -> Result<Built> {
        enter("a build");
        self.rig.builds.pass();
        self.rig.builds_begun.add();
        let built = self.inner.build(source);
        self.rig.builds_ended.add();
        built
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        // SAFETY: by this function's terms.
        unsafe { self.inner.import(raw) }
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        self.inner.export(region)
    }

    fn trim(&self) -> Result<()> {
        enter("a trim");
        self.inner.trim()
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        self.inner.fills(pattern)
    }

    fn keeper(&self) -> Option<&dyn Keeper> {
        self.inner.keeper().map(|_| self as _)
    }

    fn reaches(&self, other: RawDevice) -> bool {
        self.inner.reaches(other)
    }

    fn free_memory(&self) -> Option<usize> {
        enter("the free memory");
        self.inner.free_memory()
    }

    fn bind(&self, work: &mut dyn FnMut()) {
        enter("a binding");
        self.inner.bind(work);
    }

    fn check_releases(&self) -> Result<()> {
        self.inner.check_releases()
    }
}

impl Keeper for Rigged<Arc<dyn Backend>> {
    fn keep(&self, commands: &[Command], holes: &[Hole]) -> Result<Option<Box<dyn Kept>>> {
        enter("a native form");
        self.rig.refuse_next_native_form.trip()?;
        let kept = self.inner.keeper().map_or(Ok(None), |keeper| keeper.keep(commands, holes))?;
        Ok(kept.inspect(|_| self.rig.native_forms.add()))
    }

    fn longest(&self) -> usize {
        self.inner.keeper().map_or(usize::MAX, |keeper| keeper.longest())
    }
}

struct RiggedMemory(Rigged<Box<dyn Memory>>);

impl Memory for RiggedMemory {
    fn as_any(&self) -> &dyn Any {
        self.0.inner.as_any()
    }

    fn host(&self) -> *mut u8 {
        self.0.inner.host()
    }
}

impl Drop for RiggedMemory {
    fn drop(&mut self) {
        self.0.rig.frees.pass();
        assert!(!self.0.rig.panic_in_next_free.take(), "a planted fault in a free");
    }
}
