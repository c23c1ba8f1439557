//! A Vulkan device whose timeline semaphores rise when a model says so, and what the back end's
//! waiter and timelines use of the rest of it. A semaphore is a place in a list.

use std::sync::Arc;

use ash::prelude::VkResult;
use ash::vk::{self, Handle};

use crate::sync::{Condvar, Mutex, OnceLock};
use crate::{Error, ErrorKind, Result};

type Callbacks<'a> = Option<&'a vk::AllocationCallbacks<'a>>;

#[derive(Default)]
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

    pub unsafe fn create_semaphore(
        &self,
        _: &vk::SemaphoreCreateInfo<'_>,
        _: Callbacks<'_>,
    ) -> VkResult<vk::Semaphore> {
        Ok(self.create())
    }

    pub unsafe fn get_semaphore_counter_value(&self, semaphore: vk::Semaphore) -> VkResult<u64> {
        self.state.lock().value(semaphore)
    }

    pub unsafe fn signal_semaphore(&self, info: &vk::SemaphoreSignalInfo<'_>) -> VkResult<()> {
        self.raise(info.semaphore, info.value);
        Ok(())
    }

    pub unsafe fn wait_semaphores(
        &self,
        info: &vk::SemaphoreWaitInfo<'_>,
        nanos: u64,
    ) -> VkResult<()> {
        let mut state = self.state.lock();
        loop {
            let mut is_over = false;
            for at in 0..info.semaphore_count as usize {
                // SAFETY: both lists have that length.
                let (on, value) = unsafe { (*info.p_semaphores.add(at), *info.p_values.add(at)) };
                is_over |= state.value(on)? >= value;
            }
            match nanos {
                _ if is_over => return Ok(()),
                0 => return Err(vk::Result::TIMEOUT),
                _ => state = self.changed.wait(state),
            }
        }
    }
}

pub mod gpu {
    use super::*;

    pub struct Gpu {
        pub device: Device,
        pub adapter: Adapter,
        pub lost: OnceLock<Error>,
    }

    pub struct Adapter {
        pub sleeps_on_many: bool,
    }

    impl Gpu {
        pub fn new(sleeps_on_many: bool) -> Arc<Self> {
            let adapter = Adapter { sleeps_on_many };
            Arc::new(Self { device: Device::default(), adapter, lost: OnceLock::new() })
        }

        /// A loss is this device's only error.
        pub fn note<T>(&self, result: Result<T>) -> Result<T> {
            result.inspect_err(|error| _ = self.lost.get_or_init(|| error.clone()))
        }
    }
}

pub mod handle {
    use super::gpu::Gpu;
    use super::*;

    pub trait Call<T> {
        fn call(self, name: &str) -> Result<T>;
    }

    impl<T> Call<T> for VkResult<T> {
        fn call(self, name: &str) -> Result<T> {
            self.map_err(|_| Error::new(ErrorKind::DeviceLost, name))
        }
    }

    pub struct Busy;

    impl Drop for Busy {
        fn drop(&mut self) {}
    }

    /// The process does not exit, and counting each call would multiply the orders.
    pub fn in_driver() -> Result<Busy> {
        Ok(Busy)
    }

    /// Destroys its semaphore, even one that is adopted: the owner has just been let go.
    pub struct Owned<T: Handle + Copy> {
        raw: T,
        pub gpu: Arc<Gpu>,
    }

    impl<T: Handle + Copy> Owned<T> {
        pub fn new(gpu: &Arc<Gpu>, raw: T, _: unsafe fn(&ash::Device, T, Callbacks<'_>)) -> Self {
            Self { raw, gpu: gpu.clone() }
        }

        pub fn raw(&self) -> T {
            self.raw
        }
    }

    impl<T: Handle + Copy> Drop for Owned<T> {
        fn drop(&mut self) {
            self.gpu.device.destroy(vk::Semaphore::from_raw(self.raw.as_raw()));
        }
    }
}

pub mod queue {
    use super::*;

    /// Calls its closure whenever the waiting thread has it submit.
    pub struct Stream(pub Box<dyn Fn() + Send + Sync>);

    impl Stream {
        pub fn resume(self: &Arc<Self>) {
            (self.0)();
        }

        pub fn unpark(self: &Arc<Self>) {
            (self.0)();
        }
    }
}
