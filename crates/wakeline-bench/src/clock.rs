//! The clock that kernels and the host share, where there is one.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use wakeline::{Device, DeviceInfo, DeviceKind};

use crate::lab::Lab;
use crate::workload::{Job, SPARE_KERNEL};

/// How kernels and the host count time.
#[derive(Clone, Copy)]
pub struct Clock {
    source: Ticks,
    pub ticks_per_us: f64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Ticks {
    Nanos,
    /// The processor's cycle counter, which an OpenCL kernel on the CPU can read.
    Cycles,
    /// Steps of a loop on the device, which the host cannot read.
    Steps,
}

pub fn nanos() -> u64 {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    ORIGIN.elapsed().as_nanos() as u64
}

impl Clock {
    /// The best clock that kernels on `device` can use, calibrated.
    pub fn of(device: &Device, may_share: bool) -> Result<Self> {
        let DeviceInfo { backend, kind, .. } = device.info();
        let unit = |source| Self { source, ticks_per_us: 1.0 };
        if *backend == "cpu" {
            return Ok(Self { source: Ticks::Nanos, ticks_per_us: 1_000.0 });
        }
        let cycles = unit(Ticks::Cycles);
        if may_share
            && cfg!(target_arch = "x86_64")
            && (*backend, *kind) == ("opencl", DeviceKind::Cpu)
            && Lab::new(device, cycles).is_ok()
        {
            let (started, first) = (Instant::now(), cycles.now());
            std::thread::sleep(Duration::from_millis(100));
            let ticks_per_us =
                (cycles.now() - first) as f64 / started.elapsed().as_secs_f64() / 1e6;
            return Ok(Self { ticks_per_us, ..cycles });
        }
        let lab = Lab::new(device, unit(Ticks::Steps))?;
        let mut steps = 1_000.0;
        loop {
            let time = || -> Result<f64> {
                let started = Instant::now();
                lab.launch(Job::new(SPARE_KERNEL, steps))?;
                lab.stream.record().wait()?;
                Ok(started.elapsed().as_secs_f64() * 1e6)
            };
            let micros = time()?.min(time()?).min(time()?);
            if micros > 20_000.0 {
                return Ok(Self { ticks_per_us: steps / micros, ..lab.clock });
            }
            steps *= 4.0;
        }
    }

    pub fn is_shared(&self) -> bool {
        self.source != Ticks::Steps
    }

    #[inline]
    pub fn now(&self) -> u64 {
        #[cfg(target_arch = "x86_64")]
        if self.source == Ticks::Cycles {
            // SAFETY: every x86-64 processor has these. The fence keeps the read from running early.
            return unsafe {
                std::arch::x86_64::_mm_lfence();
                std::arch::x86_64::_rdtsc()
            };
        }
        nanos()
    }

    /// The microseconds from one of the host's readings, or a shared stamp, to another.
    pub fn micros(&self, from: u64, to: u64) -> f64 {
        to.wrapping_sub(from).cast_signed() as f64
            / if self.is_shared() { self.ticks_per_us } else { 1_000.0 }
    }

    pub fn ticks(&self, job: Job) -> u64 {
        (job.micros * self.ticks_per_us) as u64
    }

    pub fn immediates(&self, job: Job) -> [u8; 16] {
        (u128::from(self.ticks(job)) | u128::from(job.slot) << 64).to_le_bytes()
    }
}
