//! Pinned memory that the user owns.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use wakeline_hal::{Backing, Region};

use super::buffer::bytes_of;
use crate::engine::Block;
use crate::{Device, Element, Result};
use wakeline_hal::support::fork::Local;

/// An array in pinned host memory, which the device copies to and from directly.
///
/// [`write_from`](crate::Stream::write_from) and [`download_into`](crate::Stream::download_into)
/// take it by value and hand it back, so it cannot be touched while the device has it.
///
/// ```
/// # wakeline::block_on(async {
/// let device = wakeline::Device::open("cpu")?;
/// let stream = device.stream()?;
/// let frame = stream.upload(&[1u8, 2, 3])?;
/// let host = device.pinned::<u8>(3).await?;
/// let host = stream.download_into(&frame, host).await?;
/// assert_eq!(*host, [1, 2, 3]);
/// # Ok::<(), wakeline::Error>(()) }).unwrap();
/// ```
pub struct HostBuffer<T> {
    data: NonNull<[T]>,
    owner: Local<(Option<Arc<Block>>, Device)>,
}

// SAFETY: it owns its elements, as a `Box<[T]>` does.
unsafe impl<T: Send> Send for HostBuffer<T> {}
// SAFETY: as above.
unsafe impl<T: Sync> Sync for HostBuffer<T> {}

impl<T: Element> HostBuffer<T> {
    /// Takes and zeroes memory from the device's pool. May block.
    pub(crate) fn allocate(device: Device, len: usize) -> Result<Self> {
        let bytes = bytes_of::<T>(len)?;
        let block = (bytes > 0).then(|| device.state().staging.take_blocking(bytes)).transpose()?;
        let address =
            block.as_ref().map(|block| block.memory()).transpose()?.map(|memory| memory.host());
        let start = address.and_then(NonNull::new).map_or(NonNull::<T>::dangling(), NonNull::cast);
        // SAFETY: the block is ours alone, and long and aligned enough for `len` elements.
        unsafe { start.write_bytes(0, len) };
        Ok(Self {
            data: NonNull::slice_from_raw_parts(start, len),
            owner: Local::new((block, device)),
        })
    }

    /// The device that it is pinned for.
    pub fn device(&self) -> &Device {
        &self.owner.1
    }

    pub(crate) fn region(&self) -> Option<Region> {
        let block = self.owner.0.clone()?;
        Some(Region { block, offset: 0, bytes: self.data.len() * size_of::<T>() })
    }
}

impl<T> Deref for HostBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the memory is initialised, and while a transfer uses it, nobody has `self`.
        unsafe { self.data.as_ref() }
    }
}

impl<T> DerefMut for HostBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `deref`.
        unsafe { self.data.as_mut() }
    }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer<{}>({})", std::any::type_name::<T>(), self.data.len())
    }
}
