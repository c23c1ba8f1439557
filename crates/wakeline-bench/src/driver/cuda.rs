//! CUDA's and HIP's own calls, on a stream, kernels and a buffer that wakeline lends. The few objects
//! made here are left for the end of the process.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, Ordering::*};

use anyhow::{Context, Result};
use wakeline_hal::cuda::function;
use wakeline_hal::cuda::sys::{self, Address, Scope, fetch};

use super::{Callback, Driver, Release, Ticket, borrow};
use crate::clock::Clock;
use crate::lab::Lab;
use crate::workload::Job;

pub struct Cuda {
    stream: Stream,
    stamps: Address,
    kernels: Vec<sys::Function>,
    /// Has the flag for a blocking wait. Only one launch is waited for at a time.
    event: sys::Event,
    flag: Option<Flag>,
    clock: Clock,
    _lab: Arc<Lab>,
}

/// A word of mapped host memory, to which the stream writes the number of each launch.
struct Flag {
    host: &'static AtomicU64,
    device: Address,
    launched: AtomicU64,
}

#[derive(Clone, Copy)]
struct Stream {
    driver: &'static sys::Driver,
    scope: Scope,
    raw: sys::Stream,
}

struct Launched(Stream, sys::Event);

struct Flagged(&'static AtomicU64, u64);

impl Stream {
    /// The lab's stream and its buffer.
    fn of(lab: &Lab) -> Result<(Self, Address)> {
        let (raw, stamps) = borrow(lab)?;
        let (scope, raw) = Scope::of_stream(raw).context("not a CUDA or HIP stream")?;
        Ok((Self { driver: sys::Driver::get(scope.api())?, scope, raw }, Address(stamps.handle)))
    }

    /// The driver. As in a plain program, each thread makes the context current once.
    fn driver(&self) -> &'static sys::Driver {
        thread_local!(static CURRENT: Cell<bool> = const { Cell::new(false) });
        if !CURRENT.replace(true) {
            // SAFETY: the labs keep the context. A failure shows in the next call.
            _ = unsafe { self.driver.make_current(self.scope) };
        }
        self.driver
    }
}

impl Cuda {
    pub fn new(lab: &Arc<Lab>) -> Result<Self> {
        let (stream, stamps) = Stream::of(lab)?;
        let (driver, api) = (stream.driver(), stream.scope.api());
        let kernels = lab.kernels.iter().map(|it| function(it.compiled())).collect::<Option<_>>();
        // SAFETY: the calls only write their handles. The word is mapped, aligned and never freed.
        unsafe {
            let untimed = api.pick(sys::EVENT_UNTIMED.flag(api), 0);
            let flags = sys::EVENT_BLOCKING.flag(api) | untimed;
            let event = fetch(|event| driver.event_create(event, flags))?;
            let word = fetch(|host| driver.host_alloc(host, 8, sys::HOST_MAPPED.flag(api)))?;
            let device = fetch(|device| driver.host_address(device, word, 0))?;
            word.cast::<u64>().write(0);
            let host = AtomicU64::from_ptr(word.cast());
            let arrives = driver.stream_write(stream.raw, device, 1, 0).ok().is_ok()
                && driver.stream_synchronize(stream.raw).ok().is_ok()
                && host.load(Acquire) == 1;
            Ok(Self {
                stream,
                stamps,
                kernels: kernels.context("not CUDA's or HIP's kernels")?,
                event,
                flag: arrives.then(|| Flag { host, device, launched: AtomicU64::new(1) }),
                clock: lab.clock,
                _lab: lab.clone(),
            })
        }
    }

    fn enqueue(&self, job: Job) -> Result<()> {
        let (mut ticks, mut slot, mut stamps) = (self.clock.ticks(job), job.slot, self.stamps);
        let mut args: [*mut c_void; 3] =
            [(&raw mut ticks).cast(), (&raw mut slot).cast(), (&raw mut stamps).cast()];
        let (driver, kernel) = (self.stream.driver(), self.kernels[job.kernel]);
        let (stream, args, blocks) = (self.stream.raw, args.as_mut_ptr(), job.threads as u32);
        // SAFETY: the sizes and types are the kernel's, and the slot is within the buffer.
        Ok(unsafe {
            driver.launch(kernel, blocks, 1, 1, 1, 1, 1, 0, stream, args, ptr::null_mut())
        }
        .ok()?)
    }
}

impl Driver for Cuda {
    fn launch(&self, job: Job, callback: Option<Callback>) -> Result<Box<dyn Ticket>> {
        self.enqueue(job)?;
        if let Some(callback) = callback {
            // SAFETY: the stream is valid, and a callback only sends a oneshot.
            unsafe { self.stream.driver().call_on_host(self.stream.raw, callback) }?;
        }
        Ok(Box::new(Launched(self.stream, self.event)))
    }

    fn launch_to_block(&self, job: Job) -> Result<Box<dyn Ticket>> {
        let ticket = self.launch(job, None)?;
        // SAFETY: both handles are of the current context.
        unsafe { self.stream.driver().event_record(self.event, self.stream.raw) }.ok()?;
        Ok(ticket)
    }

    fn has_flag(&self) -> bool {
        self.flag.is_some()
    }

    fn launch_with_flag(&self, job: Job) -> Result<Box<dyn Ticket>> {
        let flag = self.flag.as_ref().context("the driver has no stream writes")?;
        let number = flag.launched.fetch_add(1, Relaxed) + 1;
        self.enqueue(job)?;
        let driver = self.stream.driver();
        // SAFETY: the word is mapped, and the stream is valid.
        unsafe {
            driver.stream_write(self.stream.raw, flag.device, number, 0).ok()?;
            if sys::batches_launches() {
                driver.is_done(driver.stream_query(self.stream.raw))?;
            }
        }
        Ok(Box::new(Flagged(flag.host, number)))
    }

    fn launch_bare(&self, job: Job) -> Option<Result<()>> {
        Some(self.enqueue(job))
    }

    fn holds_a_crowd(&self) -> bool {
        false
    }
}

// A failure in any of these shows when the slice's stamps are read.
impl Ticket for Launched {
    fn is_done(&self) -> bool {
        let driver = self.0.driver();
        // SAFETY: the stream is valid.
        driver.is_done(unsafe { driver.stream_query(self.0.raw) }).unwrap_or(true)
    }

    /// With the context's default flags, this spins in the driver.
    fn spin(&self) {
        // SAFETY: the stream is valid.
        _ = unsafe { self.0.driver().stream_synchronize(self.0.raw) };
    }

    fn block(&self) {
        // SAFETY: the event is valid.
        _ = unsafe { self.0.driver().event_synchronize(self.1) };
    }
}

impl Ticket for Flagged {
    fn is_done(&self) -> bool {
        self.0.load(Acquire) >= self.1
    }

    fn block(&self) {
        self.spin();
    }
}

/// The stream waits for a word, as only about 100 calls fit behind a host function.
pub fn hold(lab: &Lab) -> Result<Release> {
    let (stream, _) = Stream::of(lab)?;
    let (driver, api) = (stream.driver(), stream.scope.api());
    // SAFETY: the stream is valid. The word is mapped, aligned and never freed.
    unsafe {
        let host = fetch(|host| driver.host_alloc(host, 4, sys::HOST_MAPPED.flag(api)))?;
        let device = fetch(|device| driver.host_address(device, host, 0))?;
        host.cast::<u32>().write(0);
        let word: &'static AtomicU32 = AtomicU32::from_ptr(host.cast());
        driver.wait_for_word(stream.raw, device, 1)?;
        Ok(Box::new(|| word.store(1, Ordering::Release)))
    }
}
