//! The part of a device's `Stats` that one stretch of work added.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;
use wakeline::Stats;

/// The fields of [`Stats`], with durations in seconds.
#[derive(Serialize)]
pub struct Waits {
    waits: u64,
    immediate: u64,
    ended_sleeping: u64,
    ended_spinning: u64,
    ended_parked: u64,
    marked: u64,
    parked_because: BTreeMap<&'static str, u64>,
    slept: f64,
    spun: f64,
    parked: f64,
    backstop_queries: u64,
    word_wait: Option<&'static str>,
}

impl Waits {
    pub fn between(before: &Stats, after: &Stats) -> Self {
        let mut parked_because = BTreeMap::new();
        for (reason, count) in after.parked_because.iter() {
            let earlier = before.parked_because.iter().find(|(other, _)| *other == reason);
            parked_because.insert(reason.name(), count - earlier.map_or(0, |(_, count)| count));
        }
        Self {
            waits: after.waits - before.waits,
            immediate: after.immediate - before.immediate,
            ended_sleeping: after.ended_sleeping - before.ended_sleeping,
            ended_spinning: after.ended_spinning - before.ended_spinning,
            ended_parked: after.ended_parked - before.ended_parked,
            marked: after.marked - before.marked,
            parked_because,
            slept: (after.slept - before.slept).as_secs_f64(),
            spun: (after.spun - before.spun).as_secs_f64(),
            parked: (after.parked - before.parked).as_secs_f64(),
            backstop_queries: after.backstop_queries - before.backstop_queries,
            word_wait: after.word_wait,
        }
    }
}

impl fmt::Display for Waits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { immediate, ended_sleeping, ended_spinning, ended_parked, .. } = self;
        write!(
            f,
            "{immediate} done at once, {ended_sleeping} in a sleep, {ended_spinning} in a spin, \
             {ended_parked} parked"
        )
    }
}
