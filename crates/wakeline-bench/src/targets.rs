//! The ratios that the default plan is held to.

use std::fmt;

use serde::Serialize;

use crate::adverse::{WITH_LATE_CALLBACKS, beside_busy_threads, with_late_callbacks};
use crate::extras::{CROWD, FEW_WAITERS, MANY_STREAMS, MANY_WAITERS, NEIGHBOUR};
use crate::replay::{AWAITED, LAUNCHES, QUEUED, REPLAY};
use crate::report::{Row, figure};
use crate::session::{Executor, STOLEN, section};
use crate::submission::{BARE, DEDICATED, HOP, LAUNCH};
use crate::waiters::{AUTO, AUTO_ON_TOKIO, BLOCK, CALLBACK, SPIN, WGPU};
use crate::workload::Workload::{self, *};

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

use Goal::{AtLeast, AtMost};

#[derive(Serialize)]
pub struct Target {
    section: String,
    figure: &'static str,
    goal: Goal,
    value: f64,
    met: bool,
    with_tokio_host: Option<f64>,
    /// The same figure for the raw spin, where the goal is to come close to one.
    spin: Option<f64>,
}

impl Target {
    fn goal(&self) -> String {
        match self.goal {
            AtLeast(bound) => format!("≥ {}", figure(Some(bound))),
            AtMost(bound) => format!("≤ {}", figure(Some(bound))),
        }
    }

    /// The target as a row of a Markdown table, in which a miss stands out.
    pub fn table_row(&self) -> String {
        let value = figure(Some(self.value));
        let value = if self.met { value } else { format!("**{value}** ✗") };
        format!("| {} | {} | {} | {value} |", self.section, self.figure, self.goal())
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (goal, spin) = (self.goal(), figure(self.spin));
        let (verdict, value, other) = (
            if self.met { "met" } else { "MISS" },
            figure(Some(self.value)),
            figure(self.with_tokio_host),
        );
        write!(
            f,
            "{verdict:<5}{:<34}{:<38}{goal:<9}{value:>7}{other:>8}{spin:>8}",
            self.section, self.figure
        )
    }
}

/// A figure of one waiter in one section.
#[derive(Clone, Copy)]
struct Figure(&'static str, fn(&Rows<'_>, &str, &str) -> Option<f64>);

struct Rows<'a>(&'a [Row]);

impl Rows<'_> {
    fn get(&self, section: &str, waiter: &str) -> Option<&Row> {
        self.0.iter().find(|row| row.section == section && row.waiter == waiter)
    }

    fn ratio(&self, section: &str, waiters: [&str; 2], of: fn(&Row) -> Option<f64>) -> Option<f64> {
        let [above, below] = waiters.map(|waiter| self.get(section, waiter).and_then(of));
        // A latency above the spin's can be nothing, or less.
        Some(above? / below.filter(|below| *below > 0.0)?)
    }
}

fn cpu(row: &Row) -> Option<f64> {
    row.cpu_us_each
}

fn rate(row: &Row) -> Option<f64> {
    row.per_second.map(|rate| rate.median)
}

const SOONER: Figure = Figure("p50, times sooner than a callback", |r, s, w| {
    r.ratio(s, [CALLBACK, w], |row| row.p50_us)
});
const NEAR_SPIN: Figure = Figure("p50, of 1.5 spins' or a spin's + 1 µs", |r, s, w| {
    let spin = r.get(s, SPIN)?.p50_us?;
    Some(r.get(s, w)?.p50_us? / (1.5 * spin).max(spin + 1.0))
});
const CPU_ABOVE_CALLBACK: Figure = Figure("CPU, cores above a callback's", |r, s, w| {
    Some(r.get(s, w)?.cpu?.median - r.get(s, CALLBACK)?.cpu?.median)
});
const MEAN_OF_CALLBACK: Figure = Figure("mean round trip, of a callback's", |r, s, w| {
    r.ratio(s, [w, CALLBACK], |row| row.mean_round_trip_us)
});
const RATE_OF_BLOCK: Figure = Figure("round trips, of block's", |r, s, w| {
    r.ratio(s, [BLOCK, w], |row| row.mean_round_trip_us)
});
const P50: Figure =
    Figure("p50, of a callback's", |r, s, w| r.ratio(s, [w, CALLBACK], |row| row.p50_us));
const P99: Figure =
    Figure("p99, of a callback's", |r, s, w| r.ratio(s, [w, CALLBACK], |row| row.p99_us));
const LATE: Figure = Figure("p50, in µs", |r, s, w| r.get(s, w)?.p50_us);
const CPU_OF_SPIN: Figure = Figure("CPU, of a spin's", |r, s, w| r.ratio(s, [w, SPIN], cpu));
const CPU_OF_CALLBACK: Figure =
    Figure("CPU, of a callback's", |r, s, w| r.ratio(s, [w, CALLBACK], cpu));
const RATE_OF_SPIN: Figure =
    Figure("round trips, of a spin's", |r, s, w| r.ratio(s, [w, SPIN], rate));
const RATE_OF_CALLBACK: Figure =
    Figure("round trips, of a callback's", |r, s, w| r.ratio(s, [w, CALLBACK], rate));
const RATE_OF_WGPU: Figure =
    Figure("round trips, of wgpu's", |r, s, w| r.ratio(s, [w, WGPU], rate));
const LAUNCH_COST: Figure =
    Figure("time, of the raw calls'", |r, s, w| r.ratio(s, [BARE, w], rate));
const RATE_OF_HOPS: Figure =
    Figure("calls, of a round trip each", |r, s, w| r.ratio(s, [w, HOP], rate));
const REPLAY_SOONER: Figure =
    Figure("time, times less than the launches'", |r, s, _| r.ratio(s, [REPLAY, LAUNCHES], rate));
const REPLAY_CHEAPER: Figure =
    Figure("CPU, times less than the launches'", |r, s, _| r.ratio(s, [LAUNCHES, REPLAY], cpu));
const REPLAY_RATE: Figure =
    Figure("round trips, of the launches'", |r, s, _| r.ratio(s, [REPLAY, LAUNCHES], rate));
const REPLAY_COST: Figure =
    Figure("time, of the raw calls'", |r, s, _| r.ratio(s, [BARE, REPLAY], rate));
const SPINNING: Figure = Figure("cores spinning", |r, s, w| r.get(s, w)?.cores_spinning);
const GROWTH: Figure = Figure("time a wait, of that at 1,000", |r, s, w| {
    Some(rate(r.get(FEW_WAITERS, w)?)? / rate(r.get(s, w)?)?)
});

/// The targets that `rows` has the figures for. A real driver's goals allow for its own delays.
pub fn judge(rows: &[Row], backend: &str, pinned: bool) -> Vec<Target> {
    let (cpu_at_2_ms, rate_at_2_ms) = match backend {
        "cuda" | "hip" => (0.1, 0.995),
        "vulkan" => (0.08, 0.98),
        _ => (0.05, 0.99),
    };
    let (sooner, cpu_at_200_us) = match backend {
        "cpu" => (if pinned { 15.0 } else { 10.0 }, 0.25),
        _ => (7.0, 0.30),
    };
    let name = |workload: Workload| workload.name().to_owned();
    let part = |workload: Workload, part| format!("{}: {part}", workload.name());
    let mut goals = vec![
        (name(Steady2Ms), NEAR_SPIN, AtMost(1.0)),
        (name(Steady2Ms), CPU_OF_SPIN, AtMost(cpu_at_2_ms)),
        (name(Steady2Ms), RATE_OF_SPIN, AtLeast(rate_at_2_ms)),
        (name(Steady2Ms), P99, AtMost(1.0)),
        (name(Steady200Us), NEAR_SPIN, AtMost(1.0)),
        (name(Steady200Us), CPU_OF_SPIN, AtMost(cpu_at_200_us)),
        (name(Steady200Us), RATE_OF_SPIN, AtLeast(0.97)),
        (name(Steady200Us), P99, AtMost(1.0)),
        (name(Steady10Ms), NEAR_SPIN, AtMost(1.0)),
        (name(Steady10Ms), CPU_OF_SPIN, AtMost(0.02)),
        (name(Steady10Ms), P99, AtMost(1.0)),
        (part(TwoKernels, "200 µs"), NEAR_SPIN, AtMost(1.0)),
        (part(TwoKernels, "2 ms"), NEAR_SPIN, AtMost(1.0)),
        // The two steady goals, weighted by their share of the time.
        (name(TwoKernels), CPU_OF_SPIN, AtMost((cpu_at_200_us + 10.0 * cpu_at_2_ms) / 11.0)),
        (name(Jittered), P50, AtMost(1.2)),
        (name(Jittered), CPU_ABOVE_CALLBACK, AtMost(0.1)),
        (name(Jittered), MEAN_OF_CALLBACK, AtMost(1.0)),
        (STOLEN.into(), SOONER, AtLeast(7.0)),
        (STOLEN.into(), CPU_ABOVE_CALLBACK, AtMost(0.1)),
        (STOLEN.into(), MEAN_OF_CALLBACK, AtMost(1.0)),
        (part(Surprises, "early"), P50, AtMost(1.2)),
        (part(Surprises, "late"), P50, AtMost(1.2)),
        (name(Surprises), CPU_OF_SPIN, AtMost(cpu_at_2_ms)),
        (name(Empty), RATE_OF_CALLBACK, AtLeast(2.5)),
        (name(Empty), RATE_OF_WGPU, AtLeast(2.5)),
        (CROWD.into(), LATE, AtMost(150.0)),
        (CROWD.into(), CPU_OF_CALLBACK, AtMost(1.0)),
        (CROWD.into(), RATE_OF_CALLBACK, AtLeast(1.1)),
        (LAUNCH.into(), LAUNCH_COST, AtMost(1.4)),
        (DEDICATED.into(), RATE_OF_HOPS, AtLeast(5.0)),
        (MANY_WAITERS.into(), GROWTH, AtMost(1.2)),
        (MANY_STREAMS.into(), SPINNING, AtMost(1.0)),
        (NEIGHBOUR.into(), P50, AtMost(1.0)),
    ];
    for workload in [Noise1, Noise3, Growing, Beat, NewGrids, HundredKernels, ManyKernels, AnyTotal]
    {
        let cpu = if matches!(workload, Noise1 | Growing | Beat | NewGrids) { 0.06 } else { 0.1 };
        goals.push((name(workload), SOONER, AtLeast(sooner)));
        goals.push((name(workload), CPU_ABOVE_CALLBACK, AtMost(cpu)));
        goals.push((name(workload), MEAN_OF_CALLBACK, AtMost(1.0)));
    }
    goals.push((AWAITED.into(), REPLAY_RATE, AtLeast(1.0)));
    if matches!(backend, "cpu" | "cuda" | "vulkan") {
        goals.push((QUEUED.into(), REPLAY_SOONER, AtLeast(5.0)));
        goals.push((AWAITED.into(), REPLAY_CHEAPER, AtLeast(5.0)));
    } else {
        // With no native form, a replay makes the same calls of the driver as the launches do.
        goals.push((QUEUED.into(), REPLAY_COST, AtMost(1.1)));
    }
    let quiet_and_busy = [Workload::STEADY.map(name), Workload::STEADY.map(beside_busy_threads)];
    goals.extend(quiet_and_busy.concat().into_iter().map(|it| (it, RATE_OF_BLOCK, AtLeast(0.97))));
    goals.extend(WITH_LATE_CALLBACKS.map(|it| (with_late_callbacks(it), LATE, AtMost(200.0))));
    // The steady goals hold within 1.3 times on the other executors.
    for executor in [Executor::Smol, Executor::Futures] {
        for (workload, cpu) in [(Steady2Ms, cpu_at_2_ms), (Steady200Us, cpu_at_200_us)] {
            goals.push((section(workload, executor), NEAR_SPIN, AtMost(1.3)));
            goals.push((section(workload, executor), CPU_OF_SPIN, AtMost(cpu * 1.3)));
        }
    }
    let rows = Rows(rows);
    let judge = |(section, Figure(figure, of), goal): (String, Figure, Goal)| {
        let (value, with_tokio_host) =
            (of(&rows, &section, AUTO)?, of(&rows, &section, AUTO_ON_TOKIO));
        let met = match goal {
            AtLeast(bound) => value >= bound,
            AtMost(bound) => value <= bound,
        };
        let spin = of(&rows, &section, SPIN).filter(|_| matches!(goal, AtLeast(2.0..)));
        Some(Target { section, figure, goal, value, met, with_tokio_host, spin })
    };
    goals.into_iter().filter_map(judge).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::report::Slice;

    #[test]
    fn a_target_is_met_or_missed_by_its_ratio() {
        let row = |workload: Workload, (waiter, latency, millis, cpu)| {
            let (wall, cpu) = (Duration::from_millis(millis), Some(Duration::from_millis(cpu)));
            let latencies = vec![(latency, None)];
            let slice = Slice { latencies, operations: 1, wall, cpu, ..Slice::default() };
            Row::summarize(workload.name(), waiter, &[slice]).remove(0)
        };
        let judged = |workload, pinned| {
            let rows =
                [(SPIN, 4.0, 1_000, 1_000), (CALLBACK, 36.0, 800, 200), (AUTO, 3.0, 1_000, 500)];
            let targets = judge(&rows.map(|figures| row(workload, figures)), "cpu", pinned);
            targets.iter().map(|target| (target.value, target.met)).collect::<Vec<_>>()
        };
        assert_eq!(judged(Steady10Ms, true), [(0.5, true), (0.5, false), (3.0 / 36.0, true)]);
        assert_eq!(judged(Noise3, true), [(12.0, false), (0.25, false), (1.25, false)]);
        assert_eq!(judged(Noise3, false)[0], (12.0, true));
    }
}
