//! An operation on its way to the driver, and what it waits for.

use std::mem::discriminant;
use std::sync::Arc;

use wakeline_core::{Load, Signature};

use wakeline_hal::{Argument, Command, Launch};

use super::grid::Geometry;
use super::held::Held;
use super::replay::Replay;
use crate::reactor::Point;

/// Memory counts towards an operation's size in units of this many bytes. Less takes no time to speak of.
const SIZE_GRAIN: usize = 4096;

/// Something that has to happen before an operation.
#[derive(Clone)]
pub(crate) enum Need {
    /// A point that must succeed first, such as an event given to `wait_for` or the write of a buffer that
    /// is only read. If it fails, so does the operation.
    Outcome(Point),
    /// The write of a buffer that the operation changes. Its failure is the operation's, and even a failed
    /// operation waits for it to retire, as the buffer's next user will wait only for this one.
    Data(Point),
    /// A use of memory that the operation writes. Only its retirement matters.
    Order(Point),
}

impl Need {
    pub fn point(&self) -> &Point {
        let (Self::Outcome(point) | Self::Data(point) | Self::Order(point)) = self;
        point
    }

    /// Adds it, unless it can extend the last need: the pages that one call tracks mostly need one stream.
    pub fn add_to(self, needs: &mut Vec<Self>) {
        let is_alike = |last: &&mut Self| {
            discriminant(*last) == discriminant(&self)
                && Arc::ptr_eq(&last.point().counter, &self.point().counter)
        };
        match needs.last_mut().filter(is_alike) {
            Some(last) if last.point().value < self.point().value => *last = self,
            Some(_) => {}
            None => needs.push(self),
        }
    }
}

pub(super) enum Action {
    /// Empty work, a wait, or the remains of an operation: it only keeps its place.
    Nothing,
    Driver(Command),
    Call(Box<dyn FnOnce() + Send>),
    /// It takes one value for each of the graph's commands.
    Replay(Box<Replay>),
}

pub(crate) struct Op {
    pub(super) needs: Vec<Need>,
    pub(super) action: Action,
    /// The memory of the buffers that it tracks, which its command does not name.
    pub(super) tracked: Option<Box<Held>>,
}

impl Op {
    pub(super) fn new(action: Action) -> Self {
        Self::after(Vec::new(), action)
    }

    pub(super) fn after(needs: Vec<Need>, action: Action) -> Self {
        Self { needs, action, tracked: None }
    }
}

impl Action {
    /// The kind and size by which this action's duration is forecast. A replay does not use this, as it has
    /// a load for each command.
    pub fn load(&self) -> Load {
        match self {
            Self::Driver(command) => load(command),
            Self::Call(_) => sized(2, 0),
            Self::Nothing | Self::Replay(_) => sized(1, 0),
        }
    }
}

fn sized(kind: u64, bytes: usize) -> Load {
    Load::new(Signature::of(&[kind]), (bytes / SIZE_GRAIN) as u64)
}

fn size_of_buffers(args: &[Argument]) -> u64 {
    let sizes = args.iter().filter_map(Argument::region).map(|region| region.bytes);
    (sizes.fold(0, usize::wrapping_add) / SIZE_GRAIN) as u64
}

/// A command's kind and size, by which its duration is forecast. Scalars are left out: nothing says
/// which of them is a size, and which a seed.
#[inline]
pub(super) fn load(command: &Command) -> Load {
    match command {
        Command::Stamp(_) | Command::Record => sized(3, 0),
        Command::Write { to, .. } => sized(4, to.bytes),
        Command::Read { to, .. } => sized(5, to.bytes),
        Command::Copy { to, .. } => sized(6, to.bytes),
        Command::Copy2d { width, rows, .. } => sized(7, width * rows),
        Command::Fill { to, .. } | Command::Repeat { to, .. } => sized(8, to.bytes),
        Command::Foreign { args, site, .. } => Load::new(*site, size_of_buffers(args)),
        Command::Launch(launch) => {
            let Launch { blocks, block, shared, .. } = **launch;
            load_over(launch, Geometry { blocks, block, shared })
        }
    }
}

/// The load of `launch` over another grid than its own.
#[inline]
pub(super) fn load_over(launch: &Launch, Geometry { blocks, block, .. }: Geometry) -> Load {
    let ([x, y, z], [a, b, c]) = (blocks.map(|n| n as u64), block.map(|n| n as u64));
    let threads = [x, y, z].into_iter().fold(a * b * c, u64::wrapping_mul);
    let size = threads.wrapping_add(size_of_buffers(&launch.args));
    let shape = Signature::of(&[x, y << 32 | z, a << 40 | b << 20 | c]);
    Load::new(Signature::of(&[launch.kernel.id << 4]), size).shaped(shape)
}
