//! What a back end tells of a kernel.

use std::any::Any;

use crate::support::Deferred;
use crate::{Bindings, Launch, Result};

/// A kernel as the back end that built it knows it.
///
/// Some launches may need a *variant* of it, which is compiled only when one of them first comes. The
/// runtime has a worker do that, and holds the launch back meanwhile.
pub trait NativeKernel: Any + Send + Sync {
    /// The number of the variant that `launch` needs over these `blocks`, if that has yet to be compiled.
    fn missing_variant(&self, _launch: &Launch, _blocks: [usize; 3]) -> Option<usize> {
        None
    }

    /// Compiles the variant of this number. May block, and has as much stack as the build had.
    fn compile_variant(&self, _number: usize) -> Result<()> {
        Ok(())
    }
}

/// A kernel that has been built.
pub struct Compiled {
    /// A number that no other kernel has had.
    pub id: u64,
    /// Its name, parameters and limits.
    pub info: KernelInfo,
    /// How deeply its source nests, which says how much stack a compiler needs for it.
    pub nesting: usize,
    /// The back end's object.
    pub native: Deferred<Box<dyn NativeKernel>>,
}

impl Compiled {
    /// The back end's object, if it is a `K`.
    pub fn downcast<K: Any>(&self) -> Option<&K> {
        (&**self.native as &dyn Any).downcast_ref()
    }
}

/// What a launch is validated against.
#[derive(Clone, Debug)]
pub struct KernelInfo {
    /// The entry point.
    pub name: String,
    /// The arguments that it takes, if the driver can tell.
    pub params: Option<Vec<Parameter>>,
    /// How the source declares each of `params`, such as `uint n`, for errors. It is empty if the
    /// driver does not tell.
    pub declarations: Vec<String>,
    /// What a WGSL or SPIR-V kernel has in place of `params`.
    pub bindings: Option<Box<Bindings>>,
    /// The most threads in a block.
    pub max_threads: usize,
    /// The most threads along each side of a block.
    pub max_block: [usize; 3],
    /// The most blocks along each side of a grid.
    pub max_blocks: [usize; 3],
    /// The driver's name for that limit.
    pub max_blocks_name: Option<&'static str>,
    /// The most threads along each side of a grid.
    pub max_grid_threads: usize,
    /// The block size that `Grid::linear` picks.
    pub linear_block: usize,
    /// The only block size allowed, if the source fixes one.
    pub fixed_block: Option<[usize; 3]>,
    /// The shared memory that a launch may ask for.
    pub shared: SharedMemory,
}

/// The shared memory that a launch may give each block of a kernel.
#[derive(Clone, Debug)]
pub struct SharedMemory {
    /// The most bytes in all.
    pub most: usize,
    /// The kernel's parameters that point to it, each of which needs a size. It is `None` in a language
    /// that has no such parameters, where only the total matters.
    pub pointers: Option<Vec<SharedPointer>>,
    /// Each pointer's size is rounded up to a multiple of this.
    pub grain: usize,
}

impl SharedMemory {
    /// For a language with no parameters that point to shared memory.
    pub fn up_to(most: usize) -> Self {
        Self { most, pointers: None, grain: 1 }
    }
}

/// A `local` or `threadgroup` pointer. It is not among [`KernelInfo::params`].
#[derive(Clone, Debug)]
pub struct SharedPointer {
    /// How the source declares it, for errors.
    pub declaration: String,
    /// Its place among all the parameters, unless the language numbers such pointers apart.
    pub place: Option<usize>,
}

impl KernelInfo {
    /// For a driver that states no limit on a grid: CUDA's limit for the first side.
    pub const MAX_BLOCKS: [usize; 3] = [i32::MAX as usize; 3];
    /// For a driver that suggests no block size for a linear grid: whole warps on every GPU.
    pub const LINEAR_BLOCK: usize = 256;
}

/// One parameter of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// A pointer to device memory.
    Buffer,
    /// A value, with its size and its kind of number if they are known.
    Scalar(Option<usize>, Option<Number>),
    /// A pointer to device memory, or a value of the same size: the driver cannot tell them apart.
    Pointer(Option<Number>),
    /// A buffer that is only read, or a value of this size: the driver cannot tell them apart.
    Constant(usize, Option<Number>),
    /// The driver does not say.
    Unknown,
}

/// What kind of number a scalar is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    /// An integer, signed or not. The two are not told apart, as a bare literal in Rust is an `i32`.
    Integer,
    /// A float of any width.
    Float,
    /// A vector of floats, which no single number stands for, even one of the same size.
    FloatVector,
}
