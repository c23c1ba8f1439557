//! What the report holds, which is its JSON, and the journal's entries from which a part fills it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::check::{Ending, Outcome};

/// The most lines that are kept of what the runtime logs in one part.
const MOST_LOGGED: usize = 20;

#[derive(Serialize)]
pub struct Report {
    /// False while the command runs, and so for good if it was killed.
    pub finished: bool,
    pub minutes: f64,
    pub seconds: f64,
    pub machine: Map<String, Value>,
    pub parts: Vec<Part>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Kind {
    List,
    Machine,
    Open,
    Bench,
    QueueDepth,
    BlockingCalls,
    Waits,
    Suite,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Pending,
    Running,
    Done,
    /// It does not apply to the device.
    Skipped,
    /// It began, but its time ran out.
    CutShort,
    LeftOut,
    Failed,
    Hung,
    Crashed,
}

impl State {
    pub fn is_failure(self) -> bool {
        matches!(self, Self::Failed | Self::Hung | Self::Crashed)
    }
}

/// The name of a [`Kind`] or a [`State`] in the JSON.
pub fn name(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}

#[derive(Serialize)]
pub struct Part {
    pub part: Kind,
    /// A back end for [`Kind::List`], nothing for [`Kind::Machine`], and otherwise a device.
    pub subject: String,
    pub state: State,
    pub reason: Option<String>,
    pub seconds: f64,
    /// The last step that it began, unless it ran to its end.
    pub doing: Option<String>,
    pub found: Map<String, Value>,
    pub cases: Vec<Outcome>,
    /// The sections or cases that have no result.
    pub left_out: Vec<String>,
    /// The runtime's warnings, which say what it fell back on, and its notes.
    pub logged: Vec<String>,
    /// The end of what it printed.
    pub output: String,
    /// What each thread was doing when it was found hung.
    pub threads: Vec<String>,
    pub plot: Option<String>,
}

/// One line of a part's journal.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Entry {
    Doing(String),
    /// The device's whole selector.
    Opened(String),
    Found(Map<String, Value>),
    Case(Outcome),
    ToDo(Vec<String>),
    Logged(String),
    /// The name of the plot's file.
    Plot(String),
    Skipped(String),
    Failed(String),
    /// The part has returned, so that a driver which calls `exit` is not taken for a success.
    Returned,
}

impl Part {
    pub fn new(part: Kind, subject: &str) -> Self {
        Self {
            part,
            subject: subject.into(),
            state: State::Pending,
            reason: None,
            seconds: 0.0,
            doing: None,
            found: Map::new(),
            cases: Vec::new(),
            left_out: Vec::new(),
            logged: Vec::new(),
            output: String::new(),
            threads: Vec::new(),
            plot: None,
        }
    }

    pub fn end(&mut self, state: State, reason: impl Into<String>) {
        (self.state, self.reason) = (state, Some(reason.into()));
    }

    pub fn cases_that(&self, ending: Ending) -> impl Iterator<Item = &Outcome> {
        self.cases.iter().filter(move |case| case.result == ending)
    }

    pub fn note(&mut self, entry: Entry) {
        match entry {
            Entry::Doing(step) => self.doing = Some(step),
            Entry::Opened(device) => self.subject = device,
            Entry::Found(more) => self.found.extend(more),
            Entry::Case(outcome) => {
                self.left_out.retain(|case| *case != outcome.case);
                self.cases.push(outcome);
            }
            Entry::ToDo(steps) => self.left_out = steps,
            Entry::Logged(line) => {
                if self.logged.len() < MOST_LOGGED && !self.logged.contains(&line) {
                    self.logged.push(line);
                }
            }
            Entry::Plot(file) => self.plot = Some(file),
            Entry::Skipped(why) => self.end(State::Skipped, why),
            Entry::Failed(why) => self.end(State::Failed, why),
            Entry::Returned if self.state == State::Failed => {}
            Entry::Returned => self.doing = Some("exiting".into()),
        }
    }
}
