//! Finds the context that another library's handle belongs to, and keeps one of our devices open in it.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::with_exposed_provenance_mut;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cl3::context::{CL_CONTEXT_DEVICES, get_context_info};
use cl3::event::{CL_EVENT_CONTEXT, get_event_info};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use wakeline::{Device, Error, ErrorKind, RawDevice, RawStream, Relay, Result, Stats};
use wakeline_hal::cuda::sys::{self, Api, Driver, Scope, fetch};
use wakeline_hal::support::fork::Local;

use crate::streams::Streams;

/// A device keeps its OpenCL context alive, so only this many that have no wait pending are kept.
const MOST_OPENCL_CONTEXTS: usize = 8;

/// A stream or an event of the driver's. The Python part vouches that it is valid during the call.
#[derive(Clone, Copy, FromPyObject)]
pub struct Handle {
    /// `None` is OpenCL.
    #[pyo3(attribute("backend"), from_py_with = api_named)]
    pub api: Option<Api>,
    pub address: usize,
    /// The number of its device, if its library tells.
    pub device: Option<c_int>,
    /// Its `CUcontext`, if its library tells.
    pub context: Option<usize>,
}

fn api_named(name: &Bound<'_, PyAny>) -> PyResult<Option<Api>> {
    match name.extract()? {
        "cuda" => Ok(Some(Api::Cuda)),
        "hip" => Ok(Some(Api::Hip)),
        "opencl" => Ok(None),
        other => Err(PyValueError::new_err(format!("no back end is called {other:?}"))),
    }
}

pub fn pointer(address: usize) -> *mut c_void {
    with_exposed_provenance_mut(address)
}

/// Locks `mutex`. A panic has already reached Python as an exception, and need not fail later calls.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What we have in one of the driver's contexts.
pub struct Context {
    pub device: Device,
    pub relay: Relay,
    pub streams: Streams,
    /// CUDA's unique number for it. A context that is destroyed or reset may leave its address to another.
    id: u64,
}

pub type Totals = BTreeMap<&'static str, u64>;

#[derive(Default)]
struct Registry {
    /// The most recently used is last. CUDA's and HIP's are never dropped, as their owner may have
    /// destroyed them, and a release would then crash.
    contexts: Vec<Arc<Context>>,
    /// The devices that retain a primary CUDA context for us, by their numbers.
    primaries: BTreeMap<c_int, Device>,
    /// The statistics of the contexts that have been dropped.
    dropped: Totals,
}

/// It is made at the first use of a driver, so a child that was forked before then makes its own.
static REGISTRY: OnceLock<Local<Mutex<Registry>>> = OnceLock::new();

/// The lock is never held across a driver call, or the drop of a context.
fn registry() -> Result<MutexGuard<'static, Registry>> {
    REGISTRY.get_or_init(|| Local::new(Mutex::default())).get().map(lock)
}

/// Fails in the child of a process that has used a driver through us. Call it before any driver call.
pub fn check_process() -> Result<()> {
    registry().map(drop)
}

impl Registry {
    fn find(&mut self, is_wanted: impl Fn(&Context) -> bool) -> Option<Arc<Context>> {
        let place = self.contexts.iter().rposition(|context| is_wanted(context))?;
        self.contexts[place..].rotate_left(1);
        self.contexts.last().cloned()
    }

    /// Takes out the OpenCL contexts that `goes` picks, oldest first.
    fn take_opencl(&mut self, mut goes: impl FnMut(&Arc<Context>) -> bool) -> Vec<Arc<Context>> {
        Vec::from_iter(self.contexts.extract_if(.., |context| context.is_opencl() && goes(context)))
    }
}

impl Context {
    fn is_opencl(&self) -> bool {
        matches!(self.device.raw(), RawDevice::OpenCl { .. })
    }

    /// # Safety
    /// `raw` is valid.
    unsafe fn of(raw: RawDevice, id: u64) -> Result<Arc<Self>> {
        // SAFETY: an OpenCL context is retained. One of CUDA's or HIP's is used only for a handle that is
        // in it, and so shows that it is still alive.
        Self::find_or_open(raw, id, || unsafe { Device::adopt(raw, ()) })
    }

    fn find_or_open(
        raw: RawDevice,
        id: u64,
        open: impl FnOnce() -> Result<Device>,
    ) -> Result<Arc<Self>> {
        let is_wanted = |context: &Self| context.device.raw() == raw && context.id == id;
        if let Some(known) = registry()?.find(is_wanted) {
            return Ok(known);
        }
        let device = open()?;
        let new = Arc::new(Self { relay: device.relay(), device, streams: Streams::default(), id });
        let mut registry = registry()?;
        // The lock was not held while the device was opened, so another thread may have opened one too.
        if let Some(known) = registry.find(is_wanted) {
            return Ok(known);
        }
        registry.contexts.push(new.clone());
        let mut count = registry.contexts.iter().filter(|context| context.is_opencl()).count();
        let unused = registry.take_opencl(|context| {
            let goes = count > MOST_OPENCL_CONTEXTS && Arc::strong_count(context) == 1;
            count -= usize::from(goes);
            goes
        });
        drop(registry);
        drop(unused);
        Ok(new)
    }

    /// Forgets a failed OpenCL device, so that the next wait opens another. What a context does after a
    /// failed command is up to the driver, and most go on working.
    pub fn note(self: &Arc<Self>, error: &Error) {
        if error.kind() == ErrorKind::DeviceLost {
            drop(registry().map(|mut all| all.take_opencl(|context| Arc::ptr_eq(context, self))));
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let stats = self.device.stats();
        if let Ok(mut registry) = registry() {
            add(&mut registry.dropped, stats);
        }
    }
}

fn add(totals: &mut Totals, stats: Stats) {
    let counts = [
        ("waits", stats.waits),
        ("immediate", stats.immediate),
        ("ended_sleeping", stats.ended_sleeping),
        ("ended_spinning", stats.ended_spinning),
        ("ended_parked", stats.ended_parked),
        ("marked", stats.marked),
        ("slept", stats.slept.as_nanos() as u64),
        ("spun", stats.spun.as_nanos() as u64),
        ("parked", stats.parked.as_nanos() as u64),
    ];
    let reasons = stats.parked_because.iter().map(|(reason, waits)| (reason.name(), waits));
    counts.into_iter().chain(reasons).for_each(|(name, n)| *totals.entry(name).or_default() += n);
}

pub fn totals() -> Result<Totals> {
    let mut totals = Totals::new();
    let mut contexts = Vec::new();
    // Asking for statistics is no use of a driver, and must not keep a later child from using one.
    if REGISTRY.get().is_some() {
        let registry = registry()?;
        (totals, contexts) = (registry.dropped.clone(), registry.contexts.clone());
    }
    let all = contexts.iter().inspect(|it| it.streams.release_idle()).map(|it| it.device.stats());
    all.chain([Stats::default()]).for_each(|stats| add(&mut totals, stats));
    Ok(totals)
}

pub fn of_stream(stream: Handle) -> Result<Arc<Context>> {
    check_process()?;
    // SAFETY: the stream is valid, and keeps its context alive.
    unsafe {
        match stream.api {
            None => {
                Context::of(wakeline_hal::device_of(RawStream::opencl(pointer(stream.address)))?, 0)
            }
            // Lower addresses name a default stream of whichever context is current.
            Some(Api::Cuda) if stream.address > 2 => {
                let (driver, raw) = (Driver::get(Api::Cuda)?, sys::Stream(pointer(stream.address)));
                of_cuda(driver, fetch(|context| driver.stream_context(raw, context))?)
            }
            Some(api) => of_device(api, stream.device),
        }
    }
}

pub fn of_event(event: Handle) -> Result<Arc<Context>> {
    check_process()?;
    match (event.api, event.context) {
        (None, _) => of_opencl_event(pointer(event.address)),
        // SAFETY: the event is valid, and so is its context.
        (Some(api), Some(context)) => unsafe {
            of_cuda(Driver::get(api)?, sys::Context(pointer(context)))
        },
        (Some(api), None) => of_device(api, event.device),
    }
}

fn of_opencl_event(event: *mut c_void) -> Result<Arc<Context>> {
    let failed = |call, code: i32| {
        Error::vendor(ErrorKind::Driver, call, code.into(), cl3::error_codes::error_text(code))
    };
    let theirs =
        get_event_info(event, CL_EVENT_CONTEXT).map_err(|code| failed("clGetEventInfo", code))?;
    let theirs = pointer(isize::from(theirs) as usize);
    let is_wanted = |it: &Context| matches!(it.device.raw(), RawDevice::OpenCl { context, .. } if context == theirs);
    if let Some(known) = registry()?.find(is_wanted) {
        return Ok(known);
    }
    // Any of the context's devices can watch its events.
    let devices = get_context_info(theirs, CL_CONTEXT_DEVICES)
        .map_err(|code| failed("clGetContextInfo", code))?;
    let first = Vec::<isize>::from(devices).first().copied().unwrap_or_default();
    // SAFETY: the event keeps its context alive, and that keeps its devices.
    unsafe { Context::of(RawDevice::opencl(theirs, pointer(first as usize)), 0) }
}

/// The context that the CUDA runtime or HIP would use on this thread, for `device` or else the current one.
pub fn of_device(api: Api, device: Option<c_int>) -> Result<Arc<Context>> {
    check_process()?;
    let driver = Driver::get(api)?;
    // SAFETY: a current context is valid, as is one that we retain. The driver checks a device's number.
    unsafe {
        match driver.current()? {
            Scope::Hip(current) => Context::of(RawDevice::hip(device.unwrap_or(current)), 0),
            Scope::Cuda(current)
                if !current.0.is_null()
                    && (device.is_none()
                        || device == Some(fetch(|it| driver.current_device(it))?)) =>
            {
                of_cuda(driver, current)
            }
            Scope::Cuda(_) => of_primary(driver, device.unwrap_or(0)),
        }
    }
}

fn of_primary(driver: &Driver, ordinal: c_int) -> Result<Arc<Context>> {
    let known = registry()?.primaries.get(&ordinal).cloned();
    let device = known.clone().map_or_else(|| Device::open(format!("cuda:{ordinal}")), Ok)?;
    let RawDevice::Cuda { context, .. } = device.raw() else { unreachable!("it is CUDA's") };
    // SAFETY: the device retains the context.
    unsafe {
        if known.is_some() {
            return of_cuda(driver, sys::Context(context));
        }
        let id = fetch(|id| driver.context_id(sys::Context(context), id))?;
        registry()?.primaries.insert(ordinal, device.clone());
        Context::find_or_open(device.raw(), id, || Ok(device))
    }
}

/// # Safety
/// `context` is valid.
unsafe fn of_cuda(driver: &Driver, context: sys::Context) -> Result<Arc<Context>> {
    // SAFETY: by this function's terms.
    unsafe { Context::of(RawDevice::cuda(context.0), fetch(|id| driver.context_id(context, id))?) }
}
