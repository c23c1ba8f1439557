//! Threads that each drive a stream, and send results through a channel.

use std::fmt;
use std::future::poll_fn;
use std::num::NonZeroUsize;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::thread;

use super::{Receiver, Sender};
use crate::{Device, Error, Result, Stream, block_on};
use wakeline_hal::support::threads::refused;
use wakeline_hal::support::unwind::{catch, contain};

const MOST_THREADS: usize = 4096;
const DEFAULT_CAPACITY: usize = 64;
const MOST_CAPACITY: usize = 1 << 24;

/// Runs one blocking closure on several threads, each with a stream of its own.
///
/// Where a [`Pipeline`](crate::Pipeline) gives one result for each input, a worker finds its own
/// work and sends any number of results. To share a buffer, capture it: all may read it at once,
/// and a `Mutex` held for the length of a call lets them write it.
///
/// ```
/// use wakeline::{Device, Workers, block_on};
///
/// let device = Device::open("cpu")?;
/// let table = device.stream()?.upload(&[10u32, 20, 30])?;
/// let results = Workers::new(&device).threads(3).bounded(8).run(move |worker| {
///     let mine = table.slice(worker.id()..=worker.id())?;
///     worker.send(block_on(worker.stream().download(mine))?[0])
/// });
/// assert_eq!(results.sum::<wakeline::Result<u32>>()?, 60);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "no thread starts until `run` is called"]
pub struct Workers {
    device: Device,
    threads: usize,
    capacity: Option<usize>,
}

impl Workers {
    /// One thread for each core, and a channel that holds 64 results.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), threads: 0, capacity: Some(DEFAULT_CAPACITY) }
    }

    /// The number of threads, up to 4,096. 0 means one for each core.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// A send blocks while this many results wait, up to 2²⁴. There is always room for one. The
    /// room is allocated at the start.
    pub fn bounded(self, results: usize) -> Self {
        Self { capacity: Some(results.max(1)), ..self }
    }

    /// A send never blocks, and results that nobody receives pile up.
    pub fn unbounded(self) -> Self {
        Self { capacity: None, ..self }
    }

    /// Starts the threads, and returns at once. The results end when every closure has returned,
    /// the work on its stream is done, and any [`Sender`] that was cloned has been dropped.
    ///
    /// # Errors
    /// A worker's error or panic is an `Err` item, as is the failure of work that it left on its
    /// stream. The others go on. If the threads cannot all be started, none runs the closure, and
    /// the one item says why.
    pub fn run<T, E, F>(&self, work: F) -> Receiver<T, E>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
        F: Fn(&Worker<T, E>) -> Result<(), E> + Send + Sync + 'static,
    {
        let started = self.start(work).unwrap_or_else(|error| {
            let (sender, receiver) = async_channel::bounded(1);
            _ = sender.try_send(Err(error.into()));
            receiver
        });
        Receiver(Box::pin(started))
    }

    fn start<T, E, F>(&self, work: F) -> Result<async_channel::Receiver<Result<T, E>>>
    where
        T: Send + 'static,
        E: From<Error> + Send + 'static,
        F: Fn(&Worker<T, E>) -> Result<(), E> + Send + Sync + 'static,
    {
        let cores = || thread::available_parallelism().map_or(1, NonZeroUsize::get);
        let count = if self.threads == 0 { cores() } else { self.threads };
        if count > MOST_THREADS {
            let why = format_args!("cannot start {count} workers: the most is {MOST_THREADS}");
            return Err(Error::invalid(why));
        }
        let (sender, receiver) = match self.capacity {
            Some(results) if results > MOST_CAPACITY => {
                return Err(Error::invalid(format_args!(
                    "a bounded channel holds at most {MOST_CAPACITY} results, not {results}; \
                     use unbounded()"
                )));
            }
            Some(results) => async_channel::bounded(results),
            None => async_channel::unbounded(),
        };
        let (work, all_started) = (Arc::new(work), Arc::new(OnceLock::new()));
        let spawned = (0..count).try_for_each(|id| {
            let (stream, sender) = (self.device.stream()?, Sender(sender.clone()));
            let (work, all_started) = (work.clone(), all_started.clone());
            let thread = thread::Builder::new().name(format!("wakeline-w{id}")).spawn(move || {
                if *all_started.wait() {
                    Worker { id, count, stream, sender }.run(work);
                }
            });
            thread.map(drop).map_err(|why| refused(&format!("worker {id} of {count}"), why))
        });
        drop(work);
        all_started.get_or_init(|| spawned.is_ok());
        spawned.map(|()| receiver)
    }
}

/// What the closure of [`Workers::run`] is given. [`Workers`] has an example.
pub struct Worker<T, E = Error> {
    id: usize,
    count: usize,
    stream: Stream,
    /// Last, so that the results end only once all else has been dropped.
    sender: Sender<T, E>,
}

impl<T, E> Worker<T, E> {
    /// Its number, from 0 to below [`count`](Self::count).
    pub fn id(&self) -> usize {
        self.id
    }

    /// How many workers there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Its own stream.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Its end of the channel.
    pub fn sender(&self) -> &Sender<T, E> {
        &self.sender
    }

    /// Short for [`sender().send(value)`](Sender::send).
    ///
    /// # Errors
    /// Every receiver has been dropped.
    pub fn send(&self, value: T) -> Result<()> {
        self.sender.send(value)
    }

    fn run(self, work: Arc<impl Fn(&Self) -> Result<(), E>>)
    where
        E: From<Error>,
    {
        let returned = catch(format_args!("worker {}", self.id), || work(&self));
        let outcome = returned.unwrap_or_else(|panic| Err(panic.into()));
        if let Err(error) = outcome.and_then(|()| self.finish().map_err(E::from)) {
            _ = self.sender.send_error(error);
        }
        contain(|| drop(work));
    }

    /// Waits for the work on the stream, for as long as anyone could hear of its failure.
    fn finish(&self) -> Result<()> {
        let (mut done, mut closed) = (self.stream.record(), pin!(self.sender.0.closed()));
        block_on(poll_fn(|cx| match closed.as_mut().poll(cx) {
            Poll::Ready(()) => Poll::Ready(Ok(())),
            Poll::Pending => Pin::new(&mut done).poll(cx),
        }))
    }
}

impl<T, E> fmt::Debug for Worker<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Worker({} of {})", self.id, self.count)
    }
}
