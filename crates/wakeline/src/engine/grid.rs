//! The shape of a launch.

use wakeline_hal::{Error, KernelInfo, Result, SharedArgument};

use super::placeholder::Placeholder;

/// How many blocks a launch has, and how many threads each block.
///
/// A grid with a zero in it is empty work, which succeeds.
///
/// ```
/// use wakeline::Grid;
///
/// let array = Grid::linear(1_000_000);
/// let image = Grid::new([120, 68], [16, 16]).shared(1024);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    shape: Shape,
    shared: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Linear(usize),
    Given {
        blocks: [usize; 3],
        block: [usize; 3],
    },
    /// It stands for the grid that each replay of a graph gives.
    Placeholder(Placeholder),
}

/// A grid that has been checked against a kernel, and is not empty.
#[derive(Clone, Copy, Default)]
pub(super) struct Geometry {
    pub blocks: [usize; 3],
    pub block: [usize; 3],
    pub shared: usize,
}

/// Sizes along 1 to 3 sides: an integer, or an array or tuple of them. The trait is sealed.
///
/// ```
/// use wakeline::Grid;
///
/// assert_eq!(Grid::new(4, (8u32, 8u32)), Grid::new([4, 1, 1], [8usize, 8]));
/// ```
pub trait Dims: sealed::Sides {}

mod sealed {
    pub trait Sides {
        /// The three sides, with 1 for those left out. One that is no `usize` becomes `usize::MAX`.
        fn sides(self) -> [usize; 3];
    }
}

macro_rules! dims {
    ($($int:ty),*) => {$(
        dims!(@ $int, x => [x, 1, 1]);
        dims!(@ [$int; 1], [x] => [x, 1, 1]);
        dims!(@ [$int; 2], [x, y] => [x, y, 1]);
        dims!(@ [$int; 3], sides => sides);
        dims!(@ ($int, $int), (x, y) => [x, y, 1]);
        dims!(@ ($int, $int, $int), (x, y, z) => [x, y, z]);
    )*};
    (@ $form:ty, $pattern:pat => $sides:expr) => {
        impl Dims for $form {}

        impl sealed::Sides for $form {
            fn sides(self) -> [usize; 3] {
                let $pattern = self;
                $sides.map(|side| usize::try_from(side).unwrap_or(usize::MAX))
            }
        }
    };
}

// `i32` is what a bare literal becomes.
dims!(usize, u32, u64, i32);

impl Grid {
    /// At least `threads` threads in one dimension. The device picks the block size and rounds up,
    /// so the kernel must check its index.
    pub const fn linear(threads: usize) -> Self {
        Self { shape: Shape::Linear(threads), shared: 0 }
    }

    /// `blocks` blocks of `block` threads each.
    pub fn new(blocks: impl Dims, block: impl Dims) -> Self {
        Self { shape: Shape::Given { blocks: blocks.sides(), block: block.sides() }, shared: 0 }
    }

    /// Gives each block `bytes` of shared memory. A kernel's only `local` or `threadgroup` pointer is then
    /// left out of the arguments. One with several takes a [`Shared`](crate::Shared) for each instead.
    pub const fn shared(self, bytes: usize) -> Self {
        Self { shared: bytes, ..self }
    }

    pub(super) const fn standing_for(placeholder: Placeholder) -> Self {
        Self { shape: Shape::Placeholder(placeholder), shared: 0 }
    }

    /// What it stands for, if a graph's builder made it.
    pub(super) fn placeholder(&self) -> Result<Option<Placeholder>> {
        match self.shape {
            Shape::Placeholder(_) if self.shared > 0 => Err(Error::invalid(
                "shared() has no effect on a graph's placeholder: call it on the grid of each replay",
            )),
            Shape::Placeholder(placeholder) => Ok(Some(placeholder)),
            _ => Ok(None),
        }
    }

    /// The blocks and the block size for `kernel` with these `Shared` arguments, or `None` for empty work.
    pub(super) fn resolve(
        &self,
        kernel: &KernelInfo,
        shared: &[SharedArgument],
    ) -> Result<Option<Geometry>> {
        let (blocks, block) = match self.shape {
            Shape::Given { blocks, block } => (blocks, block),
            Shape::Placeholder(_) => {
                return Err(Placeholder::misplaced(format_args!(
                    "the grid of kernel {:?}",
                    kernel.name
                )));
            }
            Shape::Linear(threads) => {
                let block = kernel.fixed_block.unwrap_or([kernel.linear_block, 1, 1]);
                ([threads.div_ceil(block[0]), 1, 1], block)
            }
        };
        if blocks.contains(&0) || block.contains(&0) {
            return Ok(None);
        }
        let KernelInfo { name, max_threads, max_block, .. } = kernel;
        let refuse = |why: std::fmt::Arguments<'_>| {
            Err(Error::invalid(format_args!("kernel {name:?} {why}")))
        };
        let count = |sides: [usize; 3], from| sides.into_iter().try_fold(from, usize::checked_mul);
        let threads = count(block, 1).unwrap_or(usize::MAX);
        if threads > *max_threads || block.iter().zip(max_block).any(|(side, most)| side > most) {
            return refuse(format_args!(
                "cannot run a block of {block:?}: the limit is {max_threads} threads, within {max_block:?}"
            ));
        }
        if let Some(fixed) = kernel.fixed_block.filter(|fixed| *fixed != block) {
            return refuse(format_args!("needs a block of {fixed:?}, not {block:?}"));
        }
        let KernelInfo { max_blocks, max_grid_threads, .. } = kernel;
        if blocks.iter().zip(max_blocks).any(|(side, most)| side > most)
            || count(blocks, threads).is_none()
        {
            let limit = kernel.max_blocks_name.unwrap_or("the limit");
            return refuse(format_args!(
                "cannot run {blocks:?} blocks: {limit} is {max_blocks:?}, and the count of \
                 threads must not overflow; spread the blocks over more sides with Grid::new, or have \
                 each thread loop over several elements"
            ));
        }
        if blocks.iter().zip(block).any(|(blocks, side)| blocks * side > *max_grid_threads) {
            return refuse(format_args!(
                "cannot run {blocks:?} blocks of {block:?}: the limit is {max_grid_threads} threads a side"
            ));
        }
        Ok(Some(Geometry {
            blocks,
            block,
            shared: super::shared::total(kernel, self.shared, shared)?,
        }))
    }
}
