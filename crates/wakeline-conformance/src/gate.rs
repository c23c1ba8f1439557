//! Ways to hold work until a case lets it go.

use std::sync::{Arc, Condvar, Mutex};

use cl3::command_queue::enqueue_barrier_with_wait_list;
use wakeline::{Device, DeviceKind, Raw, RawDevice, RawStream, Result, Stream, Timeline};

use crate::context::{Outcome, skip};
use crate::support::eventually;

/// Holds a stream's later work in its backlog, until the timeline is signalled with 1.
pub fn gate(stream: &Stream) -> Result<Timeline> {
    let timeline = Timeline::new();
    stream.wait_for(&timeline.at(1)).map(|()| timeline)
}

/// Holds threads while it is shut. It starts open.
#[derive(Default)]
pub struct Door {
    /// Whether it is shut, and how many wait at it.
    state: Mutex<(bool, usize)>,
    opened: Condvar,
}

impl Door {
    pub fn closed() -> Arc<Self> {
        Arc::new(Self { state: Mutex::new((true, 0)), ..Self::default() })
    }

    pub fn shut(&self) {
        self.state.lock().unwrap().0 = true;
    }

    pub fn open(&self) {
        self.state.lock().unwrap().0 = false;
        self.opened.notify_all();
    }

    pub fn pass(&self) {
        let mut state = self.state.lock().unwrap();
        state.1 += 1;
        self.opened.wait_while(state, |(shut, _)| *shut).unwrap().1 -= 1;
    }

    /// Returns once this many threads wait at it.
    #[track_caller]
    pub fn await_waiters(&self, count: usize) {
        eventually("threads reach the door", || self.state.lock().unwrap().1 >= count);
    }
}

/// Holds a stream's later work inside the driver, as a long kernel would, but uses no core.
pub enum Latch {
    /// A door that one of the device's threads waits at.
    Door(Arc<Door>),
    /// Only from [`Latch::hold_many`].
    Word(Box<crate::cuda::Word>),
    /// Only in random programs.
    Turn(crate::cuda::Turn),
    /// The address of a user event.
    OpenCl(usize),
    #[cfg(target_os = "macos")]
    Metal(crate::metal::Gate),
    Vulkan(Arc<crate::vulkan::Semaphore>),
    /// Only from [`Latch::hold_alone`].
    Backlog(Timeline),
}

/// A closure for `enqueue` that makes its stream wait for a latch. It uses no buffer.
pub type Hold = Box<dyn FnOnce(&Raw) -> Result<()> + Send>;

impl Latch {
    pub fn hold(stream: &Stream) -> Outcome<Self> {
        let (latch, hold) = Self::new(stream.device())?;
        // SAFETY: the closure only queues a wait on the given stream.
        unsafe { stream.enqueue((), hold) }?;
        Ok(latch)
    }

    /// A latch that holds nothing until its closure is called.
    pub fn new(device: &Device) -> Outcome<(Self, Hold)> {
        match device.raw() {
            RawDevice::Cpu => {
                let door = Door::closed();
                let held = door.clone();
                let wait = move |_: &Raw| {
                    held.pass();
                    Ok(())
                };
                Ok((Self::Door(door), Box::new(wait)))
            }
            RawDevice::Cuda { .. } | RawDevice::Hip { .. } => {
                let door = Door::closed();
                let held = door.clone();
                // SAFETY: the stream is valid in the closure, and the function calls no driver.
                let wait = move |raw: &Raw| unsafe {
                    let (driver, stream) = crate::cuda::bind(raw.stream)?;
                    driver.call_on_host(stream, Box::new(move || held.pass()))
                };
                Ok((Self::Door(door), Box::new(wait)))
            }
            RawDevice::OpenCl { context, .. } => {
                let event = cl3::event::create_user_event(context).expect("a user event");
                let event = event.expose_provenance();
                let wait = move |raw: &Raw| {
                    let RawStream::OpenCl { queue, .. } = raw.stream else { unreachable!() };
                    let list = [std::ptr::with_exposed_provenance_mut(event)];
                    // SAFETY: the user event is never released. Nor is the barrier's, as PoCL frees a
                    // failed event that nobody holds while it still uses it.
                    let barrier =
                        unsafe { enqueue_barrier_with_wait_list(queue, 1, list.as_ptr()) };
                    barrier.expect("a barrier");
                    Ok(())
                };
                Ok((Self::OpenCl(event), Box::new(wait)))
            }
            #[cfg(target_os = "macos")]
            RawDevice::Metal { .. } => {
                let gate = crate::metal::Gate::new(device);
                Ok((Self::Metal(gate.clone()), gate.closure()))
            }
            RawDevice::Vulkan { .. } => {
                let semaphore = crate::vulkan::Semaphore::new(device)?;
                Ok((Self::Vulkan(semaphore.clone()), semaphore.closure()))
            }
            _ => skip("the suite cannot yet hold work inside this back end's driver"),
        }
    }

    /// For a case whose other streams, or whose exit, must go on. Where streams may share a queue
    /// of the hardware, a latch would hold them all as a long kernel does, so there the work is
    /// held in the backlog.
    pub fn hold_alone(stream: &Stream) -> Outcome<Self> {
        let info = stream.device().info();
        let shared = match info.backend {
            "opencl" => info.kind != DeviceKind::Cpu,
            other => matches!(other, "cuda" | "hip" | "vulkan"),
        };
        if shared { Ok(Self::Backlog(gate(stream)?)) } else { Self::hold(stream) }
    }

    /// For a case that queues more than about 100 driver calls behind the latch. CUDA blocks the
    /// caller at that many behind a host function, so there the device waits for a word instead.
    pub fn hold_many(stream: &Stream) -> Outcome<Self> {
        match stream.device().raw() {
            RawDevice::Cuda { .. } | RawDevice::Hip { .. } => {
                Ok(Self::Word(Box::new(crate::cuda::Word::hold(stream)?)))
            }
            _ => Self::hold(stream),
        }
    }

    /// As [`open`](Self::open), but with no wait that needs the runtime's threads. A latch that is
    /// given back is to be opened later, which frees its memory.
    pub fn open_at_once(mut self) -> Option<Self> {
        if let Self::Word(word) = &mut self {
            word.set();
            return Some(self);
        }
        self.open();
        None
    }

    pub fn open(self) {
        match self {
            Self::Word(word) => word.open(),
            Self::Turn(turn) => turn.open(),
            Self::Door(door) => door.open(),
            #[cfg(target_os = "macos")]
            Self::Metal(gate) => gate.open(),
            Self::Vulkan(semaphore) => semaphore.signal(1),
            Self::Backlog(timeline) => timeline.signal(1),
            Self::OpenCl(event) => {
                let event = std::ptr::with_exposed_provenance_mut(event);
                cl3::event::set_user_event_status(event, cl3::event::CL_COMPLETE)
                    .expect("a signal");
            }
        }
    }
}
