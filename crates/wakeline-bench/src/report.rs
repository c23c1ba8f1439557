//! The measurements, summed up as tables or JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::Serialize;
use wakeline::Stats;

use crate::targets::Target;
use crate::waiters::SPIN;

/// What one waiter did in one round of one section.
#[derive(Clone, Default)]
pub struct Slice {
    /// Microseconds, each with the name of the part of the section that it also counts in.
    pub latencies: Vec<(f64, Option<&'static str>)>,
    pub operations: usize,
    pub wall: Duration,
    pub cpu: Option<Duration>,
    /// Time spinning, by wakeline's own count.
    pub spun: Option<Duration>,
    /// The share of the machine's time that the hypervisor took meanwhile.
    pub steal: Option<f64>,
    pub endings: Endings,
}

/// How many of wakeline's waits ended in a spin, in a sleep, or parked for each reason.
pub type Endings = Vec<(&'static str, u64)>;

pub fn endings_between(before: &Stats, after: &Stats) -> Endings {
    let parked = after
        .parked_because
        .iter()
        .map(|(why, waits)| (why.name(), waits - before.parked_because.get(why)));
    let others = [
        ("spin", after.ended_spinning - before.ended_spinning),
        ("sleep", after.ended_sleeping - before.ended_sleeping),
    ];
    others.into_iter().chain(parked).filter(|(_, waits)| *waits > 0).collect()
}

/// The share of their whole time that was stolen.
pub fn pooled_steal<'a>(slices: impl Iterator<Item = &'a Slice>) -> Option<f64> {
    let known = slices.filter_map(|slice| Some((slice.steal?, slice.wall.as_secs_f64())));
    let (stolen, all) =
        known.fold((0.0, 0.0), |(stolen, all), (share, wall)| (stolen + share * wall, all + wall));
    (all > 0.0).then(|| stolen / all)
}

#[derive(Serialize)]
pub struct Report {
    pub device: String,
    pub device_name: String,
    pub driver: String,
    pub pinned: bool,
    /// Whether latency runs from the kernel's last instruction. If not, it is the round trip's
    /// time above the spin's median.
    pub shared_clock: bool,
    pub rounds: usize,
    /// The share of the machine's time that the hypervisor took.
    pub steal: Option<f64>,
    pub rows: Vec<Row>,
    pub targets: Vec<Target>,
}

#[derive(Serialize)]
pub struct Row {
    pub section: String,
    pub waiter: &'static str,
    pub samples: usize,
    pub p50_us: Option<f64>,
    pub p99_us: Option<f64>,
    pub per_second: Option<Rounds>,
    /// Over all rounds, so that a long tail shows which a median would hide.
    pub mean_round_trip_us: Option<f64>,
    pub steal: Option<f64>,
    /// Host CPU time, in cores.
    pub cpu: Option<Rounds>,
    pub cpu_us_each: Option<f64>,
    pub cores_spinning: Option<f64>,
    /// The sums of the slices' [`Endings`].
    pub endings: BTreeMap<&'static str, u64>,
    /// Each round's own median latency.
    pub round_p50_us: Option<Rounds>,
}

/// A figure of each round.
#[derive(Clone, Copy, Serialize)]
pub struct Rounds {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

pub fn percentiles<const N: usize>(
    values: impl Iterator<Item = f64>,
    percents: [usize; N],
) -> Option<[f64; N]> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let rank = |percent: usize| (values.len() * percent).div_ceil(100).max(1) - 1;
    (!values.is_empty()).then(|| percents.map(|percent| values[rank(percent)]))
}

impl Rounds {
    fn of(slices: &[Slice], figure: impl Fn(&Slice) -> Option<f64>) -> Option<Self> {
        let [least, median, most] = percentiles(slices.iter().filter_map(figure), [0, 50, 100])?;
        Some(Self { median, least, most })
    }
}

impl Row {
    /// The row of a section, and then one for each of its parts.
    pub fn summarize(section: &str, waiter: &'static str, slices: &[Slice]) -> Vec<Self> {
        let all = || slices.iter().flat_map(|slice| &slice.latencies);
        let mut parts: Vec<_> = all().map(|(_, part)| *part).chain([None]).collect();
        parts.sort_unstable();
        parts.dedup();
        let row = |part: Option<&str>| {
            let within = |sample: &(f64, Option<&str>)| {
                (part.is_none() || sample.1 == part).then_some(sample.0)
            };
            let [p50_us, p99_us] =
                percentiles(all().filter_map(within), [50, 99]).map_or([None; 2], |p| p.map(Some));
            // Time and CPU are measured only for the section as a whole.
            let whole = if part.is_none() { slices } else { &[] };
            let share =
                |time: Option<Duration>, slice: &Slice| Some(time?.div_duration_f64(slice.wall));
            let each =
                |slice: &Slice| Some(slice.cpu?.as_secs_f64() * 1e6 / slice.operations as f64);
            let mut endings = BTreeMap::new();
            for (ending, waits) in whole.iter().flat_map(|slice| &slice.endings) {
                *endings.entry(*ending).or_default() += waits;
            }
            Self {
                endings,
                section: part.map_or(section.into(), |part| format!("{section}: {part}")),
                waiter,
                samples: if p50_us.is_some() {
                    all().filter_map(within).count()
                } else {
                    slices.iter().map(|s| s.operations).sum()
                },
                p50_us,
                p99_us,
                per_second: Rounds::of(whole, |slice| {
                    Some(slice.operations as f64 / slice.wall.as_secs_f64())
                }),
                mean_round_trip_us: (!whole.is_empty()).then(|| {
                    let wall: Duration = whole.iter().map(|slice| slice.wall).sum();
                    wall.as_secs_f64() * 1e6
                        / whole.iter().map(|slice| slice.operations as f64).sum::<f64>()
                }),
                steal: pooled_steal(whole.iter()),
                cpu: Rounds::of(whole, |slice| share(slice.cpu, slice)),
                cpu_us_each: Rounds::of(whole, each).map(|each| each.median),
                cores_spinning: Rounds::of(whole, |slice| share(slice.spun, slice))
                    .map(|spun| spun.most),
                round_p50_us: Rounds::of(slices, |slice| {
                    Some(percentiles(slice.latencies.iter().filter_map(within), [50])?[0])
                }),
            }
        };
        parts.into_iter().map(row).collect()
    }
}

/// Turns round-trip times into latencies, by taking off the spin's median in the same section.
pub fn above_the_spin(rows: &mut [Row]) {
    let spins: Vec<_> = rows
        .iter()
        .filter(|row| row.waiter == SPIN)
        .filter_map(|row| Some((row.section.clone(), row.p50_us?)))
        .collect();
    for (section, base) in spins {
        for row in rows.iter_mut().filter(|row| row.section == section) {
            let rounds = row
                .round_p50_us
                .iter_mut()
                .flat_map(|r| [&mut r.least, &mut r.median, &mut r.most]);
            rounds.chain(&mut row.p50_us).chain(&mut row.p99_us).for_each(|micros| *micros -= base);
        }
    }
}

/// Three significant digits, or more before the point.
pub fn figure(value: Option<f64>) -> String {
    let decimals =
        |value: f64| [100.0, 10.0, 1.0].iter().take_while(|bound| value.abs() < **bound).count();
    value.map_or("-".into(), |value| format!("{value:.*}", decimals(value)))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, device_name, driver, rounds, .. } = self;
        let pinned =
            if self.pinned { "the device pinned to a core of its own" } else { "unpinned" };
        writeln!(f, "{device}: {device_name}, {driver}; {rounds} rounds, {pinned}")?;
        if let Some(steal) = self.steal {
            let steal = figure(Some(steal * 100.0));
            writeln!(
                f,
                "The hypervisor stole {steal} % of the time. Above 2 %, expect noisy figures."
            )?;
        }
        let latency = if self.shared_clock {
            "from the kernel's last instruction"
        } else {
            "the round trip above the spin's"
        };
        writeln!(f, "Latency is {latency}. Brackets hold the least and most of the rounds.")?;
        let range = |rounds: Option<Rounds>, scale: f64| {
            rounds.map_or(String::new(), |r| {
                format!("[{}, {}]", figure(Some(r.least * scale)), figure(Some(r.most * scale)))
            })
        };
        for section in self.rows.chunk_by(|a, b| a.section == b.section) {
            writeln!(
                f,
                "\n{:<34}{:>8}{:>8}{:<17}{:>7}{:>10}{:<21}{:>9}{:>9}{:>7}",
                section[0].section,
                "samples",
                "p50 µs",
                "",
                "p99 µs",
                "a second",
                "",
                "mean µs",
                "steal %",
                "CPU %"
            )?;
            for row in section {
                let line = format!(
                    "  {:<32}{:>8}{:>8} {:<16}{:>7}{:>10} {:<20}{:>9}{:>9}{:>7} {}",
                    row.waiter,
                    row.samples,
                    figure(row.p50_us),
                    range(row.round_p50_us, 1.0),
                    figure(row.p99_us),
                    figure(row.per_second.map(|rate| rate.median)),
                    range(row.per_second, 1.0),
                    figure(row.mean_round_trip_us),
                    figure(row.steal.map(|steal| steal * 100.0)),
                    figure(row.cpu.map(|cpu| cpu.median * 100.0)),
                    range(row.cpu, 100.0),
                );
                writeln!(f, "{}", line.trim_end())?;
            }
        }
        writeln!(
            f,
            "\nTargets: the goal, the default plan, the same with the tokio host, and a raw spin"
        )?;
        self.targets.iter().try_for_each(|target| writeln!(f, "  {target}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slice(latencies: impl Iterator<Item = u32>, millis: u64) -> Slice {
        let latencies: Vec<_> =
            latencies.map(|n| (f64::from(n), (n > 190).then_some("late"))).collect();
        let (wall, cpu) = (Duration::from_millis(millis), Some(Duration::from_millis(10)));
        Slice {
            operations: latencies.len(),
            latencies,
            wall,
            cpu,
            steal: Some(millis as f64 / 1e3),
            ..Slice::default()
        }
    }

    #[test]
    fn rows_pool_the_latencies_and_keep_the_spread_of_the_rounds() {
        let rows = Row::summarize("work", SPIN, &[slice(1..=100, 100), slice(101..=200, 50)]);
        let [whole, late] = &rows[..] else { panic!("{} rows", rows.len()) };
        assert_eq!((whole.samples, whole.p50_us, whole.p99_us), (200, Some(100.0), Some(198.0)));
        let (rate, cpu) = (whole.per_second.unwrap(), whole.cpu.unwrap());
        assert_eq!((rate.least, rate.most, cpu.least, cpu.most), (1_000.0, 2_000.0, 0.1, 0.2));
        assert_eq!((&*late.section, late.samples, late.p50_us), ("work: late", 10, Some(195.0)));
        assert!(late.cpu.is_none());
        let rounded = |figure: Option<f64>| (figure.unwrap() * 1e3).round() / 1e3;
        assert_eq!([whole.mean_round_trip_us, whole.steal].map(rounded), [750.0, 0.083]);
    }

    #[test]
    fn without_a_shared_clock_latency_is_the_time_above_the_spin() {
        let mut rows = Row::summarize("work", SPIN, &[slice(10..=12, 1)]);
        rows.extend(Row::summarize("work", "other", &[slice(40..=42, 1)]));
        above_the_spin(&mut rows);
        assert_eq!([rows[0].p50_us, rows[1].p50_us, rows[1].p99_us], [0.0, 30.0, 31.0].map(Some));
    }
}
