//! Chooses the part of a forecast to spin over.

use crate::estimate::Nanos;

/// Catching one finish is worth a spin of at most this many allowances. Without such a price, steady
/// work would spend its whole budget on reaching a few outliers.
const PRICE: f32 = 3.0;
/// A window that catches less than this share of the finishes is not worth its timer.
const LEAST_CAUGHT: f32 = 0.33;

/// The first and the last finish that a spin is to catch, counted from now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Window {
    pub first: Nanos,
    pub last: Nanos,
    /// The share of the finishes that it catches.
    pub caught: f32,
    /// The mean time spun.
    pub cost: Nanos,
}

impl Window {
    /// The best window over equally likely `finishes`, in rising order, that spins no more than
    /// `allowance` on average. A spin begins `early`, to allow for its timer.
    ///
    /// A finish before the window costs no spin, and one after it costs all of it. So where the
    /// allowance does not cover every finish, the window tends to leave out the early ones.
    pub fn best(finishes: &[Nanos], early: Nanos, allowance: Nanos) -> Option<Self> {
        let (count, price) = (finishes.len() as f32, allowance * PRICE);
        let (mut best, mut best_worth) = (None, 0.0);
        for (skipped, &first) in finishes.iter().enumerate() {
            if (count - skipped as f32) * price <= best_worth {
                break;
            }
            let (start, mut spun) = ((first - early).max(0.0), 0.0);
            for (index, &last) in finishes.iter().enumerate().skip(skipped) {
                let (length, later) = (last - start, (finishes.len() - 1 - index) as f32);
                spun += length;
                let (caught, total) = ((index + 1 - skipped) as f32, spun + length * later);
                if total > allowance * count || length > price {
                    break;
                }
                let worth = caught * price - total;
                if worth > best_worth && caught >= LEAST_CAUGHT * count {
                    let (caught, cost) = (caught / count, total / count);
                    (best, best_worth) = (Some(Self { first, last, caught, cost }), worth);
                }
            }
        }
        best
    }
}
