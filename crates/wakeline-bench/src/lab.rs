//! One open device with the benchmark's kernels.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use wakeline::{Buffer, Device, Grid, Kernel, Line, Source, Stream, block_on};

use crate::clock::{Clock, nanos};
use crate::driver::Callback;
use crate::kernels;
use crate::workload::{Job, KERNELS};

/// The most jobs in one slice.
pub const SLOTS: usize = 10_000;

/// What the CPU kernel does as its last act, for those who wait without wakeline.
#[derive(Default)]
pub struct Signals {
    /// How many jobs have finished.
    pub finished: Line,
    /// One for each queued job of a baseline, in order.
    pub callbacks: Mutex<VecDeque<Option<Callback>>>,
}

pub struct Lab {
    pub stream: Stream,
    pub clock: Clock,
    pub signals: Arc<Signals>,
    pub kernels: Vec<Kernel>,
    pub stamps: Mutex<Buffer<u64>>,
    pub on_cpu: bool,
}

impl Lab {
    pub fn new(device: &Device, clock: Clock) -> Result<Self> {
        let signals = Arc::new(Signals::default());
        let mut source =
            Source::new().opencl(kernels::opencl(clock)).msl(kernels::msl()).wgsl(kernels::wgsl());
        // SAFETY: it is what NVRTC makes of the source, which HIP compiles itself.
        source = unsafe { source.ptx(kernels::ptx()) }.hip(kernels::cuda());
        for n in 0..KERNELS {
            let signals = signals.clone();
            source = source.cpu(format!("busy{n}"), move |_, args| {
                let (start, ticks, slot) =
                    (nanos(), args.scalar::<u64>(0), args.scalar::<u32>(1) as usize);
                let baseline = signals.callbacks.lock().unwrap().pop_front();
                // SAFETY: there is only one block.
                let stamp = unsafe { &mut args.write::<u64>(2, slot..=slot)[0] };
                *stamp =
                    std::iter::repeat_with(nanos).find(|now| now - start >= ticks).unwrap_or(start);
                if let Some(callback) = baseline {
                    signals.finished.store(signals.finished.load() + 1);
                    callback.into_iter().for_each(|callback| callback());
                }
            });
        }
        let program = block_on(device.build(source))?;
        let kernels =
            (0..KERNELS).map(|n| program.kernel(&format!("busy{n}"))).collect::<Result<_, _>>()?;
        let stream = device.stream()?;
        let (stamps, on_cpu) = (Mutex::new(stream.zeros(SLOTS)?), device.info().backend == "cpu");
        Ok(Self { stamps, stream, clock, signals, kernels, on_cpu })
    }

    /// Another stream, with the same kernels.
    pub fn sibling(&self) -> Result<Self> {
        let stream = self.stream.device().stream()?;
        let (signals, kernels) = (self.signals.clone(), self.kernels.clone());
        Ok(Self {
            stamps: Mutex::new(stream.zeros(1)?),
            stream,
            clock: self.clock,
            signals,
            kernels,
            on_cpu: self.on_cpu,
        })
    }

    pub fn launch(&self, job: Job) -> Result<()> {
        self.launch_with(job, &mut self.stamps.lock().unwrap())
    }

    /// Queues one of the job's launches.
    #[inline]
    pub fn launch_with(&self, job: Job, stamps: &mut Buffer<u64>) -> Result<()> {
        assert!((job.slot as usize) < stamps.len());
        let args = (self.clock.ticks(job), job.slot, stamps);
        // The CPU device calls a kernel once for each block, and the others once for each thread.
        let grid = if self.on_cpu { Grid::new(1, job.threads) } else { Grid::new(job.threads, 1) };
        // SAFETY: the kernel takes these types, and one of its threads writes only that slot.
        Ok(unsafe { self.stream.launch(&self.kernels[job.kernel], grid, args) }?)
    }

    /// When each slot's last job finished.
    pub fn finishes(&self) -> Result<Vec<u64>> {
        let stamps = self.stream.download(&*self.stamps.lock().unwrap());
        Ok(block_on(stamps)?)
    }
}
