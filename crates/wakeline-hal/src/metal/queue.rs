//! Gathers commands into command buffers, and decides when to commit them.
//!
//! A command buffer costs far more than a command. So while the GPU has [`AHEAD`] of ours to work
//! on, a flush leaves the open one open. It is committed at the next record, when it is full, or
//! when the GPU is about to run dry, whichever comes first.

use std::sync::Arc;
use std::time::Duration;

use wakeline_core::{Bell, Line, Port, Progress};

use super::command::Encoder;
use super::error::{Failure, nil, refused};
use super::ledger::Ledger;
use super::{Context, MAX_BYTES, memory, native};
use crate::support::sync::Mutex;
use crate::{
    Command, Error, ErrorKind, Fence, Keep, List, Origin, Queue, RawStream, Result, Stopwatches,
    Taken, foreign_stream,
};

/// The most commands in a command buffer. Metal's watchdog times the buffer as a whole.
pub const BATCH: usize = 32;
/// The most unfinished command buffers of a queue that we made.
pub const MOST_BATCHES: usize = 512;
/// That queue's own limit, at which Metal blocks. The rest is for foreign work, and for buffers
/// whose handlers have not returned.
const CAPACITY: usize = 2 * MOST_BATCHES;
/// One command buffer to run, and one to follow it at once.
const AHEAD: usize = 2;

pub(super) struct MetalQueue(Arc<Shared>);

struct Shared {
    /// Taken by the thread that submits, and by the committer. Never by a handler.
    recorder: Mutex<Recorder>,
    ledger: Arc<Ledger>,
    most_batches: usize,
    /// How many command buffers have to be ahead of the open one for it to stay open.
    ahead: usize,
    /// The answer to every request for a fence.
    no_fence: Error,
    owner: Option<Keep>,
    context: Arc<Context>,
}

struct Recorder {
    queue: native::Queue,
    /// The number of the open batch, and how many commands it has.
    open: Option<(u64, usize)>,
    scratch: native::Buffer,
}

impl MetalQueue {
    pub fn new(context: Arc<Context>, origin: &Origin) -> Result<Self> {
        let (queue, most_batches, ahead, owner) = match origin {
            Origin::New(_) => (context.device.queue(CAPACITY), MOST_BATCHES, AHEAD, None),
            Origin::Adopted(raw, owner) => {
                let (queue, most_batches) = adopt(&context, *raw)?;
                // Nothing stays open, as the other library's later work would overtake it.
                (queue, most_batches, usize::MAX, Some(owner.clone()))
            }
        };
        let queue = queue.map_err(|call| refused(ErrorKind::Driver, call))?;
        let scratch = memory::create(&context, MAX_BYTES, false)?;
        let why = "Metal fails a command buffer that waits long for an event";
        Ok(Self(Arc::new(Shared {
            recorder: Mutex::new(Recorder { queue, open: None, scratch }),
            ledger: Arc::default(),
            most_batches,
            ahead,
            no_fence: Error::new(ErrorKind::Unsupported, why),
            owner,
            context,
        })))
    }
}

/// Another library's queue, and how many of its command buffers we may hold.
fn adopt(context: &Context, raw: RawStream) -> Result<(native::Made<native::Queue>, usize)> {
    let RawStream::Metal { queue, limit, .. } = raw else {
        return Err(foreign_stream(raw, context.raw()));
    };
    // SAFETY: an adopted queue is valid.
    let device = unsafe { native::Device::of_queue(queue) }.ok_or_else(|| nil("queue"))?;
    if device.raw() != context.device.raw() {
        return Err(foreign_stream(raw, context.raw()));
    }
    if limit == 0 {
        return Err(Error::invalid("cannot adopt a Metal queue with a limit of 0 command buffers"));
    }
    // SAFETY: as above, and it is this device's.
    Ok((unsafe { context.device.adopt_queue(queue) }, limit))
}

impl Shared {
    fn commit(self: &Arc<Self>, recorder: &mut Recorder) {
        let Some((number, _)) = recorder.open.take() else { return };
        // The handler keeps no object of Metal's, so that none is released on Metal's thread.
        let (ledger, queue) = (self.ledger.clone(), Arc::downgrade(self));
        let committer = self.context.committer.clone();
        recorder.queue.commit(move |ended: Result<f64, Failure>| {
            let ended = ended
                .map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default())
                .map_err(|failure| failure.of_commands());
            let flush = move || queue.upgrade().iter().for_each(Shared::flush);
            ledger.end(number, ended, || committer.spawn(flush));
        });
    }

    fn flush(self: &Arc<Self>) {
        let recorder = &mut *self.recorder.lock();
        if recorder.open.is_some() && !self.ledger.defer(self.ahead) {
            self.commit(recorder);
        }
    }
}

/// The clock in which Metal gives a command buffer's times: that of `mach_absolute_time`.
#[cfg(target_os = "macos")]
fn uptime() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid to write, and every supported macOS has this clock.
    unsafe { libc::clock_gettime(libc::CLOCK_UPTIME_RAW, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

impl Drop for MetalQueue {
    fn drop(&mut self) {
        // Metal aborts on the release of an encoder that has not been ended.
        self.0.commit(&mut self.0.recorder.lock());
    }
}

impl Port for MetalQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.0.ledger.query()
    }

    fn word(&self) -> Option<&Line> {
        self.0.ledger.word()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.0.ledger.notify(value, bell)
    }
}

impl MetalQueue {
    /// Queues a command that is no record. `Err` has queued nothing.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    unsafe fn queue(&self, value: u64, command: &mut Command) -> Result<()> {
        let Shared { ledger, context, most_batches, .. } = &*self.0;
        let recorder = &mut *self.0.recorder.lock();
        let foreign = matches!(command, Command::Foreign { .. });
        if foreign {
            // The closure may commit command buffers of its own, which have to follow ours.
            self.0.commit(recorder);
        }
        let (number, commands) = match recorder.open {
            Some(open) => open,
            None => {
                recorder.queue.begin().map_err(|call| refused(ErrorKind::Driver, call))?;
                (ledger.open(value), 0)
            }
        };
        recorder.open = Some((number, commands + 1));
        let Recorder { queue, scratch, .. } = recorder;
        let mut encoder = Encoder { context, queue, scratch, limit: *most_batches };
        // SAFETY: by this function's terms.
        if let Err(error) = unsafe { encoder.encode(command) } {
            ledger.fail(value, error);
        }
        let stamp = if let Command::Stamp(stamp) = command { Some(&*stamp) } else { None };
        #[cfg(target_os = "macos")]
        stamp.inspect(|stamp| stamp.relate(crate::support::now(), uptime()));
        ledger.extend(value, stamp);
        // Metal tells the time only at the end of a command buffer.
        if foreign || stamp.is_some() || commands + 1 == BATCH {
            self.0.commit(recorder);
        }
        Ok(())
    }

    fn record(&self, value: u64) {
        let recorder = &mut *self.0.recorder.lock();
        self.0.ledger.extend(value, None);
        self.0.commit(recorder);
    }
}

impl Queue for MetalQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        let queue = |value, command: &mut Command| {
            if let Command::Record = command {
                self.record(value);
                return Ok(());
            }
            // SAFETY: by this function's terms.
            unsafe { self.queue(value, command) }
        };
        // Stamps take command buffers, which an adopted queue may not have to spare.
        let Shared { ledger, most_batches, owner, .. } = &*self.0;
        let fits = |_: &_| owner.is_none() || ledger.unfinished() + 3 <= *most_batches;
        let timed = list.stopwatches;
        list.each(
            || self.is_full(),
            |value, command| Stopwatches::between_stamps(timed.filter(fits), value, command, queue),
        )
    }

    fn flush(&self) -> Result<()> {
        self.0.flush();
        Ok(())
    }

    fn fence(&self, _: u64) -> Result<Fence> {
        // Metal's events cannot order streams: a wait may be of any length, which Metal would fail, or for
        // work that fails and so signals nothing.
        Err(self.0.no_fence.clone())
    }

    fn wait(&self, _: Fence) -> Result<()> {
        Err(self.0.no_fence.clone())
    }

    fn is_full(&self) -> bool {
        self.0.ledger.unfinished() >= self.0.most_batches
    }
}
