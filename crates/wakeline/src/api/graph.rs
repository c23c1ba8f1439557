//! Graphs: steps that are validated once, and queued again and again with other values.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use wakeline_hal::Type;
use wakeline_hal::support::Deferred;
use wakeline_hal::support::fork::Local;
use wakeline_hal::support::unwind::catch;

use super::buffer::bytes_of;
use super::copies;
use super::event::call_site;
use crate::engine::calls::Sink;
use crate::engine::{Draft, GraphState, Placeholder};
use crate::{
    Args, Buffer, Device, Element, Event, Grid, Kernel, Raw, Rect, Result, Slice, SliceMut, Stream,
};

/// A list of operations that any stream of its device can [replay](Stream::replay) as one, for much
/// less than the same calls would cost. Clones share it.
///
/// It keeps its kernels and the buffers that it names alive, and borrows nothing: those buffers can
/// still be read and written between replays. It may be dropped at any time.
///
/// ```
/// use wakeline::{Device, Grid, Source};
///
/// # wakeline::block_on(async {
/// let device = Device::open("cpu")?;
/// let source = Source::new().cpu("add", |block, args| {
///     // SAFETY: blocks write disjoint ranges.
///     let x = unsafe { args.write::<u32>(1, block.range_within(args.len(1))) };
///     x.iter_mut().for_each(|x| *x += args.scalar::<u32>(0));
/// });
/// let add = device.build(source).await?.kernel("add")?;
///
/// let mut graph = device.graph();
/// let (amount, mut x) = (graph.param::<u32>(), graph.slot::<u32>(2));
/// graph.fill(&mut x, 100)?;
/// // SAFETY: the types match, and the kernel writes only x, within its length.
/// unsafe { graph.launch(&add, Grid::linear(2), (amount, &mut x)) }?;
/// let step = graph.build().await?;
///
/// let stream = device.stream()?;
/// let mut mine = stream.zeros::<u32>(2)?;
/// // SAFETY: the kernel keeps to those terms for any amount.
/// unsafe { stream.replay(&step, (7u32, &mut mine)) }?;
/// assert_eq!(stream.download(&mine).await?, [107, 107]);
/// # Ok::<(), wakeline::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Graph(Arc<Local<GraphState>>);

/// Collects the operations of a [`Graph`], which has an example. [`Device::graph`] makes one.
///
/// It is not a stream: nothing runs, and other work goes on as usual. Each call is validated as a
/// stream's is, once. One that returns `Err` has added nothing. A graph has up to 1,048,576 operations.
///
/// [`param`](Self::param), [`slot`](Self::slot) and [`grid`](Self::grid) make *placeholders* for what
/// each replay gives, in the order in which they were made. Only this builder's calls take them.
/// Whatever else a call is given is the same in every replay.
#[must_use = "a builder does nothing until it is built"]
pub struct GraphBuilder(Local<Draft>);

/// Stands for a scalar that each replay of a [`Graph`] gives. [`GraphBuilder::param`] makes one.
#[derive(Clone, Copy)]
pub struct Param<T> {
    pub(super) placeholder: Placeholder,
    of: PhantomData<fn() -> T>,
}

impl Device {
    /// Begins a [`Graph`], which has an example.
    pub fn graph(&self) -> GraphBuilder {
        GraphBuilder(Local::new(Draft::new(&self.0)))
    }
}

impl GraphBuilder {
    /// A placeholder for a number, or for a [`Value`](crate::Value), of exactly the type `T`.
    ///
    /// A launch checks it as it does a bare `T`, so an `f32` is refused for an `int`. To pass the bits of
    /// a number, make the placeholder an array of one.
    pub fn param<T: Element>(&mut self) -> Param<T> {
        Param { placeholder: self.0.param(Type::of::<T>()), of: PhantomData }
    }

    /// A placeholder for a buffer of `len` elements, or for such a slice that starts at a multiple of
    /// the device's [`slice_align`](crate::DeviceInfo::slice_align). It has no memory, and can be sliced
    /// as any buffer can.
    ///
    /// If no buffer of the device could be so long, the calls that follow fail.
    pub fn slot<T: Element>(&mut self, len: usize) -> Buffer<T> {
        Buffer::new(self.0.slot(Type::of::<T>(), bytes_of::<T>(len)))
    }

    /// Like [`slot`](Self::slot), for memory that is private to each replay and that nobody gives. A
    /// replay finds any bytes in it. It is never ordered or poisoned, so replays on other streams
    /// neither wait for this one nor suffer from its failure.
    ///
    /// A stream allocates it at its first replay, and keeps it until the graph or the stream is dropped.
    ///
    /// ```
    /// # wakeline::block_on(async {
    /// let device = wakeline::Device::open("cpu")?;
    /// let mut graph = device.graph();
    /// let (mut a, mut b, mut spare) = (graph.slot::<u8>(3), graph.slot(3), graph.scratch(3));
    /// graph.copy(&a, &mut spare)?;
    /// graph.copy(&b, &mut a)?;
    /// graph.copy(&spare, &mut b)?;
    /// let swap = graph.build().await?;
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    pub fn scratch<T: Element>(&mut self, len: usize) -> Buffer<T> {
        Buffer::new(self.0.scratch(bytes_of::<T>(len)))
    }

    /// A placeholder for a grid, with its shared memory. A replay that gives an empty one leaves out the
    /// launches over it.
    pub fn grid(&mut self) -> Grid {
        self.0.grid()
    }

    /// Adds a [launch](Stream::launch).
    ///
    /// # Safety
    /// The terms of [`Stream::launch`] hold at each replay, as far as they do not depend on what that
    /// replay gives.
    ///
    /// # Errors
    /// As for [`Stream::launch`], or a placeholder is another builder's.
    pub unsafe fn launch<'a>(
        &mut self,
        kernel: &Kernel,
        grid: Grid,
        args: impl Args<'a>,
    ) -> Result<()> {
        args.into_list().lend(|args| self.0.launch(kernel.parts(), grid, args))
    }

    /// Adds a [fill](Stream::fill).
    ///
    /// # Errors
    /// The buffer is another device's, or a placeholder of another builder.
    pub fn fill<'a, T: Element>(&mut self, to: impl Into<SliceMut<'a, T>>, value: T) -> Result<()> {
        copies::fill(&mut *self.0, to.into(), value)
    }

    /// Adds a [copy](Stream::copy).
    ///
    /// # Errors
    /// As for [`fill`](Self::fill), or the lengths differ.
    pub fn copy<'a, T: Element>(
        &mut self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        copies::copy(&mut *self.0, from.into(), to.into())
    }

    /// Adds a [copy within one buffer](Stream::copy_within).
    ///
    /// # Errors
    /// As for [`fill`](Self::fill), or a range is not within the buffer, or the two overlap.
    pub fn copy_within<'a, T: Element>(
        &mut self,
        buffer: impl Into<SliceMut<'a, T>>,
        from: impl RangeBounds<usize>,
        to: usize,
    ) -> Result<()> {
        copies::copy_within(&mut *self.0, buffer.into(), from, to)
    }

    /// Adds a [copy of a rectangle](Stream::copy_2d).
    ///
    /// # Errors
    /// As for [`fill`](Self::fill), or the rectangle does not fit one of the images.
    pub fn copy_2d<'a, T: Element>(
        &mut self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
        rect: Rect,
    ) -> Result<()> {
        copies::copy_2d(&mut *self.0, from.into(), to.into(), rect)
    }

    /// Adds another library's work, such as a call of cuBLAS, as [`Stream::enqueue`] does. `closure` is
    /// called at each replay, with that replay's buffers and [scalars](Raw::scalar) among `args`.
    /// Replays on several streams may call it at once.
    ///
    /// ```
    /// # wakeline::block_on(async {
    /// let device = wakeline::Device::open("cpu")?;
    /// let mut graph = device.graph();
    /// let (byte, mut x) = (graph.param::<u8>(), graph.slot::<u8>(3));
    /// let foreign = |raw: &wakeline::Raw| {
    ///     let x = raw.buffers[0];
    ///     // SAFETY: on the CPU device the handle is an address.
    ///     Ok(unsafe { x.handle.add(x.offset).write_bytes(raw.scalar(0)?, x.bytes) })
    /// };
    /// // SAFETY: the closure writes only the buffer, which is passed as `&mut`.
    /// unsafe { graph.enqueue((byte, &mut x), foreign) }?;
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Safety
    /// The terms of [`Stream::enqueue`] hold at each replay, as for [`launch`](Self::launch).
    ///
    /// # Errors
    /// As for [`fill`](Self::fill).
    #[track_caller]
    pub unsafe fn enqueue<'a>(
        &mut self,
        args: impl Args<'a>,
        closure: impl Fn(&Raw) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        // The last replay may end anywhere, and the closure's destructor is the user's code, which may block.
        let closure = Deferred::new(closure, &self.0.device().usable()?.workers);
        let foreign = move |raw: &Raw| catch("the closure given to enqueue", || closure(raw))?;
        let site = call_site();
        args.into_list().lend(|args| self.0.enqueue(args, Arc::new(foreign), site))
    }

    /// Finishes the graph. One with no operation is empty work, which succeeds.
    ///
    /// # Errors
    /// A placeholder could not be made, the device has failed or is out of host memory, or
    /// [native graphs](crate::GraphForm::Native) were asked for and it has none.
    pub fn build(self) -> impl Future<Output = Result<Graph>> + Send + use<> {
        let finished = self.0.into_inner().and_then(Draft::finish);
        let finished = finished.map(|(graph, seeds)| {
            (Graph(Arc::new(Local::new(graph))), Event::all(seeds.into_iter().map(Event::at)))
        });
        async move {
            let (graph, ready) = finished?;
            ready.await.map(|()| graph)
        }
    }
}

impl Graph {
    /// The device that it was built for.
    pub fn device(&self) -> &Device {
        Device::of(&self.0.device)
    }
}

impl Stream {
    /// Queues all of `graph`, which has an example. `args` has a value for each of its placeholders, in
    /// the order in which they were made, and is copied before this returns.
    ///
    /// A replay is one operation, with all the graph's reads and writes: for order between streams, for
    /// the backlog's limits, and for failure. If any part of it fails, all that it writes is poisoned.
    /// A buffer whose first use in the graph is a whole fill, copy or [`Out`](crate::Out) counts as
    /// overwritten, but not by a launch whose grid varies, as that may be empty: give the replay an `Out` then.
    /// An [`ArgList`](crate::ArgList) may [track](crate::ArgList::track) more buffers.
    ///
    /// If the driver refuses a replay, or another call on a buffer that a graph names, that fails the
    /// stream and not the call.
    ///
    /// # Safety
    /// With these values, the graph's launches and closures keep to the terms of
    /// [`launch`](Self::launch) and [`enqueue`](Self::enqueue).
    ///
    /// # Errors
    /// The graph is another device's, or the arguments differ from its placeholders in number, type or
    /// length. A slot that the graph writes is not given as `&mut`. A slot is given a buffer that the
    /// graph names or another slot has, and either use writes. A grid is past a kernel's limits. There
    /// is no memory for the scratch.
    pub unsafe fn replay<'a>(&self, graph: &Graph, args: impl Args<'a>) -> Result<()> {
        args.into_list().lend(|args| graph.0.replay(self.state(), args))
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} operations on {})", self.0.len(), self.device().info())
    }
}

impl fmt::Debug for GraphBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphBuilder({})", self.0.device().info)
    }
}

impl<T> fmt::Debug for Param<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Param<{}>", std::any::type_name::<T>())
    }
}
