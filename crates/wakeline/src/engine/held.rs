//! What a command keeps alive while the driver has it.

use std::sync::Arc;

use smallvec::SmallVec;
use wakeline_hal::{Argument, Command, Region, Result};

/// Memory, kernels and a stream's copy of a graph. Dropping them runs no driver's or user's code:
/// it only fills a pool or queues a chore.
#[derive(Clone, Default)]
pub(super) struct Held(pub SmallVec<[Arc<dyn Send + Sync>; 4]>);

impl Held {
    /// Frees the rest of `command` now, while it is in the cache, and not on the way to a waiter.
    #[inline]
    pub fn of(command: Command) -> Self {
        let mut held = Self::default();
        let mut hold = |region: Region| held.0.push(region.block);
        let region = |arg| match arg {
            Argument::Buffer { region, .. } => region,
            Argument::Scalar { .. } => None,
        };
        match command {
            Command::Write { from, to }
            | Command::Read { from, to }
            | Command::Copy { from, to }
            | Command::Repeat { from, to }
            | Command::Copy2d { from, to, .. } => [from, to].into_iter().for_each(hold),
            Command::Fill { to, .. } => hold(to),
            Command::Launch(launch) => {
                launch.args.into_iter().filter_map(region).for_each(hold);
                held.0.push(launch.kernel);
            }
            Command::Foreign { args, .. } => args.into_iter().filter_map(region).for_each(hold),
            Command::Stamp(_) | Command::Record => {}
        }
        held
    }
}

/// Fails if any memory that `command` names could not be allocated.
#[inline]
pub(super) fn check_allocated(command: &Command) -> Result<()> {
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
        Command::Foreign { args, .. } => check_all(args),
        Command::Stamp(_) | Command::Record => Ok(()),
    }
}
