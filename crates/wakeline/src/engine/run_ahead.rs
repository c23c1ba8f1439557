//! The user's limit on how many operations the driver has at once.

use std::collections::VecDeque;

pub(super) struct RunAhead {
    /// At least 1.
    most: usize,
    /// The last value of each operation that the driver may still have.
    ends: VecDeque<u64>,
}

impl RunAhead {
    pub fn new(most: usize, ends: VecDeque<u64>) -> Self {
        Self { most: most.max(1), ends }
    }

    /// Notes that the driver has all of the operation that ends at `value`.
    pub fn add(&mut self, value: u64) {
        self.ends.push_back(value);
    }

    /// How many operations the driver may be given in one list. If none, the value to wait for.
    pub fn room(&mut self, retired: u64) -> Result<usize, u64> {
        while self.ends.pop_front_if(|end| *end <= retired).is_some() {}
        match self.ends.len().checked_sub(self.most) {
            None => Ok((self.most - self.ends.len()).min(self.between_records())),
            // Waits for a quarter of them, so that the feeder is not woken for each.
            Some(over) => Err(self.ends[over + self.most / 4]),
        }
    }

    /// Whether it is time for a record, given the value of the last.
    pub fn wants_record(&self, recorded: u64) -> bool {
        self.ends.iter().nth_back(self.between_records() - 1).is_some_and(|end| *end > recorded)
    }

    /// Some drivers tell their progress only at records. With one halfway, the device still has work
    /// while the feeder wakes.
    fn between_records(&self) -> usize {
        (self.most / 2).max(1)
    }
}
