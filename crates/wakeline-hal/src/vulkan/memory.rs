//! Buffers in the device's own memory, and mapped ones on the host for staging.
//!
//! A driver may allow as few as 4,096 allocations, so buffers are cut from larger blocks.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use ash::vk::{self, Handle};
use gpu_allocator::vulkan::{
    Allocation, AllocationCreateDesc, AllocationScheme, Allocator, AllocatorCreateDesc,
};
use gpu_allocator::{AllocationError, AllocationSizes, AllocatorDebugSettings, MemoryLocation};

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use crate::common::exit::Busy;
use crate::support::sync::Mutex;
use crate::support::unique_id;
use crate::{Error, ErrorKind, Memory, Place, RawBuffer, Region, Result, SLICE_ALIGN};

/// Blocks double from the first size to the second.
const BLOCKS: (u64, u64) = (4 << 20, 128 << 20);

pub(super) struct VkBuffer {
    /// No other buffer has had it, whereas the driver reuses handles.
    pub id: u64,
    raw: vk::Buffer,
    /// Where the usable bytes start. A mapping need only be aligned to 64 bytes.
    start: u64,
    /// `None` if it is another library's.
    owned: Option<(Owned<vk::Buffer>, Bound)>,
}

struct Bound(Allocation, Arc<Gpu>, Heap);

/// An allocator is locked while the driver makes a block, which takes long for a large one.
pub(super) struct Heaps([Mutex<Allocator>; 2]);

#[derive(Clone, Copy)]
enum Heap {
    /// For the user's memory, which only workers allocate.
    Main,
    /// For the little that a call needs on its caller's thread. Its blocks stay small.
    Small,
}

/// A range of a buffer, as commands name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Range {
    pub buffer: vk::Buffer,
    pub offset: u64,
    pub bytes: u64,
}

impl Range {
    #[inline]
    pub fn of(region: &Region) -> Self {
        region.native::<VkBuffer>().range(region.offset, region.bytes)
    }

    /// The `bytes` that start `offset` into it.
    pub fn part(self, offset: u64, bytes: u64) -> Self {
        Self { offset: self.offset + offset, bytes, ..self }
    }
}

pub(super) fn export(region: &Region) -> RawBuffer {
    let handle = ptr::without_provenance_mut(Range::of(region).buffer.as_raw() as usize);
    RawBuffer::new(handle, region.offset, region.bytes)
}

/// gpu-allocator has a kind only for the device's lack of memory. It keeps the driver's other codes
/// as text.
fn refusal(error: AllocationError) -> Error {
    use vk::Result as Code;
    let mut codes = [
        Code::ERROR_OUT_OF_HOST_MEMORY,
        Code::ERROR_OUT_OF_DEVICE_MEMORY,
        Code::ERROR_TOO_MANY_OBJECTS,
        Code::ERROR_MEMORY_MAP_FAILED,
        Code::ERROR_DEVICE_LOST,
    ]
    .into_iter();
    let (call, code) = match &error {
        AllocationError::OutOfMemory => {
            ("vkAllocateMemory", Some(Code::ERROR_OUT_OF_DEVICE_MEMORY))
        }
        AllocationError::Internal(text) => {
            ("vkAllocateMemory", codes.find(|code| text.ends_with(&format!("{code:?}"))))
        }
        AllocationError::FailedToMap(text) => {
            ("vkMapMemory", codes.find(|code| *text == code.to_string()))
        }
        _ => ("", None),
    };
    let known = code.and_then(|code| Err::<(), _>(code).call(call).err());
    known.unwrap_or_else(|| Error::new(ErrorKind::Driver, error))
}

impl Heaps {
    pub fn new(
        instance: &ash::Instance,
        device: &ash::Device,
        physical_device: vk::PhysicalDevice,
    ) -> Result<Self> {
        let allocator = |largest| {
            let sizes = AllocationSizes::new(BLOCKS.0, BLOCKS.0)
                .with_max_device_memblock_size(largest)
                .with_max_host_memblock_size(largest);
            let settings = AllocatorCreateDesc {
                instance: instance.clone(),
                device: device.clone(),
                physical_device,
                debug_settings: AllocatorDebugSettings::default(),
                buffer_device_address: false,
                allocation_sizes: sizes,
            };
            Allocator::new(&settings).map(Mutex::new).map_err(refusal)
        };
        Ok(Self([allocator(BLOCKS.1)?, allocator(BLOCKS.0)?]))
    }
}

impl VkBuffer {
    pub fn new(gpu: &Arc<Gpu>, place: Place, bytes: usize) -> Result<Self> {
        Self::from_heap(gpu, Heap::Main, place, bytes)
    }

    /// A small buffer on the host, which waits for no allocation of the user's.
    pub fn small(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::from_heap(gpu, Heap::Small, Place::Host, bytes)
    }

    /// Like [`small`](Self::small), but on the device.
    pub fn small_on_device(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self> {
        Self::from_heap(gpu, Heap::Small, Place::Device, bytes)
    }

    fn from_heap(gpu: &Arc<Gpu>, heap: Heap, place: Place, bytes: usize) -> Result<Self> {
        use vk::BufferUsageFlags as Touch;
        let _busy = Busy::enter()?;
        let usual = Touch::TRANSFER_SRC
            | Touch::TRANSFER_DST
            | Touch::STORAGE_BUFFER
            | Touch::UNIFORM_BUFFER;
        let (location, usage, padding) = match place {
            // For the grids of graphs, and for the work of other libraries.
            Place::Device => {
                let drawn = Touch::INDIRECT_BUFFER | Touch::VERTEX_BUFFER | Touch::INDEX_BUFFER;
                (MemoryLocation::GpuOnly, usual | drawn, 0)
            }
            // Always coherent, and cached where there is such a type: the host reads it too.
            Place::Host => (MemoryLocation::GpuToCpu, usual, SLICE_ALIGN),
        };
        // A kernel sees whole words.
        let size = (bytes.next_multiple_of(4) + padding) as u64;
        let (device, info) = (&gpu.device, vk::BufferCreateInfo::default().size(size).usage(usage));
        // SAFETY: the size is above 0.
        let raw = unsafe { device.create_buffer(&info, None) }.call("vkCreateBuffer")?;
        let raw = Owned::new(gpu, raw, ash::Device::destroy_buffer);
        // SAFETY: the buffer is alive.
        let requirements = unsafe { device.get_buffer_memory_requirements(raw.raw()) };
        let allocation = gpu.heaps.0[heap as usize].lock().allocate(&AllocationCreateDesc {
            name: "",
            requirements,
            location,
            linear: true,
            allocation_scheme: AllocationScheme::GpuAllocatorManaged,
        });
        let memory = Bound(allocation.map_err(refusal)?, gpu.clone(), heap);
        // SAFETY: the memory meets the buffer's requirements, and is bound to nothing else.
        unsafe { device.bind_buffer_memory(raw.raw(), memory.0.memory(), memory.0.offset()) }
            .call("vkBindBufferMemory")?;
        let mapped = memory.0.mapped_ptr().filter(|_| place == Place::Host);
        let start = mapped.map_or(0, |at| at.addr().get().wrapping_neg() % SLICE_ALIGN) as u64;
        Ok(Self { id: unique_id(), raw: raw.raw(), start, owned: Some((raw, memory)) })
    }

    pub fn imported(handle: *mut c_void) -> Self {
        let raw = vk::Buffer::from_raw(handle.addr() as u64);
        Self { id: unique_id(), raw, start: 0, owned: None }
    }

    /// A small buffer that holds `data`.
    pub fn holding(gpu: &Arc<Gpu>, data: &[u8]) -> Result<Self> {
        let mut buffer = Self::small(gpu, data.len())?;
        buffer.bytes_mut()[..data.len()].copy_from_slice(data);
        Ok(buffer)
    }

    /// The bytes of a buffer on the host, from the start of the `VkBuffer`, where they are aligned
    /// for a binding. Such a buffer is then named by [`whole`](Self::whole).
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        let mapped = self.owned.as_mut().and_then(|(_, memory)| memory.0.mapped_slice_mut());
        mapped.expect("host memory is mapped")
    }

    /// The first `bytes` of the `VkBuffer`.
    pub fn whole(&self, bytes: usize) -> Range {
        Range { buffer: self.raw, offset: 0, bytes: bytes as u64 }
    }

    #[inline]
    fn range(&self, offset: usize, bytes: usize) -> Range {
        self.whole(0).part(self.start + offset as u64, bytes as u64)
    }
}

impl Memory for VkBuffer {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        let mapped = self.owned.as_ref().and_then(|(_, memory)| memory.0.mapped_ptr());
        mapped.map_or(ptr::null_mut(), |at| at.as_ptr().cast::<u8>().wrapping_add(self.start as _))
    }
}

impl Drop for Bound {
    fn drop(&mut self) {
        let Some(_busy) = Busy::try_enter() else { return };
        // It fails only for an allocation that is not the allocator's.
        _ = self.1.heaps.0[self.2 as usize].lock().free(std::mem::take(&mut self.0));
    }
}
