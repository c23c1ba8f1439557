//! The table of tasks.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::sync::{Arc, Weak};
use alloc::vec::Vec;
use core::pin::Pin;
use core::task::Waker;

use super::wake::{Block, Signal, TaskWaker};

pub(super) type Task = Pin<Box<dyn Future<Output = ()>>>;

#[derive(Default)]
struct Slot {
    /// `None` during a poll, and for the future given to `run`, which lives on the stack.
    task: Option<Task>,
    waker: Weak<TaskWaker>,
    /// Keeps the waker between polls, so that a poll need not allocate one.
    kept: Option<Arc<TaskWaker>>,
    /// Whether the slot is in [`Tasks::keeping`].
    listed: bool,
}

pub(super) struct Tasks {
    signal: Arc<Signal>,
    slots: Vec<Slot>,
    blocks: Vec<Arc<Block>>,
    vacant: Vec<usize>,
    keeping: Vec<usize>,
    /// The task being polled, and what its waker points to.
    current: Option<(usize, *const ())>,
    closed: bool,
}

impl Tasks {
    pub fn new(signal: Arc<Signal>) -> Self {
        let (slots, blocks, vacant, keeping) = Default::default();
        Self { signal, slots, blocks, vacant, keeping, current: None, closed: false }
    }

    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Adds a task that is ready.
    pub fn insert(&mut self, task: Option<Task>) -> usize {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        if id / Block::TASKS == self.blocks.len() {
            self.blocks.push(Arc::new(Block::new()));
        }
        self.slots[id].task = task;
        self.wake(id);
        id
    }

    /// Frees the slot of a task that has been taken out.
    pub fn remove(&mut self, id: usize) {
        let slot = &mut self.slots[id];
        if let Some(waker) = core::mem::take(&mut slot.waker).upgrade() {
            waker.retire();
        }
        (slot.kept, self.current) = (None, None);
        self.vacant.push(id);
    }

    pub fn wake(&self, id: usize) {
        self.blocks[id / Block::TASKS].set(id);
        self.signal.raise();
    }

    pub fn take_ready(&self, ready: &mut VecDeque<usize>) {
        if self.signal.lower() {
            for (index, block) in self.blocks.iter().enumerate() {
                ready.extend(block.take().map(|place| index * Block::TASKS + place));
            }
        }
    }

    /// `None` if the task ended after it was woken.
    pub fn take(&mut self, id: usize) -> Option<Task> {
        self.slots[id].task.take()
    }

    /// Begins a poll, and gives the waker for it.
    pub fn enter(&mut self, id: usize) -> Waker {
        let slot = &mut self.slots[id];
        let kept = slot.kept.get_or_insert_with(|| {
            let waker = slot.waker.upgrade().unwrap_or_else(|| {
                let block = self.blocks[id / Block::TASKS].clone();
                Arc::new(TaskWaker::new(self.signal.clone(), block, id))
            });
            slot.waker = Arc::downgrade(&waker);
            waker
        });
        let waker = Waker::from(kept.clone());
        if !core::mem::replace(&mut slot.listed, true) {
            self.keeping.push(id);
        }
        self.current = Some((id, waker.data()));
        waker
    }

    /// Ends a poll that left the task pending.
    pub fn leave(&mut self, id: usize, task: Option<Task>) {
        (self.slots[id].task, self.current) = (task, None);
    }

    /// The task being polled, if `waker` is its own and not a combinator's.
    pub fn owner(&self, waker: &Waker) -> Option<usize> {
        self.current.filter(|current| current.1 == waker.data()).map(|current| current.0)
    }

    /// Lets go of the table's own wakers, so that only those held elsewhere are counted.
    pub fn release_wakers(&mut self) {
        for id in self.keeping.drain(..) {
            (self.slots[id].kept, self.slots[id].listed) = (None, false);
        }
    }

    /// Marks the executor as gone, and gives its tasks, to be dropped outside the borrow.
    pub fn close(&mut self) -> Vec<Task> {
        self.closed = true;
        self.slots.iter_mut().filter_map(|slot| slot.task.take()).collect()
    }
}
