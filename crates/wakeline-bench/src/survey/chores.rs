//! Whether allocations, frees and module loads wait for a running kernel, and whether another
//! thread's launches wait for them meanwhile.

use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::json;
use wakeline_hal::cuda::sys::{self, Address, Api, Scope, fetch};
use wakeline_hal::{Backend, Place};

use super::{Bare, Teller, join, opening, spawn, time};
use crate::workload::empty;
use crate::{driver, kernels};

const SPELL: Duration = Duration::from_millis(300);
const BYTES: usize = 16 << 20;

/// Releases what was made.
type Undo = Box<dyn FnOnce() -> Result<()> + Send>;
type Make = Arc<dyn Fn() -> Result<Undo> + Send + Sync>;

/// The names of making something and of releasing it, and the way to.
type Chore = ([&'static str; 2], Make);

const DEVICE_MEMORY: [&str; 2] = ["device_memory_allocation", "device_memory_free"];
const HOST_MEMORY: [&str; 2] = ["pinned_memory_allocation", "pinned_memory_free"];

/// The back end's calls, which are the driver's where the back end puts nothing off.
fn through_the_backend(backend: &Arc<dyn Backend>) -> Vec<Chore> {
    fn dropping<T: Send + 'static>(made: T) -> Undo {
        Box::new(|| {
            drop(made);
            Ok(())
        })
    }
    let memory = |place| -> Make {
        let backend = backend.clone();
        Arc::new(move || Ok(dropping(backend.alloc(place, BYTES)?)))
    };
    let builder = backend.clone();
    let build = Arc::new(move || Ok(dropping(builder.build(&opening::nothing().into_code()?)?)));
    vec![
        (DEVICE_MEMORY, memory(Place::Device)),
        (HOST_MEMORY, memory(Place::Host)),
        (["kernel_build", "kernel_release"], build),
    ]
}

/// CUDA's and HIP's own calls, which their back end avoids while the device is busy.
fn on_cuda(scope: Scope) -> Result<Vec<Chore>> {
    let driver = sys::Driver::get(scope.api())?;
    // SAFETY: the lab keeps the context for as long as the probe runs.
    let bind = move || unsafe { driver.bind(scope) };
    // SAFETY: the calls only write their handles, and nothing but its `Undo` uses what they make.
    let mut chores: Vec<Chore> = unsafe {
        let device = move || -> Result<Undo> {
            let bound = bind()?;
            let address = fetch(|address| bound.alloc(address, BYTES))?;
            Ok(Box::new(move || Ok(bind()?.free(address).ok()?)))
        };
        let host = move || -> Result<Undo> {
            let bound = bind()?;
            let address = Address(fetch(|host| bound.host_alloc(host, BYTES, 0))?);
            Ok(Box::new(move || Ok(bind()?.host_free({ address }.0).ok()?)))
        };
        vec![(DEVICE_MEMORY, Arc::new(device)), (HOST_MEMORY, Arc::new(host))]
    };
    // HIP loads only what its compiler has made for this GPU.
    if scope.api() == Api::Cuda {
        let ptx = CString::new(kernels::ptx())?;
        // SAFETY: the PTX is terminated and has that kernel, which is never launched.
        let load = move || unsafe {
            let (bound, image) = (bind()?, ptx.as_ptr().cast());
            let module = fetch(|it| bound.cuda_module_load(it, image, 0, null_mut(), null_mut()))?;
            let function = fetch(|it| bound.module_function(it, module, c"busy0".as_ptr()))?;
            bound.function_load(function).if_supported()?;
            Ok(Box::new(move || Ok(bind()?.module_unload(module).ok()?)) as Undo)
        };
        chores.push((["module_load", "module_unload"], Arc::new(load)));
    }
    Ok(chores)
}

pub fn run(bare: &Bare, tell: Teller) -> Result<()> {
    let chores = match Scope::of(bare.backend.raw()) {
        Some(scope) => on_cuda(scope)?,
        None => through_the_backend(&bare.backend),
    };
    tell.doing("preparing a second stream");
    let lab = Arc::new(driver::prepare(bare.lab.sibling()?)?);
    let other = Bare { driver: driver::open(&lab)?, lab, backend: bare.backend.clone() };
    other.drain()?;
    bare.drain()?;
    let probe = Probe { busy: bare, other, tell };

    for ([making, releasing], make) in chores {
        tell.doing(format_args!("{making} and {releasing} on an idle device"));
        // The first may fill a cache or load a compiler.
        make()?()?;
        let (start, undo) = (Instant::now(), make()?);
        let (made_in, released_in) = (start.elapsed(), time(undo)?);
        let undo = probe.beside_a_kernel(making, made_in, move || make())?;
        probe.beside_a_kernel(releasing, released_in, undo)?;
    }
    Ok(())
}

struct Probe<'a> {
    busy: &'a Bare,
    /// The stream that this thread launches on meanwhile.
    other: Bare,
    tell: Teller,
}

impl Probe<'_> {
    /// Runs `call`, which takes `idle` on an idle device, on another thread while a kernel runs.
    fn beside_a_kernel<T: Send + 'static>(
        &self,
        name: &str,
        idle: Duration,
        call: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.tell.doing(format_args!("{name} beside a long kernel"));
        let (running, start) = (self.busy.occupy(SPELL)?, Instant::now());
        let caller = spawn(|| {
            let start = Instant::now();
            Ok((call()?, start.elapsed()))
        })?;
        let mut longest = Duration::ZERO;
        while !caller.is_finished() && start.elapsed() < SPELL {
            let launch = || self.other.driver.launch(empty(0), None).map(|it| _ = it.is_done());
            longest = longest.max(time(launch)?);
            std::thread::sleep(SPELL / 30);
        }
        let (made, took) = join(caller)?;
        // Against this very kernel's length, which varies with the device's clock and load.
        running.block();
        let (long, millis) = (start.elapsed() / 2, |time: Duration| time.as_secs_f64() * 1e3);
        let finding = json!({
            "idle_ms": millis(idle),
            "beside_a_kernel_ms": millis(took),
            "longest_other_launch_ms": millis(longest),
            // A call that is slow anyway may outlast the kernel without waiting for it.
            "waits_for_the_device": (idle < long / 2).then_some(took > long),
            "blocks_other_threads": longest > long,
        });
        self.tell.found(name, finding);
        self.busy.drain().and(self.other.drain()).map(|()| made)
    }
}
