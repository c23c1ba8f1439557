//! Opens a device with settings.

use std::any::Any;
use std::fmt;
use std::sync::{Arc, Weak};

use wakeline_hal::support::fork::Local;
use wakeline_hal::support::threads::{ThreadPool, Threads};
use wakeline_hal::{Backend, Keep, Opening, keep};

use super::selector::{default_graph_form, default_plan, select};
use crate::engine::{DeviceRef, DeviceState, Limits, Settings};
use crate::reactor::{Host, Hosts};
use crate::trace::Output;
use crate::{Device, Error, ErrorKind, GraphForm, RawDevice, Result, WaitPlan};

/// Which thread hands work to the driver.
///
/// ```
/// use wakeline::{Device, Threading};
///
/// let device = Device::builder("cpu").threading(Threading::Dedicated).open()?;
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Threading {
    /// The caller's when it can, and otherwise the device's feeder thread.
    #[default]
    Inline,
    /// Always the feeder thread, in batches. [`Device::run`] uses that thread too.
    Dedicated,
}

type Wrap = Box<dyn FnOnce(Arc<dyn Backend>) -> Arc<dyn Backend> + Send + Sync>;

/// Settings for opening a device.
///
/// ```
/// use wakeline::{Device, Threading, WaitPlan};
///
/// let device = Device::builder("cpu").wait(WaitPlan::block()).threading(Threading::Dedicated).open()?;
/// # Ok::<(), wakeline::Error>(())
/// ```
#[must_use]
pub struct DeviceBuilder {
    selector: String,
    adopted: Option<(RawDevice, Keep)>,
    opening: Opening,
    plan: Option<WaitPlan>,
    graph_form: Option<GraphForm>,
    settings: Settings,
    wrap: Option<Wrap>,
}

impl DeviceBuilder {
    pub(super) fn new(selector: &str) -> Self {
        Self {
            selector: selector.into(),
            adopted: None,
            opening: Opening::default(),
            plan: None,
            graph_form: None,
            settings: Settings {
                graph_form: GraphForm::Auto,
                hosts: Hosts::default(),
                inline: true,
                limits: Limits { ops: 65_536, bytes: 1 << 30 },
                stream_limit: 65_536,
                memory_limit: usize::MAX,
                pool_limit: None,
            },
            wrap: None,
        }
    }

    /// How to wait. The default is the plan in `WAKELINE_WAIT`, or else `auto`.
    pub fn wait(self, plan: WaitPlan) -> Self {
        Self { plan: Some(plan), ..self }
    }

    /// What fires the timers: the first of `hosts` that is available. Each one that is not gives a
    /// `tracing` warning that says why, and [`Host::Std`] is the last resort and the default.
    pub fn hosts(mut self, hosts: impl IntoIterator<Item = Host>) -> Self {
        self.settings.hosts.order = hosts.into_iter().collect();
        self
    }

    /// Makes `open` fail, instead of falling back, if the first of the [hosts](Self::hosts) is
    /// unavailable.
    pub fn strict(mut self, strict: bool) -> Self {
        self.settings.hosts.strict = strict;
        self
    }

    /// Which thread hands work to the driver.
    pub fn threading(mut self, threading: Threading) -> Self {
        self.settings.inline = threading == Threading::Inline;
        self
    }

    /// How graphs are replayed. The default is the form in `WAKELINE_GRAPHS`, which is `auto`, `native` or
    /// `reference`, or else `auto`.
    pub fn graph_form(self, form: GraphForm) -> Self {
        Self { graph_form: Some(form), ..self }
    }

    /// The most operations and bytes of staged data in each stream's backlog: by default 65,536
    /// and 1 GiB. Records are exempt, and an empty backlog admits any one call. Work that has
    /// finished takes no room.
    pub fn backlog_limits(mut self, ops: usize, bytes: usize) -> Self {
        self.settings.limits = Limits { ops, bytes };
        self
    }

    /// The most streams that the device has at once: by default 65,536. A stream that has been
    /// dropped counts until its work is done. The driver may run out of queues sooner.
    pub fn stream_limit(mut self, streams: usize) -> Self {
        self.settings.stream_limit = streams;
        self
    }

    /// The most bytes that the device's buffers may take together: by default, all that it has.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.settings.memory_limit = bytes;
        self
    }

    /// The most bytes of free device memory, and likewise of free staging memory, to keep for
    /// reuse. The default is a quarter of that memory, up to 1 GiB.
    pub fn pool_limit(mut self, bytes: usize) -> Self {
        self.settings.pool_limit = Some(bytes);
        self
    }

    /// On CUDA, makes a context with these `CU_CTX_*` flags, instead of sharing the primary one with
    /// the rest of the process. HIP has one context for each device, so there it sets that one's
    /// `hipDevice*` flags. Other back ends and adopted devices ignore it.
    pub fn own_context(mut self, flags: u32) -> Self {
        self.opening.own_context = Some(flags);
        self
    }

    /// Opens another library's context instead of what the selector names. See [`Device::adopt`].
    ///
    /// # Safety
    /// As for [`Device::adopt`].
    pub unsafe fn adopt(self, raw: RawDevice, owner: impl Any + Send + Sync) -> Self {
        Self { adopted: Some((raw, keep(owner))), ..self }
    }

    /// Puts a layer between the runtime and the back end. Not part of the stable API.
    ///
    /// # Safety
    /// What `wrap` gives keeps the contract of a back end where memory depends on it: its
    /// allocations are valid, and no query passes a value whose work still runs. It calls the back end
    /// below only as the runtime would, with handles that the runtime gave it.
    #[doc(hidden)]
    pub unsafe fn wrap(
        self,
        wrap: impl FnOnce(Arc<dyn Backend>) -> Arc<dyn Backend> + Send + Sync + 'static,
    ) -> Self {
        Self { wrap: Some(Box::new(wrap)), ..self }
    }

    /// Opens the device. This loads its driver, and may block.
    ///
    /// # Errors
    /// There is no such device, its driver or the system refuses, a [strict](Self::strict) host is
    /// unavailable, or `WAKELINE_DEVICE`, `WAKELINE_WAIT` or `WAKELINE_GRAPHS` is needed and is wrong, or
    /// the file that `WAKELINE_TRACE` names cannot be written.
    pub fn open(self) -> Result<Device> {
        self.open_with(ThreadPool::start("wakeline-feed", 1)?)
    }

    /// Opens the device in manual mode. It is as [`Threading::Dedicated`], but the feeder's thread
    /// is the one that calls [`Runner::run`], such as the main thread.
    ///
    /// ```
    /// let (device, runner) = wakeline::Device::builder("cpu").open_manual()?;
    /// let user = std::thread::spawn(move || wakeline::block_on(device.run(|| std::thread::current().id())));
    /// runner.run();
    /// assert_eq!(user.join().unwrap()?, std::thread::current().id());
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`open`](Self::open).
    pub fn open_manual(self) -> Result<(Device, Runner)> {
        let (feeder, pool) = ThreadPool::lent();
        let device = self.threading(Threading::Dedicated).open_with(feeder)?;
        let runner = Runner(Local::new(Lent { pool, device: Arc::downgrade(&device.0.0) }));
        Ok((device, runner))
    }

    fn open_with(mut self, feeder: ThreadPool) -> Result<Device> {
        let plan = match self.plan {
            Some(plan) => plan,
            None => default_plan()?,
        };
        self.settings.graph_form = self.graph_form.map_or_else(default_graph_form, Ok)?;
        let trace = Output::of_variable()?;
        let found = match self.adopted {
            // SAFETY: by the terms of `adopt`.
            Some((raw, owner)) => unsafe { wakeline_hal::adopt(raw, owner) }?,
            None => select(&self.selector)?,
        };
        let info = found.info;
        let mut backend = (found.open)(self.opening)
            .map_err(|why| why.then(format_args!("cannot open {info}")))?;
        if let Some(wrap) = self.wrap {
            backend = wrap(backend);
        }
        let device = DeviceRef::new(backend, info, found.compiles, plan, self.settings, feeder)?;
        if let Some(output) = trace {
            let mut listener = device.listener(false);
            listener.write_to(output);
            device.listen(listener);
        }
        Ok(Device(device))
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuilder").field("selector", &self.selector).finish_non_exhaustive()
    }
}

/// Lends a thread to a device in manual mode. Dropping it fails the device.
///
/// [`DeviceBuilder::open_manual`] makes one, and has an example.
#[must_use = "a manual device does nothing until its runner runs"]
pub struct Runner(Local<Lent>);

struct Lent {
    pool: Arc<Threads>,
    device: Weak<DeviceState>,
}

impl Runner {
    /// Feeds the driver and executes [`Device::run`] closures on this thread. Blocks until the
    /// device's last handle is gone and its work is done.
    pub fn run(self) {
        if let Ok(lent) = self.0.get() {
            lent.pool.work();
        }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(device) = self.device.upgrade() {
            device.note(&Error::new(ErrorKind::DeviceLost, "the device's runner was dropped"));
        }
        // On a failed device these jobs only give errors and let go of what they hold.
        self.pool.abandon();
    }
}

impl fmt::Debug for Runner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runner").finish_non_exhaustive()
    }
}
