//! Checks the arguments of a launch against its device and its kernel.

use std::fmt;

use smallvec::SmallVec;
use wakeline_hal::{
    Argument, DeviceInfo, Error, KernelInfo, Number, Parameter, Result, SLICE_ALIGN,
    SharedArgument, Type,
};

use super::calls::Sink;
use super::tracking::Use;
use super::{Grid, Placeholder, Span, shared};

/// The arguments of one call.
#[derive(Default)]
pub(crate) struct Arguments<'a> {
    pub values: SmallVec<[Argument; 4]>,
    /// One for each buffer among the values.
    pub uses: SmallVec<[Use<'a>; 4]>,
    /// Buffers that are ordered and kept alive, but not passed.
    pub tracked: Vec<Use<'a>>,
    /// The type of a scalar that was to be tracked, which the call refuses.
    pub tracked_scalar: Option<Type>,
    /// The graph-only arguments, each with its index in `values`, where a dummy scalar keeps its place.
    pub for_graph: Vec<(usize, ForGraph)>,
    /// The `Shared` arguments. They are not among `values`, as most back ends only add them up.
    pub shared: Vec<SharedArgument>,
    /// The indices in `values` of the buffers that give a uniform.
    pub uniforms: SmallVec<[u32; 4]>,
}

/// An argument that only has a meaning with a graph.
#[derive(Clone, Copy)]
pub(crate) enum ForGraph {
    /// Given to a graph's builder: the placeholder of a scalar that each replay gives.
    Param(Placeholder),
    /// Given to a replay: the value of a grid placeholder.
    Grid(Grid),
}

impl<'a> Arguments<'a> {
    /// The argument at `place`, if it only has a meaning with a graph.
    pub fn for_graph_at(&self, place: usize) -> Option<&ForGraph> {
        let found = self.for_graph.binary_search_by_key(&place, |(place, _)| *place);
        Some(&self.for_graph[found.ok()?].1)
    }

    /// Whether the argument at `place` is a buffer that gives a uniform.
    #[inline]
    pub fn is_uniform(&self, place: usize) -> bool {
        self.uniforms.contains(&(place as u32))
    }

    /// The buffers, each with its place among the arguments.
    pub(super) fn buffers(&self) -> impl Iterator<Item = (usize, &Span<'a>)> {
        let is_buffer = |index: &usize| matches!(self.values[*index], Argument::Buffer { .. });
        (0..self.values.len()).filter(is_buffer).zip(self.uses.iter().map(|(span, _)| span))
    }

    /// The place of `values[index]` among all that the user gave, which is what an error names.
    pub(super) fn place_of(&self, index: usize) -> usize {
        self.shared.iter().fold(index, |place, shared| place + usize::from(shared.place <= place))
    }

    /// Refuses a `Shared` argument to `callee`, which is no kernel.
    #[inline]
    pub fn check_no_shared(&self, callee: &str) -> Result<()> {
        let Some(SharedArgument { place, .. }) = self.shared.first() else { return Ok(()) };
        Err(Error::invalid(format_args!(
            "argument {place} of {callee} is Shared(bytes), which only a launch takes"
        )))
    }

    /// Checks that `sink` can use what `callee` is to track.
    #[inline]
    pub fn check_tracked(&self, sink: &impl Sink, callee: impl fmt::Display) -> Result<()> {
        if let Some(of) = self.tracked_scalar {
            return Err(Error::invalid(format_args!(
                "{callee} was given a {of:?} to track, and only a buffer can be tracked"
            )));
        }
        for (index, (span, _)) in self.tracked.iter().enumerate() {
            sink.check_buffer(span, format_args!("tracked buffer {index} of {callee}"))?;
        }
        Ok(())
    }

    /// Checks that `sink` can use the buffers and the placeholders, which are given to `callee`.
    #[inline]
    pub fn check_usable(&self, sink: &impl Sink, callee: impl fmt::Display) -> Result<()> {
        for (index, extra) in &self.for_graph {
            let what = format_args!("argument {} of {callee}", self.place_of(*index));
            match extra {
                ForGraph::Param(placeholder) => sink.check_placeholder(*placeholder, what)?,
                ForGraph::Grid(_) => {
                    return Err(Error::invalid(format_args!(
                        "{what} is a grid, which only a replay takes"
                    )));
                }
            }
        }
        self.check_tracked(sink, &callee)?;
        self.buffers().try_for_each(|(index, span)| {
            sink.check_buffer(span, format_args!("argument {} of {callee}", self.place_of(index)))
        })
    }

    /// Checks that each slice starts where the kernel called `name` can take it on `device`.
    #[inline]
    pub fn check_starts(&self, name: &str, device: &DeviceInfo) -> Result<()> {
        self.buffers().filter(|(_, span)| span.bytes > 0).try_for_each(|(index, span)| {
            check_start(span.offset, device).map_err(|why| {
                let place = self.place_of(index);
                Error::invalid(format_args!("argument {place} of kernel {name:?} {why}"))
            })
        })
    }

    pub fn check_params(&self, kernel: &KernelInfo) -> Result<()> {
        let name = &kernel.name;
        let refuse = |index: usize, why: fmt::Arguments<'_>| {
            let declaration = kernel.declarations.get(index).filter(|text| !text.is_empty());
            let declaration = declaration.map(|text| format!(" (`{text}`)")).unwrap_or_default();
            let place = self.place_of(index);
            Err(Error::invalid(format_args!(
                "argument {place} of kernel {name:?}{declaration} {why}"
            )))
        };
        let Some(params) = &kernel.params else { return Ok(()) };
        shared::check_count(kernel, &self.shared)?;
        if params.len() != self.values.len() {
            return Err(self.wrong_count(kernel, params.len()));
        }
        shared::check_places(kernel, &self.shared)?;
        params.iter().zip(&self.values).enumerate().try_for_each(|(index, (param, arg))| {
            check_one(*param, arg).or_else(|why| refuse(index, format_args!("{why}")))
        })
    }

    /// The error for a kernel that has `params` parameters, apart from its pointers to shared memory.
    #[cold]
    fn wrong_count(&self, kernel: &KernelInfo, params: usize) -> Error {
        let (wanted, given) = (params + self.shared.len(), self.values.len() + self.shared.len());
        let mut all = Vec::from_iter(kernel.declarations.iter().map(String::as_str));
        for pointer in kernel.shared.pointers.iter().flatten().take(self.shared.len()) {
            all.insert(pointer.place.unwrap_or(all.len()), &pointer.declaration);
        }
        let are_known = all.iter().any(|declaration| !declaration.is_empty());
        let all = if are_known { format!(": `{}`", all.join(", ")) } else { String::new() };
        let name = &kernel.name;
        Error::invalid(format_args!("kernel {name:?} takes {wanted} arguments, not {given}{all}"))
    }
}

/// Checks an argument against the parameter at its place.
#[inline]
fn check_one(param: Parameter, arg: &Argument) -> Result<(), String> {
    let Argument::Scalar { of, .. } = arg else {
        return match param {
            Parameter::Scalar(..) => Err("must be a scalar, not a buffer".into()),
            _ => Ok(()),
        };
    };
    match param {
        Parameter::Buffer => Err(format!("must be a buffer, not a scalar {of:?}")),
        Parameter::Pointer(_) if of.size() != size_of::<usize>() => {
            Err(format!("must be a buffer or have 8 bytes, but {of:?} has {}", of.size()))
        }
        Parameter::Scalar(Some(size), _) | Parameter::Constant(size, _) if size != of.size() => {
            Err(format!("must have {size} bytes, but {of:?} has {}", of.size()))
        }
        Parameter::Scalar(_, Some(wanted))
        | Parameter::Constant(_, Some(wanted))
        | Parameter::Pointer(Some(wanted)) => check_number(wanted, *of),
        _ => Ok(()),
    }
}

/// Checks that a scalar of the right size is no other kind of number than is `wanted`.
#[inline]
pub(super) fn check_number(wanted: Number, of: Type) -> Result<(), String> {
    if of.number().is_none_or(|given| given == wanted) {
        return Ok(());
    }
    let wanted = match wanted {
        Number::Integer => "an integer",
        Number::Float => "a float",
        Number::FloatVector => "a vector of floats",
    };
    Err(format!("must be {wanted}, not {of:?}; Value(…) passes any bits of the right size"))
}

/// Checks that the kernels of `device` take a slice that starts `offset` bytes into its buffer.
#[inline]
pub(super) fn check_start(offset: usize, device: &DeviceInfo) -> Result<(), String> {
    // It is a power of two, and a mask costs a launch less than a division.
    let align = device.slice_align.min(SLICE_ALIGN);
    if offset & (align - 1) == 0 {
        return Ok(());
    }
    Err(format!(
        "is a slice at byte {offset}, and on {device} it must start at a multiple of {align} \
         ({SLICE_ALIGN} serves on every device)"
    ))
}
