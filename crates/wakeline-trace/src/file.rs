//! Writes records in Chrome's JSON trace format: an array with one event on each line.
//!
//! The format speaks of processes and threads. A device is a process here, and each of its *tracks* a
//! thread. A stream has a track for its work, one for its holds, and as many for its waits as overlap.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Write as _};
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;

use json_writer::to_json_string as quoted;
use wakeline_core::{Ending, Time};

use crate::record::{ENDINGS, VERSION};
use crate::{Record, WaitRecord, WorkRecord};

/// The most tracks for the waits of one stream. A wait that overlaps so many others is dropped.
const MOST_WAIT_TRACKS: usize = 64;
/// A stream that has had no record while so many others began may be forgotten, and then gets new tracks.
const NEW_STREAMS: usize = 4096;
/// It follows each batch, and the next overwrites it, so that the file is whole JSON between batches.
const END: &str = "\n]\n";

/// A trace that is being written.
pub struct TraceFile {
    file: File,
    /// How many bytes come before the end. It is `None` for a pipe, which never gets an end.
    length: Option<u64>,
    /// The events since the last flush.
    batch: String,
    /// By their devices and ids.
    streams: BTreeMap<(u64, u64), Tracks>,
    /// At this many, the idle ones are forgotten.
    most_streams: usize,
    /// The last number that a track or an arrow was given.
    numbered: u64,
}

/// A device's number, and a track's.
type Track = (u64, u64);

#[derive(Default)]
struct Tracks {
    work: Option<Track>,
    holds: Option<Track>,
    /// Each with the end of its last wait.
    waits: Vec<(Track, Time)>,
    /// Whether a hold has begun, whose end has to go on the same track.
    is_held: bool,
    /// Whether it has had a record since streams were last forgotten.
    is_recent: bool,
}

/// Nanoseconds as the format's microseconds.
struct Micros(u64);

impl Display for Micros {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

fn at(time: Time) -> Micros {
    Micros(time.as_nanos())
}

fn name_of(ending: Ending) -> &'static str {
    ENDINGS.iter().find(|(it, _)| *it == ending).map_or("park", |(_, name)| name)
}

impl TraceFile {
    /// Begins a trace in `file`, which is empty.
    pub fn new(mut file: File) -> io::Result<Self> {
        let length = file.stream_position().ok();
        let batch = format!(
            r#"[{{"name":"wakeline_trace","ph":"M","pid":0,"tid":0,"args":{{"version":{VERSION}}}}}"#
        );
        let mut this = Self {
            file,
            length,
            batch,
            streams: BTreeMap::new(),
            most_streams: NEW_STREAMS,
            numbered: 0,
        };
        this.flush().map(|()| this)
    }

    /// Writes what has been added. After an error, a file on disk holds the earlier batches if it can.
    pub fn flush(&mut self) -> io::Result<()> {
        let mut batch = std::mem::take(&mut self.batch);
        let (Some(length), false) = (self.length, batch.is_empty()) else {
            return self.file.write_all(batch.as_bytes());
        };
        let longer = length + batch.len() as u64;
        batch.push_str(END);
        let mut write = |text: &str| {
            self.file.seek(SeekFrom::Start(length))?;
            self.file.write_all(text.as_bytes())
        };
        if let Err(error) = write(&batch) {
            _ = write(END).and_then(|()| self.file.set_len(length + END.len() as u64));
            return Err(error);
        }
        self.length = Some(longer);
        Ok(())
    }

    /// Names the device that has this number.
    pub fn add_device(&mut self, device: u64, name: &str) {
        self.name((device, 0), "process_name", name);
    }

    /// Adds a record of the device that has this number. Of each stream, work comes in order.
    pub fn add(&mut self, device: u64, record: &Record) {
        match *record {
            Record::Work(ref work) => self.work(device, work),
            Record::Wait(ref wait) => self.wait(device, wait),
            Record::Hold { stream, time, ref cause } => {
                let track = self.track(device, stream, "holds", |tracks| &mut tracks.holds);
                let name = quoted(cause.as_deref().unwrap_or_default());
                self.tracks(device, stream).is_held = cause.is_some();
                let phase = if cause.is_some() { 'B' } else { 'E' };
                self.event(track, phase, time, format_args!(r#""cat":"hold","name":{name}"#));
            }
            Record::Memory { time, is_staging, bytes } => {
                let name = if is_staging { "staging memory" } else { "device memory" };
                let rest =
                    format_args!(r#""cat":"memory","name":"{name}","args":{{"bytes":{bytes}}}"#);
                self.event((device, 0), 'C', time, rest);
            }
            Record::Losses { time, dropped, untimed } => {
                let name = match dropped {
                    0 => "the driver gave no usable timestamps, so work is not shown",
                    _ => "records were dropped",
                };
                let args = format_args!(r#""args":{{"dropped":{dropped},"untimed":{untimed}}}"#);
                let rest = format_args!(r#""s":"p","cat":"losses","name":"{name}",{args}"#);
                self.event((device, 0), 'i', time, rest);
            }
        }
    }

    fn event(&mut self, (pid, tid): Track, phase: char, time: Time, rest: fmt::Arguments<'_>) {
        let ts = at(time);
        _ = write!(
            self.batch,
            ",\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{tid},\"ts\":{ts},{rest}}}"
        );
    }

    fn slice(&mut self, track: Track, during: &Range<Time>, rest: fmt::Arguments<'_>) {
        let length = Micros(during.end.as_nanos().saturating_sub(during.start.as_nanos()));
        self.event(track, 'X', during.start, format_args!(r#""dur":{length},{rest}"#));
    }

    fn name(&mut self, track: Track, what: &str, name: &str) {
        let rest = format_args!(r#""name":"{what}","args":{{"name":{}}}"#, quoted(name));
        self.event(track, 'M', Time::ZERO, rest);
    }

    fn tracks(&mut self, device: u64, stream: u64) -> &mut Tracks {
        if self.streams.len() >= self.most_streams && !self.streams.contains_key(&(device, stream))
        {
            self.forget_idle_streams();
        }
        let tracks = self.streams.entry((device, stream)).or_default();
        tracks.is_recent = true;
        tracks
    }

    fn forget_idle_streams(&mut self) {
        self.streams.retain(|_, it| std::mem::take(&mut it.is_recent) || it.is_held);
        self.most_streams = self.streams.len() + NEW_STREAMS;
    }

    fn new_track(&mut self, device: u64, stream: u64, what: &str) -> Track {
        self.numbered += 1;
        let name = match stream {
            0 => format!("other events: {what}"),
            _ => format!("stream {stream}: {what}"),
        };
        self.name((device, self.numbered), "thread_name", &name);
        (device, self.numbered)
    }

    fn track(
        &mut self,
        device: u64,
        stream: u64,
        what: &str,
        which: fn(&mut Tracks) -> &mut Option<Track>,
    ) -> Track {
        if let Some(track) = *which(self.tracks(device, stream)) {
            return track;
        }
        let track = self.new_track(device, stream, what);
        *which(self.tracks(device, stream)).insert(track)
    }

    fn work(&mut self, device: u64, work: &WorkRecord) {
        let WorkRecord { stream, value, in_replay, ready, .. } = *work;
        let track = self.track(device, stream, "work", |tracks| &mut tracks.work);
        let (name, ready) = (quoted(&*work.name), at(ready));
        let size = work.size.map_or(String::new(), |(unit, size)| format!(r#","{unit}":{size}"#));
        let args = format_args!(
            r#""stream":{stream},"value":{value},"replay":{in_replay},"ready":{ready}{size}"#
        );
        self.slice(
            track,
            &work.ran,
            format_args!(r#""cat":"work","name":{name},"args":{{{args}}}"#),
        );
    }

    /// A track of the stream on which `wait` overlaps no other.
    fn wait_track(&mut self, device: u64, wait: &WaitRecord) -> Option<Track> {
        let tracks = &mut self.tracks(device, wait.stream).waits;
        if let Some((track, end)) = tracks.iter_mut().find(|(_, end)| *end < wait.during.start) {
            *end = wait.during.end;
            return Some(*track);
        }
        let track = (tracks.len() < MOST_WAIT_TRACKS)
            .then(|| self.new_track(device, wait.stream, "waits"))?;
        self.tracks(device, wait.stream).waits.push((track, wait.during.end));
        Some(track)
    }

    fn wait(&mut self, device: u64, wait: &WaitRecord) {
        let WaitRecord { stream, value, ref during, forecast, finish, .. } = *wait;
        let Some(track) = self.wait_track(device, wait) else {
            return self.add(device, &Record::Losses { time: during.end, dropped: 1, untimed: 0 });
        };
        let mut args =
            format!(r#""stream":{stream},"value":{value},"ending":"{}""#, name_of(wait.ending));
        if let Some(reason) = wait.parked_because {
            let advice = quoted(&reason.to_string());
            _ = write!(args, r#","parked_because":"{}","why":{advice}"#, reason.name());
        }
        for (key, time) in [("forecast", forecast), ("finish", finish)] {
            time.inspect(|time| _ = write!(args, r#","{key}":{}"#, at(*time)));
        }
        self.slice(track, during, format_args!(r#""cat":"wait","name":"wait","args":{{{args}}}"#));

        let ends = wait.phases.iter().skip(1).map(|(_, time)| *time).chain([during.end]);
        for (&(phase, start), end) in wait.phases.iter().zip(ends) {
            self.slice(
                track,
                &(start..end),
                format_args!(r#""cat":"phase","name":"{}""#, name_of(phase)),
            );
        }
        let marks = wait.marks.into_iter().flatten().map(|time| ("mark", time));
        // A forecast that lies past the end would seem to be the next wait's. The arguments have it.
        for (name, time) in marks.chain(forecast.map(|time| ("forecast", time))) {
            if during.contains(&time) {
                self.event(
                    track,
                    'i',
                    time,
                    format_args!(r#""s":"t","cat":"phase","name":"{name}""#),
                );
            }
        }
        self.event(
            track,
            'i',
            during.end,
            format_args!(r#""s":"t","cat":"phase","name":"resume""#),
        );

        // An arrow is tied to the slices that enclose its two ends, so it starts just within the first.
        let Tracks { work, holds, .. } = *self.tracks(device, stream);
        let work = if wait.was_held { holds } else { work };
        if let Some((work, finish)) = work.zip(finish).filter(|(_, finish)| during.contains(finish))
        {
            self.numbered += 1;
            let (id, within) =
                (self.numbered, Time::from_nanos(finish.as_nanos().saturating_sub(1)));
            let rest = format_args!(r#""cat":"wake","name":"wake","id":{id}"#);
            self.event(work, 's', within, rest);
            self.event(track, 'f', during.end, format_args!(r#""bp":"e",{rest}"#));
        }
    }
}
