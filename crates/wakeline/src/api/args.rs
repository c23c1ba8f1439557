//! The arguments of a launch.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use wakeline_hal::{Argument, Type};

use crate::engine::{Access, Arguments, ForGraph, Span};
use crate::{Buffer, Element, Grid, Param, Slice, SliceMut};

/// Passes a plain struct, or any other plain data, to a kernel by value.
///
/// ```
/// let tint = wakeline::Value([1.0f32, 0.5, 0.5, 1.0]);
/// wakeline::ArgList::new().push(tint);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::exhaustive_structs, reason = "users write `Value(x)`")]
pub struct Value<T>(pub T);

/// One argument: `&buffer` or a [`Slice`] to read, `&mut buffer` or a [`SliceMut`] to write, a
/// fixed-width number, or a [`Value`]. A graph's builder also takes a [`Param`], and a replay a [`Grid`].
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
pub struct ArgList<'a>(pub(super) Arguments<'a>);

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

    #[inline]
    fn push_buffer<T: Element>(&mut self, span: Span<'a>, access: Access) {
        let (element, written) = (Type::of::<T>(), access != Access::Read);
        self.0.values.push(Argument::Buffer { region: span.region(), element, written });
        self.0.uses.push((span, access));
    }
}

impl fmt::Debug for ArgList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ArgList({})", self.0.values.len())
    }
}

impl<'a, T: Element> Arg<'a> for Value<T> {
    #[inline]
    fn add_to(self, list: &mut ArgList<'a>) {
        let bytes = SmallVec::from_slice(bytemuck::bytes_of(&self.0));
        list.0.values.push(Argument::Scalar { bytes, of: Type::of::<T>() });
    }
}

impl<'a, T: Element> Arg<'a> for Param<T> {
    fn add_to(self, list: &mut ArgList<'a>) {
        list.0.for_graph.push((list.0.values.len(), ForGraph::Param(self.placeholder)));
        Value(T::zeroed()).add_to(list);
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
                Value(self).add_to(list);
            }
        }
    )*};
}

scalars!(u8, u16, u32, u64, i8, i16, i32, i64, f32, f64);

macro_rules! buffers {
    (read: $($read:ty),*; written: $($written:ty),*) => {
        $(impl<'a, T: Element> Arg<'a> for $read {
            fn add_to(self, list: &mut ArgList<'a>) {
                list.push_buffer::<T>(Slice::from(self).span, Access::Read);
            }
        })*
        $(impl<'a, T: Element> Arg<'a> for $written {
            fn add_to(self, list: &mut ArgList<'a>) {
                list.push_buffer::<T>(SliceMut::from(self).0.span, Access::Update);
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
