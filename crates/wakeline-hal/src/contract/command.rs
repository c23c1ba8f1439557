//! The work that a queue is given.

use std::alloc::Layout;
use std::any::{Any, TypeId, type_name};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use wakeline_core::Signature;

use crate::{Compiled, Destinations, Memory, Number, Raw, Result, Stamp};

/// Another library's code, which queues work on the stream that it is given. It does not panic.
pub type Foreign = Arc<dyn Fn(&Raw) -> Result<()> + Send + Sync>;

/// One piece of work. Copies and fills are never empty, and their two regions never overlap.
#[derive(Clone)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Command {
    /// Copies from the host to the device.
    Write { from: Region, to: Region },
    /// Copies from the device to the host.
    Read { from: Region, to: Region },
    /// Copies within the device, or from one that it [reaches](super::Backend::reaches).
    Copy { from: Region, to: Region },
    /// Copies `rows` runs of `width` bytes, whose starts are a pitch apart.
    Copy2d {
        from: Region,
        from_pitch: usize,
        to: Region,
        to_pitch: usize,
        width: usize,
        rows: usize,
    },
    /// Repeats `pattern`, which is as short as can be. Its length divides the region's offset and
    /// length. It is freed once the command has been submitted.
    Fill { to: Region, pattern: Arc<[u8]> },
    /// Copies from the host to the start of `to`, and then repeats that by its
    /// [doublings](Region::doublings).
    Repeat { from: Region, to: Region },
    /// Runs a kernel. It is boxed, as one allocation costs less than moving the whole launch at each step
    /// on the way to the driver.
    Launch(Box<Launch>),
    /// Notes the time.
    Stamp(Stamp),
    /// Lets the code at `site` queue work with these arguments. The queue takes the closure. With
    /// none, it stands for the work that another library has queued on an adopted queue.
    Foreign { args: Vec<Argument>, closure: Option<Foreign>, site: Signature },
    /// Makes the counter reach the value before it, once all that is queued is done. A queue need
    /// not show, notify or fence any value that no record follows.
    Record,
}

/// The runtime's hold on an allocation, which is not reused while any command names it.
pub trait Backing: Any + Send + Sync {
    /// The allocation, or why there is none. A queue is only given commands whose memory is there.
    fn memory(&self) -> Result<&dyn Memory>;

    /// For a part of a buffer, the bytes of the allocation that are its own. Other queues may use the
    /// rest meanwhile. They start at a multiple of the device's slice alignment.
    fn own_range(&self) -> Option<Range<usize>> {
        None
    }
}

/// A range of one allocation, which it keeps alive.
#[derive(Clone)]
pub struct Region {
    /// The allocation.
    pub block: Arc<dyn Backing>,
    /// Where it starts in the allocation, in bytes.
    pub offset: usize,
    /// Its length.
    pub bytes: usize,
}

impl Region {
    fn memory(&self) -> &dyn Memory {
        self.block.memory().expect("a command is submitted only once its memory is allocated")
    }

    /// The allocation, as the back end that made it knows it.
    pub fn native<M: Any>(&self) -> &M {
        self.memory().as_any().downcast_ref().expect("a stream takes only its own device's memory")
    }

    /// The copies that fill the region from its first `filled` bytes: each is from the region's
    /// start, and is given as its target's offset in the allocation and its length.
    pub fn doublings(&self, filled: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let Self { offset, bytes, .. } = *self;
        std::iter::successors(Some(filled), |filled| filled.checked_mul(2))
            .take_while(move |filled| *filled < bytes)
            .map(move |filled| (offset + filled, filled.min(bytes - filled)))
    }

    /// The address of a region of host memory.
    pub fn host(&self) -> *mut u8 {
        self.memory().host().wrapping_add(self.offset)
    }
}

/// A Rust type, known at run time.
#[derive(Clone, Copy)]
pub struct Type(fn() -> Facts);

struct Facts {
    id: TypeId,
    name: &'static str,
    layout: Layout,
    number: Option<Number>,
}

impl Facts {
    #[inline]
    fn of<T: 'static>(number: Option<Number>) -> Self {
        Self { id: TypeId::of::<T>(), name: type_name::<T>(), layout: Layout::new::<T>(), number }
    }
}

#[inline]
fn number<T: 'static>() -> Option<Number> {
    macro_rules! is_one_of {
        ($($other:ty),*) => { $(TypeId::of::<T>() == TypeId::of::<$other>())||* };
    }
    let integer = is_one_of!(u8, u16, u32, u64, i8, i16, i32, i64).then_some(Number::Integer);
    integer.or(is_one_of!(f32, f64).then_some(Number::Float))
}

impl Type {
    /// The type `T`.
    pub fn of<T: 'static>() -> Self {
        Self(|| Facts::of::<T>(number::<T>()))
    }

    /// The type `T`, of a value that is passed as plain bits. It equals [`of`](Self::of), but is no
    /// [`number`](Self::number).
    pub fn bits<T: 'static>() -> Self {
        Self(|| Facts::of::<T>(None))
    }

    /// What kind of number it is, which a parameter's own kind has to match.
    pub fn number(self) -> Option<Number> {
        self.0().number
    }

    /// Whether it is `T`.
    pub fn is<T: 'static>(self) -> bool {
        self.0().id == TypeId::of::<T>()
    }

    /// Its name, for errors.
    pub fn name(self) -> &'static str {
        self.0().name
    }

    /// Its size in bytes.
    pub fn size(self) -> usize {
        self.0().layout.size()
    }
}

impl std::fmt::Debug for Type {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

impl PartialEq for Type {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0().id == other.0().id
    }
}

/// One argument of a launch.
#[derive(Clone)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Argument {
    /// A buffer of `element`s. An empty one has no region.
    Buffer { region: Option<Region>, element: Type, written: bool },
    /// The bytes of a value of type `of`.
    Scalar { bytes: SmallVec<[u8; 16]>, of: Type },
}

impl Argument {
    /// Its memory, if it is a buffer that has any.
    pub fn region(&self) -> Option<&Region> {
        match self {
            Self::Buffer { region, .. } => region.as_ref(),
            Self::Scalar { .. } => None,
        }
    }
}

/// An argument that sizes a piece of shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedArgument {
    /// Its place among all that the user gave.
    pub place: usize,
    /// The size.
    pub bytes: usize,
}

/// A kernel with its grid and arguments.
#[derive(Clone)]
pub struct Launch {
    /// What to run.
    pub kernel: Arc<Compiled>,
    /// Blocks along each side of the grid; none is 0.
    pub blocks: [usize; 3],
    /// Threads along each side of a block; none is 0.
    pub block: [usize; 3],
    /// Bytes of shared memory for each block, in all.
    pub shared: usize,
    /// The arguments that make up `shared`. There are none if the grid gave it.
    pub shared_args: Vec<SharedArgument>,
    /// The other arguments, in the order in which the user gave them.
    pub args: SmallVec<[Argument; 4]>,
    /// Where each argument goes, if the kernel has [bindings](crate::KernelInfo::bindings).
    pub destinations: Destinations,
}

impl Launch {
    /// The size for each of the kernel's [pointers to shared memory](crate::SharedMemory::pointers), in
    /// their order. A kernel that has none may get one size all the same.
    pub fn shared_sizes(&self) -> impl Iterator<Item = usize> {
        let of_grid = self.shared_args.is_empty().then_some(self.shared);
        self.shared_args.iter().map(|arg| arg.bytes).chain(of_grid)
    }

    /// The kernel, as the back end that built it knows it.
    pub fn native<K: Any>(&self) -> &K {
        self.kernel.downcast().expect("a stream takes only its own device's kernels")
    }
}
