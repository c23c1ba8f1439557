//! The most recent measurements of one thing.

use core::time::Duration;

/// Samples count in units of this many nanoseconds, so that 32 bits hold over four minutes.
const UNIT: u64 = 64;

/// A ring of the last `N` durations.
#[derive(Clone, Debug)]
pub(super) struct Samples<const N: usize> {
    pushed: usize,
    ring: [u32; N],
}

/// Up to `N` durations in rising order.
pub(super) struct Sorted<const N: usize> {
    len: usize,
    units: [u32; N],
}

fn duration(units: u32) -> Duration {
    Duration::from_nanos(u64::from(units) * UNIT)
}

impl<const N: usize> Samples<N> {
    pub const EMPTY: Self = Self { pushed: 0, ring: [0; N] };

    pub fn push(&mut self, sample: Duration) {
        let nanos = u64::try_from(sample.as_nanos()).unwrap_or(u64::MAX);
        self.ring[self.pushed % N] = (nanos / UNIT).try_into().unwrap_or(u32::MAX);
        self.pushed = if self.pushed == 2 * N - 1 { N } else { self.pushed + 1 };
    }

    fn newest(&self, count: usize) -> impl Iterator<Item = u32> {
        (0..self.pushed).rev().take(count.min(N)).map(|index| self.ring[index % N])
    }

    /// The least of the last `count`.
    pub fn least(&self, count: usize) -> Option<Duration> {
        self.newest(count).min().map(duration)
    }

    /// The last `M`, if there are any.
    pub fn sorted<const M: usize>(&self) -> Option<Sorted<M>> {
        let mut sorted = Sorted { len: 0, units: [0; M] };
        for sample in self.newest(M) {
            sorted.units[sorted.len] = sample;
            sorted.len += 1;
        }
        sorted.units[..sorted.len].sort_unstable();
        (sorted.len > 0).then_some(sorted)
    }
}

impl<const N: usize> Sorted<N> {
    pub fn percentile(&self, percent: usize) -> Duration {
        duration(self.units[(self.len - 1) * percent / 100])
    }

    /// The ends of the narrowest range that holds two thirds of the samples. Unlike a pair of
    /// percentiles, it is unmoved by a third of outliers even when all are on one side.
    pub fn cluster(&self) -> (Duration, Duration) {
        let count = (2 * self.len).div_ceil(3);
        let ends = self.units[..self.len].windows(count).map(|run| (run[0], run[count - 1]));
        let (low, high) = ends.min_by_key(|(low, high)| high - low).unwrap_or_default();
        (duration(low), duration(high))
    }

    /// The least sample that is at least `floor`.
    pub fn least_from(&self, floor: Duration) -> Option<Duration> {
        self.units[..self.len].iter().copied().map(duration).find(|sample| *sample >= floor)
    }
}
