//! A CUDA or HIP driver, whose records finish when a model says so. An event is a place in a list.

use std::ffi::{c_int, c_uint};
use std::ptr::without_provenance_mut;
use std::sync::LazyLock;

use super::super::context::{Context, Tenure};
use super::super::device::Hardware;
use super::super::sys::{self, Api, Driver};
use crate::common::exit;
use crate::support::sync::{Condvar, Mutex, thread};
use crate::support::threads::ThreadPool;

// The two APIs have the same numbers for these.
const NOT_READY: c_int = 600;
const HARMLESS: c_int = 1;
const FATAL: c_int = 700;

/// The priority of the context's own stream, by which it is told from a model's.
const SERVICE: c_int = 1;

/// The driver's functions take no handle of a device, so there is one, which each model resets.
pub static GPU: Gpu = Gpu { state: Mutex::new(State::NEW), changed: Condvar::new() };

pub struct Gpu {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// For each event, the value that it was last recorded after.
    events: Vec<u64>,
    finished: u64,
    sleeps_on: Option<usize>,
    refuses_a_wait: bool,
    has_crashed: bool,
    stream_destroyed: bool,
}

impl Gpu {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Finishes all that was recorded after `value` or less.
    pub fn finish(&self, value: u64) {
        self.change(|state| state.finished = value);
    }

    pub fn crash(&self) {
        self.change(|state| state.has_crashed = true);
    }

    /// Makes the next wait give a harmless error at once.
    pub fn refuse_a_wait(&self) {
        self.change(|state| state.refuses_a_wait = true);
    }

    pub fn record(&self, event: sys::Event, after: u64) {
        let (mut state, event) = (self.state.lock(), event.0.addr());
        assert_ne!(state.sleeps_on, Some(event), "an event is recorded again during a wait");
        state.events[event] = after;
    }

    /// Blocks until the stream has been destroyed.
    pub fn await_release(&self) {
        let mut state = self.state.lock();
        while !state.stream_destroyed {
            state = self.changed.wait(state);
        }
    }
}

impl State {
    const NEW: Self = Self {
        events: Vec::new(),
        finished: 0,
        sleeps_on: None,
        refuses_a_wait: false,
        has_crashed: false,
        stream_destroyed: false,
    };

    fn code_of(&self, event: usize) -> c_int {
        assert!(!self.stream_destroyed, "HIP reaches the stream in each call on its event");
        match self.events[event] <= self.finished {
            _ if self.has_crashed => FATAL,
            true => 0,
            false => NOT_READY,
        }
    }
}

/// Opens a real context on a new device, which has no completion words.
pub(super) fn open(api: Api) -> Context {
    static DRIVERS: LazyLock<[Driver; 2]> = LazyLock::new(|| [Api::Cuda, Api::Hip].map(driver));
    static INFO: LazyLock<crate::DeviceInfo> = LazyLock::new(|| crate::cpu::find().info);
    exit::models::leave_out();
    *GPU.state.lock() = State::NEW;
    let hardware = Hardware {
        device: 0,
        info: INFO.clone(),
        capability: 0,
        max_block: [1; 3],
        max_blocks: [1; 3],
        has_pools: false,
        has_stream_writes: false,
    };
    // The real pool grows with no limit, and loom has only a few threads.
    thread::postpone(&["wakeline-notify"]);
    let mut context = Context::open(&DRIVERS[api as usize], hardware, Tenure::Primary).unwrap();
    context.notifiers = ThreadPool::start("notifier", 1).unwrap();
    context
}

fn driver(api: Api) -> Driver {
    let mut driver = Driver::empty(api);
    let table = &mut driver.functions;
    // What these would write stays 0.
    table.primary_retain = Some(succeed_with_two);
    table.primary_release = Some(succeed);
    table.current_context = Some(succeed);
    table.current_device = Some(succeed);
    table.event_record = Some(succeed_with_two);
    table.event_destroy = Some(succeed);

    table.priority_range = Some(priority_range);
    table.stream_create = Some(stream_create);
    table.stream_destroy = Some(stream_destroy);
    table.event_create = Some(event_create);
    table.event_query =
        Some(if api == Api::Hip { event_query::<true> } else { event_query::<false> });
    table.event_synchronize = Some(event_synchronize);
    driver
}

extern "C" fn succeed<A>(_: A) -> c_int {
    0
}

extern "C" fn succeed_with_two<A, B>(_: A, _: B) -> c_int {
    0
}

unsafe extern "C" fn priority_range(lowest: *mut c_int, _: *mut c_int) -> c_int {
    // SAFETY: the caller gives a place to write.
    unsafe { *lowest = SERVICE };
    0
}

unsafe extern "C" fn stream_create(stream: *mut sys::Stream, _: c_uint, priority: c_int) -> c_int {
    // SAFETY: the caller gives a place to write.
    unsafe { *stream = sys::Stream(without_provenance_mut(priority as usize)) };
    0
}

extern "C" fn stream_destroy(stream: sys::Stream) -> c_int {
    if stream.0.addr() != SERVICE as usize {
        GPU.change(|state| state.stream_destroyed = true);
    }
    0
}

unsafe extern "C" fn event_create(event: *mut sys::Event, _: c_uint) -> c_int {
    let events = &mut GPU.state.lock().events;
    // SAFETY: the caller gives a place to write.
    unsafe { *event = sys::Event(without_provenance_mut(events.len())) };
    events.push(0);
    0
}

extern "C" fn event_query<const IS_HIP: bool>(event: sys::Event) -> c_int {
    let (state, event) = (GPU.state.lock(), event.0.addr());
    let blocks = IS_HIP && state.sleeps_on == Some(event);
    assert!(!blocks, "on HIP a query blocks during a wait for its event");
    state.code_of(event)
}

extern "C" fn event_synchronize(event: sys::Event) -> c_int {
    let (mut state, event) = (GPU.state.lock(), event.0.addr());
    if std::mem::take(&mut state.refuses_a_wait) {
        return HARMLESS;
    }
    state.sleeps_on = Some(event);
    while state.code_of(event) == NOT_READY {
        state = GPU.changed.wait(state);
    }
    state.sleeps_on = None;
    state.code_of(event)
}
