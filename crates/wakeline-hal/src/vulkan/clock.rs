//! A queue family's timestamps, as times that only rise.
//!
//! A timestamp may have as few as 36 bits, as Intel's do, and then wraps about once an hour. The
//! host's clock tells how often it has since the last one.

use std::time::Duration;

use wakeline_core::Time;

use crate::support::sync::Mutex;

/// The fraction's bits in a tick's length. A clock may count from 1970, and a float would then lose
/// the nanoseconds.
const FRACTION: u32 = 30;

pub(super) struct DeviceClock {
    /// How many values a timestamp can have. It is 1 where the family has no timestamps.
    cycle: i128,
    /// A tick's nanoseconds, in fixed point.
    tick: i128,
    /// When the last timestamp was recorded, and its ticks with all their wraps.
    last: Mutex<Option<(Time, i128)>>,
}

impl DeviceClock {
    pub fn new(valid_bits: u32, nanos_each: f32) -> Self {
        let tick = (f64::from(nanos_each) * f64::from(1u32 << FRACTION)) as i128;
        Self { cycle: 1 << valid_bits.min(64), tick: tick.max(1), last: Mutex::default() }
    }

    pub fn exists(&self) -> bool {
        self.cycle > 1
    }

    /// The time of a timestamp whose command was recorded at `host`. It is right if the command
    /// waited for less than half a cycle.
    pub fn time(&self, host: Time, ticks: u64) -> Duration {
        let ticks = i128::from(ticks) % self.cycle;
        let nanos = |time: Time| (time - Time::ZERO).as_nanos() as i128;
        let mut last = self.last.lock();
        let whole = match *last {
            Some((then, whole)) => {
                let expected = whole + ((nanos(host) - nanos(then)) << FRACTION) / self.tick;
                let earliest = expected - self.cycle / 2;
                earliest + (ticks - earliest).rem_euclid(self.cycle)
            }
            // Far enough from 0 for timestamps that are read later, but turn out to be earlier.
            None => ticks + self.cycle * 1024,
        };
        *last = Some((host, whole));
        self.length(whole)
    }

    /// The time from one reading to another, less than a cycle later.
    pub fn between(&self, earlier: u64, later: u64) -> Duration {
        self.length(i128::from(later.wrapping_sub(earlier)) % self.cycle)
    }

    fn length(&self, ticks: i128) -> Duration {
        let nanos = ticks.saturating_mul(self.tick).max(0) >> FRACTION;
        Duration::from_nanos_u128((nanos as u128).min(Duration::MAX.as_nanos()))
    }
}

#[test]
fn ticks_keep_their_nanoseconds_and_lose_their_invalid_bits() {
    let (full, late) = (DeviceClock::new(64, 1.0), 1 << 60);
    let first = full.time(Time::ZERO, late);
    assert_eq!(full.time(Time::ZERO, late + 1) - first, Duration::from_nanos(1));
    assert_eq!(
        DeviceClock::new(36, 52.25).between(!0 - 499, late + 500),
        Duration::from_nanos(52_250)
    );
}

#[test]
fn times_stay_right_over_many_wraps_in_any_order() {
    // It wraps every 57 minutes, and the host's clock is off by 1 part in 10,000.
    let clock = DeviceClock::new(36, 50.0);
    let read = |seconds: u64| {
        let host = Time::ZERO + Duration::from_micros(seconds * 1_000_100);
        clock.time(host, seconds * 20_000_000 % (1 << 36))
    };
    let origin = read(10_000) - Duration::from_secs(10_000);
    for seconds in [10_001, 3, 3_435, 3_436, 90_000, 20_000, 3_000_000] {
        assert_eq!(read(seconds) - origin, Duration::from_secs(seconds));
    }
}
