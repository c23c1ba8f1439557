//! How fine the machine's clocks are, and how late its timers.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use cpu_time::ThreadTime;
use serde_json::json;
use wakeline::{Device, Host, WaitPlan};

use super::{Teller, micros, spread, time};

/// The most time for each figure, which a coarse clock or timer would otherwise multiply.
const SPELL: Duration = Duration::from_millis(100);

pub fn run(tell: Teller) -> Result<()> {
    tell.doing("reading the clocks");
    let origin = Instant::now();
    tell.found("monotonic_clock_step_us", json!(step(|| Some(origin.elapsed()))));
    let cpu = || ThreadTime::try_now().ok().map(|time| time.as_duration());
    tell.found("thread_cpu_clock_step_us", json!(step(cpu)));
    tell.found("tells_time_queued_for_a_core", time_queued().is_some().into());

    tell.doing("starting each host of timers");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    for (name, host) in [("tokio_host", Host::Tokio), ("io_uring_host", Host::IoUring)] {
        let _inside = runtime.enter();
        let opened =
            Device::builder("cpu").wait(WaitPlan::block()).hosts([host]).strict(true).open();
        tell.found(name, opened.map_or_else(|why| why.to_string(), |_| "available".into()).into());
    }

    let mut executor = wakeline::executor()?;
    for length in [100, 2_000] {
        let mut lateness =
            |name: &str, sleep: fn(&mut wakeline::executor::Executor, Duration) -> Result<()>| {
                tell.doing(format_args!("timing the {name} of {length} µs"));
                let (start, wanted) = (Instant::now(), Duration::from_micros(length));
                let late = (0..200).take_while(|_| start.elapsed() < SPELL).map(|_| {
                    time(|| sleep(&mut executor, wanted)).map(|took| micros(took) - micros(wanted))
                });
                let late = spread(late.collect::<Result<Vec<_>>>()?);
                tell.found(&format!("lateness_of_{name}_of_{length}_us"), late);
                anyhow::Ok(())
            };
        // The reactor sleeps on the same kind of timer as the executor.
        lateness("wakeline_timer", |executor, length| {
            Ok(executor.run(executor.handle().sleep(length))?)
        })?;
        lateness("thread_sleep", |_, length| {
            thread::sleep(length);
            Ok(())
        })?;
    }
    Ok(())
}

/// How long this thread has waited for a core so far. Only Linux tells.
pub fn time_queued() -> Option<Duration> {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    figures.split(' ').nth(1)?.parse().ok().map(Duration::from_nanos)
}

/// The least that `clock` was seen to advance by, in microseconds.
fn step(clock: impl Fn() -> Option<Duration>) -> Option<f64> {
    let (start, mut last, mut steps) = (Instant::now(), clock()?, Vec::new());
    while steps.len() < 100 && start.elapsed() < SPELL {
        let now = clock()?;
        steps.extend((now > last).then(|| now - last));
        last = now;
    }
    steps.into_iter().min().map(micros)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_clock_that_ticks_is_found_to_be_as_coarse_as_its_tick() {
        let readings = Cell::new(0);
        let ticking = || Some(Duration::from_millis(readings.replace(readings.get() + 1) / 3 * 10));
        assert_eq!(step(ticking), Some(10_000.0));
        assert_eq!(step(|| Some(Duration::ZERO)), None);
    }
}
