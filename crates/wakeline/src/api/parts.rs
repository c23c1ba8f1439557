//! The calls that consume a buffer: cutting it into parts, and changing its type.

use std::fmt;

use wakeline_hal::Type;

use super::buffer::bytes_of;
use crate::{Buffer, Element, Error, ErrorKind, Result};

/// The refusal of a call that consumes a buffer, with that buffer. `?` turns it into an [`Error`].
///
/// ```
/// let buffer = wakeline::Device::open("cpu")?.stream()?.zeros::<u8>(3)?;
/// let refusal = buffer.cast::<u16>().unwrap_err();
/// println!("{refusal}");
/// assert_eq!(refusal.into_buffer().len(), 3);
/// # Ok::<(), wakeline::Error>(())
/// ```
pub struct BufferError<T> {
    error: Error,
    buffer: Buffer<T>,
}

impl<T> BufferError<T> {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }

    /// The buffer, as it was before the call.
    pub fn into_buffer(self) -> Buffer<T> {
        self.buffer
    }
}

impl<T> fmt::Display for BufferError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for BufferError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for BufferError<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<BufferError<T>> for Error {
    fn from(refusal: BufferError<T>) -> Self {
        refusal.error
    }
}

impl<T: Element> Buffer<T> {
    /// Gives what `make` makes of it, or hands it back with the error, of which `call` says what was tried.
    fn consume<R>(
        self,
        call: fmt::Arguments<'_>,
        make: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R, BufferError<T>> {
        make(&self).map_err(|why| {
            let error = Error::new(why.kind(), format_args!("cannot {call}: {why}"));
            BufferError { error, buffer: self }
        })
    }

    /// Cuts it into two *parts*: the elements before `mid`, and the rest. Nothing is copied.
    ///
    /// A part is a buffer like any other, and is ordered and poisoned by itself. It comes after the work
    /// that was queued on the whole. The memory goes back when the last part is gone.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let (mut keys, values) = stream.zeros::<f32>(2048)?.split_at(1024)?;
    /// stream.copy(&values, &mut keys)?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// `mid` is past the end, or a part would not start at a multiple of the device's
    /// [`slice_align`](crate::DeviceInfo::slice_align) in bytes. A graph names the buffer, or it is a
    /// graph's placeholder.
    pub fn split_at(self, mid: usize) -> Result<(Self, Self), BufferError<T>> {
        let len = self.len();
        self.consume(format_args!("split a buffer of {len} elements at {mid}"), |whole| {
            let mid = whole.slice(..mid)?.span.bytes;
            Ok(whole.allocation.split_at(mid)?.map(Self::new).into())
        })
    }

    /// Cuts it into [parts](Self::split_at) of `len` elements, of which the last may be shorter.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let mut free_pages = stream.zeros::<f32>(100 * 1024)?.into_chunks(1024)?;
    /// let mut page = free_pages.pop().unwrap();
    /// stream.fill(&mut page, 1.0)?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for [`split_at`](Self::split_at), or `len` is 0, or there would be more than 16,777,216 parts.
    pub fn into_chunks(self, len: usize) -> Result<Vec<Self>, BufferError<T>> {
        self.consume(format_args!("cut a buffer into chunks of {len} elements"), |whole| {
            if len == 0 {
                return Err(Error::invalid("a chunk has at least one"));
            }
            let bytes = len.saturating_mul(size_of::<T>().max(1));
            Ok(whole.allocation.chunks(bytes)?.map(Self::new).collect())
        })
    }

    /// The same bytes, as elements of another type. Nothing is converted or copied.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let floats = stream.upload(&1.5f32.to_ne_bytes())?.cast::<f32>()?;
    /// assert_eq!(wakeline::block_on(stream.download(&floats))?, [1.5]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The bytes are no whole number of `U`s, or a graph names the buffer. Or it is a part that does
    /// not start aligned for `U`. As on a GPU, a `[f32; 4]` is aligned to 16 bytes: what counts is the
    /// largest power of two that divides the size, up to [`SLICE_ALIGN`](crate::SLICE_ALIGN).
    pub fn cast<U: Element>(self) -> Result<Buffer<U>, BufferError<T>> {
        let to = Type::of::<U>();
        self.consume(format_args!("cast a buffer to {to:?}"), |buffer| {
            bytes_of::<U>(0).and(buffer.allocation.check_consumable())?;
            buffer.span().check_cast(to).map(|()| Buffer::new(Clone::clone(&*buffer.allocation)))
        })
    }
}
