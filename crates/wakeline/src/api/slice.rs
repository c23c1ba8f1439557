//! Borrowed ranges of a buffer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use wakeline_hal::Type;

use super::buffer::bytes_of;
use crate::engine::Span;
use crate::{Buffer, Element, Error, Result};

/// A range of a [`Buffer`] to read. Streams order themselves on the whole buffer, not the range.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let buffer = stream.upload(&[1, 2, 3, 4])?;
/// assert_eq!(wakeline::block_on(stream.download(buffer.slice(2..)?))?, [3, 4]);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    pub(crate) span: Span<'a>,
    element: PhantomData<fn() -> T>,
}

/// A range of a [`Buffer`] to write. Streams order themselves on the whole buffer, not the range.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let mut buffer = stream.zeros(4)?;
/// stream.write(buffer.slice_mut(..2)?, &[1, 2])?;
/// assert_eq!(wakeline::block_on(stream.download(&buffer))?, [1, 2, 0, 0]);
/// # Ok::<(), wakeline::Error>(())
/// ```
pub struct SliceMut<'a, T>(pub(crate) Slice<'a, T>);

impl<'a, T: Element> Slice<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.bytes / size_of::<T>().max(1)
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A slice of this slice.
    ///
    /// # Errors
    /// The range is not within it.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { span: self.span.part(range, size_of::<T>().max(1))?, ..self })
    }

    /// The same bytes, as elements of another type.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let arena = stream.upload(&[0u8; 64])?;
    /// assert_eq!(arena.slice(16..48)?.cast::<f32>()?.len(), 8);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The bytes are no whole number of `U`s, or do not start aligned as [`Buffer::cast`] says.
    pub fn cast<U: Element>(self) -> Result<Slice<'a, U>> {
        let to = Type::of::<U>();
        let checked = bytes_of::<U>(0).and_then(|_| self.span.check_cast(to));
        checked
            .map_err(|why| Error::invalid(format_args!("cannot cast a slice to {to:?}: {why}")))?;
        Ok(Slice { span: self.span, element: PhantomData })
    }
}

impl<'a, T: Element> SliceMut<'a, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A slice of this slice.
    ///
    /// # Errors
    /// The range is not within it.
    pub fn slice_mut(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self)
    }

    /// The elements before `mid` and the rest, so that one call can take both.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let mut buffer = stream.upload(&[1, 2, 3, 4])?;
    /// let (front, back) = buffer.slice_mut(..)?.split_at_mut(2)?;
    /// stream.copy(&front, back)?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `mid` is past the end.
    pub fn split_at_mut(self, mid: usize) -> Result<(Self, Self)> {
        Ok((Self(self.0.slice(..mid)?), Self(self.0.slice(mid..)?)))
    }

    /// As [`Slice::cast`].
    ///
    /// # Errors
    /// As for [`Slice::cast`].
    pub fn cast<U: Element>(self) -> Result<SliceMut<'a, U>> {
        self.0.cast().map(SliceMut)
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for Slice<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self { span: buffer.span(), element: PhantomData }
    }
}

impl<'a, T: Element> From<&'a Arc<Buffer<T>>> for Slice<'a, T> {
    fn from(buffer: &'a Arc<Buffer<T>>) -> Self {
        Self::from(&**buffer)
    }
}

impl<'a, T: Element> From<&'a Slice<'_, T>> for Slice<'a, T> {
    fn from(slice: &'a Slice<'_, T>) -> Self {
        *slice
    }
}

impl<'a, T: Element> From<&'a SliceMut<'_, T>> for Slice<'a, T> {
    fn from(slice: &'a SliceMut<'_, T>) -> Self {
        slice.0
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for SliceMut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self(Slice::from(&*buffer))
    }
}

impl<'a, T: Element> From<&'a mut SliceMut<'_, T>> for SliceMut<'a, T> {
    fn from(slice: &'a mut SliceMut<'_, T>) -> Self {
        Self(slice.0)
    }
}

impl<T: Element> fmt::Debug for Slice<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = self.span.offset / size_of::<T>().max(1);
        write!(f, "Slice({start}..{})", start + self.len())
    }
}

impl<T: Element> fmt::Debug for SliceMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mut {:?}", self.0)
    }
}
