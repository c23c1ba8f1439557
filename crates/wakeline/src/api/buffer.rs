//! Typed memory on a device.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;
use wakeline_hal::support::fork::Local;

use crate::engine::{Allocation, Span};
use crate::{Device, Error, ErrorKind, Result, SLICE_ALIGN, Slice, SliceMut};

/// What a buffer can hold: any plain data.
///
/// Every [`Pod`] type has it, and it cannot be implemented otherwise. The `bytemuck` crate can derive
/// `Pod`. Making a buffer fails for a type of no size, or one aligned to over [`SLICE_ALIGN`].
///
/// ```
/// #[derive(Clone, Copy)]
/// #[repr(C)]
/// struct Point(f32, f32);
///
/// // SAFETY: all bits are valid for its fields, and it has no padding.
/// unsafe impl wakeline::Zeroable for Point {}
/// // SAFETY: as above.
/// unsafe impl wakeline::Pod for Point {}
///
/// let points = wakeline::Device::open("cpu")?.stream()?.upload(&[Point(0.0, 1.0)])?;
/// # Ok::<(), wakeline::Error>(())
/// ```
pub trait Element: Pod + Send + Sync {}

impl<T: Pod + Send + Sync> Element for T {}

/// The size of `len` elements.
pub(crate) fn bytes_of<T: Element>(len: usize) -> Result<usize> {
    let name = std::any::type_name::<T>;
    if !(1..).contains(&size_of::<T>()) || align_of::<T>() > SLICE_ALIGN {
        let why = format_args!("it must have a size, and an alignment of at most {SLICE_ALIGN}");
        return Err(Error::invalid(format_args!("{} cannot be an element: {why}", name())));
    }
    len.checked_mul(size_of::<T>()).ok_or_else(|| {
        let message = format_args!("the size of {len} elements of {} overflows", name());
        Error::new(ErrorKind::OutOfMemory, message)
    })
}

/// An array on a device.
///
/// It knows its last write and the reads since, so any stream of its device may use it with no
/// explicit ordering. It may be dropped at any time: queued work keeps the memory.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let mut buffer = stream.zeros::<u16>(4)?;
/// stream.fill(buffer.slice_mut(1..3)?, 7)?;
/// assert_eq!(wakeline::block_on(stream.download(&buffer))?, [0, 7, 7, 0]);
/// # Ok::<(), wakeline::Error>(())
/// ```
pub struct Buffer<T> {
    pub(super) allocation: Local<Arc<Allocation>>,
    element: PhantomData<fn() -> T>,
}

impl<T: Element> Buffer<T> {
    pub(super) fn span(&self) -> Span<'_> {
        Span::whole(&self.allocation)
    }

    pub(super) fn new(allocation: Arc<Allocation>) -> Self {
        Self { allocation: Local::new(allocation), element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        // Only a graph's placeholder, which is then refused, can have elements of no size.
        self.allocation.bytes / size_of::<T>().max(1)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device that it is on.
    pub fn device(&self) -> &Device {
        Device::of(&self.allocation.device)
    }

    /// A slice of it to read. One for a kernel starts at a multiple of the device's
    /// [`slice_align`](crate::DeviceInfo::slice_align) in bytes.
    ///
    /// ```
    /// let buffer = wakeline::Device::open("cpu")?.stream()?.zeros::<f32>(1000)?;
    /// let for_a_kernel = buffer.slice(wakeline::SLICE_ALIGN / size_of::<f32>()..)?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The range is not within the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::from(self).slice(range)
    }

    /// A slice of it to write.
    ///
    /// # Errors
    /// The range is not within the buffer.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<SliceMut<'_, T>> {
        SliceMut::from(self).slice_mut(range)
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Buffer<{}>({} on {})",
            std::any::type_name::<T>(),
            self.len(),
            self.device().info()
        )
    }
}
