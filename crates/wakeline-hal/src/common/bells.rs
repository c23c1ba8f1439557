//! The notifications that a queue has been asked for.

use std::collections::VecDeque;
use std::ops::Deref;

use wakeline_core::Bell;

/// Bells with their values, in rising order. Ring them with no lock held.
#[derive(Default)]
pub(crate) struct Bells(VecDeque<(u64, Bell)>);

impl Bells {
    /// Adds `bell` as the last of those for `value`.
    pub fn add(&mut self, value: u64, bell: &Bell) {
        let place = self.0.partition_point(|(at, _)| *at <= value);
        self.0.insert(place, (value, bell.clone()));
    }

    /// Adds `bell` as the first of those for `value`.
    pub fn add_first(&mut self, value: u64, bell: &Bell) {
        let place = self.0.partition_point(|(at, _)| *at < value);
        self.0.insert(place, (value, bell.clone()));
    }

    /// Takes the first bell, if its value is at most `reached`.
    #[inline]
    pub fn take_due(&mut self, reached: u64) -> Option<(u64, Bell)> {
        self.0.pop_front_if(|(at, _)| *at <= reached)
    }
}

impl Deref for Bells {
    type Target = VecDeque<(u64, Bell)>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
