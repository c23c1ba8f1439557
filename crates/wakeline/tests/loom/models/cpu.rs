//! The CPU device's queues, and the helpers of a launch.

#[path = "../../../src/backend/cpu/launch.rs"]
mod launch;
#[path = "../../../src/backend/cpu/queue.rs"]
mod queue;

use kernel::Closure;
use launch::Job;
use queue::CpuQueue;

use super::*;
use crate::backend::{Command, Launch, Queue};
use crate::kernel::Entry;
use crate::shim::cpu::{Cores, kernel, memory};
use crate::workers::Workers;
use crate::{Error, Result};

/// With one core a queue's thread does not linger, which in virtual time would be for ever.
fn cores(count: usize) -> Arc<Cores> {
    let workers = Workers::start("model", 2).unwrap();
    Arc::new(Cores { workers, count, helpers: Default::default() })
}

fn submit(queue: &CpuQueue, value: u64, work: impl FnOnce() -> Result<()> + Send + 'static) {
    let (buffers, site) = Default::default();
    let mut command = Command::Foreign { buffers, closure: Some(Box::new(|_| work())), site };
    // SAFETY: the command names no memory.
    unsafe { queue.submit(value, &mut command) }.unwrap();
}

#[test]
fn work_that_races_the_end_of_the_queues_thread_runs_and_its_failure_shows() {
    large_model(|| {
        let queue = CpuQueue::new(cores(1));
        submit(&queue, 1, || Ok(()));
        submit(&queue, 2, || Err(Error::invalid("planted")));
        assert_eq!(await_value(&queue, 2), Err(2));
    });
}

#[test]
fn a_queue_that_follows_another_is_woken_and_sees_its_work() {
    large_model(|| {
        let (cores, data) = (cores(1), Arc::new(crate::sync::AtomicBool::new(false)));
        let (first, second, same) =
            (CpuQueue::new(cores.clone()), CpuQueue::new(cores), data.clone());
        submit(&first, 1, move || {
            same.store(true, Relaxed);
            Ok(())
        });
        second.wait(first.fence(1).unwrap()).unwrap();
        submit(&second, 1, move || data.load(Relaxed).then_some(()).ok_or(Error::invalid("stale")));
        await_value(&second, 1).unwrap();
    });
}

#[test]
fn a_launch_returns_once_each_block_has_run_once() {
    large_model(|| {
        let runs = Arc::new([(); 2].map(|()| crate::sync::AtomicUsize::new(0)));
        let counts = runs.clone();
        let kernel = Arc::new(Closure {
            name: String::new(),
            body: Box::new(move |block, _| _ = counts[block.index[0]].fetch_add(1, Relaxed)),
        });
        let launch = Launch {
            kernel: Arc::new(Entry { id: 0, native: Arc::new(Box::new(kernel)) }),
            blocks: [2, 1, 1],
            block: [1; 3],
            shared: 0,
            args: Default::default(),
        };
        Job::new(&launch).run(&cores(2)).unwrap();
        assert_eq!(runs.each_ref().map(|runs| runs.load(Relaxed)), [1, 1]);
    });
}
