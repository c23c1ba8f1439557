//! Checks the arguments of a launch against its device and its kernel.

use std::fmt;

use smallvec::SmallVec;
use wakeline_hal::{Argument, DeviceInfo, Error, KernelInfo, Parameter, Result, SLICE_ALIGN, Type};

use super::calls::Sink;
use super::tracking::Use;
use super::{Grid, Placeholder, Span};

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

    /// The buffers, each with its place among the arguments.
    fn buffers(&self) -> impl Iterator<Item = (usize, &Span<'a>)> {
        let is_buffer = |index: &usize| matches!(self.values[*index], Argument::Buffer { .. });
        (0..self.values.len()).filter(is_buffer).zip(self.uses.iter().map(|(span, _)| span))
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
            let what = format_args!("argument {index} of {callee}");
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
            sink.check_buffer(span, format_args!("argument {index} of {callee}"))
        })
    }

    /// Checks that each slice starts where the kernel called `name` can take it on `device`.
    #[inline]
    pub fn check_starts(&self, name: &str, device: &DeviceInfo) -> Result<()> {
        self.buffers().filter(|(_, span)| span.bytes > 0).try_for_each(|(index, span)| {
            check_start(span.offset, device).map_err(|why| {
                Error::invalid(format_args!("argument {index} of kernel {name:?} {why}"))
            })
        })
    }

    pub fn check_params(&self, kernel: &KernelInfo) -> Result<()> {
        let name = &kernel.name;
        let refuse = |index: usize, why: fmt::Arguments<'_>| {
            Err(Error::invalid(format_args!("argument {index} of kernel {name:?} {why}")))
        };
        let Some(params) = &kernel.params else { return Ok(()) };
        if let [Parameter::Binding { .. } | Parameter::Member { .. }, ..] = params[..] {
            return super::bindings::check(params, self).or_else(|wrong| match wrong {
                (Some(index), why) => refuse(index, format_args!("{why}")),
                (None, why) => Err(Error::invalid(format_args!("kernel {name:?} {why}"))),
            });
        }
        if params.len() != self.values.len() {
            let (wanted, given) = (params.len(), self.values.len());
            return Err(Error::invalid(format_args!(
                "kernel {name:?} takes {wanted} arguments, not {given}"
            )));
        }
        params.iter().zip(&self.values).enumerate().try_for_each(|(index, pair)| match pair {
            (Parameter::Buffer, Argument::Scalar { of, .. }) => {
                refuse(index, format_args!("must be a buffer, not a scalar {}", of.name()))
            }
            (Parameter::Scalar(_), Argument::Buffer { .. }) => {
                refuse(index, format_args!("must be a scalar, not a buffer"))
            }
            (
                Parameter::Scalar(Some(size)) | Parameter::Constant(size),
                Argument::Scalar { of, .. },
            ) if *size != of.size() => refuse(
                index,
                format_args!("must have {size} bytes, but {} has {}", of.name(), of.size()),
            ),
            (Parameter::Pointer, Argument::Scalar { of, .. })
                if of.size() != size_of::<usize>() =>
            {
                let (name, size) = (of.name(), of.size());
                refuse(
                    index,
                    format_args!("must be a buffer or have 8 bytes, but {name} has {size}"),
                )
            }
            _ => Ok(()),
        })
    }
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
