//! The ratios that the default plan is held to.

use std::fmt;

use serde::Serialize;

use crate::extras::{CROWD, FEW_WAITERS, MANY_STREAMS, MANY_WAITERS, NEIGHBOUR};
use crate::report::{Row, figure};
use crate::session::{Executor, section};
use crate::submission::{BARE, DEDICATED, HOP, LAUNCH};
use crate::waiters::{AUTO, AUTO_ON_TOKIO, CALLBACK, SPIN, WGPU};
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

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let goal = match self.goal {
            AtLeast(bound) => format!("≥ {}", figure(Some(bound))),
            AtMost(bound) => format!("≤ {}", figure(Some(bound))),
        };
        let spin = figure(self.spin);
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
const SPINNING: Figure = Figure("cores spinning", |r, s, w| r.get(s, w)?.cores_spinning);
const GROWTH: Figure = Figure("time a wait, of that at 1,000", |r, s, w| {
    Some(rate(r.get(FEW_WAITERS, w)?)? / rate(r.get(s, w)?)?)
});

/// The targets that `rows` has the figures for. A real driver's goals allow for its own delays.
pub fn judge(rows: &[Row], backend: &str) -> Vec<Target> {
    let (cpu_at_2_ms, rate_at_2_ms) = match backend {
        "cuda" | "hip" => (0.1, 0.995),
        "vulkan" => (0.08, 0.98),
        _ => (0.05, 0.99),
    };
    let (sooner_at_2_ms, cpu_at_200_us) =
        if backend != "cpu" { (20.0, 0.30) } else { (30.0, 0.25) };
    let name = |workload: Workload| workload.name().to_owned();
    let part = |workload: Workload, part| format!("{}: {part}", workload.name());
    let mut goals = vec![
        (name(Steady2Ms), SOONER, AtLeast(sooner_at_2_ms)),
        (name(Steady2Ms), CPU_OF_SPIN, AtMost(cpu_at_2_ms)),
        (name(Steady2Ms), RATE_OF_SPIN, AtLeast(rate_at_2_ms)),
        (name(Steady2Ms), P99, AtMost(1.0)),
        (name(Steady200Us), SOONER, AtLeast(20.0)),
        (name(Steady200Us), CPU_OF_SPIN, AtMost(cpu_at_200_us)),
        (name(Steady200Us), RATE_OF_SPIN, AtLeast(0.97)),
        (name(Steady200Us), P99, AtMost(1.0)),
        (name(Steady10Ms), SOONER, AtLeast(20.0)),
        (name(Steady10Ms), CPU_OF_SPIN, AtMost(0.02)),
        (name(Steady10Ms), P99, AtMost(1.0)),
        (part(TwoKernels, "200 µs"), SOONER, AtLeast(20.0)),
        (part(TwoKernels, "2 ms"), SOONER, AtLeast(sooner_at_2_ms)),
        // The two steady goals, weighted by their share of the time.
        (name(TwoKernels), CPU_OF_SPIN, AtMost((cpu_at_200_us + 10.0 * cpu_at_2_ms) / 11.0)),
        (name(Jittered), P50, AtMost(1.2)),
        (name(Jittered), CPU_OF_CALLBACK, AtMost(1.3)),
        (part(Surprises, "early"), P50, AtMost(1.2)),
        (part(Surprises, "late"), P50, AtMost(1.2)),
        (name(Surprises), CPU_OF_SPIN, AtMost(cpu_at_2_ms)),
        (name(Empty), RATE_OF_CALLBACK, AtLeast(2.5)),
        (name(Empty), RATE_OF_WGPU, AtLeast(2.5)),
        (CROWD.into(), LATE, AtMost(150.0)),
        (CROWD.into(), CPU_OF_CALLBACK, AtMost(0.6)),
        (CROWD.into(), RATE_OF_CALLBACK, AtLeast(1.3)),
        (LAUNCH.into(), LAUNCH_COST, AtMost(1.15)),
        (DEDICATED.into(), RATE_OF_HOPS, AtLeast(5.0)),
        (MANY_WAITERS.into(), GROWTH, AtMost(1.2)),
        (MANY_STREAMS.into(), SPINNING, AtMost(1.0)),
        (NEIGHBOUR.into(), P50, AtMost(1.0)),
    ];
    // The steady goals hold within 1.3 times on the other executors.
    for executor in [Executor::Smol, Executor::Futures] {
        for (workload, sooner, cpu) in
            [(Steady2Ms, sooner_at_2_ms, cpu_at_2_ms), (Steady200Us, 20.0, cpu_at_200_us)]
        {
            goals.push((section(workload, executor), SOONER, AtLeast(sooner / 1.3)));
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
        let row = |waiter, latency, cpu| {
            let (wall, cpu) = (Duration::from_secs(1), Some(Duration::from_millis(cpu)));
            let slice =
                Slice { latencies: vec![(latency, None)], operations: 1, wall, cpu, spun: None };
            Row::summarize(Steady10Ms.name(), waiter, &[slice]).remove(0)
        };
        let rows = [row(SPIN, 0.1, 1_000), row(CALLBACK, 50.0, 5), row(AUTO, 2.0, 30)];
        let judged: Vec<_> =
            judge(&rows, "cpu").iter().map(|target| (target.value, target.met)).collect();
        assert_eq!(judged, [(25.0, true), (0.03, false), (0.04, true)]);
    }
}
