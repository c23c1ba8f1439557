//! A CUDA or HIP driver with one stream, whose records finish when a model says so, and what the
//! back end's marks and events use of the rest of it. An event is a place in a list.

use std::sync::Arc;

use crate::sync::{Condvar, Mutex};
use crate::workers::Workers;
use crate::{Error, ErrorKind, Line, Result};

const NOT_READY: i32 = 1;
const HARMLESS: i32 = 2;
const FATAL: i32 = 3;

#[derive(Default)]
pub struct Gpu {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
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
        let mut state = self.state.lock();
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
    fn code_of(&self, event: sys::Event) -> i32 {
        assert!(!self.stream_destroyed, "HIP reaches the stream in each call on its event");
        match self.events[event] <= self.finished {
            _ if self.has_crashed => FATAL,
            true => 0,
            false => NOT_READY,
        }
    }
}

pub mod sys {
    use super::*;

    pub type Event = usize;

    #[derive(Clone, Copy)]
    pub struct Stream;

    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Api {
        Cuda,
        Hip,
    }

    impl Api {
        pub fn pick<T>(self, cuda: T, hip: T) -> T {
            if self == Self::Cuda { cuda } else { hip }
        }
    }

    pub struct Constant;

    impl Constant {
        pub fn flag(self, _: Api) -> u32 {
            0
        }
    }

    pub const EVENT_BLOCKING: Constant = Constant;
    pub const EVENT_UNTIMED: Constant = Constant;

    pub struct Status {
        pub code: i32,
    }

    impl Status {
        pub fn ok(self) -> Result<()> {
            match self.code {
                0 => Ok(()),
                FATAL => Err(Error::new(ErrorKind::DeviceLost, "planted")),
                _ => Err(Error::new(ErrorKind::Driver, "planted")),
            }
        }
    }

    pub fn fetch<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Result<T> {
        let mut value = T::default();
        call(&mut value).ok().map(|()| value)
    }

    #[derive(Clone)]
    pub struct Bound {
        pub api: Api,
        pub gpu: Arc<Gpu>,
    }

    impl Bound {
        pub fn is_from_capture(&self, _: &Error) -> bool {
            false
        }

        pub fn is_done(&self, query: Status) -> Result<bool> {
            if query.code == NOT_READY { Ok(false) } else { query.ok().map(|()| true) }
        }

        pub unsafe fn event_create(&self, event: &mut Event, _: u32) -> Status {
            let events = &mut self.gpu.state.lock().events;
            *event = events.len();
            events.push(0);
            Status { code: 0 }
        }

        pub unsafe fn event_elapsed(&self, _: &mut f32, _: Event, _: Event) -> Status {
            unreachable!("no model has a stamp")
        }

        pub unsafe fn event_query(&self, event: Event) -> Status {
            let state = self.gpu.state.lock();
            let blocks = self.api == Api::Hip && state.sleeps_on == Some(event);
            assert!(!blocks, "on HIP a query blocks during a wait for its event");
            Status { code: state.code_of(event) }
        }

        pub unsafe fn event_synchronize(&self, event: Event) -> Status {
            let mut state = self.gpu.state.lock();
            if std::mem::take(&mut state.refuses_a_wait) {
                return Status { code: HARMLESS };
            }
            state.sleeps_on = Some(event);
            while state.code_of(event) == NOT_READY {
                state = self.gpu.changed.wait(state);
            }
            state.sleeps_on = None;
            Status { code: state.code_of(event) }
        }

        pub unsafe fn stream_destroy(&self, _: Stream) -> Status {
            self.gpu.change(|state| state.stream_destroyed = true);
            Status { code: 0 }
        }
    }
}

pub struct Context<Events> {
    pub driver: sys::Bound,
    pub events: Events,
    pub words: Option<words::Words>,
    pub notifiers: Workers,
    pub sleepiness: Sleepiness,
}

impl<Events: Default> Context<Events> {
    pub fn new(api: sys::Api) -> Arc<Self> {
        Arc::new(Self {
            driver: sys::Bound { api, gpu: Arc::default() },
            events: Events::default(),
            words: None,
            notifiers: Workers::start("model", 1).unwrap(),
            sleepiness: Sleepiness,
        })
    }

    pub fn api(&self) -> sys::Api {
        self.driver.api
    }

    pub fn bind(&self) -> Result<sys::Bound> {
        Ok(self.driver.clone())
    }

    pub fn release(&self, release: impl FnOnce(&sys::Bound) -> Result<()>) {
        release(&self.driver).unwrap();
    }
}

pub struct Sleepiness;

impl Sleepiness {
    pub fn sleeps(&self) -> bool {
        true
    }

    pub fn measure<R>(&self, wait: impl FnOnce() -> R) -> R {
        wait()
    }
}

/// This device has no completion words.
pub mod words {
    use super::*;

    pub enum Words {}
    pub enum Word {}

    impl Words {
        pub fn take(&self) -> Option<Word> {
            match *self {}
        }

        pub fn put(&self, _: Word) {}
    }

    impl Word {
        pub fn line(&self) -> &Line {
            match *self {}
        }
    }
}
