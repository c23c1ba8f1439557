//! A stream: batches of commands, each of which signals the stream's semaphore with its number.
//!
//! Commands gather in the open batch. A record submits it. So does a flush, unless the device has
//! enough of this stream's work to go on with: then the batch stays open for more, and the waiting
//! thread submits it when the device is about to run out. An idle device thus starts at once, a
//! busy one gets long batches, and no timer is needed.
//!
//! A batch for which the [driver's queue](super::driver_queue) has no room is *parked*: it is ended and
//! numbered, and the waiting thread submits it later. The stream is full meanwhile.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use ash::vk;
use smallvec::SmallVec;
use wakeline_core::{Bell, Port, Progress};

use super::Context;
use super::batch::{Batch, BatchEnd};
use super::command::{FULL_LOAD, load};
use super::driver_queue::{Claim, DriverQueue, Reservation};
use super::flight::Batches;
use super::gpu::pointer;
use super::handle::{Call, in_driver};
use super::kept::{KeptList, Section};
use super::kernel::VkKernel;
use super::memory::export;
use super::timeline::{Signal, VkTimeline};
use super::waiter::{Asked, Then};
use crate::common::exit::Busy;
use crate::support::sync::{Mutex, MutexGuard};
use crate::{
    Argument, Command, Error, ErrorKind, Fence, Foreign, Keep, List, Queue, Raw, RawStream, Result,
    Stopwatches, Taken, VulkanHandles,
};

/// A flush leaves the batch open while this many are unfinished. With two, the device still has
/// work while the waiting thread wakes.
const AHEAD: u64 = 2;

pub(super) struct Batcher {
    /// Locked before `flight`, and never while another library's code runs.
    open: Mutex<Open>,
    flight: Mutex<Batches>,
    timeline: Arc<VkTimeline>,
    driver_queue: Arc<DriverQueue>,
    /// Set if the queue is another library's.
    owner: Option<Keep>,
    context: Arc<Context>,
}

#[derive(Default)]
struct Open {
    batch: Option<Box<Batch>>,
    /// How many batches have been ended.
    ended: u64,
    /// The last value that was submitted or recorded.
    value: u64,
    /// The waiting thread is going to flush.
    deferred: bool,
    /// The waiting thread is going to submit the parked batches.
    ticket: Option<Reservation>,
    /// The driver refused a batch, so later commands must not run.
    broken: bool,
}

/// The handles of a batch, so that no query waits for its submission.
struct Submission {
    commands: vk::CommandBuffer,
    number: u64,
    waits: SmallVec<[vk::Semaphore; 4]>,
    values: SmallVec<[u64; 4]>,
}

impl Submission {
    fn of(batch: &Batch) -> Self {
        let (waits, values) = batch.waits.iter().map(|(on, number)| (on.raw(), *number)).unzip();
        Self { commands: batch.recorder.commands, number: batch.number, waits, values }
    }
}

impl Batcher {
    pub fn new(
        context: Arc<Context>,
        driver_queue: Arc<DriverQueue>,
        owner: Option<Keep>,
    ) -> Result<Arc<Self>> {
        let (timeline, (open, flight)) = (VkTimeline::new(&context.gpu)?, Default::default());
        Ok(Arc::new(Self { open, flight, timeline, driver_queue, owner, context }))
    }

    #[inline]
    fn batch<'a>(&self, open: &'a mut Open) -> Result<&'a mut Batch> {
        if open.batch.is_none() {
            let own = self.flight.lock().take_spent();
            let spare = own.or_else(|| self.context.spare.lock().pop());
            let mut batch = spare.map_or_else(|| Batch::new(&self.context.gpu), Ok)?;
            batch.release();
            batch.begin()?;
            if self.owner.is_some() {
                batch.recorder.order_all();
            }
            open.batch = Some(batch);
        }
        Ok(open.batch.as_mut().expect("it has just been set"))
    }

    /// Has `record` add the work up to `value`, which has this `load`, to the open batch. `has_run`
    /// says whether its kernels have run before, and is then set. `Err` has queued nothing.
    #[inline]
    fn add(
        self: &Arc<Self>,
        open: &mut Open,
        (value, load): (u64, u64),
        has_run: Option<&AtomicBool>,
        record: impl FnOnce(&mut Batch) -> Result<()>,
    ) -> Result<()> {
        let (number, is_software) = (open.ended + 1, self.context.gpu.is_software());
        let first_launch = has_run.filter(|has_run| is_software && !has_run.load(Relaxed));
        let busy = first_launch.map(|_| Busy::enter()).transpose()?;
        let batch = self.batch(open)?;
        record(batch)?;
        if let Some((has_run, busy)) = first_launch.zip(busy) {
            has_run.store(true, Relaxed);
            let finish = || Arc::new(BatchEnd(self.timeline.clone(), number));
            busy.until_started(batch.first_launch.get_or_insert_with(finish));
        }
        batch.load += load;
        let is_full = batch.load >= FULL_LOAD && !is_software;
        open.value = value;
        if is_full {
            self.send(open);
        }
        Ok(())
    }

    /// Ends the open batch, and submits or parks it.
    fn send(self: &Arc<Self>, open: &mut Open) {
        let Some(mut batch) = open.batch.take() else { return };
        if let Err(error) = in_driver().and_then(|_busy| batch.end()) {
            return self.refuse(open, error);
        }
        open.ended += 1;
        (batch.number, batch.value) = (open.ended, open.value);
        self.flight.lock().batches.push_back(batch);
        match (&self.owner, &open.ticket) {
            // Another library expects its next submission to come after our last call.
            (Some(_), _) => self.submit_parked(open, Claim::Forced),
            (None, None) => self.submit_parked(open, Claim::New),
            (None, Some(_)) => {}
        }
    }

    /// Submits as many as the driver's queue has room for, and leaves the rest to the waiting thread.
    fn submit_parked(self: &Arc<Self>, open: &mut Open, mut claim: Claim) {
        while !open.broken {
            let Some(next) = self.flight.lock().first_parked().map(Submission::of) else { return };
            match self.driver_queue.admit(claim, || self.hand_over(&next)) {
                Ok(None) => {
                    let mut flight = self.flight.lock();
                    flight.submitted = next.number;
                    if next.number == open.ended {
                        flight.lacks_room = false;
                        return;
                    }
                }
                Ok(Some((timeline, number))) => {
                    let unpark = Then::Unpark(Arc::downgrade(self));
                    if self.context.waiter.ask(&timeline, number, unpark) == Asked::Noted {
                        self.flight.lock().lacks_room = true;
                        open.ticket = Some(self.driver_queue.ticket());
                        return;
                    }
                    // If the semaphore cannot be read, there is nothing to wait for.
                    claim = if timeline.has_seen(number) { Claim::Waited } else { Claim::Forced };
                }
                Err(error) => self.refuse(open, error),
            }
        }
    }

    /// Whether one more batch would be too many for the stream, or might block in the driver.
    #[inline]
    fn cannot_park(&self, flight: &Batches) -> bool {
        flight.unfinished() >= self.context.most_batches()
            || (self.owner.is_some() && self.driver_queue.is_full())
    }

    /// The driver's queue may have room now.
    pub fn unpark(self: &Arc<Self>) {
        let mut open = self.open.lock();
        let _ticket = open.ticket.take();
        self.submit_parked(&mut open, Claim::Waited);
    }

    /// Fails all the work that the driver does not have. The error becomes the queue's fault, as the calls
    /// that queued the work have already returned.
    fn refuse(&self, open: &mut Open, error: Error) {
        let mut flight = self.flight.lock();
        let (submitted, mut parked) = (flight.submitted, Default::default());
        if error.kind() == ErrorKind::DeviceLost {
            // The driver may have taken the batch, and nothing more is known to retire.
            let from = flight.reached + 1;
            flight.fault.note(from, self.context.gpu.note(Err::<(), _>(error)).unwrap_err());
        } else {
            parked = flight.take_parked();
            let from = flight.last() + 1;
            flight.fault.note(from, error);
            flight.extend_to(open.value);
        }
        flight.lacks_room = false;
        drop(flight);
        drop((parked, open.batch.take()));
        open.broken = true;
        self.context.waiter.cut_short(&self.timeline, submitted);
    }

    /// Submits `batch` to the driver. The caller holds the queue's lock.
    fn hand_over(&self, batch: &Submission) -> Result<Signal> {
        let _busy = in_driver()?;
        let Submission { commands, number, waits, values } = batch;
        let stages =
            SmallVec::<[_; 4]>::from_elem(vk::PipelineStageFlags::ALL_COMMANDS, waits.len());
        let (commands, signal, numbers) = ([*commands], [self.timeline.raw()], [*number]);
        let mut timelines = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(values)
            .signal_semaphore_values(&numbers);
        let info = vk::SubmitInfo::default()
            .wait_semaphores(waits)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&commands)
            .signal_semaphores(&signal)
            .push_next(&mut timelines);
        let (queue, context) = (self.driver_queue.queue, &self.context);
        self.timeline.promise(*number);
        // SAFETY: the queue is locked. The signal is above all earlier ones, and each wait is for a
        // batch that has been submitted, so it cannot hold up the queue for good.
        unsafe { context.gpu.device.queue_submit(queue, &[info], vk::Fence::null()) }
            .call("vkQueueSubmit")?;
        context.waiter.submitted(queue, &self.timeline, *number);
        Ok((self.timeline.clone(), *number))
    }

    /// Submits the open batch now, or has the waiting thread do so in good time.
    fn send_soon(self: &Arc<Self>, open: &mut Open) {
        if open.batch.is_none() || open.deferred {
            return;
        }
        let (waiter, gate) = (&self.context.waiter, (open.ended + 1).saturating_sub(AHEAD));
        open.deferred = self.owner.is_none()
            && !self.timeline.has_seen(gate)
            && waiter.ask(&self.timeline, gate, Then::Resume(Arc::downgrade(self))) == Asked::Noted;
        if !open.deferred {
            self.send(open);
        }
    }

    /// The flush that was left to the waiting thread.
    pub fn resume(self: &Arc<Self>) {
        let mut open = self.open.lock();
        open.deferred = false;
        self.send_soon(&mut open);
    }

    /// Gives `closure` a command buffer. What came before is submitted first, so that the closure
    /// may also submit to the queue itself.
    fn lend(
        self: &Arc<Self>,
        mut open: MutexGuard<'_, Open>,
        value: u64,
        args: &[Argument],
        closure: Foreign,
        timed: Option<&Stopwatches>,
    ) -> Result<()> {
        if size_of::<usize>() < size_of::<vk::Buffer>() {
            return Err(Error::new(ErrorKind::Unsupported, "a VkBuffer needs a 64-bit pointer"));
        }
        self.send(&mut open);
        self.submit_parked(&mut open, Claim::Forced);
        if open.broken {
            return Ok(());
        }
        self.batch(&mut open)?.recorder.order_all();
        let mut batch = open.batch.take().expect("it has just been opened");
        drop(open);
        let handles =
            VulkanHandles { queue: pointer(self.driver_queue.queue), ..self.context.gpu.handles };
        let stream =
            RawStream::Vulkan { handles, command_buffer: pointer(batch.recorder.commands) };
        let mut result = batch.timed(value, timed, |_| closure(&Raw::new(stream, args, export)));
        batch.recorder.pipeline = vk::Pipeline::null();
        match &result {
            Ok(()) => batch.recorder.order_all(),
            // What it has recorded may be half done. The signal still has to follow what it submitted.
            Err(_) => result = batch.begin().and(result),
        }
        let mut open = self.open.lock();
        (open.batch, open.value) = (Some(batch), value);
        result.unwrap_or_else(|error| self.flight.lock().fault.note(value, error));
        Ok(())
    }
}

/// The stream, as the runtime holds it.
pub(super) struct VkQueue(pub Arc<Batcher>);

impl Port for VkQueue {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        let read = self.0.timeline.read();
        let mut flight = self.0.flight.lock();
        if !flight.fault.is_fatal()
            && let Err(error) = read.and_then(|at| self.0.context.gpu.note(flight.advance(at)))
        {
            let from = flight.reached + 1;
            flight.fault.note(from, error.then_as(ErrorKind::DeviceLost, "the device was lost"));
        }
        flight.fault.progress(flight.reached)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let Batcher { flight, timeline, driver_queue, context, .. } = &*self.0;
        if !context.waiter.watches(Some(driver_queue.queue)) {
            return false;
        }
        let number = flight.lock().number_of(value);
        let ask = |number| context.waiter.ask(timeline, number, Then::Ring(bell.clone(), value));
        if number.map(ask) != Some(Asked::Noted) {
            bell.ring(value);
        }
        true
    }
}

impl VkQueue {
    /// Queues a command that is no record. `Err` has queued nothing.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    unsafe fn queue(
        &self,
        value: u64,
        command: &mut Command,
        timed: Option<&Stopwatches>,
    ) -> Result<()> {
        let (_busy, stream, mut open) = (in_driver()?, &self.0, self.0.open.lock());
        if open.batch.as_ref().is_some_and(|batch| !batch.has_room_for_stamps()) {
            stream.send(&mut open);
        }
        if open.broken {
            return Ok(());
        }
        if let Command::Foreign { args, closure, .. } = command
            && let Some(closure) = closure.take()
        {
            return stream.lend(open, value, args, closure, timed);
        }
        let (command, constants) = (&*command, &stream.context.constants);
        let has_run = match command {
            Command::Launch(launch) => Some(&launch.native::<VkKernel>().ran),
            _ => None,
        };
        stream.add(&mut open, (value, load(command)), has_run, |batch| match command {
            Command::Stamp(stamp) => batch.note_time(stamp),
            // SAFETY: by this function's terms.
            _ => batch
                .timed(value, timed, |batch| unsafe { batch.recorder.encode(command, constants) }),
        })
    }

    /// Queues the `commands` of `section`, the last of which has `value`, by running a recording of
    /// them. False if there is none to run, and then nothing has been queued, as with `Err`.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`], for a list that was kept with this section.
    unsafe fn rerun(
        &self,
        value: u64,
        section: &Section,
        commands: &mut [Command],
    ) -> Result<bool> {
        let (_busy, stream, mut open) = (in_driver()?, &self.0, self.0.open.lock());
        let (context, mut loads) = (&*stream.context, [0; 2]);
        if !context.gpu.is_software() {
            // As with single commands, only the last command of a batch may take it to the full load.
            loads = commands.iter().fold(loads, |[_, all], next| [all, all + load(next)]);
            if loads[0] >= FULL_LOAD {
                return Ok(false);
            }
            if open.batch.as_ref().is_some_and(|batch| batch.load + loads[0] >= FULL_LOAD) {
                stream.send(&mut open);
            }
        }
        if open.broken {
            return Ok(true);
        }
        let Some(mut recordings) = section.prepare(context, &stream.timeline, commands) else {
            return Ok(false);
        };
        let number = open.ended + 1;
        stream.add(&mut open, (value, loads[1]), Some(&section.ran), |batch| {
            // SAFETY: by this function's terms, and the batch has begun and is going to get `number`.
            unsafe { recordings.run(&mut batch.recorder, number) };
            Ok(())
        })?;
        Ok(true)
    }

    /// Queues a kept list, a section at a time.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    unsafe fn replay(&self, first: u64, commands: &mut [Command], kept: &KeptList) -> Taken {
        // The replay goes on while batches can be parked, even if the driver's queue is full. If it
        // stopped, the runtime would offer the rest as single commands.
        let must_stop = || self.0.cannot_park(&self.0.flight.lock());
        for section in &kept.sections {
            let (start, end) = (section.commands.start, section.commands.end);
            if start > 0 && must_stop() {
                return Taken { count: start, refusal: None };
            }
            let commands = &mut commands[start..end];
            // SAFETY: by this function's terms.
            let taken = match unsafe { self.rerun(first + end as u64 - 1, section, commands) } {
                Ok(true) => continue,
                Ok(false) => List::new(first + start as u64, commands)
                    // SAFETY: by this function's terms.
                    .each(must_stop, |value, it| unsafe { self.queue(value, it, None) }),
                Err(error) => Taken { count: 0, refusal: Some(error) },
            };
            if start + taken.count < end {
                return Taken { count: start + taken.count, ..taken };
            }
        }
        Taken { count: commands.len(), refusal: None }
    }

    fn record(&self, value: u64) {
        let mut open = self.0.open.lock();
        open.value = value;
        match open.batch {
            Some(_) => self.0.send(&mut open),
            None => self.0.flight.lock().extend_to(value),
        }
    }
}

impl Queue for VkQueue {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        if let Some(kept) = list.kept {
            // SAFETY: by this function's terms.
            return unsafe { self.replay(list.first, list.commands, kept.native()) };
        }
        let stopwatches = list.stopwatches;
        let queue = |value, command: &mut Command| {
            if let Command::Record = command {
                self.record(value);
                return Ok(());
            }
            // SAFETY: by this function's terms.
            unsafe { self.queue(value, command, stopwatches) }
        };
        list.each(|| self.is_full(), queue)
    }

    fn flush(&self) -> Result<()> {
        self.0.send_soon(&mut self.0.open.lock());
        Ok(())
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        let flight = self.0.flight.lock();
        let number = flight.number_of(value);
        if number.is_some_and(|number| number > flight.submitted) {
            return Err(Error::new(
                ErrorKind::Unsupported,
                "the driver does not have the work yet",
            ));
        }
        Ok(Box::new(
            number.map(|number| (self.0.driver_queue.queue, (self.0.timeline.clone(), number))),
        ))
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        let fence = fence.downcast::<Option<(vk::Queue, Signal)>>();
        let Some((queue, (timeline, number))) = *fence.expect("a fence is of the same device")
        else {
            return Ok(());
        };
        // The runtime records before a wait, so no earlier command is in this batch.
        let (_busy, mut open) = (in_driver()?, self.0.open.lock());
        if open.broken {
            return Ok(());
        }
        let waits = &mut self.0.batch(&mut open)?.waits;
        // Where Mesa emulates timelines, it still uses a semaphore that a batch waited for after it
        // has signalled that batch, and so crashes if that has been destroyed. On one queue, the
        // barrier that ends the awaited batch is enough.
        if !self.0.context.gpu.adapter.sleeps_on_many && queue == self.0.driver_queue.queue {
            return Ok(());
        }
        match waits.iter_mut().find(|(waited, _)| Arc::ptr_eq(waited, &timeline)) {
            Some((_, earlier)) => *earlier = number.max(*earlier),
            None => waits.push((timeline, number)),
        }
        Ok(())
    }

    fn is_full(&self) -> bool {
        let flight = self.0.flight.lock();
        flight.lacks_room || self.0.cannot_park(&flight)
    }
}

impl Drop for Batcher {
    fn drop(&mut self) {
        let mut flight = std::mem::take(&mut *self.flight.lock());
        let read = self.timeline.read().and_then(|number| flight.advance(number));
        while let Some(batch) = flight.take_spent() {
            self.context.recycle(batch);
        }
        // Work ends in finite time only on a device that the driver itself calls lost. What may
        // still run on any other is leaked.
        let lost = Some(vk::Result::ERROR_DEVICE_LOST.as_raw().into());
        let has_ended = || {
            read.is_err_and(|error| error.code() == lost)
                && self.driver_queue.drain(&self.context.gpu)
        };
        if flight.unfinished() > 0 && !has_ended() {
            std::mem::forget((flight, self.timeline.clone(), self.owner.take()));
        }
    }
}
