//! One `MTLBuffer` for each allocation: Metal tracks hazards and coherence by the buffer.

use std::any::Any;
use std::sync::Arc;

use super::error::refused;
use super::{Context, native};
use crate::{Error, ErrorKind, Memory, Place, RawBuffer, Region, Result, SLICE_ALIGN};

/// Lengths are multiples of this, so that a shader may read its last element as a whole vector.
const GRAIN: usize = 16;

/// The most by which a buffer is longer than was asked for.
pub(super) const MAX_PADDING: usize = SLICE_ALIGN + GRAIN;

pub(super) struct MetalMemory {
    buffer: native::Buffer,
    /// The address of host memory, which is `skipped` bytes into the buffer.
    host: usize,
    skipped: usize,
    _context: Arc<Context>,
}

/// The buffer that a region is in, and where in that it starts.
pub(super) fn locate(region: &Region) -> (&native::Buffer, usize) {
    let memory = region.native::<MetalMemory>();
    (&memory.buffer, memory.skipped + region.offset)
}

pub(super) fn export(region: &Region) -> RawBuffer {
    let (buffer, offset) = locate(region);
    RawBuffer::new(buffer.raw(), offset, region.bytes)
}

/// A buffer that the host can address if it is `shared`.
pub(super) fn create(context: &Context, bytes: usize, shared: bool) -> Result<native::Buffer> {
    let buffer = context.device.buffer(bytes.next_multiple_of(GRAIN), shared);
    buffer.ok_or_else(|| refused(ErrorKind::OutOfMemory, "newBufferWithLength"))
}

impl MetalMemory {
    /// # Safety
    /// The handle is a live `MTLBuffer` of this device.
    pub unsafe fn imported(context: Arc<Context>, raw: RawBuffer) -> Result<Self> {
        // SAFETY: by this function's terms.
        let found = unsafe { context.device.retain_buffer(raw.handle) };
        let (buffer, length) = found.ok_or_else(|| Error::invalid("it is no MTLBuffer"))?;
        raw.check_within(length)?;
        Ok(Self { buffer, host: 0, skipped: 0, _context: context })
    }

    pub fn new(context: Arc<Context>, place: Place, bytes: usize) -> Result<Self> {
        if place == Place::Device {
            let buffer = create(&context, bytes, context.facts.unified)?;
            return Ok(Self { buffer, host: 0, skipped: 0, _context: context });
        }
        // Metal promises no alignment of a buffer's contents.
        let buffer = create(&context, bytes + SLICE_ALIGN, true)?;
        let start = buffer.contents().expose_provenance();
        if start == 0 {
            return Err(refused(ErrorKind::OutOfMemory, "contents"));
        }
        let host = start.next_multiple_of(SLICE_ALIGN);
        Ok(Self { buffer, host, skipped: host - start, _context: context })
    }
}

impl Memory for MetalMemory {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.host)
    }
}
