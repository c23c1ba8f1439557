//! The calls that make, fill and copy buffers.

use std::ops::RangeBounds;

use wakeline_hal::support::within;

use super::buffer::bytes_of;
use crate::engine::{
    Access, Span,
    calls::{self, Sink},
};
use crate::{
    Buffer, Download, Element, Error, Event, HostBuffer, Rect, Result, Slice, SliceMut, Stream,
    Transfer,
};

fn check_lengths(call: &str, from: usize, to: usize) -> Result<()> {
    if from == to {
        return Ok(());
    }
    Err(Error::invalid(format_args!(
        "{call}: the source has {from} elements, but the target has {to}"
    )))
}

/// The span of `slice`, which is the `role` of `call`, if `sink` can use it.
fn own<'a, T>(sink: &impl Sink, call: &str, role: &str, slice: &Slice<'a, T>) -> Result<Span<'a>> {
    sink.check_buffer(&slice.span, format_args!("the {role} of {call}")).map(|()| slice.span)
}

pub(super) fn fill<T: Element>(sink: &mut impl Sink, to: SliceMut<'_, T>, value: T) -> Result<()> {
    calls::fill(sink, own(sink, "fill", "target", &to.0)?, bytemuck::bytes_of(&value))
}

pub(super) fn copy<T: Element>(
    sink: &mut impl Sink,
    from: Slice<'_, T>,
    SliceMut(to): SliceMut<'_, T>,
) -> Result<()> {
    let (source, target) = (own(sink, "copy", "source", &from)?, own(sink, "copy", "target", &to)?);
    check_lengths("copy", from.len(), to.len())?;
    calls::copy(sink, source, target)
}

pub(super) fn copy_within<T: Element>(
    sink: &mut impl Sink,
    SliceMut(buffer): SliceMut<'_, T>,
    from: impl RangeBounds<usize>,
    to: usize,
) -> Result<()> {
    own(sink, "copy_within", "buffer", &buffer)?;
    let from = within(from, buffer.len())?;
    let to = within(to..to.saturating_add(from.len()), buffer.len())?;
    if from.start < to.end && to.start < from.end {
        return Err(Error::invalid(format_args!(
            "copy_within: the source {from:?} and the target {to:?} overlap, which no driver allows; \
             copy through another buffer"
        )));
    }
    calls::copy(sink, buffer.slice(from)?.span, buffer.slice(to)?.span)
}

pub(super) fn copy_2d<T: Element>(
    sink: &mut impl Sink,
    from: Slice<'_, T>,
    SliceMut(to): SliceMut<'_, T>,
    rect: Rect,
) -> Result<()> {
    let source = own(sink, "copy_2d", "source", &rect.extent(rect.source, "source", from)?)?;
    let target = own(sink, "copy_2d", "target", &rect.extent(rect.target, "target", to)?)?;
    // These overflow only where they are not used: in an empty rectangle, and as a single row's pitch.
    let [from_pitch, to_pitch, width] = [rect.source.pitch, rect.target.pitch, rect.width]
        .map(|len| len.saturating_mul(size_of::<T>()));
    calls::copy_2d(sink, (source, from_pitch), (target, to_pitch), width, rect.height)
}

impl Stream {
    /// A buffer with any contents.
    fn allocate<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.state().check()?;
        self.state().allocate(bytes_of::<T>(len)?).map(Buffer::new)
    }

    /// A buffer of `len` zeros.
    ///
    /// # Errors
    /// The size overflows or exceeds the device's memory. Memory that the driver turns out not to
    /// have may fail the stream later; [`Device::alloc`](crate::Device::alloc) avoids that.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(len)?;
        self.fill(&mut buffer, T::zeroed()).map(|()| buffer)
    }

    /// A buffer of `len` elements that hold anything, which saves the fill of [`zeros`](Self::zeros).
    /// No work is queued.
    ///
    /// ```
    /// use wakeline::{Device, Grid, Out, Source, block_on};
    ///
    /// // SAFETY: blocks write disjoint ranges.
    /// let source = Source::new().cpu("ones", |block, args| unsafe { args.write(0, block.range()) }.fill(1u8));
    /// let device = Device::open("cpu")?;
    /// let (ones, stream) = (block_on(device.build(source))?.kernel("ones")?, device.stream()?);
    /// // SAFETY: the kernel writes all four elements, and they are read only after that.
    /// let mut x = unsafe { stream.uninit::<u8>(4) }?;
    /// unsafe { stream.launch(&ones, Grid::new(1, 4), (Out(&mut x),)) }?;
    /// assert_eq!(block_on(stream.download(&x))?, [1; 4]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Safety
    /// Nothing depends on an element before it has been written. It may hold what an earlier buffer did,
    /// or another process's data.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub unsafe fn uninit<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        self.allocate(len)
    }

    /// A buffer that holds `data`, which is copied before this returns.
    ///
    /// # Errors
    /// As for [`zeros`](Self::zeros).
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = self.allocate(data.len())?;
        self.write(&mut buffer, data).map(|()| buffer)
    }

    /// Replaces the contents of `to` with `data`, which is copied before this returns.
    ///
    /// # Errors
    /// The lengths differ.
    pub fn write<'a, T: Element>(&self, to: impl Into<SliceMut<'a, T>>, data: &[T]) -> Result<()> {
        let to = to.into().0;
        let span = own(&self.state(), "write", "target", &to)?;
        check_lengths("write", data.len(), to.len())?;
        self.state().write(bytemuck::cast_slice(data), span)
    }

    /// Sets every element of `to` to `value`.
    ///
    /// # Errors
    /// Only those that [any call](Self) has.
    pub fn fill<'a, T: Element>(&self, to: impl Into<SliceMut<'a, T>>, value: T) -> Result<()> {
        fill(&mut self.state(), to.into(), value)
    }

    /// Copies `from` to `to`.
    ///
    /// # Errors
    /// The lengths differ.
    pub fn copy<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        copy(&mut self.state(), from.into(), to.into())
    }

    /// Copies the elements in `from` to those from `to` on, within one buffer.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let mut buffer = stream.upload(&[1, 2, 3, 4, 5])?;
    /// stream.copy_within(&mut buffer, ..2, 3)?;
    /// assert_eq!(wakeline::block_on(stream.download(&buffer))?, [1, 2, 3, 1, 2]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// A range is not within the buffer, or the two overlap.
    pub fn copy_within<'a, T: Element>(
        &self,
        buffer: impl Into<SliceMut<'a, T>>,
        from: impl RangeBounds<usize>,
        to: usize,
    ) -> Result<()> {
        copy_within(&mut self.state(), buffer.into(), from, to)
    }

    /// Copies `from`, a buffer of any device, to `to`, a buffer of this one. The driver does it
    /// where both devices are CUDA's or both HIP's. Otherwise it passes through host memory.
    ///
    /// ```
    /// use wakeline::{Device, block_on};
    ///
    /// let (here, there) = (Device::open("cpu")?.stream()?, Device::open("cpu")?.stream()?);
    /// let mut copy = here.zeros(3)?;
    /// here.copy_peer(&there.upload(&[1, 2, 3])?, &mut copy)?;
    /// assert_eq!(block_on(here.download(&copy))?, [1, 2, 3]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The lengths differ, or the other device has failed.
    pub fn copy_peer<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into().0);
        let (source, target) = (from.span, own(&self.state(), "copy_peer", "target", &to)?);
        check_lengths("copy_peer", from.len(), to.len())?;
        self.state().copy_peer(source, target)
    }

    /// Copies a rectangle from one image to another. See [`Rect`].
    ///
    /// # Errors
    /// The rectangle does not fit one of the images.
    pub fn copy_2d<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
        rect: Rect,
    ) -> Result<()> {
        copy_2d(&mut self.state(), from.into(), to.into(), rect)
    }

    /// The contents of `from`, as they are at this point in the stream. The copy is queued now.
    ///
    /// # Errors
    /// The future gives the call's refusal, or the failure of the work before the copy.
    pub fn download<'a, T: Element>(&self, from: impl Into<Slice<'a, T>>) -> Download<T> {
        let span = own(&self.state(), "download", "source", &from.into());
        let queued = span.and_then(|span| self.state().read(span));
        match queued {
            Ok(staged) => Download::new(Event::new(self.state().record()), staged, self.device()),
            Err(error) => Download::new(Event::failed(&error), None, self.device()),
        }
    }

    /// Like [`write`](Self::write), but with no copy on the host. The future hands `host` back.
    ///
    /// # Errors
    /// As for [`download_into`](Self::download_into).
    pub fn write_from<'a, T: Element>(
        &self,
        to: impl Into<SliceMut<'a, T>>,
        host: HostBuffer<T>,
    ) -> Transfer<T> {
        let to = to.into().0;
        let span = own(&self.state(), "write_from", "target", &to);
        let span =
            span.and_then(|span| check_lengths("write_from", host.len(), to.len()).map(|()| span));
        self.transfer_pinned(span.map(|span| (span, span.replaced())), host)
    }

    /// Like [`download`](Self::download), but straight into `host`, which the future hands back.
    ///
    /// # Errors
    /// The future gives the call's refusal, such as for lengths that differ, or the failure of the
    /// work. [`Transfer::accepted`] recovers `host` from a refusal.
    pub fn download_into<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        host: HostBuffer<T>,
    ) -> Transfer<T> {
        let from = from.into();
        let span = own(&self.state(), "download_into", "source", &from);
        let span = span
            .and_then(|span| check_lengths("download_into", from.len(), host.len()).map(|()| span));
        self.transfer_pinned(span.map(|span| (span, Access::Read)), host)
    }

    fn transfer_pinned<T: Element>(
        &self,
        side: Result<(Span<'_>, Access)>,
        host: HostBuffer<T>,
    ) -> Transfer<T> {
        let queued = side.and_then(|side| {
            let what = "the host buffer is pinned memory";
            self.state().device.check_owns(&host.device().0, what, "stream")?;
            self.state().check()?;
            self.state().transfer(host.region().map(|region| (region, None)), side, 0)
        });
        Transfer::new(queued.map(|()| Event::new(self.state().record())), host)
    }
}
