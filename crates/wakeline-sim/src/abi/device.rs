//! Start-up, devices and contexts.

use std::ffi::{c_char, c_void};

use super::{put, put_text};
use crate::model::{Api, Call, Handle, NOT_SUPPORTED, Result, device, valid};

/// Fills in the name, the memory and the architecture, and leaves the rest zero.
unsafe fn properties(call: &Call, place: *mut u8, ordinal: i32, layout: [usize; 3]) -> Result {
    let (ordinal, [size, memory, architecture]) = (call.device(ordinal)?, layout);
    valid(!place.is_null())?;
    // SAFETY: the caller's struct has this layout.
    unsafe {
        place.write_bytes(0, size);
        place.add(memory).cast::<usize>().write_unaligned(device::MEMORY);
        put_text(place.cast(), 256, &Api::Hip.device_name(ordinal))?;
        put_text(place.add(architecture).cast(), 256, device::GFX[ordinal])
    }
}

exports! { call;
    fn cuInit(flags: u32) { valid(flags == 0).map(|()| call.initialized = true) }
    // Real NVRTC asks for the driver's private interfaces, and does without them.
    fn cuGetExportTable(_table: *mut *const c_void, _id: *const c_void) { Err(NOT_SUPPORTED) }
    fn hipInit(flags: u32) { valid(flags == 0) }
    fn cuDriverGetVersion(version: *mut i32) { put(version, call.settings.cuda) }
    fn hipRuntimeGetVersion(version: *mut i32) { put(version, call.settings.rocm * 10_000_000 + 200_000) }

    fn cuDeviceGetCount | hipGetDeviceCount(count: *mut i32) {
        call.require_init();
        put(count, device::COUNT as i32)
    }
    fn cuDeviceGet | hipDeviceGet(device: *mut i32, ordinal: i32) {
        put(device, call.device(ordinal)? as i32)
    }
    fn cuDeviceGetName | hipDeviceGetName(name: *mut c_char, len: i32, device: i32) {
        put_text(name, len.max(0) as usize, &call.api.device_name(call.device(device)?))
    }
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32) {
        put(uuid, [1 + call.device(device)? as u8; 16])
    }
    fn cuDeviceGetAttribute | hipDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) {
        put(value, call.attribute(attribute, call.device(device)?))
    }
    fn cuDeviceTotalMem_v2 | hipDeviceTotalMem(bytes: *mut usize, device: i32) {
        call.device(device).and_then(|_| put(bytes, device::MEMORY))
    }
    fn hipGetDeviceProperties(place: *mut u8, device: i32) {
        properties(call, place, device, [792, 256, 396])
    }
    fn hipGetDevicePropertiesR0600(place: *mut u8, device: i32) {
        properties(call, place, device, [1472, 288, 1160])
    }

    fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32) {
        call.device(device).and_then(|device| put(context, call.retain(device)))
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        call.device(device).map(|device| call.release(device))
    }
    fn cuCtxCreate_v2(context: *mut Handle, flags: u32, device: i32) {
        call.device(device).and_then(|device| put(context, call.create_context(flags, device)?))
    }
    fn cuCtxCreate_v4(context: *mut Handle, _parameters: *mut c_void, flags: u32, device: i32) {
        call.device(device).and_then(|device| put(context, call.create_context(flags, device)?))
    }
    fn cuCtxDestroy_v2(context: Handle) { valid(context != 0).map(|()| call.destroy_context(context)) }
    fn cuCtxGetCurrent(context: *mut Handle) {
        call.require_init();
        put(context, call.bound())
    }
    fn cuCtxGetId(context: Handle, id: *mut u64) {
        let context = if context == 0 { call.current() } else { context };
        put(id, call.context_mut(context).id)
    }
    fn cuCtxSetCurrent(context: Handle) {
        call.bind(context);
        Ok(())
    }
    fn cuCtxPushCurrent_v2(context: Handle) { call.push(context) }
    fn cuCtxPopCurrent_v2(context: *mut Handle) { call.pop().map(|top| _ = put(context, top)) }
    fn cuCtxGetDevice | hipGetDevice(device: *mut i32) { put(device, call.context().device as i32) }
    fn hipSetDevice(device: i32) { call.device(device).map(|device| call.set_hip_device(device)) }
    fn cuCtxGetFlags | hipGetDeviceFlags(flags: *mut u32) { put(flags, call.context().flags) }
    fn hipSetDeviceFlags(flags: u32) { valid(flags <= 0x1f).map(|()| call.context().flags = flags) }
    fn cuCtxSynchronize | hipDeviceSynchronize() { call.synchronize_context() }
    fn cuCtxResetPersistingL2Cache() {
        call.blocks("it may wait for the device");
        call.spoils_captures();
        call.healthy().map(drop)
    }
}
