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

pub(super) struct Job {
    kernel: Arc<Closure>,
    args: CpuArgs,
    first: CpuBlock,
    total: usize,
    claimed: AtomicUsize,
    finished: Mutex<usize>,
    all_finished: Condvar,
    panic: OnceLock<Error>,
}

impl Job {
    pub fn new(launch: &Launch) -> Arc<Self> {
        Arc::new(Self {
            kernel: launch.native::<Arc<Closure>>().clone(),
            args: CpuArgs::new(&launch.args),
            first: CpuBlock {
                index: [0; 3],
                blocks: launch.blocks,
                size: launch.block,
                shared: launch.shared,
            },
            total: launch.blocks.iter().product(),
            claimed: AtomicUsize::new(0),
            finished: Mutex::new(0),
            all_finished: Condvar::default(),
            panic: OnceLock::new(),
        })
    }

    /// Returns once no block is running. It waits only for blocks that were claimed, so a helper
    /// that starts late holds up nothing, and touches no argument.
    pub fn run(self: &Arc<Self>, cores: &Arc<Cores>) -> Result<()> {
        if self.total == 1 {
            return self.run_blocks(0..1);
        }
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
            if let Err(error) = self.run_blocks(start..end_of(start)) {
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

    fn run_blocks(&self, blocks: std::ops::Range<usize>) -> Result<()> {
        let [width, height, _] = self.first.blocks;
        catch(format_args!("kernel {:?}", self.kernel.name), || {
            for n in blocks.take_while(|_| self.panic.get().is_none()) {
                let index = [n % width, n / width % height, n / width / height];
                (self.kernel.body)(&CpuBlock { index, ..self.first }, &self.args);
            }
        })
    }
}
