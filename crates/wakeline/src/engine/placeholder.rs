//! What stands in a graph's commands for the things that each replay has its own of.

use std::fmt::Display;

use wakeline_hal::{Backing, Error, Memory, Result};

/// One scalar, buffer or grid of one graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placeholder {
    pub(super) graph: u64,
    pub(super) stands_for: StandsFor,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StandsFor {
    /// What a replay is given at this place among its arguments.
    Input(usize),
    /// The graph's scratch buffer of this number.
    Scratch(usize),
}

impl Placeholder {
    /// The error for `what`, a placeholder that was given to anything but its own builder.
    pub(super) fn misplaced(what: impl Display) -> Error {
        Error::invalid(format_args!(
            "{what} is a placeholder of a graph, which only the builder that made it can use"
        ))
    }
}

/// A placeholder for a buffer is the memory of its regions, until a replay puts real memory there.
impl Backing for Placeholder {
    fn memory(&self) -> Result<&dyn Memory> {
        Err(Self::misplaced("a buffer"))
    }
}
