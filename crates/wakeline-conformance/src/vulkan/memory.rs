//! The [shim](super::shim)'s memory. It has [`ROOM`] bytes, and then says that the host has no more.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::Mutex;

use ash::vk;

use super::shim::{HUGE, HUGE_ALLOCATIONS, real};

pub const ROOM: usize = 64 << 20;

/// The size of each allocation.
static TAKEN: Mutex<BTreeMap<vk::DeviceMemory, u64>> = Mutex::new(BTreeMap::new());
static RUNS_OUT_AS: Mutex<(&str, vk::Result)> =
    Mutex::new(("vkAllocateMemory", vk::Result::ERROR_OUT_OF_HOST_MEMORY));

/// Makes `call` the one that fails past the limit, with `code`.
pub fn run_out_as(call: &'static str, code: vk::Result) {
    *RUNS_OUT_AS.lock().unwrap() = (call, code);
}

/// The code that `call` fails with, if it takes `more` bytes.
fn refusal(call: &str, more: u64) -> Option<vk::Result> {
    let (refuser, code) = *RUNS_OUT_AS.lock().unwrap();
    let taken: u64 = TAKEN.lock().unwrap().values().sum();
    (refuser == call && taken + more > ROOM as u64).then_some(code)
}

pub unsafe extern "system" fn allocate(
    of: vk::Device,
    info: *const vk::MemoryAllocateInfo<'_>,
    callbacks: *const vk::AllocationCallbacks<'_>,
    to: *mut vk::DeviceMemory,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    unsafe {
        let size = (*info).allocation_size;
        if size >= HUGE as u64 {
            HUGE_ALLOCATIONS.pass();
        }
        let allocate = || (real().device.fp_v1_0().allocate_memory)(of, info, callbacks, to);
        let code = refusal("vkAllocateMemory", size).unwrap_or_else(allocate);
        if code == vk::Result::SUCCESS {
            TAKEN.lock().unwrap().insert(*to, size);
        }
        code
    }
}

pub unsafe extern "system" fn map(
    of: vk::Device,
    memory: vk::DeviceMemory,
    offset: u64,
    size: u64,
    flags: vk::MemoryMapFlags,
    to: *mut *mut c_void,
) -> vk::Result {
    // SAFETY: the caller's terms are passed on.
    let map =
        || unsafe { (real().device.fp_v1_0().map_memory)(of, memory, offset, size, flags, to) };
    refusal("vkMapMemory", 0).unwrap_or_else(map)
}

pub unsafe extern "system" fn free(
    of: vk::Device,
    memory: vk::DeviceMemory,
    callbacks: *const vk::AllocationCallbacks<'_>,
) {
    TAKEN.lock().unwrap().remove(&memory);
    // SAFETY: the caller's terms are passed on.
    unsafe { (real().device.fp_v1_0().free_memory)(of, memory, callbacks) }
}
