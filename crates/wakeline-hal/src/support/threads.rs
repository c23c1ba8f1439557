//! A pool of threads that grows on demand and uses no timer.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use crate::support::sync::{Condvar, Mutex, thread};
use crate::support::unwind::contain;
use crate::{Error, ErrorKind, Result};

/// Idle threads beyond this many end.
const MOST_IDLE: usize = 128;

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs, started in order. Dropping it lets the threads end once the jobs are done.
pub struct ThreadPool(Arc<Threads>);

/// What the threads of a [`ThreadPool`] share.
pub struct Threads {
    name: &'static str,
    most: usize,
    state: Mutex<State>,
    work: Condvar,
    /// Signalled, if anyone waits, when no job is left.
    settled: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    threads: usize,
    idle: usize,
    running: usize,
    /// Threads that wait on `settled`.
    watchers: usize,
    closed: bool,
    /// The lent thread has gone, so jobs run where they are spawned.
    abandoned: bool,
}

impl State {
    fn is_settled(&self) -> bool {
        self.running == 0 && self.jobs.is_empty()
    }
}

/// The error for a thread, a timer or the like that the operating system would not give.
pub fn refused(what: &str, error: io::Error) -> Error {
    Error::new(ErrorKind::Driver, format_args!("the system refused {what}: {error}"))
}

impl ThreadPool {
    /// A pool of 1 to `most` threads. The first starts now, so that `spawn` need never fail.
    pub fn start(name: &'static str, most: usize) -> Result<Self> {
        let workers = Self::expecting_a_thread(name, most);
        workers.0.add_thread().map_err(|error| refused("a thread", error))?;
        Ok(workers)
    }

    /// A pool whose only thread is lent through [`Threads::work`].
    pub fn lent() -> (Self, Arc<Threads>) {
        let workers = Self::expecting_a_thread("lent", 1);
        let pool = workers.0.clone();
        (workers, pool)
    }

    fn expecting_a_thread(name: &'static str, most: usize) -> Self {
        let state = Mutex::new(State { threads: 1, ..State::default() });
        Self(Arc::new(Threads {
            name,
            most,
            state,
            work: Condvar::default(),
            settled: Condvar::default(),
        }))
    }

    /// Blocks until no job is queued or running. It must not be called from one.
    pub fn settle(&self) {
        let mut state = self.0.state.lock();
        state.watchers += 1;
        while !state.is_settled() {
            state = self.0.settled.wait(state);
        }
        state.watchers -= 1;
    }

    /// Runs `job` on an idle thread, or else on a new one if the pool may grow.
    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let (pool, job) = (&self.0, Box::new(job));
        let mut state = pool.state.lock();
        if state.abandoned {
            drop(state);
            return contain(job);
        }
        state.jobs.push_back(job);
        if state.jobs.len() <= state.idle {
            drop(state);
            pool.work.notify_one();
        } else if state.threads < pool.most {
            state.threads += 1;
            drop(state);
            // If the system has no thread to give, the job waits for one of ours.
            if pool.add_thread().is_err() {
                pool.state.lock().threads -= 1;
            }
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.work.notify_all();
    }
}

impl Threads {
    fn add_thread(self: &Arc<Self>) -> io::Result<()> {
        let pool = self.clone();
        thread::Builder::new().name(self.name.into()).spawn(move || pool.work()).map(drop)
    }

    /// Runs jobs until the pool is dropped.
    pub fn work(&self) {
        let mut state = self.state.lock();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                state.running += 1;
                drop(state);
                contain(job);
                state = self.state.lock();
                state.running -= 1;
                if state.watchers > 0 && state.is_settled() {
                    self.settled.notify_all();
                }
            } else if state.closed || state.idle >= MOST_IDLE {
                state.threads -= 1;
                return;
            } else {
                state.idle += 1;
                state = self.work.wait(state);
                state.idle -= 1;
            }
        }
    }

    /// Takes the lent thread away, running what was left for it.
    pub fn abandon(&self) {
        let jobs = {
            let mut state = self.state.lock();
            state.abandoned = true;
            std::mem::take(&mut state.jobs)
        };
        jobs.into_iter().for_each(contain);
    }
}
