//! OpenCL's queues, and the gate that they share during a burst.

#[path = "../../../src/backend/opencl/callback.rs"]
mod callback;
#[path = "../../../src/backend/opencl/calls.rs"]
mod calls;
#[path = "../../../src/backend/opencl/gate.rs"]
mod gate;
#[path = "../../../src/backend/opencl/queue.rs"]
mod queue;

use queue::ClQueue;

use super::*;
use crate::Port;
use crate::backend::{Command, Origin, Queue, Region};
use crate::burst::Burst;
use crate::shim::opencl::{command, device_of, handle};

type Context = crate::shim::opencl::Context<gate::Gate>;

fn queues() -> [Arc<ClQueue>; 2] {
    let (context, origin) = (Context::new(), Origin::New(crate::Priority::Normal));
    [(); 2].map(|()| Arc::new(ClQueue::new(context.clone(), &origin).unwrap()))
}

fn submit(queue: &ClQueue, value: u64) {
    let mut command = Command::Write { from: Region::default(), to: Region::default() };
    // SAFETY: this driver touches no memory.
    unsafe { queue.submit(value, &mut command) }.unwrap();
}

fn write(queue: &ClQueue, value: u64) {
    submit(queue, value);
    queue.flush().unwrap();
}

/// The queue's own flush, at the end of its batch, might yet fail.
#[test]
fn a_fence_starts_the_work_that_it_stands_for() {
    model(|| {
        let [first, second] = queues();
        submit(&first, 1);
        second.wait(first.fence(1).unwrap()).unwrap();
        write(&second, 1);
        assert_eq!(second.query().reached, 1);
    });
}

#[test]
fn a_gate_opens_once_for_a_query_that_races_the_end_of_its_burst() {
    large_model(|| {
        let (queues, burst) = (queues(), Burst::begin());
        queues.iter().for_each(|queue| write(queue, 1));
        race(&queues, |queues| drop(queues[0].query()), |_| drop(burst));
        queues.iter().for_each(|queue| await_value(&**queue, 1).unwrap());
    });
}

#[test]
fn a_thread_that_blocks_in_its_burst_lets_its_work_go() {
    large_model(|| {
        let (queues, _burst) = (queues(), Burst::begin());
        write(&queues[0], 1);
        race(
            &queues,
            |queues| await_value(&*queues[0], 1).unwrap(),
            |queues| {
                write(&queues[0], 2);
                queues[1].wait(queues[0].fence(2).unwrap()).unwrap();
                write(&queues[1], 1);
                await_value(&*queues[1], 1).unwrap();
            },
        );
    });
}
