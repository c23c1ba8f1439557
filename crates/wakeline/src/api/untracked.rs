//! A buffer's memory as an argument that orders nothing.

use std::fmt;
use std::sync::Arc;

use crate::{Arg, ArgList, Buffer, Element};

/// The memory of a [`Buffer`], as an argument that waits for no other use and that no other use waits
/// for. [`Buffer::untracked`] makes one. It keeps the memory alive, and clones share it.
///
/// Only the `unsafe` calls take it, by value or by reference, and their caller rules out races. The way
/// to do that is to pass or [track](ArgList::track) the buffers that the kernel really uses.
///
/// A kernel may write it, so a CPU kernel reaches it with [`write`](crate::CpuArgs::write).
///
/// OpenCL does not define what happens when a kernel uses a whole pool while another stream uses the pool or
/// a part of it. It works on PoCL. A driver that moves whole buffers between memories may lose writes.
/// OpenCL may also give a kernel a copy of a slice, and copy it back. So write the bytes of a slice that is
/// passed only through that slice, or else track it.
///
/// ```
/// use wakeline::{ArgList, Device, Grid, Source, block_on};
///
/// let source = Source::new().cpu("mark", |_, args| {
///     let page = args.scalar::<u32>(1) as usize;
///     // SAFETY: the launch has one block, and tracks this page.
///     unsafe { args.write::<f32>(0, page * 256..(page + 1) * 256) }.fill(1.0);
/// });
/// let device = Device::open("cpu")?;
/// let (mark, stream) = (block_on(device.build(source))?.kernel("mark")?, device.stream()?);
///
/// let pool = stream.zeros::<f32>(8 * 256)?;
/// let (all, mut pages) = (pool.untracked(), pool.into_chunks(256)?);
/// let mut args = ArgList::new();
/// args.push(&all).push(3u32).track(&mut pages[3]);
/// // SAFETY: the kernel writes only the page that is tracked.
/// unsafe { stream.launch(&mark, Grid::new(1, 1), args) }?;
/// assert_eq!(block_on(device.stream()?.download(&pages[3]))?, [1.0; 256]);
/// # Ok::<(), wakeline::Error>(())
/// ```
pub struct Untracked<T>(Buffer<T>);

impl<T: Element> Buffer<T> {
    /// Its memory as an argument that orders nothing. [`Untracked`] has an example of a paged kernel, which
    /// takes a whole pool. For a kernel that works in place, pass `(x.untracked(), &mut x)`. In a loop, make it
    /// once and pass it by reference, as dropping one makes the stream record.
    pub fn untracked(&self) -> Untracked<T> {
        Untracked(Self::new(self.allocation.untracked()))
    }
}

impl<T: Element> Untracked<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<T: Element> Clone for Untracked<T> {
    fn clone(&self) -> Self {
        Self(Buffer::new(Arc::clone(&self.0.allocation)))
    }
}

impl<'a, T: Element> Arg<'a> for &'a Untracked<T> {
    fn add_to(self, list: &mut ArgList<'a>) {
        let span = self.0.span();
        list.push_buffer::<T>(span, span.untracked_access(), true);
    }
}

impl<'a, T: Element> Arg<'a> for Untracked<T> {
    fn add_to(self, list: &mut ArgList<'a>) {
        list.push_owned::<T>(Arc::clone(&self.0.allocation));
    }
}

impl<T: Element> fmt::Debug for Untracked<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "untracked {:?}", self.0)
    }
}
