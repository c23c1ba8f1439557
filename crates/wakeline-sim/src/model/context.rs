//! Contexts, which one each thread has current, and their sticky faults.
//!
//! A HIP device is a primary context that is always there.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::hold::HardwareQueues;
use super::order::Clock;
use super::{Api, Call, Code, Handle, INVALID_CONTEXT, NOT_READY, Result, World, stale, valid};

const BLOCKING_SYNC: u32 = 4;

thread_local! {
    // None has a destructor, so they work while other thread-locals are dropped.
    static CURRENT: Cell<Handle> = const { Cell::new(0) };
    /// The rest of the stack of CUDA contexts.
    static BELOW: ManuallyDrop<RefCell<Vec<Handle>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    static HIP_DEVICE: Cell<usize> = const { Cell::new(0) };
    static HIP_ERROR: Cell<Code> = const { Cell::new(0) };
}

pub struct Context {
    pub api: Api,
    pub device: usize,
    /// No other context of the process has it, not even a primary one that is made again.
    pub id: u64,
    pub flags: u32,
    /// Its copies, fills, kernels and host functions.
    pub work: Clock,
    pub queues: HardwareQueues,
    /// A call waits for the device, and holds the lock that other calls need.
    pub is_locked: bool,
    holders: usize,
    fault: Option<Code>,
    /// Whether calls return the fault. A silent one waits for a query to find it.
    found: bool,
}

impl Context {
    fn new(api: Api, device: usize, flags: u32, holders: usize) -> Self {
        static MADE: AtomicU64 = AtomicU64::new(1);
        let (work, queues) = Default::default();
        Self {
            id: MADE.fetch_add(1, Relaxed),
            api,
            device,
            flags,
            work,
            queues,
            is_locked: false,
            holders,
            fault: None,
            found: false,
        }
    }

    pub fn is_held(&self) -> bool {
        self.api == Api::Cuda && self.holders > 0
    }

    pub fn sleeps(&self) -> bool {
        self.flags & 7 == BLOCKING_SYNC
    }
}

fn primary(api: Api, device: usize) -> Handle {
    0x5000_0000_0000_0000 + api as usize * 0x100 + device * 0x10
}

impl World {
    pub(super) fn poison(&mut self, handle: Handle, code: Code, silent: bool) {
        let Some(context) = self.contexts.get_mut(&handle) else { return };
        if context.fault.is_none() {
            (context.fault, context.found) = (Some(code), !silent);
            self.halt_streams(handle, (!silent).then_some(code));
        }
    }

    pub(super) fn is_poisoned(&self, context: Handle) -> bool {
        self.contexts[&context].fault.is_some()
    }

    pub(super) fn health(&self, context: Handle) -> Result {
        let context = &self.contexts[&context];
        context.fault.filter(|_| context.found).map_or(Ok(()), Err)
    }

    /// Answers a query, which is what finds a silent fault.
    pub(super) fn query(&mut self, context: Handle, work: &Clock) -> Result {
        let state = self.context_mut(context);
        state.found = state.fault.is_some();
        self.health(context)?;
        work.is_done().then(|| work.reveal()).ok_or(NOT_READY)
    }

    pub fn context_mut(&mut self, handle: Handle) -> &mut Context {
        self.contexts.get_mut(&handle).unwrap_or_else(|| stale("context", handle))
    }

    fn describe(&self, handle: Handle) -> String {
        let Context { api, device, .. } = &self.contexts[&handle];
        format!("context {handle:#x} ({api:?} device {device})")
    }
}

impl Call {
    /// The thread's current context, which may be null or dead.
    pub fn bound(&mut self) -> Handle {
        match self.api {
            Api::Cuda => CURRENT.get(),
            Api::Hip => self.primary(HIP_DEVICE.get()),
        }
    }

    pub fn primary(&mut self, device: usize) -> Handle {
        let (api, handle) = (self.api, primary(self.api, device));
        let fresh = || Context::new(api, device, 0, usize::from(api == Api::Hip));
        self.contexts.entry(handle).or_insert_with(fresh);
        handle
    }

    /// The current context, which must be alive but may have failed.
    pub fn current(&mut self) -> Handle {
        self.require_init();
        let handle = self.bound();
        require!(handle != 0, "no context is current");
        let is_alive = self.contexts.get(&handle).is_some_and(|context| context.holders > 0);
        require!(is_alive, "the current context {handle:#x} was destroyed");
        handle
    }

    /// The current context, or its fault.
    pub fn healthy(&mut self) -> Result<Handle> {
        let context = self.current();
        self.health(context).map(|()| context)
    }

    pub fn context(&mut self) -> &mut Context {
        let handle = self.current();
        self.context_mut(handle)
    }

    pub(super) fn require_current(&mut self, kind: &str, owner: Handle) {
        let current = self.current();
        if owner != current {
            let (owner, current) = (self.describe(owner), self.describe(current));
            breach!("the {kind} belongs to {owner}, but {current} is current");
        }
    }

    pub fn set_hip_device(&mut self, device: usize) {
        HIP_DEVICE.set(device);
    }

    pub(super) fn note_hip_error(&self, name: &str, code: Code) {
        // Before ROCm 7, a success overwrites the last error.
        if name == "hipGetLastError" {
            HIP_ERROR.set(0);
        } else if code != NOT_READY && (code != 0 || self.settings.rocm < 7) {
            HIP_ERROR.set(code);
        }
    }

    pub fn last_hip_error(&self) -> Result {
        Some(HIP_ERROR.get()).filter(|code| *code != 0).map_or(Ok(()), Err)
    }

    /// Replaces the top of the stack. Null pops it.
    pub fn bind(&mut self, handle: Handle) {
        self.require_init();
        if handle == 0 {
            CURRENT.set(BELOW.with(|below| below.borrow_mut().pop()).unwrap_or(0));
        } else {
            self.context_mut(handle);
            CURRENT.set(handle);
        }
    }

    pub fn push(&mut self, handle: Handle) -> Result {
        valid(handle != 0)?;
        if CURRENT.get() != 0 {
            BELOW.with(|below| below.borrow_mut().push(CURRENT.get()));
        }
        self.bind(handle);
        Ok(())
    }

    pub fn pop(&mut self) -> Result<Handle> {
        let top = Some(CURRENT.get()).filter(|top| *top != 0).ok_or(INVALID_CONTEXT)?;
        self.bind(0);
        Ok(top)
    }

    pub fn retain(&mut self, device: usize) -> Handle {
        self.blocks("it may create the context");
        let handle = self.primary(device);
        self.context_mut(handle).holders += 1;
        handle
    }

    pub fn release(&mut self, device: usize) {
        self.blocks("it may destroy the context");
        let handle = self.primary(device);
        match self.context_mut(handle).holders {
            0 => breach!("the primary context is released more often than it was retained"),
            1 => {
                self.empty(handle);
                self.contexts.insert(handle, Context::new(Api::Cuda, device, 0, 0));
            }
            _ => self.context_mut(handle).holders -= 1,
        }
    }

    pub fn create_context(&mut self, flags: u32, device: usize) -> Result<Handle> {
        self.blocks("it creates a context");
        valid(flags <= 0xff && (flags & 7).count_ones() <= 1)?;
        let handle = self.new_handle();
        self.contexts.insert(handle, Context::new(Api::Cuda, device, flags, 1));
        self.push(handle).map(|()| handle)
    }

    pub fn destroy_context(&mut self, handle: Handle) {
        self.blocks("it destroys a context");
        let device = self.context_mut(handle).device;
        require!(handle != primary(Api::Cuda, device), "a primary context can only be released");
        self.empty(handle);
        self.contexts.remove(&handle);
        if CURRENT.get() == handle {
            self.bind(0);
        }
    }

    /// Takes away all that a dying context still has.
    fn empty(&mut self, handle: Handle) {
        if self.health(handle).is_ok() {
            let is_idle = self.contexts[&handle].work.is_known();
            require!(is_idle, "the context is destroyed while queued work may use it");
            let left = self.children(|context| context == handle);
            self.abandoned.extend(left);
        }
        self.halt_streams(handle, None);
        self.streams.retain(|_, stream| stream.context != handle);
        self.events.retain(|_, event| event.context != handle);
        self.allocations.retain(|_, memory| memory.context != handle);
        self.pools.retain(|_, context| *context != handle);
        self.modules.retain(|_, module| module.context != handle);
        self.executables.retain(|_, graph| graph.context != handle);
        self.forget_unloaded_functions();
    }
}
