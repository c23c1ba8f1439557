//! Which of a pipeline's items to poll.
//!
//! An item that is pending has either arranged to be woken, or has had its wait
//! [put off](Haste::PutOff) and is listed here. None is left listed when the pipeline sleeps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Wake, Waker};

use crate::reactor::{Haste, HastyWaker, Point};
use wakeline_hal::support::sync::{AtomicBool, Mutex};

/// Names a running item. It is used again once that has ended.
pub(super) type ItemKey = usize;

/// After so many looks in vain, a wait begins in earnest, and those behind it get their turn.
const MOST_GLANCES: u32 = 64;

/// Wakes the consumer's task.
#[derive(Default)]
pub(super) struct Alarm(Mutex<(Vec<ItemKey>, Option<Waker>)>);

impl Alarm {
    pub fn ring(&self, item: Option<ItemKey>) {
        let mut state = self.0.lock();
        state.0.extend(item);
        let consumer = state.1.take();
        drop(state);
        consumer.into_iter().for_each(Waker::wake);
    }
}

struct Signal {
    key: ItemKey,
    /// Whether `key` is in the alarm's list.
    listed: AtomicBool,
    alarm: Arc<Alarm>,
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.listed.swap(true, Ordering::AcqRel) {
            self.alarm.ring(Some(self.key));
        }
    }
}

#[derive(Default)]
pub(super) struct Tasks {
    pub alarm: Arc<Alarm>,
    /// By key.
    tasks: Vec<Task>,
    woken: Vec<ItemKey>,
    /// Oldest first.
    put_off: VecDeque<ItemKey>,
    glances: u32,
}

struct Task {
    signal: Arc<Signal>,
    waker: HastyWaker,
    /// What it waits for, while it is in `put_off`.
    point: Option<Point>,
}

impl Tasks {
    /// Calls `poll`, which must not unwind, with the item's own waker.
    pub fn poll<R>(
        &mut self,
        key: ItemKey,
        haste: Haste,
        poll: impl FnOnce(&mut Context) -> R,
    ) -> R {
        while self.tasks.len() <= key {
            let (key, alarm) = (self.tasks.len(), self.alarm.clone());
            let signal = Arc::new(Signal { key, listed: AtomicBool::new(false), alarm });
            let waker = HastyWaker::new(signal.clone().into());
            self.tasks.push(Task { waker, signal, point: None });
        }
        self.forget(key);
        let Task { waker, point, .. } = &mut self.tasks[key];
        let (output, put_off) = waker.poll(haste, |waker| poll(&mut Context::from_waker(waker)));
        self.put_off.extend(put_off.is_some().then_some(key));
        *point = put_off;
        output
    }

    /// Takes the item off the list of those put off.
    pub fn forget(&mut self, key: ItemKey) {
        if self.tasks[key].point.take().is_some()
            && let Some(place) = self.put_off.iter().position(|listed| *listed == key)
        {
            self.put_off.remove(place);
            self.glances *= u32::from(place > 0);
        }
    }

    /// Fetches the items that have been woken. Later wakes are for the next round, so that an item
    /// which keeps waking itself cannot keep the executor.
    pub fn fetch_woken(&mut self) {
        std::mem::swap(&mut self.woken, &mut self.alarm.0.lock().0);
        self.woken.reverse();
    }

    /// The next of those fetched, which may have ended since.
    pub fn next_woken(&mut self) -> Option<ItemKey> {
        let key = self.woken.pop()?;
        self.tasks[key].signal.listed.swap(false, Ordering::AcqRel);
        Some(key)
    }

    pub fn count_put_off(&self) -> usize {
        self.put_off.len()
    }

    pub fn oldest_put_off(&self) -> Option<ItemKey> {
        self.put_off.front().copied()
    }

    /// The oldest item that was put off, if it is worth a poll, and how to poll it.
    pub fn glance(&mut self) -> Option<(ItemKey, Haste)> {
        let key = self.oldest_put_off()?;
        let point = self.tasks[key].point.as_ref()?;
        if point.query().is_some() {
            return Some((key, Haste::PutOff));
        }
        self.glances += 1;
        (self.glances > MOST_GLANCES).then_some((key, Haste::Park))
    }

    /// Has `consumer` woken by the next ring. False if an item has been woken already.
    pub fn sleep(&mut self, consumer: &Waker) -> bool {
        let consumer = consumer.clone();
        let mut state = self.alarm.0.lock();
        let (quiet, earlier) = (state.0.is_empty(), state.1.replace(consumer));
        drop((state, earlier));
        quiet
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        // An item's waker may outlive the pipeline, and must not keep the consumer's task.
        let consumer = self.alarm.0.lock().1.take();
        drop(consumer);
    }
}
