//! The reactor's thread and its timers.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;
use std::thread;

use wakeline_core::Time;

use super::alarm::Alarm;
use super::counter::{Counter, wake};
use super::now;
use crate::Result;
use crate::sync::Mutex;
use crate::unwind::contain;
use crate::workers::refused;

pub(super) enum Timer {
    Wake(Waker),
    Visit(Weak<Counter>),
}

/// A timer's deadline, and a number to tell it from others.
pub(super) type TimerKey = (Time, u64);

/// Owns the reactor's thread, which ends when this is dropped.
pub(crate) struct Reactor(Arc<Timers>);

pub(crate) struct Timers {
    state: Mutex<State>,
    alarm: Alarm,
}

#[derive(Default)]
struct State {
    timers: BTreeMap<TimerKey, Timer>,
    inserted: u64,
    /// The thread looks at the timers again by this time. It is zero while the thread is awake.
    looks_by: Option<Time>,
    closed: bool,
}

impl Reactor {
    pub fn start() -> Result<Self> {
        let alarm = Alarm::new().map_err(|error| refused("a timer", error))?;
        let timers = Arc::new(Timers { state: Mutex::default(), alarm });
        let reactor = Self(timers.clone());
        let thread = thread::Builder::new().name("wakeline-react".into());
        thread.spawn(move || timers.run()).map_err(|error| refused("a thread", error))?;
        Ok(reactor)
    }

    pub fn timers(&self) -> Arc<Timers> {
        self.0.clone()
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        self.0.look_by(&mut state, Time::ZERO);
    }
}

impl Timers {
    /// The caller sets the alarm itself, so that a new timer does not cost a wake of the thread.
    fn look_by(&self, state: &mut State, time: Time) {
        if state.looks_by.is_none_or(|by| time < by) {
            state.looks_by = Some(time);
            self.alarm.set(time - now());
        }
    }

    pub(super) fn insert(&self, time: Time, timer: Timer) -> TimerKey {
        let mut state = self.state.lock();
        state.inserted += 1;
        let key = (time, state.inserted);
        state.timers.insert(key, timer);
        self.look_by(&mut state, time);
        key
    }

    /// The alarm is left set: one needless wake costs less than a system call on the way out.
    pub(super) fn remove(&self, key: TimerKey) {
        let timer = self.state.lock().timers.remove(&key);
        contain(|| drop(timer));
    }

    fn run(&self) {
        loop {
            let mut state = self.state.lock();
            let next = state.timers.first_key_value().map(|(key, _)| key.0);
            if next.is_some_and(|next| next <= now()) {
                state.looks_by = Some(Time::ZERO);
                let due = state.timers.pop_first();
                drop(state);
                match due {
                    Some((_, Timer::Wake(waker))) => wake([waker]),
                    Some((key, Timer::Visit(counter))) => contain(|| Counter::visit(&counter, key)),
                    None => {}
                }
            } else if state.closed {
                return;
            } else {
                state.looks_by = None;
                if let Some(next) = next {
                    self.look_by(&mut state, next);
                }
                drop(state);
                self.alarm.wait();
            }
        }
    }
}
