//! The one driver behind both APIs. All of it is in [`World`], behind one lock, which is let go
//! only to wait, to compile and to run a stream's work.
//!
//! Handles are never reused, so a stale one is always recognised. Nor by default are device addresses.

mod capture;
mod context;
pub mod device;
mod event;
mod graph;
mod hold;
mod memory;
mod module;
mod order;
mod stream;
mod transfer;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Condvar, Mutex, MutexGuard};

pub use self::graph::{Action, Graph};
pub use self::transfer::{Fill, Side, Space};
pub use self::worker::Work;
pub use crate::bytes::Region;
use crate::code::compile::Program;
use crate::rules::{self, DOING, IN_HOST_FUNCTION};
use crate::settings::{Mishap, Planted, Settings};
pub use crate::vendor::*;

/// The errors that leave a context unusable.
const FATAL: [Code; 12] = [226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810];

/// Refuses a value, as the real driver would, with no breach.
pub fn valid(condition: bool) -> Result {
    condition.then_some(()).ok_or(INVALID_VALUE)
}

#[derive(Default)]
pub struct World {
    pub settings: Settings,
    pub calls: HashMap<&'static str, u64>,
    pub programs: HashMap<Handle, Program>,
    pub initialized: bool,
    /// The library's exit handler has run.
    torn_down: bool,
    graphs: HashMap<Handle, Graph>,
    executables: HashMap<Handle, graph::Executable>,
    handles: usize,
    addresses: usize,
    /// The length and the address of each freed device allocation, while the `reuse` setting is on.
    vacant: Vec<(usize, usize)>,
    contexts: HashMap<Handle, context::Context>,
    streams: HashMap<Handle, stream::Stream>,
    captures: HashMap<Handle, capture::Capture>,
    events: HashMap<Handle, event::Event>,
    allocations: BTreeMap<usize, memory::Allocation>,
    /// The context of each.
    pools: HashMap<Handle, Handle>,
    modules: HashMap<Handle, module::Module>,
    functions: HashMap<Handle, module::Function>,
    /// What was still there when its context was destroyed.
    abandoned: Vec<&'static str>,
}

/// Notified when work completes or fails, a context's lock is let go, or a setting changes.
static PROGRESS: Condvar = Condvar::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub fn lock() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| {
        extern "C" fn exiting() {
            if !FORKED.load(Relaxed) {
                lock().torn_down = true;
            }
        }
        extern "C" fn forked() {
            FORKED.store(true, Relaxed);
        }
        // SAFETY: the C library drops both handlers if this library is unloaded.
        unsafe { (libc::atexit(exiting), libc::pthread_atfork(None, None, Some(forked))) };
        let mut world = World::default();
        world.set(&std::env::var("WAKELINE_SIM").unwrap_or_default());
        Mutex::new(world)
    });
    require!(!FORKED.load(Relaxed), "a child of fork cannot use its parent's driver");
    WORLD.lock()
}

impl World {
    pub fn set(&mut self, text: &str) {
        self.settings.apply(text).unwrap_or_else(|error| breach!("{error}"));
        PROGRESS.notify_all();
    }

    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        0x5100_0000_0000_0000 + self.handles * 16
    }

    /// The kind of each object that was made and not released.
    pub fn live(&self) -> Vec<&'static str> {
        let contexts = self.contexts.values().filter(|context| context.is_held());
        (self.children(|_| true).into_iter())
            .chain(contexts.map(|_| "context"))
            .chain(self.programs.keys().map(|_| "program"))
            .chain(self.graphs.keys().map(|_| "graph"))
            .chain(self.abandoned.iter().copied())
            .collect()
    }

    fn children(&self, of: impl Fn(Handle) -> bool) -> Vec<&'static str> {
        let streams = self.streams.values().filter(|stream| stream.is_held());
        (streams.map(|stream| (stream.context, "stream")))
            .chain(self.events.values().map(|event| (event.context, "event")))
            .chain(self.allocations.values().map(|memory| (memory.context, memory.kind())))
            .chain(self.pools.values().map(|context| (*context, "pool")))
            .chain(self.modules.values().map(|module| (module.context, "module")))
            .chain(self.executables.values().map(|graph| (graph.context, "executable graph")))
            .filter_map(|(context, kind)| of(context).then_some(kind))
            .collect()
    }

    /// Counts a call, and gives the failure that was planted for it.
    fn count(&mut self, name: &'static str) -> Option<Mishap> {
        *self.calls.entry(name).or_default() += 1;
        let is_due = |planted: &mut Planted<Mishap>| {
            planted.function.is_none_or(|function| function == name) && planted.is_due()
        };
        self.settings.failures.extract_if(.., is_due).last().map(|planted| planted.outcome)
    }
}

/// One call of an export, holding the lock.
pub struct Call {
    pub api: Api,
    world: MutexGuard<'static, World>,
}

impl Call {
    pub fn run(name: &'static str, body: impl FnOnce(&mut Self) -> Result) -> Code {
        DOING.set(name);
        require!(!IN_HOST_FUNCTION.get(), "a host function may make no driver call");
        let api = if name.starts_with("hip") { Api::Hip } else { Api::Cuda };
        let mut call = Self { api, world: lock() };
        let is_driver = !name.contains("rtc");
        let mishap = call.count(name);
        if is_driver {
            call.pass_context_lock(name);
            if call.torn_down {
                rules::crash("the driver is called while the process exits");
            }
        }
        let result = match mishap {
            None if is_driver && call.settings.exiting => Err(DEINITIALIZED),
            None => body(&mut call),
            Some(Mishap::Hang) => loop {
                Condvar::new().wait(&mut call.world);
            },
            Some(Mishap::Crash) => rules::crash("the crash that was asked for"),
            Some(Mishap::Fail(code)) => {
                if is_driver && FATAL.contains(&code) {
                    let context = call.bound();
                    call.poison(context, code, false);
                }
                Err(code)
            }
        };
        let code = result.err().unwrap_or(0);
        if is_driver && api == Api::Hip {
            call.note_hip_error(name, code);
        }
        code
    }

    /// Lets other threads' calls go on during `work`.
    pub fn unlocked<T>(&mut self, work: impl FnOnce() -> T) -> T {
        MutexGuard::unlocked(&mut self.world, work)
    }

    /// Marks a call that the real driver can block in.
    pub fn blocks(&self, why: &str) {
        let allowed = self.settings.blocking || rules::may_block();
        require!(allowed, "a blocking call on an executor thread ({why})");
    }
}

impl Deref for Call {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

fn stale(kind: &str, handle: Handle) -> ! {
    breach!("{handle:#x} is no live {kind}: it was destroyed, or never made")
}
