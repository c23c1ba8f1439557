//! What a trace is made of. All times are on the host's clock.

use std::borrow::Cow;
use std::ops::Range;

use wakeline_core::{Ending, ParkReason, Time};

/// One thing that happened on a device.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    /// A command ran.
    Work(WorkRecord),
    /// A stream's backlog began to wait for something, or with no `cause` stopped.
    Hold {
        /// The stream's id.
        stream: u64,
        /// When.
        time: Time,
        /// What it waits for.
        cause: Option<String>,
    },
    /// A wait ended.
    Wait(WaitRecord),
    /// The bytes in use changed.
    Memory {
        /// When.
        time: Time,
        /// Whether it is the host's memory for copies, and not the device's.
        is_staging: bool,
        /// How many there are now.
        bytes: usize,
    },
    /// Some more records are missing.
    Losses {
        /// When that was noted.
        time: Time,
        /// Those that came faster than they could be written, or whose work never finished.
        dropped: u64,
        /// The commands for which the driver gave no usable time.
        untimed: u64,
    },
}

/// A kernel, a copy or a fill.
#[derive(Clone, Debug, PartialEq)]
pub struct WorkRecord {
    /// The stream's id.
    pub stream: u64,
    /// Its value on the stream's counter.
    pub value: u64,
    /// The kernel's name, or the kind of command in brackets, which no kernel's name can be mistaken for.
    pub name: Cow<'static, str>,
    /// How much it does, and the unit of that.
    pub size: Option<(&'static str, u64)>,
    /// Whether it is one of a graph's commands.
    pub in_replay: bool,
    /// When it had been called for, and the backlog held it no longer.
    pub ready: Time,
    /// When the device ran it.
    pub ran: Range<Time>,
}

/// One await, or one blocking wait.
#[derive(Clone, Debug, PartialEq)]
pub struct WaitRecord {
    /// The stream's id, or 0 for an event of no stream.
    pub stream: u64,
    /// The value that it waited for.
    pub value: u64,
    /// From the first poll to the one that found the work finished.
    pub during: Range<Time>,
    /// What it did, and from when. Each phase lasts until the next.
    pub phases: Vec<(Ending, Time)>,
    /// What it was doing at the finish.
    pub ending: Ending,
    /// Why, if that was parking.
    pub parked_because: Option<ParkReason>,
    /// When the work was expected to finish, as of the start of the wait.
    pub forecast: Option<Time>,
    /// When the work passed the wait's marks.
    pub marks: [Option<Time>; 2],
    /// When the work finished by the device's timestamps, if that is known.
    pub finish: Option<Time>,
    /// Whether that finish is the end of a hold, and not of a command.
    pub was_held: bool,
}

impl WaitRecord {
    /// From the finish until the wait resumed. Time before the wait began does not count.
    pub(crate) fn wake(&self) -> Option<Range<Time>> {
        Some(self.finish?.clamp(self.during.start, self.during.end)..self.during.end)
    }
}

/// The names of the endings in a file.
pub const ENDINGS: [(Ending, &str); 4] = [
    (Ending::Immediate, "immediate"),
    (Ending::Sleep, "sleep"),
    (Ending::Spin, "spin"),
    (Ending::Park, "park"),
];

/// The version of the format, which a file's first event states.
pub const VERSION: u64 = 1;
