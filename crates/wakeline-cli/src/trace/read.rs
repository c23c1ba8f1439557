//! Reads a trace back, one event at a time, so that a file of any length takes bounded memory.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, BufRead};

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, SeqAccess, Visitor};
use wakeline_core::{Ending, ParkCounts, Time};
use wakeline_trace::{ENDINGS, Record, Summarizer, Summary, VERSION, WaitRecord, WorkRecord};

/// The most devices in a file that are summarised.
const MOST_DEVICES: usize = 4096;

/// What a trace file holds.
#[derive(Debug)]
pub struct Contents {
    /// One for each device that did anything, in the order in which they were opened.
    pub summaries: Vec<Summary>,
    /// Whether the file stops before its end, as when its process was killed while it wrote.
    pub is_cut_short: bool,
}

/// The fields of an event that a summary needs.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    ph: String,
    cat: String,
    name: String,
    pid: u64,
    ts: f64,
    dur: f64,
    args: Args,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    version: u64,
    name: String,
    stream: u64,
    value: u64,
    replay: bool,
    ready: f64,
    ending: String,
    parked_because: String,
    finish: Option<f64>,
    dropped: u64,
    untimed: u64,
}

fn time(micros: f64) -> Time {
    Time::from_nanos((micros * 1e3).round() as u64)
}

impl Event {
    /// The record, without what only a viewer needs.
    fn record(self) -> Option<Record> {
        let Args { stream, value, dropped, untimed, .. } = self.args;
        let start = time(self.ts);
        let during =
            start..Time::from_nanos(start.as_nanos().saturating_add(time(self.dur).as_nanos()));
        Some(match &*self.cat {
            "work" => Record::Work(WorkRecord {
                stream,
                value,
                name: self.name.into(),
                size: None,
                in_replay: self.args.replay,
                ready: time(self.args.ready),
                ran: during,
            }),
            "wait" => {
                let ending = ENDINGS.iter().find(|(_, name)| *name == self.args.ending);
                let mut reasons = ParkCounts::default().iter().map(|(reason, _)| reason);
                Record::Wait(WaitRecord {
                    stream,
                    value,
                    during,
                    phases: Vec::new(),
                    ending: ending.map_or(Ending::Park, |(ending, _)| *ending),
                    parked_because: reasons.find(|it| it.name() == self.args.parked_because),
                    forecast: None,
                    marks: [None; 2],
                    finish: self.args.finish.map(time),
                    was_held: false,
                })
            }
            "hold" => {
                Record::Hold { stream, time: start, cause: (self.ph == "B").then_some(self.name) }
            }
            "losses" => Record::Losses { time: start, dropped, untimed },
            _ => return None,
        })
    }
}

#[derive(Default)]
struct Reader {
    has_header: bool,
    /// Each one's name, and its records if it has had any.
    devices: BTreeMap<u64, (String, Option<Summarizer>)>,
}

impl<'de> Visitor<'de> for &mut Reader {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut events: A) -> Result<(), A::Error> {
        let header = events.next_element::<Event>()?.filter(|first| first.name == "wakeline_trace");
        match header.map(|header| header.args.version) {
            Some(VERSION) => self.has_header = true,
            Some(other) => {
                return Err(A::Error::custom(format_args!(
                    "its format has version {other}, and this wakeline reads version {VERSION}"
                )));
            }
            None => return Err(A::Error::custom("its first event is not wakeline's")),
        }
        while let Some(event) = events.next_element::<Event>()? {
            if self.devices.len() > MOST_DEVICES {
                return Err(A::Error::custom(format_args!("it has over {MOST_DEVICES} devices")));
            }
            let (name, summarizer) = self.devices.entry(event.pid).or_default();
            if event.ph == "M" && event.name == "process_name" {
                *name = event.args.name;
            } else if let Some(record) = event.record() {
                summarizer.get_or_insert_default().add(&record);
            }
        }
        Ok(())
    }
}

/// Summarises a trace.
///
/// # Errors
/// It cannot be read, or it is not a trace that wakeline wrote.
pub fn read(mut from: impl BufRead) -> io::Result<Contents> {
    const MARK: &[u8] = "\u{feff}".as_bytes();
    // Some editors begin a file with a byte-order mark, which JSON does not allow.
    if from.fill_buf()?.starts_with(MARK) {
        from.consume(MARK.len());
    }
    let (mut reader, mut json) = (Reader::default(), serde_json::Deserializer::from_reader(from));
    let is_cut_short = match json.deserialize_seq(&mut reader).and_then(|()| json.end()) {
        Ok(()) => false,
        Err(error) if error.is_io() => return Err(error.into()),
        Err(error) if error.is_eof() && reader.has_header => true,
        Err(error) => {
            let what =
                if reader.has_header { "the trace is damaged" } else { "not a wakeline trace" };
            return Err(io::Error::new(io::ErrorKind::InvalidData, format!("{what}: {error}")));
        }
    };
    let summary = |(name, records): (_, Option<Summarizer>)| Some(records?.finish(name));
    Ok(Contents {
        summaries: reader.devices.into_values().filter_map(summary).collect(),
        is_cut_short,
    })
}
