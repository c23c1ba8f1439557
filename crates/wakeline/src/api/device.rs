//! Devices: finding, opening and using them.

use std::any::Any;
use std::fmt;

use wakeline_hal::{Origin, extensions};

use super::event::call_site;
use super::task::Task;
use crate::engine::{DeviceRef, DeviceState};
use crate::reactor::{Host, Link, Owner};
use crate::{
    Buffer, DeviceBuilder, DeviceInfo, Element, ErrorKind, Event, HostBuffer, Priority, Program,
    RawDevice, Result, Source, Stats, Stream, WaitPlan,
};
use wakeline_hal::support::role::{Stall, may_call_driver};

/// How much memory a device has and uses, in bytes.
///
/// ```
/// let device = wakeline::Device::open("cpu")?;
/// let _buffer = device.stream()?.zeros::<u8>(4096)?;
/// assert_eq!(device.memory().in_use, 4096);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUsage {
    /// The most that buffers may take together.
    pub total: usize,
    /// What the driver says that no process uses. Only CUDA and HIP tell.
    pub free: Option<usize>,
    /// Taken by buffers, with dropped ones that queued work still needs.
    pub in_use: usize,
    /// Free, and kept for reuse.
    pub pooled: usize,
    /// Host memory taken by host buffers and by uploads and downloads in flight.
    pub staging_in_use: usize,
    /// Host memory that is free, and kept for reuse.
    pub staging_pooled: usize,
}

/// An open device. Clones share it, and whatever is made from it keeps it open.
///
/// Each `open` gives a device of its own, even for the same hardware: buffers and kernels do not
/// cross from one to the other, though events do. Two handles are equal if they came from one `open`.
///
/// ```
/// let device = wakeline::Device::open("cpu")?;
/// println!("{} is {}", device.info(), device.info().name);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
#[repr(transparent)]
pub struct Device(pub(crate) DeviceRef);

impl Device {
    /// Opens the device that `selector` names, with the default settings. This may block.
    ///
    /// A selector is `auto`, `cpu`, `opencl`, `cuda`, `hip`, `vulkan` or `metal`, with an optional
    /// `:index`. Letter case and white space are ignored. `auto` obeys `WAKELINE_DEVICE`, or else
    /// takes the best real GPU, or else `cpu`.
    ///
    /// # Errors
    /// As for [`DeviceBuilder::open`].
    pub fn open(selector: impl AsRef<str>) -> Result<Self> {
        Self::builder(selector).open()
    }

    /// Opens a device in another library's context, with the default settings. This may block.
    /// `owner` is dropped, on a worker, after the last object that we made in the context.
    ///
    /// ```
    /// use wakeline::Device;
    ///
    /// # fn share(first: Device) -> wakeline::Result<()> {
    /// // SAFETY: a device keeps its own handles valid.
    /// let second = unsafe { Device::adopt(first.raw(), first.clone()) }?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Safety
    /// The handles in `raw` are valid, belong together, and stay valid while `owner` lives. They
    /// may be used from any thread. Vulkan's keep to the terms of [`VulkanHandles`](crate::VulkanHandles).
    ///
    /// # Errors
    /// The back end is absent, or has no handles.
    pub unsafe fn adopt(raw: RawDevice, owner: impl Any + Send + Sync) -> Result<Self> {
        // SAFETY: by this function's terms.
        unsafe { Self::builder("adopted").adopt(raw, owner) }.open()
    }

    /// Settings for opening the device that `selector` names.
    pub fn builder(selector: impl AsRef<str>) -> DeviceBuilder {
        DeviceBuilder::new(selector.as_ref())
    }

    /// The engine's reference to a device, as users know it.
    #[inline]
    pub(super) fn of(device: &DeviceRef) -> &Self {
        // SAFETY: this type is a transparent wrapper of that one.
        unsafe { &*std::ptr::from_ref(device).cast() }
    }

    #[inline]
    pub(super) fn state(&self) -> &DeviceState {
        &self.0
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// How its events are waited for.
    pub fn wait_plan(&self) -> &WaitPlan {
        &self.0.pacer.plan
    }

    /// What fires its timers, as chosen when it was opened.
    pub fn host(&self) -> Host {
        self.0.reactor.host
    }

    /// The driver's handles for it.
    pub fn raw(&self) -> RawDevice {
        self.0.backend.raw()
    }

    /// Looks for a fatal error, without waiting.
    ///
    /// # Errors
    /// The device has failed for good. This is its first fatal error, which every call now gives.
    pub fn check(&self) -> Result<()> {
        let state = self.0.usable()?;
        state.live_streams().iter().for_each(|stream| stream.counter.refresh());
        state.check()
    }

    /// How much memory it has and uses. All zeros in a forked child.
    pub fn memory(&self) -> MemoryUsage {
        let Ok(state) = self.0.0.get() else { return MemoryUsage::default() };
        state.live_streams().iter().for_each(|stream| stream.counter.refresh());
        let ((in_use, pooled), (staging_in_use, staging_pooled)) =
            (state.memory.usage(), state.staging.usage());
        MemoryUsage {
            total: state.memory.bounds.total,
            free: may_call_driver().then(|| state.backend.free_memory()).flatten(),
            in_use,
            pooled,
            staging_in_use,
            staging_pooled,
        }
    }

    /// Gives the free memory that the pools keep back to the driver, for other libraries and processes.
    /// The pools are empty when this returns. Workers do the rest, whether or not the future is awaited.
    ///
    /// ```
    /// let device = wakeline::Device::open("cpu")?;
    /// drop(wakeline::block_on(device.alloc::<u8>(4096))?);
    /// wakeline::block_on(device.trim())?;
    /// assert_eq!(device.memory().pooled, 0);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The device has failed, or the driver refused a release.
    pub fn trim(&self) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        let workers = self.0.usable().map(|state| {
            state.live_streams().iter().for_each(|stream| stream.counter.refresh());
            [&state.memory, &state.staging].into_iter().for_each(|pool| pool.trim());
            &*state.workers
        });
        let device = self.0.clone();
        Task::spawn(workers, Owner::Other, "the trim", move || {
            device.chores.settle();
            let trimmed = device.backend.check_releases().and_then(|()| device.backend.trim());
            trimmed.inspect_err(|error| device.note(error))
        })
    }

    /// Makes `auto` spin and place marks however busy the machine is. It is for tests, and not part of the
    /// stable API.
    #[doc(hidden)]
    pub fn assume_a_spare_core(&self) {
        self.0.0.get().iter().for_each(|state| state.pacer.assume_a_spare_core());
    }

    /// How its waits have gone. All zeros in a forked child.
    pub fn stats(&self) -> Stats {
        let Ok(state) = self.0.0.get() else { return Stats::default() };
        state
            .live_streams()
            .iter()
            .flat_map(|stream| stream.counter.link.as_deref())
            .for_each(Link::book);
        state.pacer.stats()
    }

    /// A new stream.
    ///
    /// # Errors
    /// The device has failed or is at its [limit](DeviceBuilder::stream_limit), or the driver has
    /// no more queues.
    pub fn stream(&self) -> Result<Stream> {
        self.stream_with(Priority::Normal)
    }

    /// A new stream, whose work starts before that of streams with a lower `priority`. It is a hint,
    /// which CUDA and HIP take.
    ///
    /// ```
    /// let urgent = wakeline::Device::open("cpu")?.stream_with(wakeline::Priority::High)?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`stream`](Self::stream).
    pub fn stream_with(&self, priority: Priority) -> Result<Stream> {
        Stream::new(self, Some(Origin::New(priority)))
    }

    /// Compiles `source` on a worker thread.
    ///
    /// # Errors
    /// The source has no form for this device, was given a wrong name or value, nests more than 16,384
    /// levels deep, or does not compile. The error holds the log.
    pub fn build(
        &self,
        source: Source,
    ) -> impl Future<Output = Result<Program>> + Send + Unpin + use<> {
        let (device, workers) = (self.clone(), self.0.usable().map(|state| &*state.workers));
        Task::spawn(workers, Owner::Other, "the build", move || Program::build(&device, source))
    }

    /// A buffer of `len` zeros. Unlike [`Stream::zeros`], it waits until the memory is really
    /// there, so running out gives an error here and fails no stream.
    ///
    /// ```
    /// use wakeline::{Device, ErrorKind, block_on};
    ///
    /// let device = Device::builder("cpu").memory_limit(4096).open()?;
    /// assert_eq!(block_on(device.alloc::<u8>(5000)).unwrap_err().kind(), ErrorKind::OutOfMemory);
    /// assert_eq!(block_on(device.alloc::<u8>(1000))?.len(), 1000);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The size overflows, or there is not enough memory.
    pub fn alloc<T: Element>(
        &self,
        len: usize,
    ) -> impl Future<Output = Result<Buffer<T>>> + Send + use<T> {
        let queued =
            Stream::new(self, None).and_then(|stream| Ok((stream.zeros(len)?, stream.record())));
        async move {
            let (buffer, ready) = queued?;
            ready.await.map(|()| buffer)
        }
    }

    /// `len` zeros in pinned host memory, allocated on a worker thread.
    ///
    /// # Errors
    /// The size overflows, or there is not enough memory.
    pub fn pinned<T: Element>(
        &self,
        len: usize,
    ) -> impl Future<Output = Result<HostBuffer<T>>> + Send + Unpin + use<T> {
        let (device, allocators) = (self.clone(), self.0.usable().map(|state| &*state.allocators));
        Task::spawn(allocators, Owner::Other, "the allocation", move || {
            HostBuffer::allocate(device.clone(), len).inspect_err(|error| device.0.note(error))
        })
    }

    /// Runs `closure` on the device's own thread, whether or not the future is awaited. Closures
    /// run one at a time, in order, with the device's context current. In the dedicated and manual
    /// modes that thread is the feeder's, so a slow closure delays submissions.
    ///
    /// ```
    /// let device = wakeline::Device::open("cpu")?;
    /// assert_eq!(wakeline::block_on(device.run(|| 6 * 7))?, 42);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The closure panicked, or the device has failed.
    pub fn run<R, F>(
        &self,
        closure: F,
    ) -> impl Future<Output = Result<R>> + Send + Unpin + use<R, F>
    where
        R: Send + 'static,
        F: FnOnce() -> R + Send + 'static,
    {
        let (this, device) = (self.clone(), self.0.id);
        let thread = self.0.usable().map(|state| state.runner.as_ref().unwrap_or(&state.feeder));
        Task::spawn(thread, Owner::Run { device }, "the closure given to run", move || {
            let state = this.0.usable()?;
            let stall = Stall::Run { device, feeds: state.runner.is_none() };
            Ok(state.backend.bound(|| stall.during(closure)))
        })
    }

    /// Turns the persisting lines of the L2 cache into normal ones, on a worker thread. It is not
    /// ordered with any stream, and flushes nothing.
    ///
    /// # Errors
    /// The device has no such cache: only CUDA's do, from compute capability 8.0.
    pub fn reset_persisting_l2(&self) -> impl Future<Output = Result<()>> + Send + Unpin + use<> {
        let (state, workers) = (self.clone(), self.0.usable().map(|state| &*state.workers));
        Task::spawn(workers, Owner::Other, "the reset", move || {
            extensions::reset_persisting_l2(&***state.0.backend)
                .inspect_err(|error| state.0.note(error))
        })
    }

    /// The event of all the work now queued on all its streams. It fails if any of them has.
    #[track_caller]
    pub fn synchronize(&self) -> Event {
        let site = call_site();
        let streams = match self.0.usable() {
            Ok(state) => state.live_streams(),
            Err(error) => return Event::failed(&error),
        };
        let users = streams.iter().filter(|stream| !stream.internal);
        Event::all(users.map(|stream| Event::new(stream.outcome_of_work(site))))
    }

    /// Waits until all the work now queued has ended, frees the pooled memory, and reports what a
    /// drop cannot. Other handles stay usable, and the context is released after the last.
    ///
    /// ```
    /// let device = wakeline::Device::open("cpu")?;
    /// device.stream()?.call(|| panic!("nobody awaits this"))?;
    /// assert!(wakeline::block_on(device.close()).is_err());
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The device has failed, any of its streams ever has other than by a cancel, or the driver refused a release.
    #[track_caller]
    pub fn close(self) -> impl Future<Output = Result<()>> + Send + use<> {
        let site = call_site();
        let ends = self.0.usable().map(|state| state.ends_of_work(site));
        async move {
            let mut drained = Ok(());
            for end in ends? {
                match end.retired().await {
                    Err(error) if error.kind() == ErrorKind::Deadlock => return Err(error),
                    retired => drained = drained.and(retired),
                }
            }
            let (this, workers) = (self.clone(), self.0.usable().map(|state| &*state.workers));
            let released = Task::spawn(workers, Owner::Other, "closing", move || {
                let state = this.state();
                state.allocators.settle();
                [&state.memory, &state.staging].into_iter().for_each(|pool| pool.empty());
                state.chores.settle();
                state.backend.check_releases()
            });
            let released = released.await;
            let fault = self.0.first_fault.get().map(|error| error.then("a stream has failed"));
            self.0.check().and(fault.map_or(drained, Err)).and(released)
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.info())
    }
}
