//! Notices work that keeps ending during its predicted sleep.
//!
//! A sleep looks at its line too seldom to measure the work, so it teaches no duration. If that
//! were all, work that had become shorter would be overslept for good. So after a streak of such
//! waits, the sleeps for that work look as often as a parked wait does, until one is not too long.

use alloc::collections::BTreeMap;

use crate::Ending;

/// One such wait alone is most likely a late timer.
const STREAK: u8 = 2;
/// As many kinds of work as the estimator remembers.
const CAPACITY: usize = 1024;

/// The length of the current streak, for each kind of work that has one.
#[derive(Default)]
pub(super) struct Overslept(BTreeMap<u64, u8>);

impl Overslept {
    pub fn needs_measuring(&self, work: u64) -> bool {
        self.0.get(&work).is_some_and(|streak| *streak >= STREAK)
    }

    pub fn observe(&mut self, work: u64, ending: Ending) {
        if ending != Ending::Sleep {
            self.0.remove(&work);
            return;
        }
        if self.0.len() == CAPACITY && !self.0.contains_key(&work) {
            self.0.pop_first();
        }
        let streak = self.0.entry(work).or_default();
        *streak = streak.saturating_add(1);
    }
}
