//! Reads how much time a hypervisor has taken from this machine.

/// A reading of the time for which the machine's cores were ready to run, and the hypervisor ran
/// something else.
#[derive(Clone, Copy, Debug)]
pub struct Steal(Option<Ticks>);

/// Summed over all cores, since the machine started.
#[derive(Clone, Copy, Debug)]
struct Ticks {
    stolen: u64,
    total: u64,
}

impl Steal {
    /// Takes a reading.
    pub fn now() -> Self {
        Self(std::fs::read_to_string("/proc/stat").ok().and_then(|text| Ticks::parse(&text)))
    }

    /// The share of all cores' time that was stolen since this reading, from 0 to 1. It is `None`
    /// where the system does not tell, or before its clock has ticked, which takes up to 10 ms.
    pub fn share_since(&self) -> Option<f64> {
        Self::now().0?.share_since(self.0?)
    }
}

impl Ticks {
    fn parse(stat: &str) -> Option<Self> {
        // Steal is the eighth column. Those after it are already counted in the first two.
        let columns = stat.lines().next()?.strip_prefix("cpu ")?.split_whitespace().take(8);
        let ticks: Vec<u64> = columns.map(|column| column.parse().ok()).collect::<Option<_>>()?;
        Some(Self { stolen: *ticks.get(7)?, total: ticks.iter().sum() })
    }

    fn share_since(self, then: Self) -> Option<f64> {
        let total = self.total.checked_sub(then.total).filter(|total| *total > 0)?;
        Some(self.stolen.saturating_sub(then.stolen) as f64 / total as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::Ticks;

    #[test]
    fn the_share_is_of_all_time_with_guests_counted_once() {
        let then = Ticks::parse("cpu  10 0 10 100 0 0 0 5 3 0\ncpu0 1 1 1 1 1 1 1 1").unwrap();
        let now = Ticks::parse("cpu  40 0 20 155 0 0 0 10 23 0\n").unwrap();
        assert_eq!(now.share_since(then), Some(0.05));
        assert_eq!(now.share_since(now), None);
        assert!(Ticks::parse("cpu  1 2 3 4\n").is_none());
    }
}
