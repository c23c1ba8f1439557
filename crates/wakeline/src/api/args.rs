//! The arguments of a launch.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use wakeline_hal::{Argument, SharedArgument, Type};

use crate::engine::{Access, Allocation, Arguments, ForGraph, Span};
use crate::{Buffer, Element, Grid, Param, Slice, SliceMut};

/// Passes a plain struct, or any other plain data, to a kernel by value.
///
/// Only its size has to match the parameter's. So `Value(1.5f32)` passes the bits of a float to an `int`,
/// for which a bare `1.5f32` is refused. The CPU device needs the exact type.
///
/// ```
/// let tint = wakeline::Value([1.0f32, 0.5, 0.5, 1.0]);
/// wakeline::ArgList::new().push(tint);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "users write `Value(x)`")]
pub struct Value<T>(pub T);

/// Gives a WGSL or SPIR-V uniform from device memory, which an earlier kernel may have written.
///
/// It takes `&buffer` or a [`Slice`] that is at least as long as the uniform, and stands where the
/// uniform's values would. To every other kind of kernel it is a buffer that is read: a `constant`
/// pointer in OpenCL and MSL, a pointer in CUDA and HIP, and a buffer on the CPU.
///
/// ```
/// use wakeline::{Device, Grid, Source, Uniform, block_on};
///
/// let source = Source::new()
///     .wgsl(
///         "@group(0) @binding(0) var<uniform> value: u32;
///          @group(0) @binding(1) var<storage, read_write> y: u32;
///          @compute @workgroup_size(1) fn put() { y = value; }",
///     )
///     .cpu("put", |_, args| {
///         // SAFETY: there is one block.
///         unsafe { args.write::<u32>(1, ..) }.copy_from_slice(args.read(0, ..));
///     });
/// let device = Device::open("cpu")?;
/// let (put, stream) = (block_on(device.build(source))?.kernel("put")?, device.stream()?);
/// let (value, mut y) = (stream.upload(&[7u32])?, stream.zeros::<u32>(1)?);
/// // SAFETY: each buffer has the one element that the kernel uses.
/// unsafe { stream.launch(&put, Grid::linear(1), (Uniform(&value), &mut y)) }?;
/// assert_eq!(block_on(stream.download(&y))?, [7]);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[expect(clippy::exhaustive_structs, reason = "users write `Uniform(&x)`")]
pub struct Uniform<B>(pub B);

/// Passes a buffer that the kernel overwrites: it writes every element, and reads none before it has.
///
/// So the old contents do not matter. They may be [uninitialised](crate::Stream::uninit), which has an
/// example, or [poisoned](crate::ErrorKind::Poisoned), which this heals. A slice that is less than its
/// buffer heals nothing.
#[derive(Debug)]
#[expect(clippy::exhaustive_structs, reason = "users write `Out(&mut x)`")]
pub struct Out<B>(pub B);

/// Gives each block this many bytes of shared memory, for one `local` pointer of OpenCL C or one
/// `threadgroup` pointer of MSL.
///
/// On OpenCL it stands in its pointer's place. The other back ends take it anywhere among the arguments,
/// so the same call serves them all:
///
/// | Form | What it means |
/// |---|---|
/// | OpenCL C | The size of the `local` pointer at its place. |
/// | MSL | The size of the next `threadgroup` pointer, in the order of their indices. |
/// | CUDA, HIP | The sizes add up to that of the `extern __shared__` array, which the kernel divides. |
/// | WGSL, SPIR-V | Nothing, as the source sizes its own workgroup memory. |
/// | CPU | [`CpuArgs::shared`](crate::CpuArgs::shared) gives it, at its place. |
///
/// The total has to be within the device's limit. A launch uses these or [`Grid::shared`], not both.
///
/// ```
/// use wakeline::{Device, Grid, Shared, Source, block_on};
///
/// let source = Source::new()
///     .opencl(
///         "kernel void reverse(local float *tile, global float *x) {
///              tile[get_local_id(0)] = x[get_global_id(0)];
///              barrier(CLK_LOCAL_MEM_FENCE);
///              x[get_global_id(0)] = tile[get_local_size(0) - 1 - get_local_id(0)];
///          }",
///     )
///     .cpu("reverse", |block, args| {
///         let mut tile = vec![0f32; args.shared(0) / 4];
///         // SAFETY: blocks write disjoint ranges.
///         let x = unsafe { args.write::<f32>(1, block.range()) };
///         tile.copy_from_slice(x);
///         x.iter_mut().zip(tile.iter().rev()).for_each(|(x, held)| *x = *held);
///     });
/// let device = Device::open("cpu")?;
/// let (reverse, stream) = (block_on(device.build(source))?.kernel("reverse")?, device.stream()?);
///
/// let mut x = stream.upload(&[1f32, 2.0, 3.0])?;
/// // SAFETY: each thread has an element, and four bytes of shared memory.
/// unsafe { stream.launch(&reverse, Grid::new(1, 3), (Shared(3 * 4), &mut x)) }?;
/// assert_eq!(block_on(stream.download(&x))?, [3.0, 2.0, 1.0]);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "users write `Shared(bytes)`")]
pub struct Shared(pub usize);

/// One argument: `&buffer` or a [`Slice`] to read, `&mut buffer` or a [`SliceMut`] to write, an
/// [`Out`], an [`Untracked`](crate::Untracked), a [`Uniform`], a fixed-width number, a [`Value`], or
/// [`Shared`] memory. A graph's builder also takes a [`Param`], and a replay a [`Grid`].
///
/// Your own type can stand for one of those:
///
/// ```
/// use wakeline::{Arg, ArgList, Buffer};
///
/// struct Weights(Buffer<f32>);
///
/// impl<'a> Arg<'a> for &'a Weights {
///     fn add_to(self, list: &mut ArgList<'a>) {
///         list.push(&self.0);
///     }
/// }
/// ```
pub trait Arg<'a> {
    /// Adds it to `list`.
    fn add_to(self, list: &mut ArgList<'a>);
}

/// All the arguments: a tuple of up to 16 [`Arg`]s, `()` for none, or an [`ArgList`].
///
/// Your own type can name a kernel's arguments:
///
/// ```
/// use wakeline::{ArgList, Args, Buffer};
///
/// struct Scale<'a> {
///     factor: f32,
///     x: &'a mut Buffer<f32>,
/// }
///
/// impl<'a> Args<'a> for Scale<'a> {
///     fn into_list(self) -> ArgList<'a> {
///         (self.x.len() as u32, self.factor, self.x).into_list()
///     }
/// }
/// ```
pub trait Args<'a> {
    /// The arguments as a list.
    fn into_list(self) -> ArgList<'a>;
}

/// Arguments gathered at run time.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let inputs = [stream.zeros::<f32>(8)?, stream.zeros(8)?];
/// let mut args = wakeline::ArgList::new();
/// args.push(8u32);
/// for input in &inputs {
///     args.push(input);
/// }
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Default)]
pub struct ArgList<'a>(pub(super) Arguments<'a>, Vec<OwnedArg>);

/// An untracked buffer that was given by value. Its use is listed only for the call, when it can be borrowed.
struct OwnedArg {
    allocation: Arc<Allocation>,
    /// Its place among the buffers that are passed, unless it is only tracked.
    place: Option<usize>,
}

impl<'a> ArgList<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds the next argument.
    pub fn push(&mut self, arg: impl Arg<'a>) -> &mut Self {
        arg.add_to(self);
        self
    }

    /// Orders the call on a buffer that is not passed, as if it were, and keeps that buffer's memory
    /// until the work is done. `&mut page` is written, `&page` is read, and [`Out`] is overwritten.
    ///
    /// It is for memory that a kernel reaches by another way, such as the pages of an
    /// [`Untracked`](crate::Untracked) pool, which has an example. The call refuses a scalar here.
    pub fn track(&mut self, buffer: impl Arg<'a>) -> &mut Self {
        let mut given = Self::new();
        buffer.add_to(&mut given);
        let Self(given, owned) = given;
        let scalar = given.values.iter().find_map(|value| match value {
            Argument::Scalar { of, .. } => Some(*of),
            _ => None,
        });
        let scalar = scalar.or(given.shared.first().map(|_| Type::of::<Shared>()));
        self.0.tracked_scalar = self.0.tracked_scalar.or(scalar).or(given.tracked_scalar);
        self.0.tracked.extend(given.uses.into_iter().chain(given.tracked));
        self.1.extend(owned.into_iter().map(|owned| OwnedArg { place: None, ..owned }));
        self
    }

    #[inline]
    fn push_scalar<T: Element>(&mut self, value: T, of: Type) {
        let bytes = SmallVec::from_slice(bytemuck::bytes_of(&value));
        self.0.values.push(Argument::Scalar { bytes, of });
    }

    #[inline]
    pub(super) fn push_buffer<T: Element>(
        &mut self,
        span: Span<'a>,
        access: Access,
        written: bool,
    ) {
        let element = Type::of::<T>();
        self.0.values.push(Argument::Buffer { region: span.region(), element, written });
        self.0.uses.push((span, access));
    }

    pub(super) fn push_owned<T: Element>(&mut self, allocation: Arc<Allocation>) {
        let (region, element) = (Span::whole(&allocation).region(), Type::of::<T>());
        let place = self.0.uses.len() + self.1.iter().filter(|it| it.place.is_some()).count();
        self.0.values.push(Argument::Buffer { region, element, written: true });
        self.1.push(OwnedArg { allocation, place: Some(place) });
    }

    /// Gives `call` the arguments as the engine takes them.
    #[inline]
    pub(super) fn lend<R>(self, call: impl FnOnce(Arguments<'_>) -> R) -> R {
        let Self(args, owned) = self;
        if owned.is_empty() {
            return call(args);
        }
        // A copy, because a `SmallVec` cannot shorten the lifetime of its items.
        let (mut uses, mut tracked) = (SmallVec::from_slice(&args.uses), args.tracked);
        for OwnedArg { allocation, place } in &owned {
            let span = Span::whole(allocation);
            match place {
                Some(place) => uses.insert(*place, (span, span.untracked_access())),
                None => tracked.push((span, span.untracked_access())),
            }
        }
        let Arguments { values, tracked_scalar, for_graph, shared, uniforms, .. } = args;
        call(Arguments { values, uses, tracked, tracked_scalar, for_graph, shared, uniforms })
    }
}

impl fmt::Debug for ArgList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArgList({})", self.0.values.len() + self.0.shared.len())
    }
}

impl<'a, T: Element> Arg<'a> for Value<T> {
    #[inline]
    fn add_to(self, list: &mut ArgList<'a>) {
        list.push_scalar(self.0, Type::bits::<T>());
    }
}

impl<'a> Arg<'a> for Shared {
    fn add_to(self, list: &mut ArgList<'a>) {
        let place = list.0.values.len() + list.0.shared.len();
        list.0.shared.push(SharedArgument { place, bytes: self.0 });
    }
}

impl<'a, T: Element> Arg<'a> for Param<T> {
    fn add_to(self, list: &mut ArgList<'a>) {
        list.0.for_graph.push((list.0.values.len(), ForGraph::Param(self.placeholder)));
        list.push_scalar(T::zeroed(), Type::of::<T>());
    }
}

impl<'a> Arg<'a> for Grid {
    fn add_to(self, list: &mut ArgList<'a>) {
        list.0.for_graph.push((list.0.values.len(), ForGraph::Grid(self)));
        Value(()).add_to(list);
    }
}

macro_rules! scalars {
    ($($scalar:ty),*) => {$(
        impl<'a> Arg<'a> for $scalar {
            #[inline]
            fn add_to(self, list: &mut ArgList<'a>) {
                list.push_scalar(self, Type::of::<Self>());
            }
        }
    )*};
}

scalars!(u8, u16, u32, u64, i8, i16, i32, i64, f32, f64);

macro_rules! buffers {
    (read: $($read:ty),*; written: $($written:ty),*) => {
        $(impl<'a, T: Element> Arg<'a> for $read {
            fn add_to(self, list: &mut ArgList<'a>) {
                list.push_buffer::<T>(Slice::from(self).span, Access::Read, false);
            }
        })*
        $(impl<'a, T: Element> Arg<'a> for Uniform<$read> {
            fn add_to(self, list: &mut ArgList<'a>) {
                list.0.uniforms.push(list.0.values.len() as u32);
                self.0.add_to(list);
            }
        })*
        $(impl<'a, T: Element> Arg<'a> for $written {
            fn add_to(self, list: &mut ArgList<'a>) {
                list.push_buffer::<T>(SliceMut::from(self).0.span, Access::Update, true);
            }
        }
        impl<'a, T: Element> Arg<'a> for Out<$written> {
            fn add_to(self, list: &mut ArgList<'a>) {
                let span = SliceMut::from(self.0).0.span;
                list.push_buffer::<T>(span, span.replaced(), true);
            }
        })*
    };
}

buffers! {
    read: &'a Buffer<T>, &'a Arc<Buffer<T>>, Slice<'a, T>, &'a Slice<'_, T>, &'a SliceMut<'_, T>;
    written: &'a mut Buffer<T>, SliceMut<'a, T>, &'a mut SliceMut<'_, T>
}

impl<'a> Args<'a> for ArgList<'a> {
    fn into_list(self) -> Self {
        self
    }
}

impl<'a> Args<'a> for () {
    fn into_list(self) -> ArgList<'a> {
        ArgList::new()
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<'a, $first: Arg<'a>, $($rest: Arg<'a>),*> Args<'a> for ($first, $($rest),*) {
            #[inline]
            #[expect(non_snake_case, reason = "the types' names serve for their values")]
            fn into_list(self) -> ArgList<'a> {
                let ($first, $($rest),*) = self;
                let mut list = ArgList::new();
                list.push($first)$(.push($rest))*;
                list
            }
        }
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H I J K L M N O P);
