//! Vulkan's own calls, as another library would make them.

mod clock;
pub mod commands;
pub mod memory;
pub mod shim;

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use ash::vk::{self, Handle};
use wakeline::{Device, Raw, RawDevice, RawStream, VulkanHandles};

use crate::context::Outcome;

pub fn handle<H: Handle>(pointer: *mut c_void) -> H {
    H::from_raw(pointer.expose_provenance() as u64)
}

pub fn handles(device: &Device) -> VulkanHandles {
    let RawDevice::Vulkan { handles, .. } = device.raw() else { panic!("it is not Vulkan") };
    handles
}

pub fn instance(handles: &VulkanHandles) -> (vk::PFN_vkGetInstanceProcAddr, ash::Instance) {
    // SAFETY: an open device's handles are valid, and name its loader.
    unsafe {
        let get_instance_proc_addr =
            std::mem::transmute::<*const c_void, vk::PFN_vkGetInstanceProcAddr>(handles.loader);
        let loader = ash::StaticFn { get_instance_proc_addr };
        (get_instance_proc_addr, ash::Instance::load(&loader, handle(handles.instance)))
    }
}

fn functions(handles: &VulkanHandles) -> ash::Device {
    // SAFETY: the device is the instance's.
    unsafe { ash::Device::load(instance(handles).1.fp_v1_0(), handle(handles.device)) }
}

/// The instructions of a valid SPIR-V module.
pub fn instructions(words: &[u32]) -> impl Iterator<Item = &[u32]> {
    let mut rest = &words[5..];
    std::iter::from_fn(move || rest.split_off(..(*rest.first()? >> 16) as usize))
}

/// Sets the bytes of the first buffer, which lie within its first two words, and keeps 1 in the
/// rest of those words: Vulkan cannot fill less than a word.
pub fn fill(raw: &Raw, byte: u8) {
    let RawStream::Vulkan { handles, command_buffer, .. } = raw.stream else { unreachable!() };
    let (to, mut words) = (raw.buffers[0], [1; 8]);
    words[to.offset..][..to.bytes].fill(byte);
    // SAFETY: the command buffer is being recorded, and an allocation has at least 256 bytes.
    unsafe {
        functions(&handles).cmd_update_buffer(handle(command_buffer), handle(to.handle), 0, &words)
    }
}

/// A timeline semaphore that the host signals. It keeps its device open.
pub struct Semaphore {
    pub raw: vk::Semaphore,
    /// Whether a queue waits for 1, and then signals 2 and 3.
    holds: AtomicBool,
    functions: ash::Device,
    device: Device,
}

impl Semaphore {
    pub fn new(device: &Device) -> Outcome<Arc<Self>> {
        let functions = functions(&handles(device));
        let mut timeline =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut timeline);
        // SAFETY: the device is open, with timeline semaphores.
        let raw = unsafe { functions.create_semaphore(&info, None) }?;
        Ok(Arc::new(Self { raw, holds: false.into(), functions, device: device.clone() }))
    }

    pub fn signal(&self, value: u64) {
        let info = vk::SemaphoreSignalInfo::default().semaphore(self.raw).value(value);
        // SAFETY: the semaphore is alive, and its values rise.
        unsafe { self.functions.signal_semaphore(&info) }.expect("a signal");
    }

    /// A closure that holds the queue of its stream until the semaphore reaches 1.
    pub fn closure(self: &Arc<Self>) -> crate::gate::Hold {
        let this = self.clone();
        Box::new(move |raw: &Raw| {
            let RawStream::Vulkan { handles, .. } = raw.stream else { unreachable!() };
            let (semaphores, queue) = ([this.raw], handle(handles.queue));
            // Mesa still uses the semaphore just after the first signal, but not after the second.
            for (waits, signal) in [(1, [2]), (0, [3])] {
                let mut values = vk::TimelineSemaphoreSubmitInfo::default()
                    .wait_semaphore_values(&[1][..waits])
                    .signal_semaphore_values(&signal);
                let info = vk::SubmitInfo::default()
                    .wait_semaphores(&semaphores[..waits])
                    .wait_dst_stage_mask(&[vk::PipelineStageFlags::ALL_COMMANDS][..waits])
                    .signal_semaphores(&semaphores)
                    .push_next(&mut values);
                // SAFETY: the queue is locked, and the semaphore is alive.
                let submit =
                    || unsafe { this.functions.queue_submit(queue, &[info], vk::Fence::null()) };
                handles.with_queue(submit).expect("a submission");
            }
            this.holds.store(true, SeqCst);
            Ok(())
        })
    }
}

fn wait(functions: &ash::Device, semaphore: vk::Semaphore, value: u64) {
    let (semaphores, values) = ([semaphore], [value]);
    let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
    // SAFETY: the semaphore is alive. Only a planted fault makes the wait fail, once it is over.
    _ = unsafe { functions.wait_semaphores(&info, u64::MAX) };
}

/// The threads that still have to destroy a semaphore, or `None` once the case has ended.
static DESTROYERS: Mutex<Option<Vec<JoinHandle<()>>>> = Mutex::new(Some(Vec::new()));

impl Drop for Semaphore {
    fn drop(&mut self) {
        let (raw, holds) = (self.raw, *self.holds.get_mut());
        let (functions, device) = (self.functions.clone(), self.device.clone());
        let mut destroyers = DESTROYERS.lock().unwrap();
        // The runtime may drop its share during the exit. A device must outlive its semaphores.
        let Some(destroyers) = &mut *destroyers else { return std::mem::forget(device) };
        // The queue may not get to it until the case opens another latch.
        destroyers.push(thread::spawn(move || {
            holds.then(|| wait(&functions, raw, 3));
            // SAFETY: nothing uses it any more.
            unsafe { functions.destroy_semaphore(raw, None) };
            drop(device);
        }));
    }
}

/// Comes at the end of a case, so that no thread of the suite is in the driver during the exit.
pub fn settle() {
    let destroyers = DESTROYERS.lock().unwrap().take().unwrap_or_default();
    destroyers.into_iter().for_each(|thread| thread.join().expect("it does not panic"));
}
