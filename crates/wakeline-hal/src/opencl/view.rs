//! Sub-buffers, through which a kernel sees a slice, and through which all commands reach a part.
//!
//! OpenCL leaves it undefined to write a buffer while one of its sub-buffers is in use. Parts of one buffer
//! are used at the same time, so no command of a part may name the whole.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cl3::memory::{CL_BUFFER_CREATE_TYPE_REGION, create_sub_buffer};

use super::Context;
use super::handle::{Call, Owned};
use super::memory::ClMemory;
use crate::support::sync::Mutex;
use crate::{RawBuffer, Region, Result};

/// The most sub-buffers that a buffer keeps for slices. PoCL visits each at every use of their parent.
const MOST_KEPT: usize = 64;

/// Sub-buffers by their offsets and lengths. The lock is held while one is made, which runs no callback.
/// Otherwise two threads could both make one, and on some drivers the spare could not be released.
type SubBuffers = Mutex<BTreeMap<[usize; 2], Owned>>;

/// A buffer's sub-buffers. Each is made at its first use, and stays until the buffer is freed.
#[derive(Default)]
pub(super) struct Views {
    slices: SubBuffers,
    parts: SubBuffers,
    /// Whether the whole buffer too is reached through a sub-buffer, because it has many parts and the
    /// driver would visit them all.
    spans_whole: AtomicBool,
}

impl Views {
    /// Whether the buffer may be reused. The next owner must not pay for the sub-buffers of many parts, nor
    /// find that it can get none for its slices, which would then be copied for each launch.
    pub fn suit_another_owner(&self, context: &Context) -> bool {
        self.parts.lock().len() < MOST_KEPT
            && (context.releases_views || self.slices.lock().len() < MOST_KEPT)
    }
}

impl ClMemory {
    /// Where byte `offset` is, in a buffer that is no sub-buffer.
    pub fn outermost(&self, offset: usize) -> Location {
        let (parent, start) = self.parent.unwrap_or((self.buffer.raw(), 0));
        (parent, start + offset)
    }

    fn sub_buffer(&self, [offset, bytes]: [usize; 2]) -> Result<Owned> {
        // A sub-buffer can have none of its own.
        let (parent, start) = self.outermost(offset);
        let (kind, range) = (CL_BUFFER_CREATE_TYPE_REGION, [start, bytes]);
        // SAFETY: `range` has the layout of a `cl_buffer_region`, and is within the buffer.
        let made = unsafe { create_sub_buffer(parent, 0, kind, range.as_ptr().cast()) };
        made.call("clCreateSubBuffer").map(Owned::memory)
    }
}

/// A `cl_mem`, and an offset in it.
pub(super) type Location = (*mut c_void, usize);

/// Where a region of device memory starts.
#[inline]
pub(super) fn locate(region: &Region) -> Result<Location> {
    let memory = region.native::<ClMemory>();
    let own = match region.block.own_range().filter(|own| own.len() < memory.bytes) {
        Some(own) => own,
        // Only an untracked buffer can still name the whole.
        None if memory.views.spans_whole.load(Relaxed) => 0..memory.bytes,
        None => return Ok((memory.buffer.raw(), region.offset)),
    };
    let (range, mut parts) = ([own.start, own.len()], memory.views.parts.lock());
    if parts.len() >= MOST_KEPT && memory.context.visits_views {
        memory.views.spans_whole.store(true, Relaxed);
    }
    let part = match parts.get(&range) {
        Some(part) => part.raw(),
        None => parts.entry(range).or_insert(memory.sub_buffer(range)?).raw(),
    };
    Ok((part, region.offset - own.start))
}

pub(super) fn export(region: &Region) -> Result<RawBuffer> {
    locate(region).map(|(handle, offset)| RawBuffer::new(handle, offset, region.bytes))
}

/// PoCL's major version, by the versions of the device and of its driver, if that is PoCL. One that cannot
/// be read counts as the newest.
pub(super) fn pocl_version(device: &str, driver: &str) -> Option<u32> {
    let major = driver.split('.').next().and_then(|major| major.parse().ok());
    device.to_lowercase().contains("pocl").then_some(major.unwrap_or(u32::MAX))
}

/// A `cl_mem` that starts where a region does.
pub(super) enum View {
    /// It lives as long as the region's memory.
    Kept(*mut c_void),
    /// It is for one command, and is released after it.
    Temporary(Owned),
    /// There can be none, so a kernel has to be given a copy.
    None,
}

#[inline]
pub(super) fn view(context: &Context, region: &Region) -> Result<View> {
    if let (buffer, 0) = locate(region)? {
        return Ok(View::Kept(buffer));
    }
    // Only a device that wants more than `SLICE_ALIGN` has such regions.
    if !region.offset.is_multiple_of(context.align) {
        return Ok(View::None);
    }
    let (memory, range) = (region.native::<ClMemory>(), [region.offset, region.bytes]);
    let mut kept = memory.views.slices.lock();
    Ok(match kept.get(&range) {
        Some(slice) => View::Kept(slice.raw()),
        None if kept.len() < MOST_KEPT => {
            View::Kept(kept.entry(range).or_insert(memory.sub_buffer(range)?).raw())
        }
        None if context.releases_views => View::Temporary(memory.sub_buffer(range)?),
        None => View::None,
    })
}
