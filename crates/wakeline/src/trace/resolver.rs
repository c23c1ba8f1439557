//! Turns notes into records: waits until each command has finished, reads its times, and puts them on the
//! host's clock.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;

use wakeline_core::Time;
use wakeline_hal::{Reading, Stopwatch};
use wakeline_trace::{Record, WaitRecord, WorkRecord};

/// The ends of this many of a stream's commands and holds are kept past their period, for waits that come late.
const MOST_ENDS: usize = 256;
/// The device's clock gains less than one part in this many on the host's.
const DRIFT: i128 = 1000;

/// A stream's counter.
pub(crate) trait Progress: Send + Sync {
    /// Queries the driver.
    fn refresh(&self);

    /// Whether the device has finished with `value`. It is false if that can no longer be known.
    fn has_retired(&self, value: u64) -> Option<bool>;
}

/// What a thread of the runtime tells the tracer.
pub(crate) enum Note {
    /// The user has called for the operation whose first value this is.
    Called {
        stream: u64,
        counter: Weak<dyn Progress>,
        value: u64,
        time: Time,
    },
    Submitted(Submitted),
    HoldBegan {
        stream: u64,
        time: Time,
        cause: String,
    },
    /// The hold before the operation with this value is over.
    HoldEnded {
        stream: u64,
        value: u64,
        time: Time,
    },
    /// A wait, whose finish is not known yet.
    Waited(Box<WaitRecord>),
    Memory {
        time: Time,
        is_staging: bool,
        bytes: usize,
    },
}

/// A command that the driver has taken.
pub(crate) struct Submitted {
    pub stream: u64,
    /// Kept, so that the command's end can be told after the stream has gone.
    pub counter: Arc<dyn Progress>,
    pub value: u64,
    pub name: Cow<'static, str>,
    pub size: Option<(&'static str, u64)>,
    pub in_replay: bool,
    /// Whether it stands for another library's work on an adopted stream, whose start nobody has noted.
    pub is_unseen: bool,
    pub time: Time,
    pub stopwatch: Option<Box<dyn Stopwatch>>,
}

#[derive(Default)]
pub(super) struct Resolver {
    streams: BTreeMap<u64, Traced>,
    clock: Clock,
}

/// What is known of one stream.
struct Traced {
    counter: Weak<dyn Progress>,
    /// When each operation that is still to run was called for, by its first value.
    calls: BTreeMap<u64, Time>,
    /// The values that the latest holds were before, with their ends.
    holds: VecDeque<(u64, Time)>,
    /// The commands that may be unfinished, each with the end of the last hold before it.
    running: VecDeque<(Submitted, Time)>,
    /// The values of the latest commands, with their ends if those are known.
    ends: VecDeque<(u64, Option<Time>)>,
    last_end: Time,
}

/// Puts the device's times on the host's clock.
#[derive(Default)]
struct Clock {
    /// The reading that was delayed least: the device's time, and how many nanoseconds the host's is ahead.
    best: Option<(Duration, i128)>,
}

impl Clock {
    /// The device's clock was read after the host's, so of two readings the one with the later host is truer.
    fn relate(&mut self, host: Time, device: Duration) {
        let ahead = i128::from(host.as_nanos()) - device.as_nanos() as i128;
        let is_better = |(then, best): (Duration, i128)| {
            ahead >= best - device.abs_diff(then).as_nanos() as i128 / DRIFT
        };
        if self.best.is_none_or(is_better) {
            self.best = Some((device, ahead));
        }
    }

    fn on_host(&self, device: Duration) -> Option<Time> {
        u64::try_from(device.as_nanos() as i128 + self.best?.1).ok().map(Time::from_nanos)
    }
}

impl Resolver {
    fn stream(&mut self, id: u64, counter: Weak<dyn Progress>) -> &mut Traced {
        let (calls, holds, running, ends, last_end) = Default::default();
        self.streams.entry(id).or_insert(Traced { counter, calls, holds, running, ends, last_end })
    }

    /// Adds the records that are complete by now to `records`. Gives how many commands had no time.
    pub fn resolve(&mut self, notes: Vec<Note>, records: &mut Vec<Record>) -> u64 {
        let mut waits = Vec::new();
        for note in notes {
            match note {
                Note::Called { stream, counter, value, time } => {
                    self.stream(stream, counter).calls.insert(value, time);
                }
                Note::Submitted(command) => {
                    let stream = self.stream(command.stream, Arc::downgrade(&command.counter));
                    let hold_ended = stream.holds.back().map_or(Time::ZERO, |(_, end)| *end);
                    stream.running.push_back((command, hold_ended));
                }
                Note::HoldBegan { stream, time, cause } => {
                    records.push(Record::Hold { stream, time, cause: Some(cause) });
                }
                Note::HoldEnded { stream, value, time } => {
                    self.streams.entry(stream).and_modify(|it| it.holds.push_back((value, time)));
                    records.push(Record::Hold { stream, time, cause: None });
                }
                Note::Waited(wait) => waits.push(*wait),
                Note::Memory { time, is_staging, bytes } => {
                    records.push(Record::Memory { time, is_staging, bytes });
                }
            }
        }
        let untimed =
            self.streams.values_mut().map(|it| it.take_finished(&mut self.clock, records)).sum();
        for mut wait in waits {
            self.streams.get(&wait.stream).inspect(|stream| stream.find_finish(&mut wait));
            records.push(Record::Wait(wait));
        }
        self.streams.retain(|_, stream| stream.forget_the_past());
        untimed
    }

    /// The counters that have unfinished commands.
    pub fn unfinished(&self) -> Vec<Arc<dyn Progress>> {
        let oldest = self.streams.values().filter_map(|stream| stream.running.front());
        oldest.map(|(command, _)| command.counter.clone()).collect()
    }

    /// Forgets everything, and gives how many commands were unfinished.
    pub fn give_up(&mut self) -> u64 {
        std::mem::take(&mut self.streams).values().map(|stream| stream.running.len() as u64).sum()
    }
}

impl Traced {
    fn take_finished(&mut self, clock: &mut Clock, records: &mut Vec<Record>) -> u64 {
        let mut untimed = 0;
        while let Some(retired) =
            self.running.front().and_then(|(it, _)| it.counter.has_retired(it.value))
        {
            let (command, hold_ended) = self.running.pop_front().expect("it was just seen");
            let Submitted { stream, value, name, size, in_replay, time, .. } = command;
            let reading = command.stopwatch.filter(|_| retired).and_then(|it| it.read());
            let ran = reading.and_then(|Reading { ran, clocks }| {
                clocks.inspect(|(host, device)| clock.relate(*host, *device));
                clock
                    .on_host(ran.start)
                    .zip(clock.on_host(ran.end))
                    .filter(|(start, end)| start <= end)
            });
            let called = self.calls.range(..=value).next_back().map_or(time, |(_, time)| *time);
            let ready = called.max(hold_ended).min(time);
            let ran = ran.map(|(start, end)| {
                // A time errs on the early side, and is moved just enough to make sense.
                let earliest = self.last_end.max(if command.is_unseen { ready } else { time });
                let moved = start.max(earliest);
                self.last_end = moved + (end - start);
                if command.is_unseen { earliest..self.last_end } else { moved..self.last_end }
            });
            self.ends.push_back((value, ran.as_ref().map(|ran| ran.end)));
            match ran {
                Some(ran) => {
                    records.push(Record::Work(WorkRecord {
                        stream,
                        value,
                        name,
                        size,
                        in_replay,
                        ready,
                        ran,
                    }));
                }
                None => untimed += 1,
            }
        }
        untimed
    }

    /// Gives `wait` the end of the last command up to its value, or of the last hold if that came later.
    fn find_finish(&self, wait: &mut WaitRecord) {
        fn last_until<T: Copy>(ends: &VecDeque<(u64, T)>, value: u64) -> Option<T> {
            Some(ends[ends.partition_point(|(it, _)| *it <= value).checked_sub(1)?].1)
        }
        let (ran, held) = (last_until(&self.ends, wait.value), last_until(&self.holds, wait.value));
        // A command with no time may have ended at any moment.
        if ran != Some(None) {
            (wait.finish, wait.was_held) = (ran.flatten().max(held), held > ran.flatten());
        }
    }

    /// Drops what no later record needs. False if that is everything.
    fn forget_the_past(&mut self) -> bool {
        let Some(counter) = self.counter.upgrade() else { return false };
        self.ends.drain(..self.ends.len().saturating_sub(MOST_ENDS));
        self.holds.drain(..self.holds.len().saturating_sub(MOST_ENDS));
        let oldest = self.running.front().map_or(u64::MAX, |(command, _)| command.value);
        // A call is over once the next one's first value has been passed, as a replay has many.
        while let Some(&next) = self.calls.keys().nth(1)
            && next <= oldest
            && counter.has_retired(next).is_some()
        {
            self.calls.pop_first();
        }
        true
    }
}
