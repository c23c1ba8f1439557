//! The jobs that are waited for.

use fastrand::Rng;

/// Launches that keep the device busy, the last of which notes the time in `slot`.
#[derive(Clone, Copy)]
pub struct Job {
    /// Which of the identical kernels. Each workload has its own, as separate programs would.
    pub kernel: usize,
    /// How long each launch is busy. It is a scalar argument, which no forecast can see.
    pub micros: f64,
    pub launches: u32,
    /// The size of each launch's grid, in which only one thread works.
    pub threads: usize,
    pub slot: u32,
}

impl Job {
    /// One launch of one thread.
    pub const fn new(kernel: usize, micros: f64) -> Self {
        Self { kernel, micros, launches: 1, threads: 1, slot: 0 }
    }
}

/// The kernel of the measurements that are not round trips.
pub const SPARE_KERNEL: usize = Workload::ALL.len();
/// The second of the workload that has two, and the one that 64 streams share.
const SECOND_KERNEL: usize = SPARE_KERNEL + 1;
pub const SHARED_KERNEL: usize = SPARE_KERNEL + 2;
pub const KERNELS: usize = SPARE_KERNEL + 3;

pub const fn empty(slot: usize) -> Job {
    Job { slot: slot as u32, ..Job::new(SPARE_KERNEL, 0.0) }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    Empty,
    Steady200Us,
    Steady2Ms,
    Steady10Ms,
    TwoKernels,
    Jittered,
    Surprises,
    Noise1,
    Noise3,
    Growing,
    Beat,
    NewGrids,
    HundredKernels,
    ManyKernels,
    AnyTotal,
}

/// A sample of the normal distribution, by the Box-Muller transform.
fn normal(random: &mut Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

impl Workload {
    pub const ALL: [Self; 15] = [
        Self::Empty,
        Self::Steady200Us,
        Self::Steady2Ms,
        Self::Steady10Ms,
        Self::TwoKernels,
        Self::Jittered,
        Self::Surprises,
        Self::Noise1,
        Self::Noise3,
        Self::Growing,
        Self::Beat,
        Self::NewGrids,
        Self::HundredKernels,
        Self::ManyKernels,
        Self::AnyTotal,
    ];

    /// The steady ones, from the shortest.
    pub const STEADY: [Self; 4] =
        [Self::Empty, Self::Steady200Us, Self::Steady2Ms, Self::Steady10Ms];

    pub fn name(self) -> &'static str {
        match self {
            Self::Empty => "empty kernel",
            Self::Steady200Us => "steady 200 µs",
            Self::Steady2Ms => "steady 2 ms",
            Self::Steady10Ms => "steady 10 ms",
            Self::TwoKernels => "two kernels",
            Self::Jittered => "2 ms ± 20 %",
            Self::Surprises => "2 ms, 1 in 20 surprises",
            Self::Noise1 => "varied: noise of 1 %",
            Self::Noise3 => "varied: noise of 3 %",
            Self::Growing => "varied: growing",
            Self::Beat => "varied: every fifth slow",
            Self::NewGrids => "varied: new grids",
            Self::HundredKernels => "varied: 100 kernels ± 30 %",
            Self::ManyKernels => "varied: 40-200 kernels ± 30 %",
            Self::AnyTotal => "varied: 40-200 kernels, 1-8 ms",
        }
    }

    /// Whether every way of waiting runs it, and not only those that the targets compare.
    pub fn is_main(self) -> bool {
        matches!(self, Self::Empty | Self::Steady200Us | Self::Steady2Ms)
    }

    /// Whether `block` runs it: for a target, or to show what queueing many kernels costs.
    pub fn runs_block(self) -> bool {
        Self::STEADY.contains(&self)
            || matches!(self, Self::HundredKernels | Self::ManyKernels | Self::AnyTotal)
    }

    pub const fn kernel(self) -> usize {
        self as usize
    }

    /// The jobs of one slice, which all ways of waiting get alike. A job whose latency is also
    /// reported apart from the rest comes with the name of its part.
    pub fn jobs(self, random: &mut Rng) -> Vec<(Job, Option<&'static str>)> {
        let job = |micros| Job::new(self.kernel(), micros);
        let step = |total: f64, launches: u32| Job { launches, ..job(total / f64::from(launches)) };
        let each =
            |count, job: &mut dyn FnMut(u32) -> Job| (0..count).map(|n| (job(n), None)).collect();
        let between =
            |random: &mut Rng, least: f64, most: f64| least + (most - least) * random.f64();
        let mut jobs: Vec<_> = match self {
            Self::Empty => each(1_000, &mut |_| job(0.0)),
            Self::Steady200Us => each(300, &mut |_| job(200.0)),
            Self::Steady2Ms => each(60, &mut |_| job(2_000.0)),
            Self::Steady10Ms => each(25, &mut |_| job(10_000.0)),
            Self::TwoKernels => {
                let second = Job::new(SECOND_KERNEL, 2_000.0);
                [[(job(200.0), Some("200 µs")); 50], [(second, Some("2 ms")); 50]].concat()
            }
            Self::Jittered => each(60, &mut |_| job(between(random, 1_600.0, 2_400.0))),
            Self::Surprises => {
                let (early, late) = ((job(500.0), Some("early")), (job(4_000.0), Some("late")));
                [&[(job(2_000.0), None); 114][..], &[early; 3], &[late; 3]].concat()
            }
            Self::Noise1 => each(60, &mut |_| job(2_500.0 * (1.0 + 0.01 * normal(random)))),
            Self::Noise3 => each(60, &mut |_| job(2_500.0 * (1.0 + 0.03 * normal(random)))),
            Self::Growing => each(100, &mut |n| job(2_000.0 + 10.0 * f64::from(n))),
            Self::Beat => each(100, &mut |n| job(if n % 5 == 2 { 3_000.0 } else { 2_000.0 })),
            // Each from a range of its own, so that no two are the same.
            Self::NewGrids => each(60, &mut |n| {
                let threads = 16 * n as usize + random.usize(1..=16);
                Job { threads, ..job(2_000.0 + threads as f64) }
            }),
            Self::HundredKernels => each(60, &mut |_| step(between(random, 1_750.0, 3_250.0), 100)),
            Self::ManyKernels => {
                each(60, &mut |_| step(between(random, 1_750.0, 3_250.0), random.u32(40..=200)))
            }
            Self::AnyTotal => each(60, &mut |_| {
                let step = step(between(random, 1_000.0, 8_000.0), random.u32(40..=200));
                Job { threads: random.usize(1..=64), ..step }
            }),
        };
        if !matches!(self, Self::Growing | Self::Beat) {
            random.shuffle(&mut jobs);
        }
        (0..).zip(&mut jobs).for_each(|(slot, (job, _))| job.slot = slot);
        jobs
    }
}
