//! What `--compare` found, as JSON and as a table. Shares are from 0 to 1.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

#[derive(Serialize)]
pub struct Comparison {
    pub device: String,
    pub device_name: String,
    pub pinned: bool,
    pub steal: Option<f64>,
    pub tokens: Vec<u32>,
    pub text: String,
    /// Replays, under each plan.
    pub plans: Vec<Row>,
    /// Plain launches, under `auto`.
    pub plain: Row,
}

#[derive(Serialize)]
pub struct Row {
    pub plan: String,
    pub tokens_per_second: f64,
    pub host_cpu: Option<f64>,
    pub queue_us: Latency,
    pub resume_us: Option<Latency>,
    pub ended_in_spin: f64,
    pub parked_because: BTreeMap<&'static str, u64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    mean: f64,
}

impl Latency {
    /// `None` if there are no samples. A percentile is the sample of the nearest rank.
    pub fn of(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_by(f64::total_cmp);
        let len = samples.len();
        let rank = |percent: usize| samples[(len * percent).div_ceil(100) - 1];
        let mean = samples.iter().sum::<f64>() / len as f64;
        (len > 0).then(|| Self { p50: rank(50), p90: rank(90), p99: rank(99), mean })
    }
}

fn percent(share: Option<f64>) -> String {
    share.map_or("unknown".into(), |share| format!("{:.1} %", 100.0 * share))
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pinned = if self.pinned { ", pinned apart from the host" } else { "" };
        writeln!(f, "device  {} ({}){pinned}", self.device, self.device_name)?;
        writeln!(f, "tokens  {} for each row, and all the same", self.tokens.len())?;
        writeln!(f, "steal   {} of the time\n", percent(self.steal))?;

        writeln!(f, "{:30}{:^36}", "", "from a step's end to resuming, µs")?;
        let mut line =
            |plan: &str, rate: &str, cpu: &str, times: [String; 4], spins: &str, queueing: &str| {
                let times = times.map(|time| format!("{time:>9}")).concat();
                writeln!(f, "{plan:6}{rate:>10}{cpu:>11}{times}{spins:>18}{queueing:>15}")
            };
        let heads = ["p50", "p90", "p99", "mean"].map(String::from);
        line("plan", "tokens/s", "host CPU", heads, "ended in a spin", "queueing, µs")?;
        let plans = self.plans.iter().map(|row| (&*row.plan, row));
        for (name, row) in plans.chain([("plain", &self.plain)]) {
            let times = match row.resume_us {
                Some(it) => [it.p50, it.p90, it.p99, it.mean].map(|time| format!("{time:.1}")),
                None => ["unknown"; 4].map(String::from),
            };
            let (rate, cpu) = (format!("{:.1}", row.tokens_per_second), percent(row.host_cpu));
            let (spins, queueing) =
                (percent(Some(row.ended_in_spin)), format!("{:.1}", row.queue_us.p50));
            line(name, &rate, &cpu, times, &spins, &queueing)?;
        }
        writeln!(
            f,
            "\nEach plan replays a graph for each token. \"plain\" launches the same kernels one by one, under auto."
        )
    }
}

#[cfg(test)]
mod tests {
    use super::Latency;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let it = Latency::of((1..=200).rev().map(f64::from).collect()).unwrap();
        assert_eq!([it.p50, it.p90, it.p99, it.mean], [100.0, 180.0, 198.0, 100.5]);
        assert_eq!(Latency::of(vec![7.0]).unwrap().p50, 7.0);
        assert!(Latency::of(Vec::new()).is_none());
    }
}
