//! Metal, on macOS 13 and later.
//!
//! Only `objc/` speaks Objective-C, and it decides nothing. On other systems the feature
//! `metal-model` puts a model of Metal in its place, so that the rest can be tested there.
#![cfg_attr(not(target_os = "macos"), allow(dead_code, reason = "tests open only the model"))]

mod command;
mod error;
mod flags;
mod kernel;
mod ledger;
mod memory;
#[cfg(all(test, loom))]
mod models;
#[cfg_attr(target_os = "macos", path = "objc/mod.rs")]
#[cfg_attr(not(target_os = "macos"), path = "model.rs")]
pub mod native;
mod queue;
#[cfg(all(test, not(target_os = "macos")))]
mod tests;
mod transfer;
mod translate;

use std::ffi::c_void;
use std::sync::{Arc, OnceLock};

use crate::support::fork::Process;
use crate::support::threads::ThreadPool;
use crate::{
    Backend, Built, Code, DeviceInfo, DeviceKind, Error, ErrorKind, Found, Keep, Language, Memory,
    Origin, Place, Queue, RawBuffer, RawDevice, Region, Result,
};

/// The most bytes that go to a kernel by value. `setBytes` is for less than 4 KiB.
const MAX_BYTES: usize = 4080;

/// What Metal says of a device.
struct Facts {
    name: String,
    /// The version of macOS, which is the driver's too.
    system: String,
    architecture: Option<String>,
    unified: bool,
    /// Whether it is one of Apple's own GPUs, and not AMD's or Intel's.
    is_apple: bool,
    cores: Option<usize>,
    max_block: [usize; 3],
    max_shared: usize,
    memory: usize,
    max_buffer: usize,
}

/// What every object of one device needs, and keeps alive.
struct Context {
    /// The kernels that copy bytes, and words.
    copiers: [native::Pipeline; 2],
    device: native::Device,
    facts: Facts,
    /// Commits the work that a flush has left open, so that Metal's own threads do not.
    committer: Arc<ThreadPool>,
    _owner: Option<Keep>,
}

impl Context {
    fn raw(&self) -> RawDevice {
        RawDevice::metal(self.device.raw())
    }
}

struct Metal(Arc<Context>);

fn list() -> Result<Vec<native::Device>> {
    // A forked child has no connection to the GPU or to the compiler's service.
    static LOADED_IN: OnceLock<Process> = OnceLock::new();
    LOADED_IN.get_or_init(Process::current).check()?;
    let absent = |why| Error::new(ErrorKind::NoDevice, why);
    let all = native::Device::all().ok_or_else(|| absent("macOS 13 or later is needed"))?;
    if all.is_empty() { Err(absent("Metal lists no GPU")) } else { Ok(all) }
}

pub(super) fn find() -> Result<Vec<Found>> {
    Ok(list()?.into_iter().zip(0..).map(|(device, index)| found(device, index, None)).collect())
}

/// # Safety
/// `device` is null or a live `MTLDevice`.
pub(super) unsafe fn adopt(device: *mut c_void, owner: Keep) -> Result<Found> {
    let listed = list()?;
    // SAFETY: by this function's terms.
    let device = unsafe { native::Device::retain(device) }.ok_or_else(|| error::nil("device"))?;
    let index = listed.iter().position(|listed| listed.id() == device.id()).unwrap_or(0);
    Ok(found(device, index, Some(owner)))
}

/// # Safety
/// `queue` is null or a live `MTLCommandQueue`.
pub(super) unsafe fn device_of(queue: *mut c_void) -> Result<RawDevice> {
    // SAFETY: by this function's terms. A queue keeps its device, so the handle stays valid.
    let device = unsafe { native::Device::of_queue(queue) }.ok_or_else(|| error::nil("queue"))?;
    Ok(RawDevice::metal(device.raw()))
}

fn found(device: native::Device, index: usize, owner: Option<Keep>) -> Found {
    let facts = device.facts();
    let max_buffer = facts.max_buffer.saturating_sub(memory::MAX_PADDING);
    let info = DeviceInfo {
        backend: "metal",
        index,
        name: facts.name.clone(),
        driver: format!("Metal on macOS {}", facts.system),
        architecture: facts.architecture.clone(),
        kind: DeviceKind::Gpu,
        integrated: facts.unified,
        compute_units: facts.cores.unwrap_or(1),
        max_block_threads: facts.max_block[0],
        max_shared: facts.max_shared,
        memory: facts.memory,
        max_buffer,
        // MSL takes more than WGSL, and this serves both.
        max_binding: max_buffer.min(translate::MAX_BINDING),
        // Metal has no query for it. A `device` pointer needs at most 16 bytes. So does a `constant`
        // one on Apple's GPUs, and on others it needs up to 256.
        slice_align: if facts.is_apple { 16 } else { crate::SLICE_ALIGN },
        float16: true,
        float64: false,
        // Apple's later GPUs have a minimum and a maximum of 64 bits, but no other operation.
        int64_atomics: false,
        subgroups: true,
        // On other GPUs the width depends on the pipeline.
        subgroup_size: facts.is_apple.then_some(32),
    };
    Found {
        info,
        compiles: &[Language::Wgsl, Language::Msl],
        open: Box::new(move |_| open(device, facts, owner)),
    }
}

fn open(device: native::Device, facts: Facts, owner: Option<Keep>) -> Result<Arc<dyn Backend>> {
    Ok(Arc::new(Metal(Arc::new(Context {
        copiers: kernel::copiers(&device)?,
        device,
        facts,
        committer: Arc::new(ThreadPool::start("wakeline-metal", 1)?),
        _owner: owner,
    }))))
}

impl Backend for Metal {
    fn raw(&self) -> RawDevice {
        self.0.raw()
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::MetalQueue::new(self.0.clone(), origin)?))
    }

    fn depth(&self) -> usize {
        // Metal limits command buffers, not commands, and each queue says when it is full.
        queue::MOST_BATCHES * queue::BATCH
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::MetalMemory::new(self.0.clone(), place, bytes)?))
    }

    fn alloc_blocks(&self, _: Place, _: usize) -> bool {
        false
    }

    fn build(&self, source: &Code) -> Result<Built> {
        kernel::build(&self.0, source)
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        // SAFETY: by this function's terms.
        Ok((Box::new(unsafe { memory::MetalMemory::imported(self.0.clone(), raw) }?), raw.offset))
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        Ok(memory::export(region))
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        pattern.len() <= MAX_BYTES
    }

    fn bind(&self, work: &mut dyn FnMut()) {
        native::pooled(work);
    }
}
