//! What a wait knows about the work that it is for.

use core::ops::{Add, Sub};

use crate::Time;

/// A hash that names a kind of work.
///
/// Signatures add and subtract as durations do. A queue can keep a running total, and the work
/// between two points is then the difference of their totals.
///
/// ```
/// use wakeline_core::Signature;
///
/// let (upload, kernel) = (Signature::of(&[1]), Signature::of(&[2, 64]));
/// assert_eq!(upload + kernel - upload, kernel);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Signature(pub(crate) u64);

impl Signature {
    /// The signature of what `facts` describe.
    #[inline]
    pub fn of(facts: &[u64]) -> Self {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        Self(facts.iter().fold(ODD, |hash, fact| {
            let product = u128::from(hash ^ fact) * u128::from(ODD);
            (product >> 64) as u64 ^ product as u64
        }))
    }

    /// Another signature for each `fact`.
    #[inline]
    pub(crate) fn with(self, fact: u64) -> Self {
        Self::of(&[self.0, fact])
    }
}

impl Add for Signature {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Sub for Signature {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}

/// What is known of one operation before it runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    kind: Signature,
    size: u64,
    shape: Signature,
}

impl Load {
    /// An operation of this kind, such as one kernel. `size` is anything that its duration is likely
    /// to grow with, such as its number of threads.
    #[inline]
    pub const fn new(kind: Signature, size: u64) -> Self {
        Self { kind, size, shape: Signature(0) }
    }

    /// Tells it from operations of the same size, for the plans that only predict identical work.
    #[inline]
    #[must_use]
    pub const fn shaped(self, shape: Signature) -> Self {
        Self { shape, ..self }
    }
}

/// Running totals of a queue's operations. The [`Work`] between two points is their difference.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// Each kind of operation counts once in a step, so that steps which repeat the same kernels a
    /// different number of times are one kind of work, and learn from each other.
    kinds: Signature,
    /// Three bits for each kind that the step has had. A rare false match only leaves a kind out.
    seen: u64,
    last: Signature,
    /// Every operation, with its size.
    exact: Signature,
    size: u64,
    ops: u64,
}

impl Tally {
    /// The totals after one more operation.
    #[inline]
    #[must_use]
    pub fn then(self, Load { kind, size, shape }: Load) -> Self {
        let bits = 1 << (kind.0 & 63) | 1 << (kind.0 >> 6 & 63) | 1 << (kind.0 >> 12 & 63);
        Self {
            kinds: if self.seen & bits == bits { self.kinds } else { self.kinds + kind },
            seen: self.seen | bits,
            last: kind,
            exact: self.exact + (kind + shape).with(size),
            size: self.size.wrapping_add(size),
            ops: self.ops.wrapping_add(1),
        }
    }

    /// Ends a step: the operations that somebody is about to wait for.
    #[inline]
    pub const fn end_step(&mut self) {
        self.seen = 0;
    }
}

/// Where a queue can tell a wait that its work is nearly done. Such a point is a *mark*, and is
/// given as the number of operations that follow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Marks {
    /// Nowhere.
    #[default]
    None,
    /// After any operation.
    Anywhere,
    /// Only where records were placed for those that an earlier wait [wanted](crate::Wait::wanted).
    /// 0 is no record.
    Placed([u64; 2]),
    /// Where the user says.
    Given(u64),
}

/// The work that a [`Wait`](crate::Wait) is for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Work {
    /// Which kernels and copies it has, whatever their sizes and numbers.
    pub kind: Signature,
    /// The same with their sizes and numbers, for the plans that only predict identical work.
    pub exact: Signature,
    /// The sum of its operations' sizes.
    pub size: u64,
    /// How many operations it has.
    pub ops: u64,
    /// The batch size, which also picks the plan's band.
    pub rows: u64,
    /// When the queue began on it.
    pub started: Time,
    /// Whether `started` was observed. If it is only a bound, the duration is not learnt from.
    pub timed: bool,
    /// Where the wait can be told that the work is nearly done.
    pub marks: Marks,
}

impl Work {
    /// One operation of no size, which began exactly at `started`.
    pub const fn new(kind: Signature, started: Time) -> Self {
        let marks = Marks::None;
        Self { kind, exact: kind, size: 0, ops: 1, rows: 0, started, timed: true, marks }
    }

    /// The operations after `from`, up to `to`. `key` tells them from others like them.
    pub fn between(from: &Tally, to: &Tally, key: u64, started: Time) -> Self {
        Self {
            exact: (to.exact - from.exact).with(key),
            size: to.size.wrapping_sub(from.size),
            ops: to.ops.wrapping_sub(from.ops),
            // Marks are counted back from the end, so work that ends otherwise is another kind.
            ..Self::new((to.kinds - from.kinds).with(to.last.0).with(key), started)
        }
    }
}
