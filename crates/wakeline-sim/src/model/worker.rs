//! The thread that runs one stream's work.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use parking_lot::MutexGuard;

use super::order::Clock;
use super::stream::Kind;
use super::{Api, Code, Handle, PROGRESS, Region, World, lock};
use crate::code::twins::Launch;
use crate::rules::{DOING, IN_HOST_FUNCTION};

pub struct Operation {
    pub before: Clock,
    pub work: Work,
}

pub enum Work {
    /// It only takes a slot and a place in the order.
    Nothing,
    Delay(Duration),
    Stamp(Arc<OnceLock<Instant>>),
    Write(Region, u64),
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

    fn tells_the_host(&self) -> bool {
        matches!(self, Self::Write(..) | Self::HostFunction(..) | Self::Callback(..))
    }

    fn run(self) {
        IN_HOST_FUNCTION.set(true);
        match self {
            Self::Nothing => (),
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
    if !stream.halted && !next.before.is_done() {
        PROGRESS.wait(world);
        return Some(());
    }
    let (context, progress) = (stream.context, stream.last.stream.clone());
    let Operation { before, work } = stream.queue.pop_front()?;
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
