//! An operation on its way to the driver, and what it waits for.

use wakeline_core::{Load, Signature};

use wakeline_hal::{Argument, Command};

use crate::reactor::Point;

/// Memory counts towards an operation's size in units of this many bytes. Less takes no time to speak of.
const SIZE_GRAIN: usize = 4096;

/// Something that has to happen before an operation.
#[derive(Clone)]
pub(crate) enum Need {
    /// An event that was asked for. Its failure is the operation's.
    Outcome(Point),
    /// The write whose result the operation uses. Its failure is the operation's, and even a failed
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
}

pub(super) enum Action {
    /// Empty work, a wait, or the remains of an operation: it only keeps its place.
    Nothing,
    Driver(Command),
    Call(Box<dyn FnOnce() + Send>),
}

pub(crate) struct Op {
    pub(super) needs: Vec<Need>,
    pub(super) action: Action,
}

impl Action {
    /// Its kind and size, by which its duration is forecast. Scalars are left out: nothing says which
    /// of them is a size, and which a seed.
    pub fn load(&self) -> Load {
        let grains = |bytes: usize| (bytes / SIZE_GRAIN) as u64;
        let sized = |kind, bytes| Load::new(Signature::of(&[kind]), grains(bytes));
        let buffers = |args: &[Argument]| {
            let sizes = args.iter().filter_map(Argument::region).map(|region| region.bytes);
            grains(sizes.fold(0, usize::wrapping_add))
        };
        match self {
            Self::Nothing => sized(1, 0),
            Self::Call(_) => sized(2, 0),
            Self::Driver(Command::Stamp(_)) => sized(3, 0),
            Self::Driver(Command::Write { to, .. }) => sized(4, to.bytes),
            Self::Driver(Command::Read { to, .. }) => sized(5, to.bytes),
            Self::Driver(Command::Copy { to, .. }) => sized(6, to.bytes),
            Self::Driver(Command::Copy2d { width, rows, .. }) => sized(7, width * rows),
            Self::Driver(Command::Fill { to, .. } | Command::Repeat { to, .. }) => {
                sized(8, to.bytes)
            }
            Self::Driver(Command::Foreign { buffers: args, site, .. }) => {
                Load::new(*site, buffers(args))
            }
            Self::Driver(Command::Launch(launch)) => {
                let ([x, y, z], [a, b, c]) =
                    (launch.blocks.map(|n| n as u64), launch.block.map(|n| n as u64));
                let threads = [x, y, z].into_iter().fold(a * b * c, u64::wrapping_mul);
                let size = threads.wrapping_add(buffers(&launch.args));
                let shape = Signature::of(&[x, y << 32 | z, a << 40 | b << 20 | c]);
                Load::new(Signature::of(&[launch.kernel.id << 4]), size).shaped(shape)
            }
        }
    }
}
