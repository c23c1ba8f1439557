//! The parameters of a WGSL or SPIR-V kernel, which are bindings and not a list, and which binding each
//! argument of a launch goes to.

use smallvec::SmallVec;

use crate::Number;

/// A limit of the device, with the name that its driver's documentation gives it.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the type says what its fields are")]
pub struct Limit<T = usize> {
    pub name: &'static str,
    pub most: T,
}

/// The lists of bindings that a launch may cover. The first whose types fit its arguments counts.
#[derive(Clone, Debug)]
pub struct Bindings {
    /// A buffer for each of the bindings 0, 1, 2… of group 0, used or not, and then the one uniform. It is
    /// unset where the kernel is not laid out so, and where it is the same as `used`.
    pub numbered: Option<BindingList>,
    /// Those that the entry point uses.
    pub used: BindingList,
    /// All that its file declares, if those are more and no two of them share a binding.
    pub declared: Option<BindingList>,
    /// The most bytes in a storage buffer.
    pub buffer_bytes: Limit,
    /// The most bytes in a uniform that is given by value.
    pub value_bytes: Limit,
    /// A buffer that gives a uniform starts at a multiple of this many bytes.
    pub uniform_align: usize,
}

/// Bindings, in the order in which they take arguments.
#[derive(Clone, Debug, Default)]
pub struct BindingList {
    /// These take the buffers, wherever those stand among the arguments.
    pub buffers: Vec<BufferBinding>,
    /// These take the other arguments.
    pub uniforms: Vec<UniformBinding>,
}

/// A storage buffer of a kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BufferBinding {
    /// What errors call it.
    pub label: String,
    /// Its place among the buffers that the kernel [uses](Bindings::used), if it is one of them.
    pub index: Option<u16>,
    /// Whether the kernel writes it.
    pub written: bool,
    /// The fewest bytes that it may have.
    pub least: usize,
    /// Whether it may be empty all the same.
    pub empty: bool,
}

/// A uniform of a kernel, or its push constants.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UniformBinding {
    /// What errors call it.
    pub label: String,
    /// Its place among the uniforms that the kernel [uses](Bindings::used), if it is one of them.
    pub index: Option<u16>,
    /// Its size.
    pub bytes: usize,
    /// At least one. A uniform that is no struct is its own only field.
    pub fields: Vec<Field>,
    /// Whether it is push constants, which no buffer can give.
    pub is_pushed: bool,
}

/// One member of a uniform.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Field {
    /// Its name, or nothing if the source gives it none.
    pub name: String,
    /// The name of its type, or nothing if that has no short one.
    pub type_name: String,
    /// Where it starts in the uniform.
    pub offset: usize,
    /// Its size.
    pub size: usize,
    /// What it is, if it is a single number.
    pub number: Option<Number>,
}

/// Where one argument goes. Its numbers are places among the bindings that the kernel uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    /// The kernel does not use it.
    Nowhere,
    /// A buffer is this storage buffer.
    Storage(u16),
    /// A buffer or a value is the whole of this uniform.
    Uniform(u16),
    /// A value is this uniform's field of this number.
    Field(u16, u16),
}

/// One for each argument of a kernel that has [`Bindings`], and none for another kernel.
pub type Destinations = SmallVec<[Destination; 12]>;
