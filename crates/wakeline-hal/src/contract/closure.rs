//! What a CPU kernel sees: its block and its arguments.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::panic::{Location, resume_unwind};
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::support::within;
use crate::{Argument, Launch, Region, Type};

/// A kernel of the CPU device.
pub type Body = Arc<dyn Fn(&CpuBlock, &CpuArgs) + Send + Sync>;

/// Bytes that the runtime keeps alive until the work that names them is done.
#[derive(Clone, Copy)]
pub(crate) struct Bytes {
    pub start: *mut u8,
    pub len: usize,
}

// SAFETY: the runtime orders all access to the bytes, from whichever thread.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl From<&Region> for Bytes {
    fn from(region: &Region) -> Self {
        Self { start: region.host(), len: region.bytes }
    }
}

/// The block that one call of a CPU kernel does the work of.
///
/// ```
/// # use wakeline_hal::{CpuArgs, CpuBlock};
/// fn count(block: &CpuBlock, args: &CpuArgs) {
///     let mine = block.range_within(args.len(0));
///     // SAFETY: blocks write disjoint ranges.
///     let out = unsafe { args.write::<u64>(0, mine.clone()) };
///     out.iter_mut().zip(mine).for_each(|(out, index)| *out = index as u64);
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuBlock {
    pub(crate) index: [usize; 3],
    pub(crate) blocks: [usize; 3],
    pub(crate) size: [usize; 3],
    pub(crate) shared: usize,
}

impl CpuBlock {
    /// Its place in the grid, as x, y and z.
    pub fn index(&self) -> [usize; 3] {
        self.index
    }

    /// The grid's blocks along each side.
    pub fn blocks(&self) -> [usize; 3] {
        self.blocks
    }

    /// Its threads along each side.
    pub fn size(&self) -> [usize; 3] {
        self.size
    }

    /// The bytes of shared memory that the launch asked for in all, to size the kernel's locals by.
    pub fn shared(&self) -> usize {
        self.shared
    }

    /// The global indices of its threads along x, y and z.
    #[inline]
    pub fn ranges(&self) -> [Range<usize>; 3] {
        [0, 1, 2].map(|side| {
            self.index[side] * self.size[side]..(self.index[side] + 1) * self.size[side]
        })
    }

    /// The global indices of its threads along x. The last block's may pass the end of the data.
    #[inline]
    pub fn range(&self) -> Range<usize> {
        let [x, _, _] = self.ranges();
        x
    }

    /// The part of [`range`](Self::range) that is below `len`.
    #[inline]
    pub fn range_within(&self, len: usize) -> Range<usize> {
        self.range().start.min(len)..self.range().end.min(len)
    }
}

#[derive(Clone)]
pub(crate) enum CpuArg {
    Buffer { bytes: Option<Bytes>, element: Type, written: bool },
    Scalar { bytes: SmallVec<[u8; 16]>, of: Type },
    Shared(usize),
}

impl fmt::Display for CpuArg {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Buffer { .. } => f.write_str("a buffer"),
            Self::Scalar { of, .. } => write!(f, "a scalar {of:?}"),
            Self::Shared(_) => f.write_str("shared memory"),
        }
    }
}

impl From<&Argument> for CpuArg {
    #[inline]
    fn from(arg: &Argument) -> Self {
        match *arg {
            Argument::Buffer { ref region, element, written } => {
                Self::Buffer { bytes: region.as_ref().map(Bytes::from), element, written }
            }
            Argument::Scalar { ref bytes, of } => {
                Self::Scalar { bytes: SmallVec::from_slice(bytes), of }
            }
        }
    }
}

/// The arguments of a CPU kernel, by their place in the launch.
///
/// A method panics on a wrong place, type, range or direction. That fails the stream with an
/// error that says which, and prints nothing.
///
/// ```
/// // To be launched with (2.0f32, &x, &mut y).
/// # use wakeline_hal::{CpuArgs, CpuBlock};
/// fn scale(block: &CpuBlock, args: &CpuArgs) {
///     let (a, mine) = (args.scalar::<f32>(0), block.range_within(args.len(1)));
///     let x = args.read::<f32>(1, mine.clone());
///     // SAFETY: blocks write disjoint ranges.
///     let y = unsafe { args.write::<f32>(2, mine) };
///     y.iter_mut().zip(x).for_each(|(y, x)| *y = a * x);
/// }
/// ```
pub struct CpuArgs(pub(crate) SmallVec<[CpuArg; 4]>);

#[cold]
#[track_caller]
fn refuse(index: usize, why: impl fmt::Display) -> ! {
    let message = format!("argument {index} {why} (at {})", Location::caller());
    if cfg!(panic = "unwind") { resume_unwind(Box::new(message)) } else { panic!("{message}") }
}

impl CpuArgs {
    #[inline]
    pub(crate) fn new(launch: &Launch) -> Self {
        let mut all: SmallVec<_> = launch.args.iter().map(CpuArg::from).collect();
        launch.shared_args.iter().for_each(|arg| all.insert(arg.place, CpuArg::Shared(arg.bytes)));
        Self(all)
    }

    /// Replaces what came from [`Launch::args`] at `index`, a count that leaves out `Shared` arguments.
    #[inline]
    pub(crate) fn replace(&mut self, index: usize, new: CpuArg) {
        let mut counted = self.0.iter_mut().filter(|arg| !matches!(arg, CpuArg::Shared(_)));
        *counted.nth(index).expect("the launch has that argument") = new;
    }

    /// How many arguments there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    #[inline]
    #[track_caller]
    fn get(&self, index: usize) -> &CpuArg {
        match self.0.get(index) {
            Some(held) => held,
            None => refuse(index, format_args!("is missing: the launch gave {}", self.count())),
        }
    }

    /// The scalar or `Value` at `index`.
    ///
    /// # Panics
    /// The argument is missing, or is not a `T`.
    #[inline]
    #[track_caller]
    pub fn scalar<T: Pod>(&self, index: usize) -> T {
        let wanted = std::any::type_name::<T>();
        match self.get(index) {
            CpuArg::Scalar { bytes, of } if of.is::<T>() => bytemuck::pod_read_unaligned(bytes),
            CpuArg::Scalar { of, .. } => {
                refuse(index, format_args!("is a {}, not a {wanted}", of.name()))
            }
            other => refuse(index, format_args!("is {other}, not a scalar {wanted}")),
        }
    }

    /// The bytes that the `Shared` argument at `index` asks for, to size one of the kernel's locals by.
    /// `Shared` has an example.
    ///
    /// # Panics
    /// The argument is missing, or is something else.
    #[inline]
    #[track_caller]
    pub fn shared(&self, index: usize) -> usize {
        match self.get(index) {
            CpuArg::Shared(bytes) => *bytes,
            other => refuse(index, format_args!("is {other}, not shared memory")),
        }
    }

    /// The number of elements in the buffer at `index`.
    ///
    /// # Panics
    /// The argument is missing, or is no buffer.
    #[inline]
    #[track_caller]
    pub fn len(&self, index: usize) -> usize {
        match self.get(index) {
            CpuArg::Buffer { bytes, element, .. } => {
                bytes.map_or(0, |bytes| bytes.len / element.size())
            }
            other => refuse(index, format_args!("is {other}, not a buffer")),
        }
    }

    #[inline]
    #[track_caller]
    fn part<T: Pod>(
        &self,
        index: usize,
        range: impl RangeBounds<usize>,
        write: bool,
    ) -> NonNull<[T]> {
        let len = self.len(index);
        let CpuArg::Buffer { bytes, element, written } = self.get(index) else {
            unreachable!("it has a length")
        };
        if !element.is::<T>() {
            refuse(
                index,
                format_args!("holds {}, not {}", element.name(), std::any::type_name::<T>()),
            );
        }
        match (*written, write) {
            (true, false) => {
                refuse(index, "was passed as &mut, so it is reached with write, not read")
            }
            (false, true) => refuse(index, "was passed as &, so it cannot be written"),
            _ => {}
        }
        let range = match within(range, len) {
            Ok(range) => range,
            Err(error) => refuse(index, format_args!("is too short: {error}")),
        };
        let start =
            bytes.and_then(|bytes| NonNull::new(bytes.start.cast::<T>().wrapping_add(range.start)));
        NonNull::slice_from_raw_parts(start.unwrap_or(NonNull::dangling()), range.len())
    }

    /// A `range` of the buffer at `index`, which was passed to be read.
    ///
    /// # Panics
    /// The argument is no buffer of `T`, was passed to be written, or does not hold `range`.
    #[inline]
    #[track_caller]
    pub fn read<T: Pod>(&self, index: usize, range: impl RangeBounds<usize>) -> &[T] {
        // SAFETY: the range is within a live, aligned buffer of `T`. By the terms of the launch, no other
        // argument writes it, and streams order every write around this read.
        unsafe { self.part(index, range, false).as_ref() }
    }

    /// A `range` of the buffer at `index`, which was passed to be written.
    ///
    /// # Safety
    /// While the slice lives, no other slice overlaps it, in this block or any other.
    ///
    /// # Panics
    /// The argument is no buffer of `T`, was passed to be read, or does not hold `range`.
    #[inline]
    #[track_caller]
    #[expect(clippy::mut_from_ref, reason = "blocks share the arguments, and write disjoint parts")]
    pub unsafe fn write<T: Pod>(&self, index: usize, range: impl RangeBounds<usize>) -> &mut [T] {
        // SAFETY: the range is within a live, aligned buffer of `T` that only this launch uses, and
        // the caller rules out overlap within the launch.
        unsafe { self.part(index, range, true).as_mut() }
    }
}

impl fmt::Debug for CpuArgs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CpuArgs({})", self.count())
    }
}
