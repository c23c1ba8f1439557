//! Shares out a device's time among the things that go on, which overlap and are learnt of in any order.

use std::ops::Range;
use std::time::Duration;

use wakeline_core::Time;

/// With this many starts and ends, the older half are added up and forgotten. What is then learnt about
/// that time no longer counts.
pub(crate) const MOST_EDGES: usize = 1 << 18;

/// What may be going on. A moment goes to the first of these that is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Running,
    Queueing,
    Waking,
    Held,
    /// None of those, as far as the runtime can see.
    User,
}

#[derive(Default)]
pub(crate) struct Shares {
    /// When an activity starts, with 1, or ends, with -1.
    pub edges: Vec<(Time, Activity, i8)>,
    /// The time up to which `totals` goes, and how many of each activity were going on then.
    settled: Option<Time>,
    going_on: [i64; 5],
    totals: [Duration; 5],
}

impl Shares {
    pub fn add(&mut self, activity: Activity, during: &Range<Time>) {
        self.edge(activity, during.start, true);
        self.edge(activity, during.end.max(during.start), false);
    }

    pub fn edge(&mut self, activity: Activity, time: Time, starts: bool) {
        self.edges.push((time, activity, if starts { 1 } else { -1 }));
        if self.edges.len() >= MOST_EDGES {
            self.settle(MOST_EDGES / 2);
        }
    }

    fn settle(&mut self, count: usize) {
        self.edges.sort_unstable();
        for (time, activity, change) in self.edges.drain(..count) {
            let settled = self.settled.get_or_insert(time);
            let first = self.going_on.iter().position(|count| *count > 0);
            self.totals[first.unwrap_or(Activity::User as usize)] += time - *settled;
            *settled = time.max(*settled);
            self.going_on[activity as usize] += i64::from(change);
        }
    }

    /// The time that goes to each activity, from the first start to the last end.
    pub fn finish(mut self) -> [Duration; 5] {
        self.settle(self.edges.len());
        self.totals
    }
}
