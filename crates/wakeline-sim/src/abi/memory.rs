//! Allocation, pools, copies and fills.

use std::ffi::c_void;

use super::{put, unsupported};
use crate::model::Space::{self, Device, Host, Peer, Unified};
use crate::model::{Handle, INVALID_VALUE, Result, Side, device, valid};

/// `CUmemPoolProps` and `hipMemPoolProps`.
#[repr(C)]
#[derive(Default)]
pub struct PoolProperties {
    pub allocation_type: u32,
    pub handle_types: u32,
    pub location_type: u32,
    pub location: i32,
    /// The security attributes, the size limit, the usage and the reserved bytes.
    pub rest: [u64; 9],
}

/// The fields that `CUDA_MEMCPY2D` has for each side.
#[repr(C)]
pub struct Side2d {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: Handle,
    pitch: usize,
}

/// The fields that `CUDA_MEMCPY3D` has for each side.
#[repr(C)]
#[derive(Default)]
pub struct Side3d {
    x: usize,
    y: usize,
    z: usize,
    level: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: Handle,
    reserved: usize,
    pitch: usize,
    height: usize,
}

/// `CUDA_MEMCPY2D` or `CUDA_MEMCPY3D`.
#[repr(C)]
pub struct Pitched<S, const N: usize> {
    from: S,
    to: S,
    size: [usize; N],
}

/// `CUDA_MEMCPY3D`.
pub type Copy3d = Pitched<Side3d, 3>;

impl Copy3d {
    /// A copy of `rows` runs of `width` bytes within the device, which have no gaps between them.
    pub fn dense(to: usize, from: usize, width: usize, rows: usize) -> Self {
        let side = |device| Side3d { memory_type: 2, device, pitch: width, ..Side3d::default() };
        Self { from: side(from), to: side(to), size: [width, rows, 1] }
    }

    /// The target, the source and the size.
    pub(super) fn sides(&self) -> Result<(Side, Side, [usize; 3])> {
        Ok((self.to.side(self.size)?, self.from.side(self.size)?, self.size))
    }
}

fn side(
    memory_type: u32,
    [host, device]: [usize; 2],
    offset: usize,
    steps: [usize; 2],
) -> Result<Side> {
    let (space, start) = match memory_type {
        1 => (Host, host),
        2 => (Device, device),
        3 => unsupported("an array"),
        4 => (Unified, device),
        _ => return Err(INVALID_VALUE),
    };
    Ok(Side { space, address: start + offset, steps })
}

impl Side2d {
    fn side(&self, width: usize) -> Result<Side> {
        valid(self.x + width <= self.pitch)?;
        let offset = self.y * self.pitch + self.x;
        side(self.memory_type, [self.host, self.device], offset, [self.pitch, 0])
    }
}

impl Side3d {
    fn side(&self, [width, height, depth]: [usize; 3]) -> Result<Side> {
        valid(self.level == 0 && self.reserved == 0)?;
        // One row needs no pitch, and one layer no height.
        let fits_pitch = (self.x + width..=device::MAX_PITCH).contains(&self.pitch);
        valid(fits_pitch || (self.pitch, height, depth) == (0, 1, 1))?;
        valid(self.y + height <= self.height || (self.height, depth) == (0, 1))?;
        let offset = (self.z * self.height + self.y) * self.pitch + self.x;
        let steps = [self.pitch, self.pitch * self.height];
        side(self.memory_type, [self.host, self.device], offset, steps)
    }
}

/// Where the source and the target of a `hipMemcpyKind` are.
fn direction(kind: u32) -> Result<(Space, Space)> {
    let all = [(Host, Host), (Host, Device), (Device, Host), (Device, Device), (Unified, Unified)];
    all.get(kind as usize).copied().ok_or(INVALID_VALUE)
}

exports! { call;
    fn cuMemGetInfo_v2 | hipMemGetInfo(free: *mut usize, total: *mut usize) {
        call.healthy()?;
        put(free, call.free_bytes()).and(put(total, device::MEMORY))
    }
    fn cuMemAlloc_v2 | hipMalloc(address: *mut usize, len: usize) {
        put(address, call.allocate(len, None)?)
    }
    fn cuMemFree_v2 | hipFree(address: usize) { call.free(address, false) }
    fn cuMemHostAlloc | hipHostMalloc(address: *mut usize, len: usize, flags: u32) {
        put(address, call.allocate(len, Some(flags))?)
    }
    fn cuMemFreeHost | hipHostFree(address: usize) { call.free(address, true) }
    fn cuMemHostGetDevicePointer_v2 | hipHostGetDevicePointer(address: *mut usize, host: usize, flags: u32) {
        valid(flags == 0).and_then(|()| put(address, call.mapped(host)?))
    }

    fn cuMemPoolCreate | hipMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties) {
        // Pinned, on a device, not shared, with no limit and with the reserved bytes clear.
        let Some(PoolProperties {
            allocation_type: 1, handle_types: 0, location_type: 1, location, rest: [0, 0, 0, 0, 0, 0, 0, 0, 0],
        }) = properties.as_ref() else {
            return Err(INVALID_VALUE);
        };
        call.device(*location).and_then(|device| put(pool, call.create_pool(device)?))
    }
    fn cuMemPoolDestroy | hipMemPoolDestroy(pool: Handle) { call.destroy_pool(pool) }
    fn cuMemPoolSetAttribute | hipMemPoolSetAttribute(pool: Handle, attribute: u32, value: *mut c_void) {
        call.require_own_pool(pool);
        valid((1..=4).contains(&attribute) && !value.is_null())
    }
    fn cuMemPoolTrimTo | hipMemPoolTrimTo(pool: Handle, _kept: usize) {
        // The simulated pool keeps no free memory.
        call.require_own_pool(pool);
        Ok(())
    }
    fn cuMemAllocFromPoolAsync | hipMallocFromPoolAsync(address: *mut usize, len: usize, pool: Handle, stream: Handle) {
        put(address, call.allocate_on(len, Some(pool), stream)?)
    }
    fn cuMemAllocAsync | hipMallocAsync(address: *mut usize, len: usize, stream: Handle) {
        put(address, call.allocate_on(len, None, stream)?)
    }
    fn cuMemFreeAsync | hipFreeAsync(address: usize, stream: Handle) { call.free_on(address, stream) }

    fn cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(to: usize, from: usize, len: usize, stream: Handle) {
        call.copy(Side::linear(Device, to), Side::linear(Host, from), [len, 1, 1], stream)
    }
    fn cuMemcpyDtoHAsync_v2 | hipMemcpyDtoHAsync(to: usize, from: usize, len: usize, stream: Handle) {
        call.copy(Side::linear(Host, to), Side::linear(Device, from), [len, 1, 1], stream)
    }
    fn cuMemcpyDtoDAsync_v2 | hipMemcpyDtoDAsync(to: usize, from: usize, len: usize, stream: Handle) {
        call.copy(Side::linear(Device, to), Side::linear(Device, from), [len, 1, 1], stream)
    }
    fn cuMemcpyPeerAsync(to: usize, to_context: Handle, from: usize, from_context: Handle, len: usize, stream: Handle) {
        let (to, from) = (Side::linear(Peer(to_context), to), Side::linear(Peer(from_context), from));
        call.copy(to, from, [len, 1, 1], stream)
    }
    fn hipMemcpyPeerAsync(to: usize, to_device: i32, from: usize, from_device: i32, len: usize, stream: Handle) {
        let devices = [call.device(to_device)?, call.device(from_device)?];
        let [there, here] = devices.map(|device| Peer(call.primary(device)));
        call.copy(Side::linear(there, to), Side::linear(here, from), [len, 1, 1], stream)
    }
    fn cuMemcpy2DAsync_v2(copy: *const Pitched<Side2d, 2>, stream: Handle) {
        let Pitched { from, to, size: [width, height] } = copy.as_ref().ok_or(INVALID_VALUE)?;
        call.copy_pitched(to.side(*width)?, from.side(*width)?, [*width, *height, 1], stream)
    }
    fn cuMemcpy3DAsync_v2(copy: *const Copy3d, stream: Handle) {
        let (to, from, size) = copy.as_ref().ok_or(INVALID_VALUE)?.sides()?;
        call.copy(to, from, size, stream)
    }
    fn hipMemcpy2DAsync(
        to: usize, to_pitch: usize, from: usize, from_pitch: usize,
        width: usize, height: usize, kind: u32, stream: Handle
    ) {
        let (here, there) = direction(kind)?;
        let to = Side { space: there, address: to, steps: [to_pitch, 0] };
        let from = Side { space: here, address: from, steps: [from_pitch, 0] };
        call.copy_pitched(to, from, [width, height, 1], stream)
    }

    fn cuMemsetD8Async | hipMemsetD8Async(to: usize, value: u8, count: usize, stream: Handle) {
        call.fill(to, value, count, stream)
    }
    fn cuMemsetD16Async | hipMemsetD16Async(to: usize, value: u16, count: usize, stream: Handle) {
        call.fill(to, value, count, stream)
    }
    fn cuMemsetD32Async | hipMemsetD32Async(to: usize, value: u32, count: usize, stream: Handle) {
        call.fill(to, value, count, stream)
    }
}
