//! One submission: a command buffer, what it waits for, and what it tells the host.

use std::sync::Arc;

use ash::vk;
use wakeline_core::Time;

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use super::memory::{Range, VkBuffer};
use super::recorder::Recorder;
use super::timeline::{Signal, VkTimeline};
use crate::common::exit::{FirstLaunch, LaunchStage};
use crate::support::now;
use crate::{Result, Stamp, Stopwatches};

/// The most stamps in a batch.
const MOST_STAMPS: usize = 256;

pub(super) struct Batch {
    pub recorder: Recorder,
    /// What the stream's semaphore is signalled with after it.
    pub number: u64,
    /// The stream's counter after it.
    pub value: u64,
    /// What has to be signalled before it starts.
    pub waits: Vec<Signal>,
    /// The sum of its commands' [loads](super::command::load).
    pub load: u64,
    pub first_launch: Option<Arc<BatchEnd>>,
    /// In the order of their queries.
    stamps: Vec<Stamp>,
    /// The host's time when the first stamp was recorded, and the device's ticks if it tells them.
    reading: (Time, Option<u64>),
    /// A word that its last command sets. When amdgpu resets a GPU, it signals the work that it
    /// cancels, and no call need report that.
    mark: Option<VkBuffer>,
    /// The queries, and the host memory that the device copies them to. Asked for one directly, lavapipe
    /// waits until the whole device is idle.
    clock: Option<(Owned<vk::QueryPool>, VkBuffer)>,
}

/// The end of a batch. A driver on the CPU compiles a kernel when it first runs it.
pub(super) struct BatchEnd(pub Arc<VkTimeline>, pub u64);

impl FirstLaunch for BatchEnd {
    fn stage(&self) -> LaunchStage {
        // Compiling cannot be told from running, which may never end.
        if self.0.glance().is_ok_and(|done| done < self.1) {
            LaunchStage::Queued
        } else {
            LaunchStage::Started
        }
    }
}

impl Batch {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            recorder: Recorder::primary(gpu)?,
            number: 0,
            value: 0,
            waits: Vec::new(),
            load: 0,
            first_launch: None,
            stamps: Vec::new(),
            reading: (Time::ZERO, None),
            mark: (!gpu.is_software()).then(|| VkBuffer::small(gpu, 4)).transpose()?,
            clock: None,
        }))
    }

    /// Drops what the batch holds for its last submission, so that it can be reused.
    pub fn release(&mut self) {
        self.waits.clear();
        self.first_launch = None;
    }

    /// Starts it afresh. The device is not running it.
    pub fn begin(&mut self) -> Result<()> {
        self.recorder.begin()?;
        self.mark.iter_mut().for_each(|mark| mark.bytes_mut()[0] = 0);
        self.load = 0;
        self.stamps.clear();
        Ok(())
    }

    /// Makes it ready to submit. A semaphore alone would not make its writes visible to the host,
    /// nor order the next batch after it.
    pub fn end(&mut self) -> Result<()> {
        let recorder = &mut self.recorder;
        if let Some((queries, ticks)) = self.clock.as_ref().filter(|_| !self.stamps.is_empty()) {
            let (device, count) = (&recorder.gpu().device, self.stamps.len() as u32);
            let Range { buffer, offset, .. } = ticks.whole(0);
            let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
            // SAFETY: the buffer is being recorded, and has written so many of the queries. They and their
            // results are this batch's alone.
            unsafe {
                let (commands, queries) = (recorder.commands, queries.raw());
                device.cmd_copy_query_pool_results(
                    commands, queries, 0, count, buffer, offset, 8, flags,
                );
            }
        }
        if let Some(mark) = &self.mark {
            use vk::PipelineStageFlags as Stages;
            // Without this barrier, the word might be set while an earlier kernel hangs.
            recorder.barrier([Stages::ALL_COMMANDS, Stages::TRANSFER], Default::default());
            let (device, Range { buffer, offset, bytes }) = (&recorder.gpu().device, mark.whole(4));
            // SAFETY: the buffer is being recorded, and the word is this batch's alone.
            unsafe { device.cmd_fill_buffer(recorder.commands, buffer, offset, bytes, !0) };
        }
        recorder.order_all();
        recorder.end()
    }

    /// Whether it ran to its end, once it has been signalled.
    #[inline]
    pub fn has_run(&mut self) -> bool {
        self.mark.as_mut().is_none_or(|mark| mark.bytes_mut()[0] != 0)
    }

    /// Whether it takes the two stamps of one more command.
    pub fn has_room_for_stamps(&self) -> bool {
        self.stamps.len() + 2 <= MOST_STAMPS
    }

    /// Has the device note the time once all before is done, if it can. There is room for a stamp.
    pub fn note_time(&mut self, stamp: &Stamp) -> Result<()> {
        let gpu = self.recorder.gpu();
        let (queries, _) = match &self.clock {
            _ if !gpu.clock.exists() => return Ok(()),
            Some(clock) => clock,
            None => {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
                // SAFETY: the count is above 0.
                let pool = unsafe {
                    gpu.device.create_query_pool(&info.query_count(MOST_STAMPS as u32), None)
                };
                let pool = pool.call("vkCreateQueryPool")?;
                let pool = Owned::new(gpu, pool, ash::Device::destroy_query_pool);
                self.clock.insert((pool, VkBuffer::small(gpu, 8 * MOST_STAMPS)?))
            }
        };
        let (device, commands, queries) = (&gpu.device, self.recorder.commands, queries.raw());
        let (last_stage, query) =
            (vk::PipelineStageFlags::BOTTOM_OF_PIPE, self.stamps.len() as u32);
        // SAFETY: the buffer is being recorded, and the query is in the pool, which is this batch's alone.
        unsafe {
            device.cmd_reset_query_pool(commands, queries, query, 1);
            device.cmd_write_timestamp(commands, last_stage, queries, query);
        }
        if self.stamps.is_empty() {
            self.reading = (now(), gpu.read_clock());
        }
        self.stamps.push(stamp.clone());
        Ok(())
    }

    /// Has `record` add the command with `value`, between two stamps if it is to be timed. There is room for
    /// those.
    #[inline]
    pub fn timed(
        &mut self,
        value: u64,
        stopwatches: Option<&Stopwatches>,
        record: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let Some(stopwatches) = stopwatches else { return record(self) };
        let stamps = [Stamp::default(), Stamp::default()];
        // A stamp that is refused only leaves the command without a time.
        _ = self.note_time(&stamps[0]);
        // Without this barrier, the command could start while earlier ones run, and before its stamp.
        self.recorder.order_all();
        record(self)?;
        _ = self.note_time(&stamps[1]);
        stopwatches.add(value, stamps);
        Ok(())
    }

    /// Delivers the times, once the batch has run.
    #[inline]
    pub fn deliver_times(&mut self) {
        let Some((_, all)) = self.clock.as_mut().filter(|_| !self.stamps.is_empty()) else {
            return;
        };
        let (clock, (host, earlier)) = (&self.recorder.gpu().clock, self.reading);
        for (stamp, ticks) in self.stamps.drain(..).zip(all.bytes_mut().chunks(8)) {
            let ticks = bytemuck::pod_read_unaligned(ticks);
            let time = clock.time(host, ticks);
            stamp.set(time);
            earlier.inspect(|earlier| stamp.relate(host + clock.between(*earlier, ticks), time));
        }
    }
}
