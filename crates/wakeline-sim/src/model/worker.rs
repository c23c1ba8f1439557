//! The thread that runs one stream's work.

use std::ffi::c_void;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use parking_lot::MutexGuard;

use super::order::{Clock, Point};
use super::stream::Kind;
use super::{Api, Code, Handle, PROGRESS, Region, World, lock};
use crate::code::twins::Launch;
use crate::rules::{DOING, IN_HOST_FUNCTION};

/// How often a stream looks at a word that it waits for.
const POLL: Duration = Duration::from_millis(1);

pub struct Operation {
    pub before: Clock,
    /// A wait that is ahead of it in its hardware queue. This gives no order that a program may use.
    pub behind: Option<Point>,
    pub work: Work,
}

pub enum Work {
    /// It only takes a slot and a place in the order.
    Nothing,
    Delay(Duration),
    Stamp(Arc<OnceLock<Instant>>),
    Write(Region, u64),
    /// Holds the stream until the word has reached the value.
    Wait(Region, u32),
    /// A copy or a fill.
    Transfer(Box<dyn FnOnce() + Send>),
    Kernel(Launch),
    HostFunction(unsafe extern "C" fn(*mut c_void), usize),
    /// Unlike a host function, it also runs after a fault.
    Callback(unsafe extern "C" fn(Handle, Code, *mut c_void), Handle, usize),
}

impl Work {
    /// Whether its context must wait for it.
    pub(super) fn is_work(&self) -> bool {
        matches!(self, Self::Transfer(_) | Self::Kernel(_))
    }

    pub(super) fn is_host_function(&self) -> bool {
        matches!(self, Self::HostFunction(..) | Self::Callback(..))
    }

    fn is_held(&self) -> bool {
        let Self::Wait(word, value) = self else { return false };
        // SAFETY: the region holds the word, which was checked to be aligned.
        unsafe { AtomicU32::from_ptr(word.start().cast()) }.load(Acquire) < *value
    }

    fn tells_the_host(&self) -> bool {
        matches!(self, Self::Write(..)) || self.is_host_function()
    }

    fn run(self) {
        IN_HOST_FUNCTION.set(true);
        match self {
            Self::Nothing | Self::Wait(..) => (),
            Self::Delay(time) => thread::sleep(time),
            Self::Stamp(time) => _ = time.set(Instant::now()),
            Self::Write(word, value) => {
                // SAFETY: the region holds the word, which was checked to be aligned.
                unsafe { AtomicU64::from_ptr(word.start().cast()) }.store(value, Release);
            }
            Self::Transfer(work) => work(),
            Self::Kernel(launch) => launch.run(),
            // SAFETY: the caller gave the function with this data.
            Self::HostFunction(call, data) => unsafe {
                call(ptr::with_exposed_provenance_mut(data))
            },
            // SAFETY: as above. HIP passes success whatever has happened.
            Self::Callback(call, stream, data) => unsafe {
                call(stream, 0, ptr::with_exposed_provenance_mut(data))
            },
        }
        IN_HOST_FUNCTION.set(false);
    }
}

pub fn start(stream: Handle) {
    let thread = thread::Builder::new().name("sim-stream".into()).spawn(move || {
        DOING.set("queued work");
        let mut world = lock();
        while step(&mut world, stream).is_some() {}
    });
    thread.unwrap_or_else(|error| breach!("cannot start the stream's thread: {error}"));
}

/// Runs one operation or waits. Gives `None` once the stream is gone.
fn step(world: &mut MutexGuard<'static, World>, handle: Handle) -> Option<()> {
    let stream = world.streams.get_mut(&handle)?;
    let Some(next) = stream.queue.front() else {
        if stream.kind == Kind::Destroyed {
            world.streams.remove(&handle);
        } else {
            stream.bell.clone().wait(world);
        }
        return Some(());
    };
    let is_due = next.before.is_done() && next.behind.iter().all(Point::is_done);
    if !stream.halted && !is_due {
        PROGRESS.wait(world);
        return Some(());
    }
    if !stream.halted && next.work.is_held() {
        stream.bell.clone().wait_for(world, POLL);
        return Some(());
    }
    let (context, progress) = (stream.context, stream.last.stream.clone());
    let Operation { before, work, .. } = stream.queue.pop_front()?;
    if stream.halted {
        if matches!(work, Work::Callback(..)) && progress.error.load(SeqCst) != 0 {
            MutexGuard::unlocked(world, || work.run());
        }
        return Some(());
    }
    if matches!(work, Work::Kernel(_)) && fault(world, context) {
        return Some(());
    }
    if work.tells_the_host() {
        before.reveal();
    }
    if let Work::Write(..) = work {
        // Under the lock, so that whoever has seen the word finds the write known.
        work.run();
        progress.finish_known();
    } else {
        MutexGuard::unlocked(world, || work.run());
        if !world.streams.get(&handle)?.halted {
            progress.done.fetch_add(1, SeqCst);
        }
    }
    PROGRESS.notify_all();
    Some(())
}

/// Counts a kernel, and fails its context if a fault was planted for it.
fn fault(world: &mut World, context: Handle) -> bool {
    let Some(planted) = world.settings.fault.take_if(|planted| planted.is_due()) else {
        return false;
    };
    if world.contexts[&context].api == Api::Hip && world.settings.rocm < 7 {
        eprintln!("wakeline-sim: a device fault aborts the process before ROCm 7");
        std::process::abort();
    }
    world.poison(context, planted.outcome, world.settings.silent);
    true
}
