//! Where a device's records go: into a file, into a summary, or both.

use std::fs::{File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use wakeline_core::Time;
use wakeline_hal::support::fork::Local;
use wakeline_hal::support::{now, unique_id};
use wakeline_hal::{Error, Result};
use wakeline_trace::{Record, Summarizer, Summary, TraceFile};

use super::lock;

const VARIABLE: &str = "WAKELINE_TRACE";

/// A trace's file, which several devices may share.
pub(crate) struct Output {
    path: PathBuf,
    /// `None` once a write has failed.
    file: Mutex<Option<TraceFile>>,
}

/// Empties or makes the file at `path`, and keeps other traces out of it. `None` if one is in it.
fn claim(path: &Path) -> io::Result<Option<File>> {
    let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
    if !file.metadata()?.is_file() {
        return Ok(Some(file));
    }
    // Some file systems have no locks, and the trace is written all the same.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Ok(None);
    }
    file.set_len(0).map(|()| Some(file))
}

impl Output {
    /// Begins a trace at `path`. `None` if another trace is being written there.
    fn try_create(path: &Path) -> Result<Option<Arc<Self>>> {
        let file = claim(path).and_then(|file| file.map(TraceFile::new).transpose());
        let file = file.map_err(|why| {
            Error::invalid(format_args!("cannot write a trace to {path:?}: {why}"))
        })?;
        Ok(file.map(|file| Arc::new(Self { path: path.into(), file: Mutex::new(Some(file)) })))
    }

    pub fn create(path: &Path) -> Result<Arc<Self>> {
        Self::try_create(path)?.ok_or_else(|| {
            Error::invalid(format_args!(
                "cannot write a trace to {path:?}: another is being written there"
            ))
        })
    }

    /// The process's file, if the variable names one.
    pub fn of_variable() -> Result<Option<Arc<Self>>> {
        static SHARED: Mutex<Option<Local<Arc<Output>>>> = Mutex::new(None);
        let Some(text) = std::env::var_os(VARIABLE) else { return Ok(None) };
        let path = text.to_str().map_or(Path::new(&text), |text| Path::new(text.trim()));
        if path.as_os_str().is_empty() {
            return Ok(None);
        }
        let mut shared = lock(&SHARED);
        if let Some(Ok(output)) = shared.as_ref().map(Local::get) {
            return Ok(Some(output.clone()));
        }
        // A program's children inherit the variable, and each gets a file of its own.
        let own = || {
            let mut extension = std::ffi::OsString::from(std::process::id().to_string());
            path.extension().inspect(|old| extension.extend([".".as_ref(), *old]));
            Self::create(&path.with_extension(extension))
        };
        let output = Self::try_create(path).and_then(|output| output.map_or_else(own, Ok));
        let output = output.map_err(|why| why.then(format_args!("{VARIABLE} is wrong")))?;
        Ok(Some(Arc::clone(shared.insert(Local::new(output)))))
    }

    fn write(&self, add: impl FnOnce(&mut TraceFile)) {
        let mut file = lock(&self.file);
        let written = file.as_mut().map_or(Ok(()), |file| {
            add(file);
            file.flush()
        });
        if let Err(why) = written {
            *file = None;
            // Not a `tracing` event: the user asked for this file, and the program may have no subscriber.
            let path = &self.path;
            _ = writeln!(
                io::stderr(),
                "warning: the trace in {path:?} ends here, and the work goes on: {why}"
            );
        }
    }
}

pub(crate) struct Listener {
    pub id: u64,
    /// The device's number in a file, and its name.
    device: (u64, String),
    /// What began before this is another listener's.
    since: Time,
    output: Option<Arc<Output>>,
    summarizer: Option<Summarizer>,
    /// The streams that it has been told are held. It is not told the end of a hold that began before it.
    held: std::collections::BTreeSet<u64>,
}

impl Listener {
    pub fn new(device: u64, name: String, summarizes: bool) -> Self {
        Self {
            id: unique_id(),
            device: (device, name),
            since: now(),
            output: None,
            summarizer: summarizes.then(Summarizer::default),
            held: Default::default(),
        }
    }

    pub fn write_to(&mut self, output: Arc<Output>) {
        output.write(|file| file.add_device(self.device.0, &self.device.1));
        self.output = Some(output);
    }

    pub(super) fn take(&mut self, records: &[Record]) {
        let is_ours = |record: &&Record| match record {
            Record::Work(work) => work.ready >= self.since,
            Record::Wait(wait) => wait.during.start >= self.since,
            Record::Hold { stream, time, cause: Some(_) } => {
                *time >= self.since && self.held.insert(*stream)
            }
            Record::Hold { stream, cause: None, .. } => self.held.remove(stream),
            Record::Memory { time, .. } | Record::Losses { time, .. } => *time >= self.since,
        };
        let records = Vec::from_iter(records.iter().filter(is_ours));
        if let Some(summarizer) = &mut self.summarizer {
            records.iter().for_each(|record| summarizer.add(record));
        }
        if let Some(output) = self.output.as_ref().filter(|_| !records.is_empty()) {
            output.write(|file| records.iter().for_each(|record| file.add(self.device.0, record)));
        }
    }

    pub fn into_summary(self) -> Summary {
        self.summarizer.unwrap_or_default().finish(self.device.1)
    }
}
