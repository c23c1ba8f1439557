//! Runs the blocks of one launch, on the stream's thread and on helpers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::Cores;
use crate::support::sync::{AtomicUsize, Condvar, Mutex};
use crate::support::unwind::catch;
use crate::{Body, CpuArgs, CpuBlock, Error, Launch, NativeKernel, Result};

/// Each core's share of the blocks is claimed in this many pieces, to even out the load.
const PIECES_PER_CORE: usize = 16;
/// All launches of a device together have at most this many helpers for each core.
const HELPERS_PER_CORE: usize = 4;

pub(super) struct Closure {
    pub name: String,
    pub body: Body,
}

impl NativeKernel for Arc<Closure> {}

/// A kernel with its grid and arguments.
pub(super) struct CpuLaunch {
    kernel: Arc<Closure>,
    pub args: CpuArgs,
    /// The block at the grid's origin.
    pub first: CpuBlock,
}

/// One run of a launch of several blocks, which threads share out.
struct Sharing {
    launch: CpuLaunch,
    total: usize,
    claimed: AtomicUsize,
    finished: Mutex<usize>,
    all_finished: Condvar,
    panic: OnceLock<Error>,
}

pub(super) fn first_block(launch: &Launch) -> CpuBlock {
    CpuBlock { index: [0; 3], blocks: launch.blocks, size: launch.block, shared: launch.shared }
}

impl CpuLaunch {
    pub fn new(launch: &Launch) -> Self {
        Self {
            kernel: launch.native::<Arc<Closure>>().clone(),
            args: CpuArgs::new(launch),
            first: first_block(launch),
        }
    }

    /// Returns once no block is running.
    pub fn run(&self, cores: &Arc<Cores>) -> Result<()> {
        let total = self.first.blocks.iter().product();
        if total == 1 {
            return self.run_blocks(0..1);
        }
        let (kernel, args) = (self.kernel.clone(), CpuArgs(self.args.0.clone()));
        let sharing = Sharing {
            launch: Self { kernel, args, first: self.first },
            total,
            claimed: AtomicUsize::new(0),
            finished: Mutex::new(0),
            all_finished: Condvar::default(),
            panic: OnceLock::new(),
        };
        Arc::new(sharing).run(cores)
    }

    fn run_blocks(&self, blocks: impl Iterator<Item = usize>) -> Result<()> {
        let [width, height, _] = self.first.blocks;
        catch(format_args!("kernel {:?}", self.kernel.name), || {
            for n in blocks {
                let index = [n % width, n / width % height, n / width / height];
                (self.kernel.body)(&CpuBlock { index, ..self.first }, &self.args);
            }
        })
    }
}

impl Sharing {
    /// Runs the blocks on this thread and on helpers. It waits only for blocks that were claimed, so a
    /// helper that starts late holds up nothing, and touches no argument.
    fn run(self: &Arc<Self>, cores: &Arc<Cores>) -> Result<()> {
        let piece = self.total.div_ceil(cores.count * PIECES_PER_CORE);
        let room = |helpers| (helpers < cores.count * HELPERS_PER_CORE).then_some(helpers + 1);
        for _ in 1..self.total.min(cores.count) {
            if cores.helpers.fetch_update(Relaxed, Relaxed, room).is_ok() {
                let (job, home) = (self.clone(), cores.clone());
                cores.workers.spawn(move || {
                    job.help(piece);
                    home.helpers.fetch_sub(1, Relaxed);
                });
            }
        }
        self.help(piece);
        let mut finished = self.finished.lock();
        while *finished < self.total {
            finished = self.all_finished.wait(finished);
        }
        self.panic.get().cloned().map_or(Ok(()), Err)
    }

    fn help(&self, piece: usize) {
        let end_of = |start: usize| start.saturating_add(piece).min(self.total);
        let claim = |start| (start < self.total).then(|| end_of(start));
        let mut done = 0;
        while let Ok(start) = self.claimed.fetch_update(Relaxed, Relaxed, claim) {
            let blocks = (start..end_of(start)).take_while(|_| self.panic.get().is_none());
            if let Err(error) = self.launch.run_blocks(blocks) {
                _ = self.panic.set(error);
            }
            done += end_of(start) - start;
        }
        let mut finished = self.finished.lock();
        *finished += done;
        if done > 0 && *finished == self.total {
            self.all_finished.notify_one();
        }
    }
}
