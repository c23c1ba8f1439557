//! The graphs of a random program, and what a replay of one is given.

use super::oracle::Access;
use super::program::{Span, Work};

/// The threads of a grid that varies are a multiple of this, which is the block of the WGSL kernels.
pub const THREADS: usize = 64;

/// What one of a recipe's buffers is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The buffer that the program has at this place when the graph is built.
    Named(usize),
    Slot,
    Scratch,
}

/// How to build one of the program's graphs. Its placeholders are the three values of a [`Replay`],
/// and then the slots.
#[derive(Debug)]
pub struct Recipe {
    pub device: usize,
    /// Each with its length. The spans in `nodes` are spans of these, and not of the program's buffers.
    pub buffers: Vec<(Role, usize)>,
    /// Each with whether it takes its amount, its grid or its failure from the replay. No node reads
    /// scratch that has not been written.
    pub nodes: Vec<(Work, bool)>,
}

#[derive(Clone, Debug)]
pub struct Replay {
    pub graph: usize,
    /// For an `Add` that varies.
    pub amount: u32,
    /// For a `Foreign` that varies.
    pub fails: bool,
    /// For a `Bump` that varies, which then reaches no more elements than this. 0 leaves it out.
    pub threads: usize,
    /// Spans of different buffers of the program.
    pub slots: Vec<Span>,
    /// Whether each slot that gets a whole buffer gets it untracked, with the replay tracking it instead.
    pub untracked: bool,
    /// Which of its commands a fault hits, counted round.
    pub victim: u64,
}

impl Recipe {
    /// The places of the slots among `buffers`, in order.
    pub fn slots(&self) -> impl Iterator<Item = usize> {
        (0..self.buffers.len()).filter(|at| self.buffers[*at].0 == Role::Slot)
    }

    /// What all the nodes together do to one of `buffers`. An empty grid changes nothing of that.
    pub fn access(&self, buffer: usize) -> Option<Access> {
        let uses = self.nodes.iter().flat_map(|(work, _)| work.uses(|at| self.buffers[at].1));
        let mut uses = uses.filter(|(used, _)| *used == buffer).map(|(_, access)| access);
        Some(match uses.next()? {
            Access::Read if uses.any(|later| later != Access::Read) => Access::Update,
            first => first,
        })
    }

    pub fn writes(&self, buffer: usize) -> bool {
        self.access(buffer).is_some_and(|access| access != Access::Read)
    }

    /// The nodes as plain work, with the values of `replay`.
    pub fn works(&self, replay: &Replay) -> impl Iterator<Item = Work> {
        self.nodes.iter().cloned().map(|(mut work, varies)| {
            match &mut work {
                Work::Add { amount, .. } if varies => *amount = replay.amount,
                Work::Foreign { fails, .. } if varies => *fails = replay.fails,
                Work::Bump { to: Span(_, range), .. } if varies => {
                    range.end = range.end.min(range.start + replay.threads);
                }
                _ => {}
            }
            work
        })
    }
}
