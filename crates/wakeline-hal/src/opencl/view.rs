//! Sub-buffers, through which a kernel sees a slice.

use std::collections::BTreeMap;
use std::ffi::c_void;

use cl3::memory::{CL_BUFFER_CREATE_TYPE_REGION, create_sub_buffer};

use super::Context;
use super::handle::{Call, Owned};
use super::memory::{ClMemory, buffer};
use crate::support::sync::Mutex;
use crate::{Region, Result};

/// The most sub-buffers that a buffer keeps. PoCL visits each at every use of their parent.
const MOST_KEPT: usize = 64;

/// A buffer's sub-buffers, by their offsets and lengths. They stay until it is freed.
#[derive(Default)]
pub(super) struct Views(Mutex<BTreeMap<[usize; 2], Owned>>);

impl Views {
    pub fn is_full(&self) -> bool {
        self.0.lock().len() >= MOST_KEPT
    }
}

/// Whether a sub-buffer may be released while its parent is in use, by the versions of the device
/// and of its driver. PoCL 7.1 crashes and 3.1 does not. Those between have not been tried.
pub(super) fn may_release(device: &str, driver: &str) -> bool {
    let major = driver.split('.').next().and_then(|major| major.parse::<u32>().ok());
    !device.to_lowercase().contains("pocl") || major.is_some_and(|major| major <= 3)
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
    if region.offset == 0 {
        return Ok(View::Kept(buffer(region)));
    }
    // Only a device that wants more than `SLICE_ALIGN` has such regions.
    if !region.offset.is_multiple_of(context.align) {
        return Ok(View::None);
    }
    let range = [region.offset, region.bytes];
    let create = || {
        let (kind, range) = (CL_BUFFER_CREATE_TYPE_REGION, range.as_ptr().cast());
        // SAFETY: `range` has the layout of a `cl_buffer_region`, and is within the buffer.
        let part = unsafe { create_sub_buffer(buffer(region), 0, kind, range) };
        part.call("clCreateSubBuffer").map(Owned::memory)
    };
    // The lock is held while the sub-buffer is made, which runs no callback. Otherwise two threads could
    // both make one, and on some drivers the spare could not be released.
    let mut kept = region.native::<ClMemory>().views.0.lock();
    Ok(match kept.get(&range) {
        Some(part) => View::Kept(part.raw()),
        None if kept.len() < MOST_KEPT => View::Kept(kept.entry(range).or_insert(create()?).raw()),
        None if context.releases_views => View::Temporary(create()?),
        None => View::None,
    })
}
