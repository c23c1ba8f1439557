//! The result of a job on one of our threads.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::event::taken;
use crate::reactor::{Completer, Owner};
use crate::{Event, Result};
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::threads::ThreadPool;
use wakeline_hal::support::unwind::catch;

/// A future of a job's result. The job runs whether or not it is awaited.
pub(crate) struct Task<T> {
    done: Event,
    output: Arc<Mutex<Option<T>>>,
}

impl<T: Send + 'static> Task<T> {
    /// Starts `job`, or fails at once if there are no `workers` to be had.
    pub fn spawn(
        workers: Result<&ThreadPool>,
        owner: Owner,
        what: &'static str,
        job: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Self {
        let (completer, point) = Completer::new(owner);
        let task = Self { done: Event::at(point), output: Arc::default() };
        let output = task.output.clone();
        match workers {
            Ok(workers) => workers.spawn(move || {
                let result = catch(what, job).and_then(|result| result);
                completer.complete(result.map(|value| *output.lock() = Some(value)));
            }),
            Err(error) => completer.complete(Err(error)),
        }
        task
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<T>> {
        ready!(Pin::new(&mut self.done).poll(cx))?;
        Poll::Ready(self.output.lock().take().ok_or_else(taken))
    }
}
