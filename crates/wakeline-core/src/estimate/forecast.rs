//! Forecasts how long one kind of work takes, from its last runs.
//!
//! No one rule suits all work, so there are a few simple ones. Now and then each is tried on the
//! recent runs, and the one that would have erred least is used. Its errors on those runs say how
//! far to trust it. All of them take medians, so a run that the machine held up moves nothing.

use core::time::Duration;

use super::samples::{MICRO, Nanos, Samples, Sorted, duration, nanos};

/// Runs kept for each kind of work.
pub(crate) const HISTORY: usize = 64;
/// How many of them the rules are tried on, and so how many errors are kept.
pub(crate) const TRIALS: usize = 32;

/// The rule for work with no pattern.
const STEADY: Rule = Rule::Recent(15);
/// The longest pattern that is looked for.
const LONGEST_BEAT: u64 = 16;
const NEIGHBOURS: usize = 5;
/// Another rule has to do this much better than [`STEADY`], as one of so many often does by chance.
const CLEARLY: f32 = 0.85;
/// In a trial, no error counts for more than this share of the duration.
const WORST_ERROR: f32 = 0.25;

/// Errors are shares of the duration plus this, as noise has a part that does not grow with the work.
const OVERHEAD: Nanos = 250.0 * MICRO;

/// The rules are tried again after this many runs, or half of all runs if that is fewer.
const RETRY_RUNS: u64 = 24;
/// Past the first runs, this much work must also have passed, which keeps the trials' cost small.
const RETRY_WORK: Nanos = 5_000.0 * MICRO;

/// Numbers that the duration of a run may depend on, such as its size.
pub(crate) type Traits = [f32; 4];

#[derive(Clone, Copy, Debug)]
struct Run {
    took: Nanos,
    traits: Traits,
}

#[derive(Clone, Copy, Debug)]
enum Rule {
    /// As long as so many of the last runs.
    Recent(usize),
    /// As long as the runs a whole number of these periods ago.
    Beat(u64),
    /// As long as the last runs, and this much longer for each run since.
    Trend(f32),
    /// As long as the runs that are nearest in one trait, and `slope` longer for each unit more.
    Neighbours { along: usize, slope: f32 },
}

/// Runs are numbered from 0.
#[derive(Clone, Debug)]
pub(crate) struct History {
    runs: [Run; HISTORY],
    count: u64,
    rule: Rule,
    errors: Samples<TRIALS>,
    /// The runs since the rule was chosen, and their total duration.
    since_chosen: (u64, Nanos),
}

fn error(took: Nanos, forecast: Nanos) -> f32 {
    (took - forecast) / (forecast + OVERHEAD)
}

impl History {
    pub const EMPTY: Self = Self {
        runs: [Run { took: 0.0, traits: [0.0; 4] }; HISTORY],
        count: 0,
        rule: STEADY,
        errors: Samples::EMPTY,
        since_chosen: (0, 0.0),
    };

    fn run(&self, number: u64) -> &Run {
        &self.runs[(number % HISTORY as u64) as usize]
    }

    /// The numbers of the runs before `number` that are kept, newest first.
    fn before(&self, number: u64) -> impl Iterator<Item = u64> + use<> {
        (self.count.saturating_sub(HISTORY as u64)..number).rev()
    }

    /// How many runs there have been.
    pub fn runs(&self) -> u64 {
        self.count
    }

    /// The durations of the last `N` runs.
    pub fn recent<const N: usize>(&self) -> Option<Sorted<N>> {
        Sorted::of(self.before(self.count).map(|number| self.run(number).took))
    }

    /// The least duration of the last `count` runs.
    pub fn least(&self, count: usize) -> Option<Duration> {
        let took = self.before(self.count).take(count).map(|number| self.run(number).took);
        took.min_by(f32::total_cmp).map(duration)
    }

    /// The likeliest duration of the next run.
    pub fn forecast(&self, traits: &Traits) -> Option<Nanos> {
        self.apply(self.rule, self.count, traits)
    }

    /// Equally likely durations of a run with this `forecast`: one for each recent error.
    pub fn around(&self, forecast: Nanos) -> Sorted<TRIALS> {
        let errors = self.errors.sorted().or_else(|| Sorted::of([0.0].into_iter()));
        errors.expect("there is a zero").map(|error| forecast + error * (forecast + OVERHEAD))
    }

    /// Keeps a run only for [`least`](Self::least).
    pub fn keep(&mut self, took: Duration, traits: Traits) {
        self.runs[(self.count % HISTORY as u64) as usize] = Run { took: nanos(took), traits };
        self.count += 1;
    }

    pub fn learn(&mut self, took: Duration, traits: Traits) {
        if let Some(forecast) = self.forecast(&traits) {
            self.errors.push(error(nanos(took), forecast));
        }
        self.keep(took, traits);
        let (runs, work) = &mut self.since_chosen;
        (*runs, *work) = (*runs + 1, *work + nanos(took));
        let young = self.count <= HISTORY as u64;
        if *runs >= (self.count / 2).clamp(3, RETRY_RUNS) && (young || *work >= RETRY_WORK) {
            self.choose_rule();
        }
    }

    /// What `rule` forecasts for the run with this `number`, from those before it.
    fn apply(&self, rule: Rule, number: u64, traits: &Traits) -> Option<Nanos> {
        let took = |earlier| self.run(earlier).took;
        let earlier = self.before(number);
        let forecast = match rule {
            Rule::Recent(count) => Sorted::<16>::of(earlier.take(count).map(took))?.median(),
            Rule::Beat(period) => {
                let beats = earlier.skip(period as usize - 1).step_by(period as usize);
                match Sorted::<3>::of(beats.map(took)) {
                    Some(beats) => beats.median(),
                    None => return self.apply(STEADY, number, traits),
                }
            }
            Rule::Trend(slope) => {
                let grown = |earlier| took(earlier) + slope * (number - earlier) as f32;
                Sorted::<NEIGHBOURS>::of(earlier.map(grown))?.median()
            }
            Rule::Neighbours { along, slope } => {
                self.by_neighbours(number, traits, along, slope)?
            }
        };
        Some(forecast.max(0.0))
    }

    fn by_neighbours(&self, number: u64, traits: &Traits, along: usize, slope: f32) -> Option<f32> {
        // Each is a distance and a forecast, nearest first. Of equals, the newer stays ahead.
        let mut nearest = [(f32::INFINITY, 0.0); NEIGHBOURS];
        for run in self.before(number).map(|earlier| self.run(earlier)) {
            let more = traits[along] - run.traits[along];
            let distance = if more == 0.0 && run.traits == *traits { -1.0 } else { more.abs() };
            if distance < nearest[NEIGHBOURS - 1].0 {
                let place = nearest.partition_point(|(nearer, _)| *nearer <= distance);
                nearest.copy_within(place..NEIGHBOURS - 1, place + 1);
                nearest[place] = (distance, run.took + slope * more);
            }
        }
        // Where this very size has run before, other sizes can only mislead.
        let furthest = if nearest[0].0 <= 0.0 { nearest[0].0 } else { f32::MAX };
        let used = nearest.iter().filter(|(distance, _)| *distance <= furthest);
        Some(Sorted::<NEIGHBOURS>::of(used.map(|(_, forecast)| *forecast))?.median())
    }

    /// How much longer the recent runs were for each unit more of `x`, if that varied. It is the
    /// median over pairs of runs that are far apart in it.
    fn slope(&self, x: impl Fn(u64) -> f32) -> Option<f32> {
        let (mut points, mut len) = ([(0.0, 0.0); TRIALS], 0);
        for (point, number) in points.iter_mut().zip(self.before(self.count)) {
            (*point, len) = ((x(number), self.run(number).took), len + 1);
        }
        points[..len].sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let (lower, upper) = (&points[..len / 2], &points[len - len / 2..len]);
        let pairs = lower.iter().zip(upper).filter(|(low, high)| high.0 > low.0);
        let slopes = pairs.map(|(low, high)| (high.1 - low.1) / (high.0 - low.0));
        Some(Sorted::<TRIALS>::of(slopes)?.median())
    }

    /// The errors that `rule` would have made on the recent runs, oldest first.
    fn trial(&self, rule: Rule) -> impl Iterator<Item = f32> {
        (self.count.saturating_sub(TRIALS as u64)..self.count).filter_map(move |number| {
            let Run { took, traits } = self.run(number);
            Some(error(*took, self.apply(rule, number, traits)?))
        })
    }

    #[inline(never)]
    fn choose_rule(&mut self) {
        let loss = |rule| self.trial(rule).map(|error| error.abs().min(WORST_ERROR)).sum::<f32>();
        let trend = self.slope(|number| -((self.count - number) as f32)).map(Rule::Trend);
        let neighbours = (0..Traits::default().len()).filter_map(|along| {
            let slope = self.slope(|number| self.run(number).traits[along])?;
            Some(Rule::Neighbours { along, slope })
        });
        let beats = (2..=LONGEST_BEAT.min(self.count / 2)).map(Rule::Beat);
        let rivals = neighbours.chain([Rule::Recent(3)]).chain(trend).chain(beats);
        let steady = (loss(STEADY) * CLEARLY, STEADY);
        let all = [steady].into_iter().chain(rivals.map(|rule| (loss(rule), rule)));
        let (_, rule) = all.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or(steady);

        let mut errors = Samples::EMPTY;
        self.trial(rule).for_each(|error| errors.push(error));
        (self.rule, self.errors, self.since_chosen) = (rule, errors, (0, 0.0));
    }
}
