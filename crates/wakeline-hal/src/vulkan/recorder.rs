//! One command buffer, with the barriers, descriptors and scalars that its commands need. Each has
//! pools of its own, so it is recycled in two calls and needs no lock.

use std::sync::Arc;

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stages};

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use super::hazards::{Hazards, Touch};
use super::memory::{Range, VkBuffer};
use crate::Result;

/// What one descriptor pool holds: sets, and buffers of either type.
const POOL: (u32, u32) = (32, 128);
/// The usual size of a piece of memory for scalars.
const SCALARS: usize = 4096;

/// The most bytes in one `vkCmdUpdateBuffer`.
const MOST_UPDATED: usize = 65_536;

pub(super) struct Recorder {
    pub commands: vk::CommandBuffer,
    /// The pipeline that is bound, or null if that is not known.
    pub pipeline: vk::Pipeline,
    /// Whether it is a secondary command buffer, which any number of batches may run.
    is_reused: bool,
    hazards: Hazards,
    descriptors: Vec<Descriptors>,
    /// Buffers for uniforms, each with its size and the bytes that are taken.
    scalars: Vec<(VkBuffer, usize, usize)>,
    pool: Owned<vk::CommandPool>,
}

struct Descriptors {
    pool: Owned<vk::DescriptorPool>,
    buffers: u32,
    /// How many sets and how many buffer descriptors have been taken from the pool.
    taken: (u32, u32),
}

impl Recorder {
    /// A batch's own, which is submitted once for each time that it is recorded.
    pub fn primary(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::new(gpu, vk::CommandPoolCreateFlags::TRANSIENT, vk::CommandBufferLevel::PRIMARY)
    }

    /// One for other recorders to [run](Self::run).
    pub fn secondary(gpu: &Arc<Gpu>) -> Result<Self> {
        Self::new(gpu, Default::default(), vk::CommandBufferLevel::SECONDARY)
    }

    fn new(
        gpu: &Arc<Gpu>,
        flags: vk::CommandPoolCreateFlags,
        level: vk::CommandBufferLevel,
    ) -> Result<Self> {
        let info = vk::CommandPoolCreateInfo::default()
            .flags(flags)
            .queue_family_index(gpu.handles.queue_family);
        // SAFETY: the device has a queue of this family.
        let pool = unsafe { gpu.device.create_command_pool(&info, None) };
        let pool =
            Owned::new(gpu, pool.call("vkCreateCommandPool")?, ash::Device::destroy_command_pool);
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool.raw()).level(level);
        // SAFETY: the pool is ours alone.
        let commands =
            unsafe { gpu.device.allocate_command_buffers(&info.command_buffer_count(1)) };
        Ok(Self {
            commands: commands.call("vkAllocateCommandBuffers")?[0],
            pipeline: vk::Pipeline::null(),
            is_reused: level == vk::CommandBufferLevel::SECONDARY,
            hazards: Hazards::default(),
            descriptors: Vec::new(),
            scalars: Vec::new(),
            pool,
        })
    }

    #[inline]
    pub fn gpu(&self) -> &Arc<Gpu> {
        &self.pool.gpu
    }

    /// Starts it afresh. The device is not running it.
    pub fn begin(&mut self) -> Result<()> {
        use vk::CommandBufferUsageFlags as Usage;
        let (device, nothing) = (&self.pool.gpu.device, Default::default());
        let info = vk::CommandBufferBeginInfo::default();
        let info = match self.is_reused {
            true => info.flags(Usage::SIMULTANEOUS_USE).inheritance_info(&nothing),
            false => info.flags(Usage::ONE_TIME_SUBMIT),
        };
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
            device.begin_command_buffer(self.commands, &info).call("vkBeginCommandBuffer")?;
        }
        self.scalars.iter_mut().for_each(|(_, _, taken)| *taken = 0);
        self.hazards.clear();
        self.pipeline = vk::Pipeline::null();
        Ok(())
    }

    pub fn end(&mut self) -> Result<()> {
        // SAFETY: the buffer is being recorded.
        unsafe { self.gpu().device.end_command_buffer(self.commands) }.call("vkEndCommandBuffer")
    }

    pub fn barrier(&self, stages: [Stages; 2], [from, to]: [Access; 2]) {
        let all = [vk::MemoryBarrier::default().src_access_mask(from).dst_access_mask(to)];
        let (device, none) = (&self.gpu().device, Default::default());
        // SAFETY: the buffer is being recorded, and the accesses are those of the stages.
        unsafe {
            device.cmd_pipeline_barrier(self.commands, stages[0], stages[1], none, &all, &[], &[])
        }
    }

    /// Orders all kernels and transfers that follow after those that came before. Those that follow
    /// may also read at `stage`, with `access`.
    fn order_work(&self, stage: Stages, access: Access) {
        let work = Stages::COMPUTE_SHADER | Stages::TRANSFER;
        let writes = Access::SHADER_WRITE | Access::TRANSFER_WRITE;
        let reads = Access::SHADER_READ | Access::UNIFORM_READ | Access::TRANSFER_READ | access;
        self.barrier([work, work | stage], [writes, reads | writes]);
    }

    /// Orders the next command, which has these uses, after those that it depends on.
    #[inline]
    pub fn order(&mut self, uses: &[Touch]) {
        if self.hazards.needs_barrier(uses) {
            self.order_work(Stages::empty(), Access::empty());
        }
    }

    /// Orders all that follows on the queue, and the host's reads, after all that came before.
    pub fn order_all(&mut self) {
        let later = Access::MEMORY_READ | Access::MEMORY_WRITE | Access::HOST_READ;
        let stages = [Stages::ALL_COMMANDS, Stages::ALL_COMMANDS | Stages::HOST];
        self.barrier(stages, [Access::MEMORY_WRITE, later]);
        self.hazards.clear();
    }

    /// Writes `bytes`, which are whole words, to the start of `to`. The command buffer carries them,
    /// so earlier work still sees what was there.
    pub fn update(&mut self, to: Range, bytes: &[u8]) {
        self.order(&[(to, true)]);
        for (offset, part) in (to.offset..).step_by(MOST_UPDATED).zip(bytes.chunks(MOST_UPDATED)) {
            // SAFETY: the buffer is being recorded, and the part is of whole words within `to`.
            unsafe { self.gpu().device.cmd_update_buffer(self.commands, to.buffer, offset, part) };
        }
    }

    /// Runs the commands of `secondary` after all that came before, and before all that follows.
    ///
    /// # Safety
    /// It has been ended. Until this recorder's commands have run, it is not begun again, and it and
    /// all that it names stay alive.
    pub unsafe fn run(&mut self, secondary: &Self) {
        // Its launches may read their grids from what has just been updated.
        self.order_work(Stages::DRAW_INDIRECT, Access::INDIRECT_COMMAND_READ);
        // SAFETY: by this function's terms, and it may be in several pending buffers at once.
        unsafe { self.gpu().device.cmd_execute_commands(self.commands, &[secondary.commands]) };
        self.hazards.assume_all();
        self.pipeline = vk::Pipeline::null();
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
                (vk::DescriptorType::UNIFORM_BUFFER, buffers),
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
        let fits = |(_, size, taken): &(VkBuffer, usize, usize)| taken + padded <= *size;
        let at = self.scalars.iter().position(fits).unwrap_or(self.scalars.len());
        if at == self.scalars.len() {
            let size = padded.max(SCALARS);
            self.scalars.push((VkBuffer::small(gpu, size)?, size, 0));
        }
        let (buffer, _, taken) = &mut self.scalars[at];
        write(&mut buffer.bytes_mut()[*taken..][..bytes]);
        let range = buffer.whole(0).part(*taken as u64, padded as u64);
        *taken += padded.next_multiple_of(gpu.uniform_align());
        Ok(range)
    }
}
