//! The part of the shim that sees what is recorded into command buffers.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ash::vk;

use super::shim::{Refusal, real};

/// The direct dispatches that have been recorded.
pub static DISPATCHES: AtomicUsize = AtomicUsize::new(0);
/// How often a secondary command buffer has been begun, and has been put into a primary one.
pub static RECORDINGS: AtomicUsize = AtomicUsize::new(0);
pub static RERUNS: AtomicUsize = AtomicUsize::new(0);
/// For the beginning of a secondary command buffer.
pub static RECORD: Refusal = Refusal::none();
pub static ALLOCATE_SETS: Refusal = Refusal::none();

pub(super) unsafe extern "system" fn dispatch(commands: vk::CommandBuffer, x: u32, y: u32, z: u32) {
    DISPATCHES.fetch_add(1, SeqCst);
    // SAFETY: the caller's terms are passed on.
    unsafe { real().device.cmd_dispatch(commands, x, y, z) }
}

pub(super) unsafe extern "system" fn begin(
    commands: vk::CommandBuffer,
    info: *const vk::CommandBufferBeginInfo<'_>,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    unsafe {
        let begin = || (real().device.fp_v1_0().begin_command_buffer)(commands, info);
        if (*info).p_inheritance_info.is_null() {
            return begin();
        }
        RECORDINGS.fetch_add(1, SeqCst);
        RECORD.or(begin)
    }
}

pub(super) unsafe extern "system" fn execute(
    commands: vk::CommandBuffer,
    count: u32,
    secondaries: *const vk::CommandBuffer,
) {
    RERUNS.fetch_add(count as usize, SeqCst);
    // SAFETY: the caller's terms are passed on.
    unsafe { (real().device.fp_v1_0().cmd_execute_commands)(commands, count, secondaries) }
}

pub(super) unsafe extern "system" fn allocate_sets(
    of: vk::Device,
    info: *const vk::DescriptorSetAllocateInfo<'_>,
    to: *mut vk::DescriptorSet,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    ALLOCATE_SETS.or(|| unsafe { (real().device.fp_v1_0().allocate_descriptor_sets)(of, info, to) })
}
