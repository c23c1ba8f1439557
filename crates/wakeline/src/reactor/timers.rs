//! Timers, which one thread or task fires.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::task::Waker;

use wakeline_core::Time;

use super::alarm::Alarm;
use super::counter::{Counter, wake};
use super::now;
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::unwind::contain;

pub(super) enum Timer {
    Wake(Waker),
    Visit(Weak<Counter>),
}

/// A timer's deadline, and a number to tell it from others.
pub(super) type TimerKey = (Time, u64);

pub(super) struct Timers {
    state: Mutex<State>,
    alarm: Arc<dyn Alarm>,
}

#[derive(Default)]
struct State {
    timers: BTreeMap<TimerKey, Timer>,
    inserted: u64,
    /// The thread looks at the timers again by this time. It is zero while the thread is awake.
    looks_by: Option<Time>,
    closed: bool,
}

impl Timers {
    pub fn new(alarm: Arc<dyn Alarm>) -> Arc<Self> {
        Arc::new(Self { state: Mutex::default(), alarm })
    }

    /// Ends the thread or task that fires them.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.closed = true;
        self.look_by(&mut state, Time::ZERO);
    }

    pub fn is_closed(&self) -> bool {
        self.state.lock().closed
    }

    /// Makes sure that the timers are looked at by `time`. The calling thread sets the alarm itself, so
    /// that a new timer does not cost a wake of the thread that fires them.
    fn look_by(&self, state: &mut State, time: Time) {
        if state.looks_by.is_none_or(|by| time < by) {
            state.looks_by = Some(time);
            self.alarm.set(time - now());
        }
    }

    pub fn insert(&self, time: Time, timer: Timer) -> TimerKey {
        let mut state = self.state.lock();
        state.inserted += 1;
        let key = (time, state.inserted);
        state.timers.insert(key, timer);
        self.look_by(&mut state, time);
        key
    }

    /// Cancels a timer. The alarm is left set: one needless wake costs less than a system call at the end
    /// of a wait.
    pub fn remove(&self, key: TimerKey) {
        let timer = self.state.lock().timers.remove(&key);
        contain(|| drop(timer));
    }

    /// Fires those that are due, and sets the alarm for the next. False once they are closed.
    pub fn fire(&self) -> bool {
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
                return false;
            } else {
                state.looks_by = None;
                if let Some(next) = next {
                    self.look_by(&mut state, next);
                }
                return true;
            }
        }
    }
}
