//! Devices and buffers.

use std::ffi::c_void;

use objc2::rc::Retained;
use objc2::{available, msg_send};
use objc2_core_foundation::{CFNumber, CFRetained, CFString};
use objc2_foundation::NSProcessInfo;
use objc2_io_kit::{
    IOObjectRelease, IORegistryEntryCreateCFProperty, IORegistryEntryIDMatching,
    IOServiceGetMatchingService,
};
use objc2_metal::{
    MTLArchitecture, MTLBuffer, MTLCommandQueue, MTLCopyAllDevices, MTLDevice, MTLGPUFamily,
    MTLResourceOptions, MTLSize,
};

use super::{Object, pooled};
use crate::metal::Facts;

pub struct Device(pub(super) Object<dyn MTLDevice>);

pub struct Buffer(pub(super) Object<dyn MTLBuffer>);

impl Device {
    /// `None` before macOS 13, whose reflection we need.
    pub fn all() -> Option<Vec<Self>> {
        // Unlike the call for the default device, this needs no CoreGraphics and switches no GPU.
        let all = || MTLCopyAllDevices().iter().map(Object::new).map(Self).collect();
        available!(macos = 13.0).then(|| pooled(all))
    }

    /// # Safety
    /// `device` is null or a live `MTLDevice`.
    pub unsafe fn retain(device: *mut c_void) -> Option<Self> {
        // SAFETY: by this function's terms.
        unsafe { Object::retain(device) }.map(Self)
    }

    /// # Safety
    /// `queue` is null or a live `MTLCommandQueue`.
    pub unsafe fn of_queue(queue: *mut c_void) -> Option<Self> {
        // SAFETY: by this function's terms.
        let queue = unsafe { Object::<dyn MTLCommandQueue>::retain(queue) }?;
        Some(pooled(|| Self(Object::new(queue.device()))))
    }

    pub fn raw(&self) -> *mut c_void {
        self.0.raw()
    }

    /// Names the GPU, whichever object stands for it.
    pub fn id(&self) -> u64 {
        pooled(|| self.0.registryID())
    }

    pub(in crate::metal) fn facts(&self) -> Facts {
        pooled(|| {
            let (device, system) = (&self.0, NSProcessInfo::processInfo().operatingSystemVersion());
            let MTLSize { width, height, depth } = device.maxThreadsPerThreadgroup();
            let architecture = || {
                // SAFETY: the property has this type. Its binding would panic on nil.
                let found: Option<Retained<MTLArchitecture>> =
                    unsafe { msg_send![&**device, architecture] };
                found.map(|architecture| architecture.name().to_string())
            };
            Facts {
                name: device.name().to_string(),
                system: format!("{}.{}", system.majorVersion, system.minorVersion),
                architecture: available!(macos = 14.0).then(architecture).flatten(),
                unified: device.hasUnifiedMemory(),
                is_apple: device.supportsFamily(MTLGPUFamily::Apple7),
                cores: cores(device.registryID()),
                max_block: [width, height, depth],
                max_shared: device.maxThreadgroupMemoryLength(),
                memory: device.recommendedMaxWorkingSetSize() as usize,
                max_buffer: device.maxBufferLength(),
            }
        })
    }

    /// Another library's buffer, with its length.
    ///
    /// # Safety
    /// `buffer` is null or a live `MTLBuffer`.
    pub unsafe fn retain_buffer(&self, buffer: *mut c_void) -> Option<(Buffer, usize)> {
        // SAFETY: by this function's terms.
        let buffer = unsafe { Object::<dyn MTLBuffer>::retain(buffer) }?;
        let length = pooled(|| buffer.length());
        Some((Buffer(buffer), length))
    }

    /// `bytes` is above 0.
    pub fn buffer(&self, bytes: usize, shared: bool) -> Option<Buffer> {
        let storage = match shared {
            true => MTLResourceOptions::StorageModeShared,
            false => MTLResourceOptions::StorageModePrivate,
        };
        // Tracking is what orders a buffer's use by passes that are not ours.
        let options = storage | MTLResourceOptions::HazardTrackingModeTracked;
        pooled(|| self.0.newBufferWithLength_options(bytes, options).map(Object::new).map(Buffer))
    }
}

impl Buffer {
    pub fn raw(&self) -> *mut c_void {
        self.0.raw()
    }

    /// The address of a shared buffer, or null if the system has no memory for it.
    pub fn contents(&self) -> *mut u8 {
        // SAFETY: the method takes nothing and gives a pointer. Its binding rules out null.
        pooled(|| -> *mut c_void { unsafe { msg_send![&*self.0, contents] } }).cast()
    }
}

/// Metal has no call for this, but Apple's own GPUs list it in the I/O Registry.
fn cores(id: u64) -> Option<usize> {
    // SAFETY: a mutable dictionary is a dictionary, 0 is the default port, and the service is ours
    // to release.
    let count = unsafe {
        let matching = CFRetained::cast_unchecked(IORegistryEntryIDMatching(id)?);
        let service = Some(IOServiceGetMatchingService(0, Some(matching))).filter(|id| *id != 0)?;
        let key = CFString::from_static_str("gpu-core-count");
        let count = IORegistryEntryCreateCFProperty(service, Some(&key), None, 0);
        IOObjectRelease(service);
        count?
    };
    count.downcast_ref::<CFNumber>()?.as_isize()?.try_into().ok().filter(|count| *count > 0)
}
