//! Vulkan's own calls, on a queue and a buffer that wakeline lends: a recycled command buffer for
//! each launch, with push constants and one descriptor set. Vulkan has no callbacks, so a thread
//! blocks on each launch that wants one. The objects made here are left for the end of the process.

use std::collections::VecDeque;
use std::ffi::{CString, c_void};
use std::sync::{Arc, Mutex, mpsc};

use anyhow::{Result, bail};
use ash::vk::{self, Handle};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use wakeline::{RawStream, VulkanHandles};

use super::{Callback, Driver, Release, Ticket, borrow};
use crate::clock::Clock;
use crate::lab::Lab;
use crate::workload::{Job, KERNELS};

const COMPUTE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;

pub struct Vulkan {
    timeline: Arc<Timeline>,
    layout: vk::PipelineLayout,
    set: vk::DescriptorSet,
    kernels: Vec<vk::Pipeline>,
    pool: vk::CommandPool,
    /// The last value, and the command buffers in the order of theirs. It locks the pool too.
    launched: Mutex<(u64, VecDeque<(vk::CommandBuffer, u64)>)>,
    callbacks: mpsc::Sender<(u64, Callback)>,
    clock: Clock,
}

struct Timeline {
    device: ash::Device,
    handles: VulkanHandles,
    semaphore: vk::Semaphore,
}

struct Launched(Arc<Timeline>, u64);

fn handle<H: Handle>(pointer: *mut c_void) -> H {
    H::from_raw(pointer.expose_provenance() as u64)
}

impl Timeline {
    /// A semaphore for the lab's queue, and the lab's buffer, once its stream is idle.
    fn on(lab: &Lab) -> Result<(Self, vk::Buffer)> {
        let (RawStream::Vulkan { handles, .. }, stamps) = borrow(lab)? else { bail!("not Vulkan") };
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the lab keeps the device open, which wakeline made through the system's loader.
        unsafe {
            let instance =
                ash::Instance::load(ash::Entry::load()?.static_fn(), handle(handles.instance));
            let device = ash::Device::load(instance.fp_v1_0(), handle(handles.device));
            let semaphore = device.create_semaphore(&info, None)?;
            Ok((Self { device, handles, semaphore }, handle(stamps.handle)))
        }
    }

    fn read(&self) -> u64 {
        // SAFETY: the semaphore is alive. A failure shows when the slice's stamps are read.
        unsafe { self.device.get_semaphore_counter_value(self.semaphore) }.unwrap_or(u64::MAX)
    }

    fn wait(&self, value: u64) {
        let (semaphores, values) = ([self.semaphore], [value]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: as above.
        _ = unsafe { self.device.wait_semaphores(&info, u64::MAX) };
    }

    /// # Safety
    /// `batch` is valid to submit.
    unsafe fn submit(&self, batch: vk::SubmitInfo<'_>) -> Result<()> {
        let queue = handle(self.handles.queue);
        // SAFETY: by this function's terms, and the queue is locked.
        let submit = || unsafe { self.device.queue_submit(queue, &[batch], vk::Fence::null()) };
        Ok(self.handles.with_queue(submit)?)
    }
}

impl Vulkan {
    pub fn new(lab: &Lab) -> Result<Self> {
        let module = naga::front::wgsl::parse_str(&crate::kernels::wgsl_with_immediates())?;
        let analysis =
            Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES).validate(&module)?;
        let options = naga::back::spv::Options { force_loop_bounding: false, ..Default::default() };
        let words = naga::back::spv::write_vec(&module, &analysis, &options, None)?;

        let (timeline, buffer) = Timeline::on(lab)?;
        let (timeline, ty) = (Arc::new(timeline), vk::DescriptorType::STORAGE_BUFFER);
        let (callbacks, wanted) = mpsc::channel::<(u64, Callback)>();
        let watched = timeline.clone();
        std::thread::Builder::new().name("bench-callbacks".into()).spawn(move || {
            for (value, callback) in wanted {
                watched.wait(value);
                callback();
            }
        })?;
        let device = &timeline.device;
        let binding = vk::DescriptorSetLayoutBinding::default().descriptor_type(ty);
        let bindings = [binding.descriptor_count(1).stage_flags(COMPUTE)];
        let constants = [vk::PushConstantRange::default().stage_flags(COMPUTE).size(16)];
        let sizes = [vk::DescriptorPoolSize { ty, descriptor_count: 1 }];
        let stamps = [vk::DescriptorBufferInfo { buffer, offset: 0, range: vk::WHOLE_SIZE }];
        // SAFETY: the layouts are those of the kernels, and all that is pointed to outlives the calls.
        unsafe {
            let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
            let sets = [device.create_descriptor_set_layout(&info, None)?];
            let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets);
            let layout =
                device.create_pipeline_layout(&info.push_constant_ranges(&constants), None)?;
            let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
            let info = vk::DescriptorSetAllocateInfo::default()
                .descriptor_pool(device.create_descriptor_pool(&info, None)?);
            let set = device.allocate_descriptor_sets(&info.set_layouts(&sets))?[0];
            let write = vk::WriteDescriptorSet::default().dst_set(set).descriptor_type(ty);
            device.update_descriptor_sets(&[write.buffer_info(&stamps)], &[]);
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&words), None)?;
            let kernel = |n| {
                let name = CString::new(format!("busy{n}"))?;
                let stage =
                    vk::PipelineShaderStageCreateInfo::default().stage(COMPUTE).module(module);
                let info = vk::ComputePipelineCreateInfo::default()
                    .stage(stage.name(&name))
                    .layout(layout);
                let made =
                    device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None);
                Ok(made.map_err(|(_, code)| code)?[0])
            };
            let kernels = (0..KERNELS).map(kernel).collect::<Result<_>>()?;
            let info = vk::CommandPoolCreateInfo::default()
                .flags(vk::CommandPoolCreateFlags::RESET_COMMAND_BUFFER)
                .queue_family_index(timeline.handles.queue_family);
            let (pool, launched) = (device.create_command_pool(&info, None)?, Mutex::default());
            Ok(Self { timeline, layout, set, kernels, pool, launched, callbacks, clock: lab.clock })
        }
    }

    /// Submits `job`, and gives the value that it signals.
    fn submit(&self, job: Job) -> Result<u64> {
        use vk::{AccessFlags as Access, PipelineStageFlags as Stages};
        let (Timeline { device, semaphore, .. }, at) =
            (&*self.timeline, vk::PipelineBindPoint::COMPUTE);
        let (last, buffers) = &mut *self.launched.lock().unwrap();
        let spent = buffers.pop_front_if(|(_, value)| *value <= self.timeline.read());
        let (constants, value) = (self.clock.immediates(job), [*last + 1]);
        let barrier = [vk::MemoryBarrier::default()
            .src_access_mask(Access::SHADER_WRITE)
            .dst_access_mask(Access::SHADER_WRITE | Access::TRANSFER_READ)];
        let (from, to) = (Stages::COMPUTE_SHADER, Stages::COMPUTE_SHADER | Stages::TRANSFER);
        // SAFETY: the pool is locked, the buffer is not in use, and the slot is within the stamps.
        unsafe {
            let info = vk::CommandBufferAllocateInfo::default().command_pool(self.pool);
            let commands = match spent {
                Some((commands, _)) => commands,
                None => device.allocate_command_buffers(&info.command_buffer_count(1))?[0],
            };
            let once = vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT;
            device.begin_command_buffer(
                commands,
                &vk::CommandBufferBeginInfo::default().flags(once),
            )?;
            device.cmd_bind_pipeline(commands, at, self.kernels[job.kernel]);
            device.cmd_bind_descriptor_sets(commands, at, self.layout, 0, &[self.set], &[]);
            device.cmd_push_constants(commands, self.layout, COMPUTE, 0, &constants);
            device.cmd_dispatch(commands, job.threads as u32, 1, 1);
            device.cmd_pipeline_barrier(commands, from, to, Default::default(), &barrier, &[], &[]);
            device.end_command_buffer(commands)?;
            let mut values =
                vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&value);
            let (list, signals) = ([commands], [*semaphore]);
            let batch =
                vk::SubmitInfo::default().command_buffers(&list).signal_semaphores(&signals);
            self.timeline.submit(batch.push_next(&mut values))?;
            *last += 1;
            buffers.push_back((commands, *last));
        }
        Ok(*last)
    }
}

impl Driver for Vulkan {
    fn launch(&self, job: Job, callback: Option<Callback>) -> Result<Box<dyn Ticket>> {
        let value = self.submit(job)?;
        callback.into_iter().for_each(|callback| _ = self.callbacks.send((value, callback)));
        Ok(Box::new(Launched(self.timeline.clone(), value)))
    }

    fn launch_bare(&self, job: Job) -> Option<Result<()>> {
        Some(self.submit(job).map(drop))
    }
}

impl Ticket for Launched {
    fn is_done(&self) -> bool {
        self.0.read() >= self.1
    }

    fn block(&self) {
        self.0.wait(self.1);
    }
}

pub fn hold(lab: &Lab) -> Result<Release> {
    let (gate, _) = Timeline::on(lab)?;
    let mut values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&[1]);
    let (waits, stages) = ([gate.semaphore], [vk::PipelineStageFlags::ALL_COMMANDS]);
    let batch = vk::SubmitInfo::default().wait_semaphores(&waits).wait_dst_stage_mask(&stages);
    // SAFETY: the semaphore is alive, and the caller signals it.
    unsafe { gate.submit(batch.push_next(&mut values)) }?;
    Ok(Box::new(move || {
        let info = vk::SemaphoreSignalInfo::default().semaphore(gate.semaphore).value(1);
        // SAFETY: the semaphore is at 0, and nothing else signals it.
        _ = unsafe { gate.device.signal_semaphore(&info) };
    }))
}
