//! Adds up a device's records.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use wakeline_core::ParkReason;

use crate::idle::{Activity, Shares};
use crate::{Record, WaitRecord, WorkRecord};

/// The most names that get a row. Later ones share one.
pub(crate) const MOST_NAMES: usize = 4096;
pub(crate) const OTHERS: &str = "(other kernels)";
/// The most rows of kernels in the text.
const MOST_SHOWN: usize = 20;

/// Where one device's time went. It displays as the text that `wakeline trace` prints.
///
/// `Device::profile` has an example.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The device's selector and name.
    pub device: String,
    /// From the first call or wait to the last finish or resume.
    pub span: Duration,
    /// The time in which any stream was running a command.
    pub busy: Duration,
    /// The rest of the span, by its cause. `None` if no command has a time, so that nothing is known of it.
    pub idle: Option<IdleTime>,
    /// The time of each kernel, the most first. Copies and fills have names in brackets, such as `(upload)`.
    pub kernels: Vec<KernelTime>,
    /// How many waits ended.
    pub waits: u64,
    /// Those that were parked when their work finished, and so paid for a wake-up, the commonest reason first.
    pub parked: Vec<ParkedWaits>,
    /// The commands that are left out because the driver gave no usable time for them.
    pub untimed: u64,
    /// The records that are left out because they came too fast, or their work never finished.
    pub dropped: u64,
}

/// Why a device was idle. A moment with several causes goes to the first of them here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct IdleTime {
    /// A call had been made, and its work had yet to start. Fewer and larger launches help, or a graph.
    pub queueing: Duration,
    /// Work had finished, and its wait had yet to resume. See why waits [parked](Summary::parked).
    pub waking: Duration,
    /// A backlog waited for something, such as a timeline, a host call or an allocation.
    pub held: Duration,
    /// Nothing was asked of the device: the program was in its own code.
    pub user: Duration,
}

/// The runs of one kernel, or of one kind of copy. It is part of a [`Summary`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelTime {
    /// Its name.
    pub name: String,
    /// How often it ran.
    pub count: u64,
    /// The time of all those runs. Runs on several streams may overlap.
    pub total: Duration,
    /// The longest of them.
    pub longest: Duration,
}

/// The waits that parked for one reason. It is part of a [`Summary`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParkedWaits {
    /// The reason, whose text says what to change.
    pub reason: ParkReason,
    /// How many there were.
    pub waits: u64,
    /// Their time from the finish to the resume, together, as far as the finishes have times.
    pub waking: Duration,
}

/// Makes a [`Summary`] of records, in bounded memory.
#[derive(Default)]
pub struct Summarizer {
    summary: Summary,
    kernels: BTreeMap<String, KernelTime>,
    shares: Shares,
}

impl Summarizer {
    /// Adds a record, which may be older than the last.
    pub fn add(&mut self, record: &Record) {
        match *record {
            Record::Work(ref work) => self.work(work),
            Record::Wait(ref wait) => self.wait(wait),
            Record::Hold { time, ref cause, .. } => {
                self.shares.edge(Activity::Held, time, cause.is_some());
            }
            Record::Memory { .. } => {}
            Record::Losses { dropped, untimed, .. } => {
                self.summary.dropped = self.summary.dropped.saturating_add(dropped);
                self.summary.untimed = self.summary.untimed.saturating_add(untimed);
            }
        }
    }

    fn work(&mut self, WorkRecord { name, ready, ran, .. }: &WorkRecord) {
        self.shares.add(Activity::Queueing, &(*ready..ran.start));
        self.shares.add(Activity::Running, ran);
        let is_new = !self.kernels.contains_key(&**name);
        let name = if is_new && self.kernels.len() >= MOST_NAMES { OTHERS } else { name };
        if is_new {
            self.kernels.entry(name.into()).or_default();
        }
        let (row, took) = (self.kernels.get_mut(name).expect("it has a row"), ran.end - ran.start);
        (row.count, row.longest) = (row.count + 1, row.longest.max(took));
        row.total = row.total.saturating_add(took);
    }

    fn wait(&mut self, wait: &WaitRecord) {
        self.summary.waits += 1;
        let wake = wait.wake().inspect(|wake| self.shares.add(Activity::Waking, wake));
        // This only makes the span reach from its start to its end.
        self.shares.add(Activity::User, &wait.during);
        let (Some(reason), parked) = (wait.parked_because, &mut self.summary.parked) else {
            return;
        };
        let place = parked.iter().position(|row| row.reason == reason).unwrap_or_else(|| {
            parked.push(ParkedWaits { reason, waits: 0, waking: Duration::ZERO });
            parked.len() - 1
        });
        let (row, waking) =
            (&mut parked[place], wake.map_or(Duration::ZERO, |it| it.end - it.start));
        (row.waits, row.waking) = (row.waits + 1, row.waking.saturating_add(waking));
    }

    /// The summary of the device that has this name.
    pub fn finish(self, device: String) -> Summary {
        let shares @ [busy, queueing, waking, held, user] = self.shares.finish();
        let named = |(name, row)| KernelTime { name, ..row };
        let mut summary = Summary {
            device,
            span: shares.iter().sum(),
            busy,
            idle: (!self.kernels.is_empty()).then_some(IdleTime { queueing, waking, held, user }),
            kernels: self.kernels.into_iter().map(named).collect(),
            ..self.summary
        };
        summary.kernels.sort_by_key(|row| Reverse(row.total));
        summary.parked.sort_by_key(|row| Reverse(row.waits));
        summary
    }
}

/// `text` with its control characters as escapes, so that a name cannot steer a terminal.
fn shown(text: &str) -> String {
    let show = |it: char| if it.is_control() { it.escape_debug().to_string() } else { it.into() };
    text.chars().map(show).collect()
}

fn percent(part: Duration, whole: Duration) -> f64 {
    if whole.is_zero() { 0.0 } else { 100.0 * part.div_duration_f64(whole) }
}

impl Summary {
    fn show_kernels(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all =
            self.kernels.iter().map(|row| row.total).fold(Duration::ZERO, Duration::saturating_add);
        writeln!(
            f,
            "\n{:>10} {:>6} {:>8} {:>10} {:>10}  kernel",
            "total", "share", "runs", "mean", "longest"
        )?;
        for KernelTime { name, count, total, longest } in self.kernels.iter().take(MOST_SHOWN) {
            let (share, mean) = (percent(*total, all), total.div_f64((*count).max(1) as f64));
            writeln!(
                f,
                "{total:>10.1?} {share:>5.1}% {count:>8} {mean:>10.1?} {longest:>10.1?}  {}",
                shown(name)
            )?;
        }
        match self.kernels.len().saturating_sub(MOST_SHOWN) {
            0 => Ok(()),
            more => writeln!(f, "and {more} more, which took less"),
        }
    }

    fn show_idle(&self, idle: &IdleTime, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "\nThe device was idle for {:.1}% of the time:",
            percent(self.span.saturating_sub(self.busy), self.span)
        )?;
        for (time, cause) in [
            (idle.queueing, "queueing: a call had been made, and its work had yet to start"),
            (idle.waking, "waking: work had finished, and its wait had yet to resume"),
            (idle.held, "held: a backlog waited for a timeline, a host call or the like"),
            (idle.user, "your own code: nothing was asked of the device"),
        ] {
            writeln!(f, "{time:>10.1?} {:>5.1}%  {cause}", percent(time, self.span))?;
        }
        Ok(())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}, over {:.1?}", shown(&self.device), self.span)?;
        if let Some(idle) = &self.idle {
            self.show_kernels(f)?;
            self.show_idle(idle, f)?;
        }
        let parked: u64 = self.parked.iter().map(|row| row.waits).sum();
        writeln!(f, "\nOf {} waits, {parked} were parked when their work finished.", self.waits)?;
        for ParkedWaits { reason, waits, waking } in &self.parked {
            write!(f, "{waits:>10} {}", reason.name())?;
            if self.idle.is_some() {
                write!(f, ", which took {waking:.1?} in all to wake")?;
            }
            writeln!(f, ": {reason}")?;
        }
        if self.untimed > 0 {
            writeln!(
                f,
                "\nThe driver gave no usable timestamps for {} commands, which are left out.",
                self.untimed
            )?;
        }
        if self.dropped > 0 {
            writeln!(
                f,
                "\n{} records were dropped, so these figures are incomplete.",
                self.dropped
            )?;
        }
        Ok(())
    }
}
