//! Finds out whether the driver's blocking wait sleeps. HIP's spins unless the whole process has
//! asked otherwise, and then a timer is the cheaper way to wait.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::context::Context;
use super::sys::Bound;
use crate::Result;
use crate::support::run_queue::time_queued;
use crate::support::sync::Mutex;

pub(super) struct Sleepiness {
    clock_is_coarse: bool,
    recent: Mutex<Waits>,
    spins: AtomicBool,
}

/// The totals of recent waits that were long enough to judge by.
#[derive(Default)]
struct Waits {
    count: u32,
    length: Duration,
    /// The processor time that they took.
    busy: Duration,
}

impl Waits {
    /// A wait that sleeps takes a small, fixed time. One that spins takes all that it can get,
    /// which on a loaded machine is only a part of its length.
    ///
    /// A coarse clock may charge a sleeping thread a whole tick as it goes to sleep, and another as it
    /// wakes.
    fn have_spun(&self, is_coarse: bool) -> bool {
        if is_coarse {
            return self.busy > self.length / 2 && self.busy > 2 * Sleepiness::TICK;
        }
        self.busy > Sleepiness::LONG / 2 * self.count && self.busy > self.length / 32
    }
}

/// Whether the thread's CPU clock moves in ticks, as it does on Windows and under gVisor. A fine one
/// shows the time between almost any two readings.
fn clock_is_coarse() -> bool {
    let step = || cpu_time::ThreadTime::try_now().and_then(|start| start.try_elapsed());
    !(0..16).any(|_| step().is_ok_and(|step| !step.is_zero() && step < Sleepiness::LONG))
}

/// How long `wait` took, less the time that this thread queued for a core, which only Linux tells.
fn time_not_queued(wait: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let (before, start) = (time_queued().unwrap_or_default(), Instant::now());
    wait()?;
    Ok(start.elapsed().saturating_sub(time_queued().unwrap_or_default().saturating_sub(before)))
}

impl Sleepiness {
    /// A wait that sleeps may still spin at first, so a shorter one tells nothing.
    const LONG: Duration = Duration::from_millis(1);
    const SAMPLE: Duration = Duration::from_millis(20);
    const PROBE: Duration = Duration::from_millis(4);
    const PROBES: u32 = 6;
    /// The longest tick of a coarse clock, and the sample and the probe that such a clock needs.
    const TICK: Duration = Duration::from_millis(16);
    const COARSE_SAMPLE: Duration = Duration::from_secs(1);
    const COARSE_PROBE: Duration = Duration::from_millis(64);

    pub fn new() -> Self {
        let (recent, spins) = Default::default();
        Self { clock_is_coarse: clock_is_coarse(), recent, spins }
    }

    pub fn sleeps(&self) -> bool {
        !self.spins.load(Relaxed)
    }

    /// Tests whether waits spin, by waiting for a host function that sleeps on the service stream, so that
    /// no long wait of the user's has to spin to show it. Blocks.
    ///
    /// On a loaded machine a spinning thread may get as little CPU time as a sleeping one takes. But it is
    /// always ready to run, so a wait that was mostly spent queueing for a core is tried again for longer.
    pub fn probe(&self, context: &Context, driver: &Bound) -> Result<()> {
        let shortest = if self.clock_is_coarse { Self::COARSE_PROBE } else { Self::PROBE };
        let lengths = (0..Self::PROBES).map(|doublings| Self::PROBE * (1 << doublings));
        for length in lengths.filter(|length| *length >= shortest) {
            let event = context.events.take(driver, false)?;
            // SAFETY: the handles are the context's, and the host function only sleeps.
            let blocked = unsafe {
                let wait = || self.judge(Self::LONG, || driver.event_synchronize(event.raw).ok());
                driver
                    .call_on_host(context.service, Box::new(move || std::thread::sleep(length)))
                    .and_then(|()| driver.event_record(event.raw, context.service).ok())
                    .and_then(|()| time_not_queued(wait))
            };
            context.events.put(event);
            if blocked? > length * 3 / 4 || !self.sleeps() {
                return Ok(());
            }
        }
        self.note_spin();
        Ok(())
    }

    fn note_spin(&self) {
        if !self.spins.swap(true, Relaxed) {
            tracing::warn!("the driver's blocking wait spins, so long waits are polled");
        }
    }

    pub fn measure<R>(&self, wait: impl FnOnce() -> R) -> R {
        self.judge(if self.clock_is_coarse { Self::COARSE_SAMPLE } else { Self::SAMPLE }, wait)
    }

    /// Runs `wait`, and gives a verdict if the recent long ones add up to `sample`.
    fn judge<R>(&self, sample: Duration, wait: impl FnOnce() -> R) -> R {
        let (start, busy) = (Instant::now(), cpu_time::ThreadTime::try_now());
        let result = wait();
        let length = start.elapsed();
        // In a model, real time says nothing of the wait.
        if length >= Self::LONG
            && !cfg!(loom)
            && let Ok(busy) = busy.and_then(|busy| busy.try_elapsed())
        {
            let mut recent = self.recent.lock();
            recent.count += 1;
            recent.length += length;
            recent.busy += busy;
            if recent.length >= sample
                && std::mem::take(&mut *recent).have_spun(self.clock_is_coarse)
            {
                self.note_spin();
            }
        }
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spin_is_told_from_a_sleep_on_an_idle_or_a_loaded_machine() {
        for (count, length, busy, spun) in [
            (1, 4_000, 3_900, true),
            (1, 40_000, 3_000, true),
            (10, 20_000, 19_000, true),
            (1, 4_000, 150, false),
            (20, 20_000, 4_000, false),
            (1, 60_000_000, 50_000, false),
        ] {
            let [length, busy] = [length, busy].map(Duration::from_micros);
            assert_eq!(
                Waits { count, length, busy }.have_spun(false),
                spun,
                "{busy:?} of {length:?}"
            );
        }
    }
}
