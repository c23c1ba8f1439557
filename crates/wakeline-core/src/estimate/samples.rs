//! The most recent measurements of one thing.

use core::ops::Deref;
use core::time::Duration;

/// A duration in nanoseconds, for arithmetic that needs a sign or a fraction.
pub(crate) type Nanos = f32;

pub(crate) const MICRO: Nanos = 1e3;

#[inline]
pub(crate) fn nanos(duration: Duration) -> Nanos {
    duration.as_secs() as f32 * 1e9 + duration.subsec_nanos() as f32
}

/// Zero for a negative time.
#[inline]
pub(crate) fn duration(nanos: Nanos) -> Duration {
    Duration::from_nanos(nanos as u64)
}

/// A ring of the last `N` numbers.
#[derive(Clone, Debug)]
pub(crate) struct Samples<const N: usize> {
    pushed: usize,
    ring: [f32; N],
}

impl<const N: usize> Samples<N> {
    pub const EMPTY: Self = Self { pushed: 0, ring: [0.0; N] };

    pub fn push(&mut self, sample: f32) {
        self.ring[self.pushed % N] = sample;
        self.pushed = if self.pushed == 2 * N - 1 { N } else { self.pushed + 1 };
    }

    /// All that are kept, if there are any.
    pub fn sorted(&self) -> Option<Sorted<N>> {
        Sorted::of(self.ring[..self.pushed.min(N)].iter().copied())
    }
}

/// From 1 to `N` numbers, in rising order.
pub(crate) struct Sorted<const N: usize> {
    len: usize,
    numbers: [f32; N],
}

impl<const N: usize> Sorted<N> {
    /// The first `N` of `numbers`, if there are any.
    #[inline]
    pub fn of(numbers: impl Iterator<Item = f32>) -> Option<Self> {
        let mut sorted = Self { len: 0, numbers: [0.0; N] };
        for number in numbers.take(N) {
            sorted.numbers[sorted.len] = number;
            sorted.len += 1;
        }
        sorted.numbers[..sorted.len].sort_unstable_by(f32::total_cmp);
        (sorted.len > 0).then_some(sorted)
    }

    /// Between two numbers it takes the lower, as timings err on the late side.
    pub fn percentile(&self, percent: usize) -> f32 {
        self.numbers[(self.len - 1) * percent / 100]
    }

    pub fn median(&self) -> f32 {
        self.percentile(50)
    }

    /// Applies a `change` that keeps their order.
    pub fn map(mut self, change: impl Fn(f32) -> f32) -> Self {
        self.numbers[..self.len].iter_mut().for_each(|number| *number = change(*number));
        self
    }
}

impl<const N: usize> Deref for Sorted<N> {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.numbers[..self.len]
    }
}
