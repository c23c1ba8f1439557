//! The right to spin.

use core::sync::atomic::Ordering::Relaxed;

use crate::Time;
use crate::sync::AtomicU64;

/// One core's worth of spinning, shared by all the `auto` waits that are given it.
///
/// A wait holds it as a lease that expires, so one that is never stepped again blocks nobody.
/// [`Wait`](crate::Wait) has an example.
#[derive(Debug, Default)]
pub struct SpinCore {
    /// When the current lease ends. Leases end at distinct times, so this also names the holder.
    expiry: AtomicU64,
}

/// Proof of holding a [`SpinCore`] until the time in it.
#[derive(Debug)]
pub(crate) struct Lease(u64);

impl SpinCore {
    /// A core that nobody holds.
    pub const fn new() -> Self {
        Self { expiry: AtomicU64::new(0) }
    }

    /// Takes the core until `until`, if it is free or `held` is still its lease.
    pub(crate) fn lease(&self, held: Option<Lease>, now: Time, until: Time) -> Option<Lease> {
        let current = self.expiry.load(Relaxed);
        let ours = held.is_some_and(|lease| lease.0 == current);
        if !ours && current > now.as_nanos() {
            return None;
        }
        let until = until.as_nanos();
        self.expiry.compare_exchange(current, until, Relaxed, Relaxed).ok()?;
        Some(Lease(until))
    }

    pub(crate) fn release(&self, lease: Lease) {
        _ = self.expiry.compare_exchange(lease.0, 0, Relaxed, Relaxed);
    }
}
