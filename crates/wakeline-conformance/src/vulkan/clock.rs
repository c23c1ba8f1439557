//! The [shim](super::shim)'s clock. It has 36 bits, as Intel's has, and wraps just after the first
//! timestamp. A timestamp is the time at which its command was recorded.

use std::sync::LazyLock;
use std::time::Instant;

use ash::vk;

use super::shim::real;

const BITS: u32 = 36;
pub const TICK_NANOS: u64 = 52;

pub unsafe extern "system" fn families(
    of: vk::PhysicalDevice,
    count: *mut u32,
    to: *mut vk::QueueFamilyProperties,
) {
    // SAFETY: the caller's terms are passed on.
    unsafe {
        (real().instance.fp_v1_0().get_physical_device_queue_family_properties)(of, count, to);
        if !to.is_null() {
            (0..*count as usize).for_each(|family| (*to.add(family)).timestamp_valid_bits = BITS);
        }
    }
}

pub unsafe extern "system" fn copy_time(
    commands: vk::CommandBuffer,
    _: vk::QueryPool,
    _: u32,
    _: u32,
    to: vk::Buffer,
    offset: u64,
    _: u64,
    _: vk::QueryResultFlags,
) {
    static FIRST: LazyLock<Instant> = LazyLock::new(Instant::now);
    let ticks = (FIRST.elapsed().as_nanos() as u64 / TICK_NANOS).wrapping_sub(10_000) % (1 << BITS);
    // SAFETY: the caller asks for one result of 64 bits, in a buffer that transfers may write.
    unsafe { real().device.cmd_update_buffer(commands, to, offset, &ticks.to_ne_bytes()) }
}
