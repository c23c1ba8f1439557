//! The loom models of OpenCL's queues, and the gate that they share during a burst.

pub(crate) mod driver;

use wakeline_core::Port;
use wakeline_core::loom::kit::*;

use super::memory::ClMemory;
use super::queue::ClQueue;
use crate::{Backing, Command, List, Memory, Origin, Place, Priority, Queue, Region, Result};

impl Backing for ClMemory {
    fn memory(&self) -> Result<&dyn Memory> {
        Ok(self)
    }
}

/// A queue, and memory for its commands to name.
struct Stream(ClQueue, Region);

impl std::ops::Deref for Stream {
    type Target = ClQueue;

    fn deref(&self) -> &ClQueue {
        &self.0
    }
}

fn queues() -> [Arc<Stream>; 2] {
    let (context, origin) = (driver::open(), Origin::New(Priority::Normal));
    let block = Arc::new(ClMemory::new(context.clone(), Place::Device, 1).unwrap());
    let region = Region { block, offset: 0, bytes: 1 };
    let queue = || ClQueue::new(context.clone(), &origin).unwrap();
    [(); 2].map(|()| Arc::new(Stream(queue(), region.clone())))
}

fn submit(Stream(queue, region): &Stream, value: u64, in_burst: bool) {
    let mut command = Command::Write { from: region.clone(), to: region.clone() };
    let list = List { in_burst, ..List::of(value, &mut command) };
    // SAFETY: this driver touches no memory.
    assert_eq!(unsafe { queue.submit(list) }.count, 1);
}

/// The queue's own flush, at the end of its batch, might yet fail.
#[test]
fn a_fence_starts_the_work_that_it_stands_for() {
    model(|| {
        let [first, second] = queues();
        submit(&first, 1, false);
        second.wait(first.fence(1).unwrap()).unwrap();
        submit(&second, 1, false);
        second.flush().unwrap();
        assert_eq!(second.query().reached, 1);
    });
}

#[test]
fn a_gate_opens_once_for_a_query_that_races_the_end_of_its_burst() {
    large_model(|| {
        let queues = queues();
        queues.iter().for_each(|queue| submit(queue, 1, true));
        let end = |queues: &[Arc<Stream>; 2]| queues.iter().rev().try_for_each(|it| it.flush());
        race(&queues, |queues| drop(queues[0].query()), end).1.unwrap();
        queues.iter().for_each(|queue| await_value(&queue.0, 1).unwrap());
    });
}

/// The first queue is flushed only by the fence, and the second burst may find the first one's gate open.
#[test]
fn a_fence_lets_the_work_of_a_burst_go_while_another_thread_waits_for_it() {
    large_model(|| {
        let queues = queues();
        submit(&queues[0], 1, true);
        race(
            &queues,
            |queues| await_value(&queues[0].0, 1).unwrap(),
            |queues| {
                submit(&queues[0], 2, true);
                queues[1].wait(queues[0].fence(2).unwrap()).unwrap();
                submit(&queues[1], 1, true);
                queues[1].flush().unwrap();
                await_value(&queues[1].0, 1).unwrap();
            },
        );
    });
}
