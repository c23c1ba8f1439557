//! What a command keeps alive while the driver has it.

use std::sync::Arc;

use smallvec::SmallVec;
use wakeline_hal::{Argument, Backing, Command, Compiled, Region, Result};

/// What has to outlive a command's execution.
#[derive(Clone, Default)]
pub(crate) struct Held {
    blocks: SmallVec<[Arc<dyn Backing>; 3]>,
    kernel: Option<Arc<Compiled>>,
}

impl Held {
    /// Frees the rest now, while it is in the cache, and not on the way to a waiter.
    pub(crate) fn of(command: Command) -> Self {
        let mut held = Held::default();
        let block = |arg| match arg {
            Argument::Buffer { region, .. } => region.map(|region| region.block),
            Argument::Scalar { .. } => None,
        };
        match command {
            Command::Write { from, to }
            | Command::Read { from, to }
            | Command::Copy { from, to }
            | Command::Repeat { from, to }
            | Command::Copy2d { from, to, .. } => held.blocks.extend([from.block, to.block]),
            Command::Fill { to, .. } => held.blocks.push(to.block),
            Command::Launch(launch) => {
                held.kernel = Some(launch.kernel);
                held.blocks.extend(launch.args.into_iter().filter_map(block));
            }
            Command::Foreign { buffers, .. } => {
                held.blocks.extend(buffers.into_iter().filter_map(block))
            }
            Command::Stamp(_) => {}
        }
        held
    }

    /// Fails if any memory that the command names could not be allocated.
    pub(crate) fn check_allocated(command: &Command) -> Result<()> {
        let check = |region: &Region| region.block.memory().map(drop);
        let check_all =
            |args: &[Argument]| args.iter().filter_map(Argument::region).try_for_each(check);
        match command {
            Command::Write { from, to }
            | Command::Read { from, to }
            | Command::Copy { from, to }
            | Command::Repeat { from, to }
            | Command::Copy2d { from, to, .. } => check(from).and(check(to)),
            Command::Fill { to, .. } => check(to),
            Command::Launch(launch) => check_all(&launch.args),
            Command::Foreign { buffers, .. } => check_all(buffers),
            Command::Stamp(_) => Ok(()),
        }
    }
}
