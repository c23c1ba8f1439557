//! Keeps devices busy on a stream of work.
//!
//! A pipeline has no thread: whoever polls its results drives it. `map` is that loop. It takes a
//! lane from `lanes`, runs the item in `tasks`, and asks `depth` whether there is room for another.
//! [`Workers`] is the same idea for code that blocks, and shares none of this.

mod channel;
mod depth;
mod item;
mod lane;
mod lanes;
mod making;
mod map;
#[cfg(all(test, loom))]
mod models;
mod tasks;
mod workers;

use std::fmt;
use std::sync::Arc;

pub use channel::{Receiver, Sender};
use depth::DepthSettings;
use futures_core::FusedStream;
pub use lane::Lane;
use making::Maker;
pub use workers::{Worker, Workers};

use crate::{Device, Error, Result};

/// Runs an async closure over a stream of inputs, several at a time, each on a [`Lane`].
///
/// ```
/// use futures::{TryStreamExt, stream};
/// use wakeline::{Device, Pipeline};
///
/// # wakeline::block_on(async {
/// let device = Device::open("cpu")?;
/// let chunks = stream::iter([[1u8, 2], [3, 4], [5, 6]]);
/// let results = Pipeline::new(&device).lanes(2).map(chunks, |lane, chunk| async move {
///     let buffer = lane.stream().upload(&chunk)?;
///     lane.stream().download(&buffer).await
/// });
/// assert_eq!(results.try_collect::<Vec<_>>().await?, [[1, 2], [3, 4], [5, 6]]);
/// # Ok::<(), wakeline::Error>(()) }).unwrap();
/// ```
#[must_use = "a pipeline does nothing until `map` is called"]
pub struct Pipeline<S = ()> {
    devices: Vec<Device>,
    settings: DepthSettings,
    maker: Maker<S>,
}

impl Pipeline {
    /// A pipeline on one device, which gives results in input order and chooses its own depth.
    pub fn new(device: &Device) -> Self {
        Self::across([device])
    }

    /// A pipeline whose items each go to the device that is least busy. The devices may be of
    /// different back ends. One that fails gets no more items while another works. With no device
    /// at all, every item is an error.
    pub fn across<'a>(devices: impl IntoIterator<Item = &'a Device>) -> Self {
        Self {
            devices: devices.into_iter().cloned().collect(),
            settings: DepthSettings::default(),
            maker: Maker { state: Arc::new(|_| Box::pin(async { Ok(()) })), failed: None },
        }
    }
}

impl<S> Pipeline<S> {
    /// The most lanes on each device. They are made as they are needed.
    ///
    /// With 0, the default, their number follows the size of the items: many for small ones, to
    /// cover the latency, and few for large ones, to stay in the caches.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.settings.lanes = (lanes > 0).then_some(lanes);
        self
    }

    /// The most items that have been taken from the input and whose results have not been given.
    /// One is always allowed.
    ///
    /// By default it is 1,024, and the pipeline goes beyond what keeps its devices busy only to
    /// get past a slow item.
    pub fn depth(mut self, items: usize) -> Self {
        self.settings.items = Some(items);
        self
    }

    /// Takes no more input while one more item would bring those ahead to over `bytes`. One is
    /// always allowed.
    ///
    /// An item weighs what its lane's stream copies to and from the host, plus any
    /// [`charge`](Lane::charge). Until that is known, it is taken to weigh as much as recent ones,
    /// unless [`map_weighed`](Self::map_weighed) says.
    /// By default the bound is 256 MiB, or an item for each lane if that is more.
    pub fn depth_bytes(mut self, bytes: usize) -> Self {
        self.settings.bytes = Some(bytes);
        self
    }

    /// Gives results as they finish, and not in input order.
    pub fn unordered(mut self) -> Self {
        self.settings.unordered = true;
        self
    }

    /// Gives each lane a state, such as buffers to reuse. `make` is called for each new lane, and
    /// for each replacement. If it fails or panics, or a buffer that it made gets no memory, the lane is
    /// [given up](Self::on_lane_failure) for a while. An item fails only if no lane can be made.
    ///
    /// ```
    /// use futures::{TryStreamExt, stream};
    /// use wakeline::{Device, Pipeline};
    ///
    /// # wakeline::block_on(async {
    /// let results = Pipeline::new(&Device::open("cpu")?)
    ///     .state(|lane| async move { lane.stream().zeros::<u32>(2) })
    ///     .map(stream::iter([7, 8]), |mut lane, value| async move {
    ///         let (stream, buffer) = lane.parts();
    ///         stream.fill(&mut *buffer, value)?;
    ///         stream.download(&*buffer).await
    ///     });
    /// assert_eq!(results.try_collect::<Vec<_>>().await?, [[7, 7], [8, 8]]);
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    pub fn state<T, F>(self, make: impl Fn(Lane) -> F + Send + Sync + 'static) -> Pipeline<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let failed = self.maker.failed;
        let maker = Maker { state: Arc::new(move |lane| Box::pin(make(lane))), failed };
        Pipeline { devices: self.devices, settings: self.settings, maker }
    }

    /// Has `tell` called with the reason whenever a lane cannot be made. Items go on with the other
    /// lanes, so their results show nothing of it.
    ///
    /// ```
    /// let pipeline = wakeline::Pipeline::new(&wakeline::Device::open("cpu")?)
    ///     .on_lane_failure(|why| eprintln!("going on with fewer lanes: {why}"));
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    pub fn on_lane_failure(mut self, tell: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        self.maker.failed = Some(Arc::new(tell));
        self
    }

    /// Calls `work` for each input, in input order, and gives one result for each.
    ///
    /// The futures run while the results are polled, on any executor. The results are `Send` if
    /// the input, the closure, its futures and the state are. Dropping them drops all of those, and
    /// does not wait: work that is queued still runs, and then its memory is released.
    ///
    /// # Errors
    /// An item is `Err` if its future gives an error or panics, or if work that it left on its lane
    /// fails. Later items still run. A panic in `inputs` is the last item.
    pub fn map<I, W, F, T, E>(
        &self,
        inputs: I,
        work: W,
    ) -> impl FusedStream<Item = Result<T, E>> + Unpin + use<S, I, W, F, T, E>
    where
        I: futures_core::Stream,
        W: FnMut(Lane<S>, I::Item) -> F,
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        map::Map::new(self, inputs, |_: &I::Item| None, work)
    }

    /// Like [`map`](Self::map), but `weigh` says beforehand how many bytes each item will hold. An
    /// item starts only once it fits in [`depth_bytes`](Self::depth_bytes), or is alone.
    ///
    /// Use it if items differ in size and await something before they queue their copies. `map`
    /// learns their sizes only then, when many may have started.
    ///
    /// ```
    /// use futures::{TryStreamExt, stream};
    /// use wakeline::{Device, Pipeline};
    ///
    /// # async fn fetch(len: usize) -> Vec<u8> { vec![0; len] }
    /// # wakeline::block_on(async {
    /// let pipeline = Pipeline::new(&Device::open("cpu")?).depth_bytes(4096);
    /// let there_and_back = |len: &usize| 2 * len;
    /// let results = pipeline.map_weighed(stream::iter([10, 2000]), there_and_back, |lane, len| async move {
    ///     let buffer = lane.stream().upload(&fetch(len).await)?;
    ///     lane.stream().download(&buffer).await
    /// });
    /// assert_eq!(results.try_concat().await?.len(), 2010);
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// As for `map`. A panic in `weigh` is that item's error.
    pub fn map_weighed<I, G, W, F, T, E>(
        &self,
        inputs: I,
        mut weigh: G,
        work: W,
    ) -> impl FusedStream<Item = Result<T, E>> + Unpin + use<S, I, G, W, F, T, E>
    where
        I: futures_core::Stream,
        G: FnMut(&I::Item) -> usize,
        W: FnMut(Lane<S>, I::Item) -> F,
        F: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        map::Map::new(self, inputs, move |input: &I::Item| Some(weigh(input)), work)
    }
}

impl<S> Clone for Pipeline<S> {
    fn clone(&self) -> Self {
        Self { devices: self.devices.clone(), maker: self.maker.clone(), ..*self }
    }
}

impl<S> fmt::Debug for Pipeline<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pipeline").field(&self.devices).field(&self.settings).finish()
    }
}
