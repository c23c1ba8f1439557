//! Streams: queues of work that run in order.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::support::fork::Local;
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::unwind::catch;
use wakeline_hal::{Command, Foreign, Origin, Stamp};

use super::event::{Extra, call_site};
use crate::engine::{Limits, StreamHandle, StreamState, calls};
use crate::{Args, Device, Error, Event, Grid, Kernel, Raw, Result};

/// A queue of work that runs in order on a device, concurrently with other streams.
///
/// Calls queue work and return at once. One that returns `Err` has queued nothing. Work that fails
/// later fails the stream from that point on: its events and all later calls give the first cause.
/// Clones share the stream, and queued work still runs after the last one is dropped.
///
/// Any call that queues work may fail because the stream has failed, its backlog is full, a buffer
/// is of another device, or a buffer that it reads is [poisoned](crate::ErrorKind::Poisoned).
///
/// ```
/// # wakeline::block_on(async {
/// let device = wakeline::Device::open("cpu")?;
/// let (a, b) = (device.stream()?, device.stream()?);
/// let x = a.upload(&[1, 2, 3])?;
/// // `b` waits for the upload by itself.
/// assert_eq!(b.download(&x).await?, [1, 2, 3]);
/// # Ok::<(), wakeline::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct Stream(pub(super) Arc<Local<StreamHandle>>);

impl Stream {
    /// With no `origin`, the stream is the runtime's own.
    pub(crate) fn new(device: &Device, origin: Option<Origin>) -> Result<Self> {
        Ok(Self(Arc::new(Local::new(StreamHandle(StreamState::new(&device.0, origin)?)))))
    }

    #[inline]
    pub(super) fn state(&self) -> &Arc<StreamState> {
        &self.0.0
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        Device::of(&self.state().device)
    }

    /// Runs `kernel` over `grid`.
    ///
    /// ```
    /// use wakeline::{Device, Grid, Source, block_on};
    ///
    /// let source = Source::new().cpu("add", |block, args| {
    ///     // SAFETY: blocks write disjoint ranges.
    ///     let x = unsafe { args.write::<u32>(1, block.range_within(args.len(1))) };
    ///     x.iter_mut().for_each(|x| *x += args.scalar::<u32>(0));
    /// });
    /// let device = Device::open("cpu")?;
    /// let (add, stream) = (block_on(device.build(source))?.kernel("add")?, device.stream()?);
    ///
    /// let mut x = stream.upload(&[1u32, 2])?;
    /// // SAFETY: the types match, and the kernel writes only x, within its length.
    /// unsafe { stream.launch(&add, Grid::linear(x.len()), (10u32, &mut x)) }?;
    /// assert_eq!(block_on(stream.download(&x))?, [11, 12]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Safety
    /// The arguments have the number and the types that the kernel expects, and each slice is aligned
    /// for the type that the kernel reads it as. The kernel stays within its buffers, writes only those
    /// passed as `&mut` or as a [`SliceMut`](crate::SliceMut), and has no data race. It overwrites all of
    /// an [`Out`](crate::Out). Through an [`Untracked`](crate::Untracked) it uses only memory that this call
    /// is ordered on in some other way, and writes none that is also passed to be read.
    ///
    /// A kernel that is already in the driver may still run after earlier work has failed, and
    /// then finds any bytes in what that work was to write. If such a failure can happen, the
    /// kernel must not trust those bytes, as indices for one, to keep it within its buffers.
    ///
    /// # Errors
    /// The grid is past the device's limits, or the driver can tell that an argument is wrong.
    pub unsafe fn launch<'a>(
        &self,
        kernel: &Kernel,
        grid: Grid,
        args: impl Args<'a>,
    ) -> Result<()> {
        args.into_list().lend(|args| calls::launch(self.state(), kernel.parts(), grid, args))
    }

    /// Lets another library queue work on the stream, in order and with its `buffers` tracked.
    ///
    /// `buffers` are given as for [`launch`](Self::launch). The closure runs when the operation's
    /// turn comes, which may be later and on another thread. An error or a panic in it fails the
    /// stream. Durations are learnt for each call site.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let mut buffer = stream.zeros::<u8>(3)?;
    /// let foreign = |raw: &wakeline::Raw| {
    ///     // SAFETY: on the CPU device the handle is the address of the three bytes.
    ///     unsafe { raw.buffers[0].handle.write_bytes(9, 3) };
    ///     Ok(())
    /// };
    /// // SAFETY: the closure writes only the buffer, which is passed as `&mut`.
    /// unsafe { stream.enqueue((&mut buffer,), foreign) }?;
    /// assert_eq!(wakeline::block_on(stream.download(&buffer))?, [9, 9, 9]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Safety
    /// The closure queues work only on the given stream, does not block on the device, and releases
    /// no handle. Its work keeps to the terms of [`launch`](Self::launch), and it uses a command
    /// buffer only as [`RawStream`](crate::RawStream) says.
    ///
    /// Another library's graph that names our buffers is replayed only in a call that tracks them. A
    /// capture on the stream that begins outside the closure keeps to the terms of [`adopt`](Self::adopt).
    ///
    /// # Errors
    /// One of `buffers` is a scalar.
    #[track_caller]
    pub unsafe fn enqueue<'a>(
        &self,
        buffers: impl Args<'a>,
        closure: impl FnOnce(&Raw) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let once = Mutex::new(Some(closure));
        let closure: Foreign = Arc::new(move |raw| {
            let closure = once.lock().take();
            closure
                .map_or(Ok(()), |closure| catch("the closure given to enqueue", || closure(raw))?)
        });
        let (closure, site) = (Some(closure), call_site());
        buffers.into_list().lend(|args| {
            args.check_no_shared("enqueue")?;
            args.check_usable(&self.state(), "enqueue")?;
            if args.values.len() != args.uses.len() {
                return Err(Error::invalid(
                    "enqueue takes only buffers; the closure can capture scalars",
                ));
            }
            let foreign = Command::Foreign { args: args.values.into_vec(), closure, site };
            self.state().accept_call(Some(foreign), &args.uses, &args.tracked)
        })
    }

    /// Runs `closure` on a worker thread once earlier work is done. Later work waits for it, and a
    /// panic fails the stream. It may block and use any stream. A wait for work that is queued behind
    /// it, or that needs such work, gives [`Deadlock`](crate::ErrorKind::Deadlock).
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let (sender, receiver) = std::sync::mpsc::channel();
    /// stream.call(move || sender.send("reached").unwrap())?;
    /// stream.synchronize().wait()?;
    /// assert_eq!(receiver.try_recv(), Ok("reached"));
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// Only those that [any call](Self) has.
    #[track_caller]
    pub fn call(&self, closure: impl FnOnce() + Send + 'static) -> Result<()> {
        self.state().call(Box::new(closure), call_site())
    }

    /// Holds later work until `event`, which may be of any stream, device or timeline. If the event
    /// fails, so does this stream.
    ///
    /// # Errors
    /// Only those that [any call](Self) has.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.state().check().and(event.point.counter.process.check())?;
        self.state().wait_for(event.points())
    }

    /// The event of all the work queued so far.
    #[track_caller]
    pub fn record(&self) -> Event {
        Event::new(self.state().record_all(call_site()))
    }

    /// Says that the work is nearly done at this point, for the `auto` plan. The next wait parks until
    /// the device gets here, and then has only the rest to forecast. So its wake-up is hidden behind
    /// that rest, however unpredictable the work before it.
    ///
    /// `auto` finds such a point among our own calls by itself. Call this where it cannot see them,
    /// as on an [adopted](Self::adopt) stream, and leave 100 µs or more of steady work after it. It
    /// costs a record, and changes no result. Of several before one record, the last counts.
    ///
    /// ```
    /// # let stream = wakeline::Device::open("cpu")?.stream()?;
    /// # let (queue_the_layers, queue_the_sampling) = (|| (), || ());
    /// queue_the_layers();
    /// stream.mark();
    /// queue_the_sampling();
    /// stream.record().wait()?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    #[track_caller]
    pub fn mark(&self) {
        self.state().mark(call_site());
    }

    /// Like [`record`](Self::record), but the event also notes the device's time, for
    /// [`Event::elapsed_since`]. It counts as an operation.
    pub fn record_timed(&self) -> Event {
        let stamp = Stamp::default();
        let mut event = Event::new(self.state().record_timed(stamp.clone()));
        event.extra = Extra::Timed(stamp);
        event
    }

    /// The same as [`record`](Self::record): `stream.synchronize().await` waits for all its work.
    #[track_caller]
    pub fn synchronize(&self) -> Event {
        self.record()
    }

    /// Waits until the backlog has room for `ops` more operations that stage `bytes` in all. The
    /// room is not set aside: another producer on the stream may take it first.
    ///
    /// ```
    /// # wakeline::block_on(async {
    /// let stream = wakeline::Device::builder("cpu").backlog_limits(4, 4096).open()?.stream()?;
    /// let mut buffer = stream.zeros::<u8>(1024)?;
    /// for frame in 0..100 {
    ///     stream.reserve(1, 1024).await?;
    ///     stream.write(&mut buffer, &[frame; 1024])?;
    /// }
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    ///
    /// # Errors
    /// The stream has failed, or so much would never fit.
    pub fn reserve(
        &self,
        ops: usize,
        bytes: usize,
    ) -> impl Future<Output = Result<()>> + Send + use<> {
        let stream = self.clone();
        async move {
            let most = stream.device().state().limits;
            if ops > 1 && (ops > most.ops || bytes > most.bytes) {
                return Err(Error::invalid(format_args!(
                    "cannot reserve {ops} operations and {bytes} bytes: the backlog's limits are {} and {}",
                    most.ops, most.bytes
                )));
            }
            let room = || stream.state().room_for(Limits { ops, bytes }).map_err(|full| full.1);
            while let Err(left) = stream.state().check().map(|()| room())? {
                let waited = Event::at(stream.state().room.at(left + 1)).await;
                // A stream that has moved on may be held again before it says so, which is no deadlock.
                if waited.is_err() && room() == Err(left) {
                    return waited;
                }
            }
            Ok(())
        }
    }

    /// Skips the work that the driver does not have yet, and fails the stream from there on with
    /// [`Cancelled`](crate::ErrorKind::Cancelled). It returns at once. Use a new stream for later work.
    ///
    /// What the driver has still runs, as does a [`call`](Self::call) that has begun, and the results stay
    /// good. By default that is nearly everything, so set [`run_ahead`](Self::run_ahead) first. A replay of
    /// which the driver has only the start fails as a whole. So may work that it is being given just then.
    ///
    /// The skipped work's memory comes back. The buffers that it was to write are poisoned until they
    /// are overwritten, and other streams fail only if they need its results.
    /// [`Device::close`] does not count a cancel as a fault.
    ///
    /// ```
    /// use wakeline::{Device, ErrorKind, Timeline};
    ///
    /// let (stream, later) = (Device::open("cpu")?.stream()?, Timeline::new());
    /// let mut buffer = stream.zeros::<u8>(4)?;
    /// let started = stream.record();
    /// stream.wait_for(&later.at(1))?;
    /// stream.fill(&mut buffer, 1)?;
    /// let skipped = stream.record();
    ///
    /// stream.cancel();
    /// assert!(started.wait().is_ok());
    /// assert_eq!(skipped.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    pub fn cancel(&self) {
        self.0.get().iter().for_each(|handle| handle.0.cancel());
    }

    /// Lets the driver have at most `ops` unfinished operations of this stream, which is as much as a
    /// [`cancel`](Self::cancel) cannot stop. The rest waits in the backlog. A replay is one operation.
    ///
    /// With 1, the device idles for a wake-up between operations, so 2 or more is usual. 0 counts as 1, and
    /// `usize::MAX` leaves only the driver's own limit, which is the default.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// stream.run_ahead(2);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    pub fn run_ahead(&self, ops: usize) {
        self.0.get().iter().for_each(|handle| handle.0.run_ahead(ops));
    }

    /// Whether all the work queued so far has finished, without waiting. On an adopted stream, the
    /// other library's work counts up to the last record.
    ///
    /// # Errors
    /// The stream has failed.
    pub fn is_complete(&self) -> Result<bool> {
        Event::new(self.state().record()).is_complete()
    }

    /// How many operations have been queued and have neither finished nor failed.
    pub fn pending_ops(&self) -> u64 {
        self.0.get().map_or(0, |handle| handle.0.pending_ops())
    }

    /// How many operations have ever been queued. Untimed records and refused calls do not count.
    pub fn total_ops(&self) -> u64 {
        self.0.get().map_or(0, |handle| handle.0.backlog.count().1)
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({} on {})", self.state().id, self.device().info())
    }
}
