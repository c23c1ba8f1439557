//! One command buffer, with all that its commands need until they have run. Each has pools of its
//! own, so it is recycled in two calls and needs no lock.

use std::sync::Arc;

use ash::vk;
use wakeline_core::Time;

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use super::hazards::{Hazards, Use};
use super::memory::{Buffer, Range};
use super::timeline::{Point, Timeline};
use crate::common::exit::{FirstLaunch, Stage};
use crate::support::now;
use crate::{Result, Stamp};

/// What one descriptor pool holds: sets, each with at most one uniform, and buffers.
const POOL: (u32, u32) = (32, 128);
/// The usual size of a piece of memory for scalars.
const SCALARS: usize = 4096;

pub(super) struct Batch {
    pub commands: vk::CommandBuffer,
    /// What the stream's semaphore is signalled with after it.
    pub number: u64,
    /// The stream's counter after it.
    pub value: u64,
    /// What has to be signalled before it starts.
    pub waits: Vec<Point>,
    /// The sum of its commands' [loads](super::command::load).
    pub load: u64,
    pub pipeline: vk::Pipeline,
    pub first_launch: Option<Arc<Finish>>,
    pub stamp: Option<Stamp>,
    /// The host's time when the stamp was recorded, and the device's ticks if it tells them.
    reading: (Time, Option<u64>),
    /// A word that its last command sets. When amdgpu resets a GPU, it signals the work that it
    /// cancels, and no call need report that.
    mark: Option<Buffer>,
    hazards: Hazards,
    /// A query, and the host memory that the device copies it to. Asked for it directly, lavapipe
    /// waits until the whole device is idle.
    clock: Option<(Owned<vk::QueryPool>, Buffer)>,
    descriptors: Vec<Descriptors>,
    /// Each with its size and the bytes that are taken.
    scalars: Vec<(Buffer, usize, usize)>,
    pool: Owned<vk::CommandPool>,
}

struct Descriptors {
    pool: Owned<vk::DescriptorPool>,
    buffers: u32,
    /// Sets and buffers.
    taken: (u32, u32),
}

/// The end of a batch. A driver on the CPU compiles a kernel when it first runs it.
pub(super) struct Finish(pub Arc<Timeline>, pub u64);

impl FirstLaunch for Finish {
    fn stage(&self) -> Stage {
        // Compiling cannot be told from running, which may never end.
        if self.0.glance().is_ok_and(|done| done < self.1) { Stage::Queued } else { Stage::Started }
    }
}

impl Batch {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Box<Self>> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(vk::CommandPoolCreateFlags::TRANSIENT)
            .queue_family_index(gpu.handles.queue_family);
        // SAFETY: the device has a queue of this family.
        let pool = unsafe { gpu.device.create_command_pool(&info, None) };
        let pool =
            Owned::new(gpu, pool.call("vkCreateCommandPool")?, ash::Device::destroy_command_pool);
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool.raw());
        // SAFETY: the pool is ours alone.
        let commands =
            unsafe { gpu.device.allocate_command_buffers(&info.command_buffer_count(1)) };
        Ok(Box::new(Self {
            commands: commands.call("vkAllocateCommandBuffers")?[0],
            number: 0,
            value: 0,
            waits: Vec::new(),
            load: 0,
            pipeline: vk::Pipeline::null(),
            first_launch: None,
            stamp: None,
            reading: (Time::ZERO, None),
            mark: (!gpu.is_software()).then(|| Buffer::small(gpu, 4)).transpose()?,
            hazards: Hazards::default(),
            clock: None,
            descriptors: Vec::new(),
            scalars: Vec::new(),
            pool,
        }))
    }

    #[inline]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.pool.gpu
    }

    /// Lets go of what is not its own.
    pub fn release(&mut self) {
        self.waits.clear();
        (self.first_launch, self.stamp) = (None, None);
    }

    /// Starts it afresh. The device is not running it.
    pub fn begin(&mut self) -> Result<()> {
        let device = &self.pool.gpu.device;
        let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
        // SAFETY: the pools are ours alone, and nothing from them is in use.
        unsafe {
            device
                .reset_command_pool(self.pool.raw(), Default::default())
                .call("vkResetCommandPool")?;
            for used in self.descriptors.iter_mut().filter(|pool| pool.taken.0 > 0) {
                device
                    .reset_descriptor_pool(used.pool.raw(), Default::default())
                    .call("vkResetDescriptorPool")?;
                used.taken = (0, 0);
            }
            let info = vk::CommandBufferBeginInfo::default().flags(once);
            device.begin_command_buffer(self.commands, &info).call("vkBeginCommandBuffer")?;
        }
        self.scalars.iter_mut().for_each(|(_, _, taken)| *taken = 0);
        self.mark.iter_mut().for_each(|mark| mark.bytes_mut()[0] = 0);
        self.hazards.clear();
        (self.pipeline, self.load) = (vk::Pipeline::null(), 0);
        Ok(())
    }

    fn barrier(&self, stages: [vk::PipelineStageFlags; 2], [from, to]: [vk::AccessFlags; 2]) {
        let all = [vk::MemoryBarrier::default().src_access_mask(from).dst_access_mask(to)];
        let (device, none) = (&self.gpu().device, Default::default());
        // SAFETY: the buffer is being recorded, and the accesses are those of the stages.
        unsafe {
            device.cmd_pipeline_barrier(self.commands, stages[0], stages[1], none, &all, &[], &[])
        }
    }

    /// Orders the next command, which has these uses, after those that it depends on.
    #[inline]
    pub fn order(&mut self, uses: &[Use]) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stages};
        if self.hazards.needs_barrier(uses) {
            let writes = Access::SHADER_WRITE | Access::TRANSFER_WRITE;
            let reads = Access::SHADER_READ | Access::TRANSFER_READ;
            self.barrier([Stages::COMPUTE_SHADER | Stages::TRANSFER; 2], [writes, reads | writes]);
        }
    }

    /// Orders all that follows on the queue, and the host's reads, after all that came before.
    pub fn order_all(&mut self) {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stages};
        let later = Access::MEMORY_READ | Access::MEMORY_WRITE | Access::HOST_READ;
        let stages = [Stages::ALL_COMMANDS, Stages::ALL_COMMANDS | Stages::HOST];
        self.barrier(stages, [Access::MEMORY_WRITE, later]);
        self.hazards.clear();
    }

    /// Makes it ready to submit. A semaphore alone would not make its writes visible to the host,
    /// nor order the next batch after it.
    pub fn end(&mut self) -> Result<()> {
        if let Some(mark) = &self.mark {
            use vk::PipelineStageFlags as Stages;
            // Or the word might be set while an earlier kernel hangs.
            self.barrier([Stages::ALL_COMMANDS, Stages::TRANSFER], Default::default());
            let Range { buffer, offset, bytes } = mark.whole(4);
            // SAFETY: the buffer is being recorded, and the word is this batch's alone.
            unsafe { self.gpu().device.cmd_fill_buffer(self.commands, buffer, offset, bytes, !0) };
        }
        self.order_all();
        // SAFETY: the buffer is being recorded.
        unsafe { self.gpu().device.end_command_buffer(self.commands) }.call("vkEndCommandBuffer")
    }

    /// Whether it ran to its end, once it has been signalled.
    #[inline]
    pub fn has_run(&mut self) -> bool {
        self.mark.as_mut().is_none_or(|mark| mark.bytes_mut()[0] != 0)
    }

    /// A descriptor set of `layout`, which has this many buffers.
    pub fn set(
        &mut self,
        layout: vk::DescriptorSetLayout,
        buffers: u32,
    ) -> Result<vk::DescriptorSet> {
        let gpu = &self.pool.gpu;
        let fits =
            |pool: &Descriptors| pool.taken.0 < POOL.0 && pool.taken.1 + buffers <= pool.buffers;
        let at = self.descriptors.iter().position(fits).unwrap_or(self.descriptors.len());
        if at == self.descriptors.len() {
            let buffers = buffers.max(POOL.1);
            let sizes = [
                (vk::DescriptorType::STORAGE_BUFFER, buffers),
                (vk::DescriptorType::UNIFORM_BUFFER, POOL.0),
            ]
            .map(|(ty, descriptor_count)| vk::DescriptorPoolSize { ty, descriptor_count });
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(POOL.0).pool_sizes(&sizes);
            // SAFETY: no count is 0.
            let pool = unsafe { gpu.device.create_descriptor_pool(&info, None) };
            let pool = pool.call("vkCreateDescriptorPool")?;
            let pool = Owned::new(gpu, pool, ash::Device::destroy_descriptor_pool);
            self.descriptors.push(Descriptors { pool, buffers, taken: (0, 0) });
        }
        let (Descriptors { pool, taken, .. }, layouts) = (&mut self.descriptors[at], [layout]);
        *taken = (taken.0 + 1, taken.1 + buffers);
        let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool.raw());
        let (allocate, mut set) =
            (gpu.device.fp_v1_0().allocate_descriptor_sets, Default::default());
        // SAFETY: the pool is ours alone, and one layout gives one set. The wrapper would allocate.
        unsafe { allocate(gpu.device.handle(), &info.set_layouts(&layouts), &mut set) }
            .result_with_success(set)
            .call("vkAllocateDescriptorSets")
    }

    /// A range for a uniform of `bytes`, which `write` fills.
    pub fn uniform(&mut self, bytes: usize, write: impl FnOnce(&mut [u8])) -> Result<Range> {
        let gpu = &self.pool.gpu;
        // A block's size rounds up to 16 in the strictest layout.
        let padded = bytes.next_multiple_of(16);
        let fits = |(_, size, taken): &(Buffer, usize, usize)| taken + padded <= *size;
        let at = self.scalars.iter().position(fits).unwrap_or(self.scalars.len());
        if at == self.scalars.len() {
            let size = padded.max(SCALARS);
            self.scalars.push((Buffer::small(gpu, size)?, size, 0));
        }
        let (buffer, _, taken) = &mut self.scalars[at];
        write(&mut buffer.bytes_mut()[*taken..][..bytes]);
        let range = buffer.whole(0).part(*taken as u64, padded as u64);
        *taken +=
            padded.next_multiple_of(gpu.adapter.limits.min_uniform_buffer_offset_alignment as _);
        Ok(range)
    }

    /// Has the device note the time once all before is done, if it can. A batch takes one stamp.
    pub fn note_time(&mut self, stamp: &Stamp) -> Result<()> {
        let gpu = &self.pool.gpu;
        let (query, ticks) = match &self.clock {
            _ if !gpu.clock.exists() => return Ok(()),
            Some(clock) => clock,
            None => {
                let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
                // SAFETY: the count is above 0.
                let pool = unsafe { gpu.device.create_query_pool(&info.query_count(1), None) };
                let pool = pool.call("vkCreateQueryPool")?;
                let pool = Owned::new(gpu, pool, ash::Device::destroy_query_pool);
                self.clock.insert((pool, Buffer::small(gpu, 8)?))
            }
        };
        let (device, commands, query) = (&gpu.device, self.commands, query.raw());
        let Range { buffer, offset, bytes } = ticks.whole(8);
        let flags = vk::QueryResultFlags::TYPE_64 | vk::QueryResultFlags::WAIT;
        // SAFETY: the buffer is being recorded, and the query and its result are this batch's alone.
        unsafe {
            device.cmd_reset_query_pool(commands, query, 0, 1);
            device.cmd_write_timestamp(commands, vk::PipelineStageFlags::BOTTOM_OF_PIPE, query, 0);
            device.cmd_copy_query_pool_results(commands, query, 0, 1, buffer, offset, bytes, flags);
        }
        self.reading = (now(), gpu.read_clock());
        self.stamp = Some(stamp.clone());
        Ok(())
    }

    /// Delivers the time, once the batch has run.
    #[inline]
    pub fn deliver_time(&mut self) {
        let Some((stamp, (_, ticks))) = self.stamp.take().zip(self.clock.as_mut()) else { return };
        let ticks = bytemuck::pod_read_unaligned(&ticks.bytes_mut()[..8]);
        let (clock, (host, earlier)) = (&self.gpu().clock, self.reading);
        let time = clock.time(host, ticks);
        stamp.set(time);
        earlier.inspect(|earlier| stamp.relate(host + clock.between(*earlier, ticks), time));
    }
}
