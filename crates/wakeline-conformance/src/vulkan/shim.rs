//! A layer under the Vulkan back end, which counts its calls and misbehaves on request. It is
//! reached by adopting a real device with another `vkGetInstanceProcAddr`.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};

use ash::vk;
use wakeline::{Device, DeviceBuilder, RawDevice, Stream, VulkanFeatures, WaitPlan};

use super::{clock, commands, functions, handles, instance, instructions, memory};
use crate::context::{Context, Outcome};
use crate::gate::Door;

pub static SUBMISSIONS: AtomicUsize = AtomicUsize::new(0);
/// The semaphores that submissions have waited for.
pub static SUBMITTED_WAITS: AtomicUsize = AtomicUsize::new(0);
pub static BARRIERS: AtomicUsize = AtomicUsize::new(0);
/// The most semaphores in one wait.
pub static WIDEST_WAIT: AtomicUsize = AtomicUsize::new(0);
/// The most capabilities in one shader module.
pub static MOST_CAPABILITIES: AtomicUsize = AtomicUsize::new(0);
/// The shader modules that have been asked for, and what each has to pass.
pub static MODULES: AtomicUsize = AtomicUsize::new(0);
pub static COMPILER: LazyLock<Door> = LazyLock::new(Door::default);
/// The most that the device claims as the first side of `maxComputeWorkGroupCount`.
pub static MOST_BLOCKS: AtomicUsize = AtomicUsize::new(u32::MAX as usize);
pub static DROP_BARRIERS: AtomicBool = AtomicBool::new(false);
/// Makes the device claim the kernel's own timelines, as a GPU has, and else deny them.
pub static EXPORTS: AtomicBool = AtomicBool::new(false);
/// Makes the device claim to be a GPU, and else to run on the CPU.
pub static GPU: AtomicBool = AtomicBool::new(false);
/// Makes a submission signal without running its commands, as a reset does.
pub static CANCELS: AtomicBool = AtomicBool::new(false);
/// What an allocation of [`HUGE`] bytes or more has to pass.
pub static HUGE_ALLOCATIONS: LazyLock<Door> = LazyLock::new(Door::default);
pub const HUGE: usize = 16 << 20;
/// What a wait for several semaphores has to pass.
pub static WIDE_WAITS: LazyLock<Door> = LazyLock::new(Door::default);
pub static IDLE_WAITS: AtomicUsize = AtomicUsize::new(0);
pub static DESTROYED_POOLS: AtomicUsize = AtomicUsize::new(0);
/// Makes every semaphore read as its highest value.
pub static JUMPS: AtomicBool = AtomicBool::new(false);

/// The code that a call gives in place of its work.
pub struct Refusal(AtomicI32);
pub static SUBMIT: Refusal = Refusal::none();
pub static READ: Refusal = Refusal::none();
pub static WAIT: Refusal = Refusal::none();
pub static COMPILE: Refusal = Refusal::none();

impl Refusal {
    pub(super) const fn none() -> Self {
        Self(AtomicI32::new(0))
    }

    pub fn set(&self, code: vk::Result) {
        self.0.store(code.as_raw(), SeqCst);
    }

    pub(super) fn or(&self, call: impl FnOnce() -> vk::Result) -> vk::Result {
        let code = vk::Result::from_raw(self.0.load(SeqCst));
        if code == vk::Result::SUCCESS { call() } else { code }
    }
}

/// What the device claims as `maxStorageBufferRange`.
pub const MOST_RANGE: u32 = 1 << 20;

pub(super) struct Real {
    loader: vk::PFN_vkGetInstanceProcAddr,
    pub instance: ash::Instance,
    pub device: ash::Device,
    owner: Device,
}

static REAL: OnceLock<Real> = OnceLock::new();

pub(super) fn real() -> &'static Real {
    REAL.get().expect("it is set before the shim is used")
}

/// A device over the shim, with no optional feature. Its waits park, so that they need the
/// back end's thread.
pub fn open(cx: &Context) -> Outcome<(Device, Stream)> {
    open_with(cx, VulkanFeatures::default())
}

/// As [`open`], with some of the features that the real device has.
pub fn open_with(cx: &Context, features: VulkanFeatures) -> Outcome<(Device, Stream)> {
    open_from(cx, cx.builder(), features)
}

/// As [`open_with`], with the settings of `builder`.
pub fn open_from(
    cx: &Context,
    builder: DeviceBuilder,
    features: VulkanFeatures,
) -> Outcome<(Device, Stream)> {
    if REAL.get().is_none() {
        let owner = cx.builder().open()?;
        let ((loader, instance), device) =
            (instance(&handles(&owner)), functions(&handles(&owner)));
        _ = REAL.set(Real { loader, instance, device, owner });
    }
    let shimmed = handles(&real().owner).loader(of_instance as _).features(features);
    // SAFETY: the owner stays for good, and the shim passes each call on to its driver.
    let builder = unsafe { builder.adopt(RawDevice::vulkan(shimmed), ()) };
    let device = builder.wait(WaitPlan::block()).open()?;
    Ok((device.clone(), device.stream()?))
}

/// As [`open`], on a device that claims to be a GPU.
pub fn open_as_gpu(cx: &Context) -> Outcome<(Device, Stream)> {
    GPU.store(true, SeqCst);
    open(cx)
}

/// The function called `name` among those listed, or else `other`.
macro_rules! find {
    ($name:expr, $($known:literal => $($function:ident)::+ as $ty:ident,)* _ => $other:expr) => {
        // SAFETY: the name is a C string, and each function has the type that Vulkan gives it.
        unsafe {
            match CStr::from_ptr($name).to_bytes() {
                $($known => std::mem::transmute::<vk::$ty, vk::PFN_vkVoidFunction>($($function)::+),)*
                _ => $other,
            }
        }
    };
}

unsafe extern "system" fn of_instance(
    of: vk::Instance,
    name: *const c_char,
) -> vk::PFN_vkVoidFunction {
    find! { name,
        b"vkGetDeviceProcAddr" => of_device as PFN_vkGetDeviceProcAddr,
        b"vkGetPhysicalDeviceProperties" => properties as PFN_vkGetPhysicalDeviceProperties,
        b"vkGetPhysicalDeviceExternalSemaphoreProperties" =>
            exports as PFN_vkGetPhysicalDeviceExternalSemaphoreProperties,
        b"vkGetPhysicalDeviceQueueFamilyProperties" =>
            clock::families as PFN_vkGetPhysicalDeviceQueueFamilyProperties,
        _ => (real().loader)(of, name)
    }
}

unsafe extern "system" fn of_device(of: vk::Device, name: *const c_char) -> vk::PFN_vkVoidFunction {
    find! { name,
        b"vkQueueSubmit" => submit as PFN_vkQueueSubmit,
        b"vkCmdPipelineBarrier" => barrier as PFN_vkCmdPipelineBarrier,
        b"vkGetSemaphoreCounterValue" => read as PFN_vkGetSemaphoreCounterValue,
        b"vkCreateShaderModule" => shader as PFN_vkCreateShaderModule,
        b"vkAllocateMemory" => memory::allocate as PFN_vkAllocateMemory,
        b"vkFreeMemory" => memory::free as PFN_vkFreeMemory,
        b"vkMapMemory" => memory::map as PFN_vkMapMemory,
        b"vkCmdCopyQueryPoolResults" => clock::copy_time as PFN_vkCmdCopyQueryPoolResults,
        b"vkCmdDispatch" => commands::dispatch as PFN_vkCmdDispatch,
        b"vkCmdExecuteCommands" => commands::execute as PFN_vkCmdExecuteCommands,
        b"vkBeginCommandBuffer" => commands::begin as PFN_vkBeginCommandBuffer,
        b"vkAllocateDescriptorSets" => commands::allocate_sets as PFN_vkAllocateDescriptorSets,
        b"vkDestroyCommandPool" => destroy_pool as PFN_vkDestroyCommandPool,
        b"vkDestroySemaphore" => keep_semaphore as PFN_vkDestroySemaphore,
        b"vkQueueWaitIdle" => wait_idle as PFN_vkQueueWaitIdle,
        b"vkWaitSemaphores" => wait as PFN_vkWaitSemaphores,
        _ => real().instance.get_device_proc_addr(of, name)
    }
}

unsafe extern "system" fn properties(
    of: vk::PhysicalDevice,
    to: *mut vk::PhysicalDeviceProperties,
) {
    // SAFETY: the caller's terms are passed on.
    unsafe {
        *to = real().instance.get_physical_device_properties(of);
        (*to).limits.max_storage_buffer_range = MOST_RANGE;
        let blocks = &mut (*to).limits.max_compute_work_group_count[0];
        *blocks = (*blocks).min(MOST_BLOCKS.load(SeqCst) as u32);
        // The most that Vulkan allows, and more than a storage buffer needs on a driver for the CPU.
        (*to).limits.min_uniform_buffer_offset_alignment = 256;
        (*to).limits.timestamp_period = clock::TICK_NANOS as f32;
        (*to).device_type = match GPU.load(SeqCst) {
            true => vk::PhysicalDeviceType::DISCRETE_GPU,
            false => vk::PhysicalDeviceType::CPU,
        };
    }
}

unsafe extern "system" fn exports(
    _: vk::PhysicalDevice,
    _: *const vk::PhysicalDeviceExternalSemaphoreInfo<'_>,
    to: *mut vk::ExternalSemaphoreProperties<'_>,
) {
    let claimed = EXPORTS.load(SeqCst).then_some(vk::ExternalSemaphoreFeatureFlags::EXPORTABLE);
    // SAFETY: the caller gives a structure to fill.
    unsafe { (*to).external_semaphore_features = claimed.unwrap_or_default() };
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    batches: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    SUBMISSIONS.fetch_add(1, SeqCst);
    // SAFETY: the caller's terms are passed on.
    SUBMIT.or(|| unsafe {
        let mut batches = std::slice::from_raw_parts(batches, count as usize).to_vec();
        let waits = batches.iter().map(|batch| batch.wait_semaphore_count as usize);
        SUBMITTED_WAITS.fetch_add(waits.sum(), SeqCst);
        if CANCELS.load(SeqCst) {
            batches.iter_mut().for_each(|batch| batch.command_buffer_count = 0);
        }
        (real().device.fp_v1_0().queue_submit)(queue, count, batches.as_ptr(), fence)
    })
}

/// Whatever the device claims, the driver may emulate timelines, and then still use this one.
extern "system" fn keep_semaphore(
    _: vk::Device,
    _: vk::Semaphore,
    _: *const vk::AllocationCallbacks<'_>,
) {
}

unsafe extern "system" fn barrier(
    commands: vk::CommandBuffer,
    from: vk::PipelineStageFlags,
    to: vk::PipelineStageFlags,
    flags: vk::DependencyFlags,
    count: u32,
    global: *const vk::MemoryBarrier<'_>,
    buffer_count: u32,
    buffers: *const vk::BufferMemoryBarrier<'_>,
    image_count: u32,
    images: *const vk::ImageMemoryBarrier<'_>,
) {
    BARRIERS.fetch_add(1, SeqCst);
    if !DROP_BARRIERS.load(SeqCst) {
        let call = real().device.fp_v1_0().cmd_pipeline_barrier;
        // SAFETY: the caller's terms are passed on.
        unsafe {
            call(
                commands,
                from,
                to,
                flags,
                count,
                global,
                buffer_count,
                buffers,
                image_count,
                images,
            )
        }
    }
}

unsafe extern "system" fn read(
    of: vk::Device,
    semaphore: vk::Semaphore,
    to: *mut u64,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    READ.or(|| unsafe {
        let code = (real().device.fp_v1_2().get_semaphore_counter_value)(of, semaphore, to);
        if JUMPS.load(SeqCst) {
            *to = u64::MAX;
        }
        code
    })
}

unsafe extern "system" fn wait(
    of: vk::Device,
    info: *const vk::SemaphoreWaitInfo<'_>,
    nanos: u64,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    unsafe {
        WIDEST_WAIT.fetch_max((*info).semaphore_count as usize, SeqCst);
        if (*info).semaphore_count > 1 {
            WIDE_WAITS.pass();
        }
        let code = (real().device.fp_v1_2().wait_semaphores)(of, info, nanos);
        WAIT.or(|| code)
    }
}

unsafe extern "system" fn shader(
    of: vk::Device,
    info: *const vk::ShaderModuleCreateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    to: *mut vk::ShaderModule,
) -> vk::Result {
    MODULES.fetch_add(1, SeqCst);
    COMPILER.pass();
    // SAFETY: the caller's terms are passed on.
    COMPILE.or(|| unsafe {
        let words = std::slice::from_raw_parts((*info).p_code, (*info).code_size / 4);
        let capabilities = instructions(words).filter(|it| it[0] == 0x0002_0011);
        MOST_CAPABILITIES.fetch_max(capabilities.count(), SeqCst);
        (real().device.fp_v1_0().create_shader_module)(of, info, callbacks, to)
    })
}

unsafe extern "system" fn destroy_pool(
    of: vk::Device,
    pool: vk::CommandPool,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    // SAFETY: the caller's terms are passed on.
    unsafe { (real().device.fp_v1_0().destroy_command_pool)(of, pool, callbacks) };
    DESTROYED_POOLS.fetch_add(1, SeqCst);
}

unsafe extern "system" fn wait_idle(queue: vk::Queue) -> vk::Result {
    IDLE_WAITS.fetch_add(1, SeqCst);
    // SAFETY: the caller's terms are passed on.
    unsafe { (real().device.fp_v1_0().queue_wait_idle)(queue) }
}
