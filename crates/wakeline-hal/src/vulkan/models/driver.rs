//! A Vulkan device whose timeline semaphores rise when a model says so. A semaphore is a place in a
//! list.

use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null, null_mut};
use std::sync::{Arc, LazyLock};

use ash::prelude::VkResult;
use ash::vk::{self, Handle};

use super::super::gpu::Gpu;
use super::super::instance::Adapter;
use crate::common::exit;
use crate::support::sync::{Condvar, Mutex};
use crate::{DeviceInfo, VulkanHandles};

/// There is one, which each model resets.
pub static DEVICE: Device = Device {
    state: Mutex::new(State { semaphores: Vec::new(), is_lost: false }),
    changed: Condvar::new(),
};

pub struct Device {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// The value of each, until it is destroyed.
    semaphores: Vec<Option<u64>>,
    is_lost: bool,
}

impl State {
    fn value(&self, semaphore: vk::Semaphore) -> VkResult<u64> {
        let value = self.semaphores[semaphore.as_raw() as usize];
        let value = value.expect("a semaphore is used after its release");
        if self.is_lost { Err(vk::Result::ERROR_DEVICE_LOST) } else { Ok(value) }
    }
}

impl Device {
    /// Wakes every wait, each of which then looks at all of its semaphores.
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    pub fn create(&self) -> vk::Semaphore {
        let semaphores = &mut self.state.lock().semaphores;
        semaphores.push(Some(0));
        vk::Semaphore::from_raw(semaphores.len() as u64 - 1)
    }

    pub fn destroy(&self, semaphore: vk::Semaphore) {
        self.change(|state| state.semaphores[semaphore.as_raw() as usize] = None);
    }

    pub fn raise(&self, semaphore: vk::Semaphore, value: u64) {
        self.change(|state| {
            let old = state.semaphores[semaphore.as_raw() as usize].replace(value);
            assert!(old.is_some_and(|old| old < value), "a signal raises a live semaphore");
        });
    }

    pub fn lose(&self) {
        self.change(|state| state.is_lost = true);
    }

    fn wait_for_any(&self, points: &[(vk::Semaphore, u64)], nanos: u64) -> VkResult<()> {
        let mut state = self.state.lock();
        loop {
            let mut is_over = false;
            for (semaphore, value) in points {
                is_over |= state.value(*semaphore)? >= *value;
            }
            match nanos {
                _ if is_over => return Ok(()),
                0 => return Err(vk::Result::TIMEOUT),
                _ => state = self.changed.wait(state),
            }
        }
    }
}

/// A real [`Gpu`] on a new device.
pub(super) fn open(sleeps_on_many: bool) -> Arc<Gpu> {
    static LOADED: LazyLock<(ash::Instance, ash::Device, DeviceInfo)> = LazyLock::new(|| {
        // SAFETY: each function has the signature of its name, and looks at no dispatchable handle.
        unsafe {
            let instance = ash::Instance::load_with(function, vk::Instance::null());
            (
                instance,
                ash::Device::load_with(function, vk::Device::null()),
                crate::cpu::find().info,
            )
        }
    });
    exit::models::leave_out();
    *DEVICE.state.lock() = State::default();
    let (instance, device, info) = &*LOADED;
    let adapter = Adapter {
        physical: vk::PhysicalDevice::from_raw(1),
        info: info.clone(),
        version: vk::API_VERSION_1_2,
        limits: Default::default(),
        families: vec![Default::default()],
        extensions: Vec::new(),
        sleeps_on_many,
    };
    let handles = VulkanHandles::new(null_mut(), null_mut(), null_mut(), 0, null_mut());
    Gpu::new(instance, device.clone(), handles, adapter, None, None).unwrap()
}

fn function(name: &CStr) -> *const c_void {
    match name.to_bytes() {
        b"vkCreateSemaphore" => create_semaphore as _,
        b"vkDestroySemaphore" => destroy_semaphore as _,
        b"vkGetSemaphoreCounterValue" => counter_value as _,
        b"vkSignalSemaphore" => signal_semaphore as _,
        b"vkWaitSemaphores" => wait_semaphores as _,
        b"vkGetPhysicalDeviceProperties" => describe::<vk::PhysicalDeviceProperties> as _,
        b"vkGetPhysicalDeviceMemoryProperties" => {
            describe::<vk::PhysicalDeviceMemoryProperties> as _
        }
        b"vkDestroyDevice" => destroy_device as _,
        _ => null(),
    }
}

fn code(result: VkResult<()>) -> vk::Result {
    result.err().unwrap_or(vk::Result::SUCCESS)
}

extern "system" fn describe<T: Default>(_: vk::PhysicalDevice, facts: &mut MaybeUninit<T>) {
    facts.write(T::default());
}

extern "system" fn destroy_device(_: vk::Device, _: *const c_void) {}

extern "system" fn create_semaphore(
    _: vk::Device,
    _: *const c_void,
    _: *const c_void,
    semaphore: &mut MaybeUninit<vk::Semaphore>,
) -> vk::Result {
    semaphore.write(DEVICE.create());
    vk::Result::SUCCESS
}

extern "system" fn destroy_semaphore(_: vk::Device, semaphore: vk::Semaphore, _: *const c_void) {
    DEVICE.destroy(semaphore);
}

extern "system" fn counter_value(
    _: vk::Device,
    semaphore: vk::Semaphore,
    value: &mut MaybeUninit<u64>,
) -> vk::Result {
    code(DEVICE.state.lock().value(semaphore).map(|read| _ = value.write(read)))
}

extern "system" fn signal_semaphore(
    _: vk::Device,
    info: &vk::SemaphoreSignalInfo<'_>,
) -> vk::Result {
    DEVICE.raise(info.semaphore, info.value);
    vk::Result::SUCCESS
}

extern "system" fn wait_semaphores(
    _: vk::Device,
    info: &vk::SemaphoreWaitInfo<'_>,
    nanos: u64,
) -> vk::Result {
    // SAFETY: both lists have that length.
    let point = |at| unsafe { (*info.p_semaphores.add(at), *info.p_values.add(at)) };
    let points = Vec::from_iter((0..info.semaphore_count as usize).map(point));
    code(DEVICE.wait_for_any(&points, nanos))
}
