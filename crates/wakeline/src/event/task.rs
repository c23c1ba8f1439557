//! The result of a job on one of our threads.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::reactor::{Counter, Owner, Point, Until};
use crate::sync::Mutex;
use crate::unwind::catch;
use crate::workers::Workers;
use crate::{Event, Result};

/// Ends a counter that has one value.
pub(crate) struct Completer(Arc<Counter>);

impl Completer {
    pub fn new(owner: Owner) -> (Self, Point) {
        let counter = Counter::new(owner, None);
        (Self(counter.clone()), counter.at(1))
    }

    pub fn complete(self, result: Result<()>) {
        if let Err(error) = result {
            self.0.fail(1, &error, Until::Resolved);
        }
        self.0.advance(1);
    }
}

/// A future of a job's result. The job runs whether or not it is awaited.
pub(crate) struct Task<T> {
    done: Event,
    output: Arc<Mutex<Option<T>>>,
}

impl<T: Send + 'static> Task<T> {
    /// Starts `job`, or fails at once if there are no `workers` to be had.
    pub fn spawn(
        workers: Result<&Workers>,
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
        Poll::Ready(self.output.lock().take().ok_or_else(super::taken))
    }
}
