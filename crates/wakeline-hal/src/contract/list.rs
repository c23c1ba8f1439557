//! The command list, which is the one unit of submission, and lists that a back end keeps.

use std::any::Any;

use crate::{Argument, Command, Error, Region, Result, Stopwatches};

/// Commands to queue in order. One call of a user's is a list of one, a backlog and a pipeline's
/// burst drain as lists, and a graph is a list that is submitted again and again.
///
/// It is never empty. A [`Command::Foreign`] is alone in its list.
pub struct List<'a> {
    /// The value of the first command. Each command but a [record](Command::Record) takes the next
    /// one, and a record is of the value before it. Values rise from one list to the next, with gaps.
    pub first: u64,
    /// Borrowed only for the call: a back end copies what it needs of them.
    pub commands: &'a mut [Command],
    /// The back end's own form of these commands, if its [`Keeper`] has made one. It may be queued
    /// in their place, once its holes have been given what the commands have in them now.
    pub kept: Option<&'a dyn Kept>,
    /// Whether it is one of a *burst*: several lists, for this queue or others of the device, that
    /// all come before the next [flush](crate::Queue::flush). The queue may keep them from starting
    /// until then, so that they share one start. A queue gets at most one list of a burst.
    pub in_burst: bool,
    /// Set while a trace is taken, and never with a native form. The queue adds a stopwatch for each command
    /// that it takes and that [is work](Command::is_work), unless it has no clock.
    pub stopwatches: Option<&'a Stopwatches>,
}

/// How much of a [`List`] a queue has taken.
#[must_use]
pub struct Taken {
    /// The commands that are queued, from the first. Unless that one is refused, it is at least 1.
    pub count: usize,
    /// Why the next one was not taken. With none, the queue [is full](crate::Queue::is_full), and
    /// the runtime offers the rest again later.
    pub refusal: Option<Error>,
}

impl<'a> List<'a> {
    /// A list with no native form, and in no burst.
    #[inline]
    pub fn new(first: u64, commands: &'a mut [Command]) -> Self {
        Self { first, commands, kept: None, in_burst: false, stopwatches: None }
    }

    /// A list of one command, which is the work of `value` or else its record.
    #[inline]
    pub fn of(value: u64, command: &'a mut Command) -> Self {
        let first = value + u64::from(matches!(command, Command::Record));
        Self::new(first, std::slice::from_mut(command))
    }

    /// Gives `queue` each command with its value, until it refuses one or the queue `is_full`.
    #[inline]
    pub fn each(
        self,
        is_full: impl Fn() -> bool,
        mut queue: impl FnMut(u64, &mut Command) -> Result<()>,
    ) -> Taken {
        let mut value = self.first - 1;
        for (count, command) in self.commands.iter_mut().enumerate() {
            if !matches!(command, Command::Record) {
                if count > 0 && is_full() {
                    return Taken { count, refusal: None };
                }
                value += 1;
            }
            if let Err(error) = queue(value, command) {
                return Taken { count, refusal: Some(error) };
            }
        }
        Taken { count: self.commands.len(), refusal: None }
    }

    /// The outcome of queueing all the commands in one piece.
    pub fn all_or_none(&self, queued: Result<()>) -> Taken {
        Taken { count: if queued.is_ok() { self.commands.len() } else { 0 }, refusal: queued.err() }
    }

    /// The value of the last command of a list that has no record.
    pub fn last(&self) -> u64 {
        self.first + self.commands.len() as u64 - 1
    }
}

/// Makes a back end's own form of a list, which costs less to queue again than the commands do.
pub trait Keeper: Send + Sync {
    /// The form of `commands`, or `None` if it has none for these. May block, but never on the device.
    /// It has as much stack as the builds of its kernels had, so it may compile them again.
    ///
    /// The commands are launches, fills, repeats and copies within the device. Only their `holes`,
    /// which are in the order of the commands, differ from one submission to the next. What the
    /// holes have now is a valid example. The memory in a hole may be freed once its submission has
    /// finished, and other memory may then get the same handle, so do not keep its [`Region`].
    ///
    /// The result is submitted to one queue only, but again while earlier submissions are still
    /// to run. It is dropped after the last has finished. Its other memory and its kernels stay
    /// alive until then, but may be released just before it is dropped.
    fn keep(&self, commands: &[Command], holes: &[Hole]) -> Result<Option<Box<dyn Kept>>>;

    /// The most commands that [`keep`](Self::keep) takes, which is at least 1. A longer graph is kept
    /// as several lists, so that the runtime can wait between them while the queue is full.
    fn longest(&self) -> usize {
        usize::MAX
    }
}

/// What a [`Keeper`] makes.
pub trait Kept: Any + Send + Sync {}

impl dyn Kept {
    /// Downcasts to the type of the back end that made it.
    pub fn native<K: Any>(&self) -> &K {
        (self as &dyn Any).downcast_ref().expect("a stream takes only its own device's lists")
    }
}

/// A part of one command of a kept list, which each submission gives anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hole {
    /// The command's place in the list.
    pub command: usize,
    /// Which part.
    pub part: Part,
    /// Which of a replay's arguments fills it. Holes with the same one have the same scalar, or regions of
    /// one allocation that stay the same distance apart.
    pub input: usize,
}

/// A part of a command. A region in a hole keeps its length, and its offset changes only by multiples
/// of the device's [`slice_align`](crate::DeviceInfo::slice_align) or of
/// [`SLICE_ALIGN`](crate::SLICE_ALIGN).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The region that a copy reads.
    From,
    /// The region that a copy or a fill writes.
    To,
    /// A launch's scalar or buffer, by its place among the arguments. It keeps its type.
    Argument(usize),
    /// A launch's blocks, its block and its shared memory.
    Grid,
}

impl Command {
    /// Whether it takes the device's time, as all but stamps and records do.
    pub fn is_work(&self) -> bool {
        !matches!(self, Self::Stamp(_) | Self::Record)
    }

    /// The arguments of a launch or of foreign work. Other commands have none.
    #[inline]
    pub fn args_mut(&mut self) -> &mut [Argument] {
        match self {
            Self::Launch(launch) => &mut launch.args,
            Self::Foreign { args, .. } => args,
            _ => &mut [],
        }
    }

    /// The region that is this `part` of the command, if it is one.
    #[inline]
    pub fn region_mut(&mut self, part: Part) -> Option<&mut Region> {
        match (self, part) {
            (
                Self::Write { from, to }
                | Self::Read { from, to }
                | Self::Copy { from, to }
                | Self::Repeat { from, to }
                | Self::Copy2d { from, to, .. },
                Part::From | Part::To,
            ) => Some(if part == Part::From { from } else { to }),
            (Self::Fill { to, .. }, Part::To) => Some(to),
            (command, Part::Argument(index)) => match command.args_mut().get_mut(index)? {
                Argument::Buffer { region, .. } => region.as_mut(),
                Argument::Scalar { .. } => None,
            },
            _ => None,
        }
    }
}
