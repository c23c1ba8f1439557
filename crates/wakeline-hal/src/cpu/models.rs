//! The loom models of the CPU device's queues, and of the helpers of a launch.

use wakeline_core::loom::kit::*;

use super::launch::CpuLaunch;
use super::queue::CpuQueue;
use super::{Cores, Cpu};
use crate::support::Deferred;
use crate::support::threads::ThreadPool;
use crate::{Backend, Body, Code, Command, Compiled, Error, Launch, List, Queue, Result};

/// With one core a queue's thread does not linger, which in virtual time would be for ever.
fn cores(count: usize) -> Arc<Cores> {
    let workers = ThreadPool::start("model", 2).unwrap();
    Arc::new(Cores { workers, count, helpers: Default::default() })
}

fn submit(queue: &CpuQueue, value: u64, work: impl Fn() -> Result<()> + Send + Sync + 'static) {
    let (args, site) = Default::default();
    let mut command = Command::Foreign { args, closure: Some(Arc::new(move |_| work())), site };
    // SAFETY: the command names no memory.
    assert_eq!(unsafe { queue.submit(List::of(value, &mut command)) }.count, 1);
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
        let (cores, data) = (cores(1), Arc::new(sync::AtomicBool::new(false)));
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
        let runs = Arc::new([(); 2].map(|()| sync::AtomicUsize::new(0)));
        let (counts, cores, mut code) = (runs.clone(), cores(2), Code::default());
        let body: Body = Arc::new(move |block, _| _ = counts[block.index[0]].fetch_add(1, Relaxed));
        code.closures.insert("count".into(), body);
        let (info, native) = Cpu(cores.clone()).build(&code).unwrap().kernels.remove(0);
        let native = Deferred::new(native, &Arc::new(ThreadPool::lent().0));
        let launch = Launch {
            kernel: Arc::new(Compiled { id: 0, info, nesting: 0, native }),
            blocks: [2, 1, 1],
            block: [1; 3],
            shared: 0,
            shared_args: Vec::new(),
            args: Default::default(),
            destinations: Default::default(),
        };
        CpuLaunch::new(&launch).run(&cores).unwrap();
        assert_eq!(runs.each_ref().map(|runs| runs.load(Relaxed)), [1, 1]);
    });
}
