//! Runs parts in child processes under their time limits, and keeps the report's files up to date.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use super::group::Group;
use super::record::{Entry, Kind, Part, Report, State, name};
use super::{Options, machine, markdown, page};
use crate::check::Ending;

pub const NO_TIME: &str = "the time ran out";
const POLL: Duration = Duration::from_millis(20);
/// Results are saved as they come, but a mere change of step only this often, to spare the benchmark.
const SAVE_STEPS: Duration = Duration::from_secs(1);
/// Kept back for ending the last part and saving.
const RESERVE: Duration = Duration::from_millis(500);
const OUTPUT_BYTES: u64 = 4_000;

pub struct Runner<'a> {
    pub report: Report,
    folder: PathBuf,
    start: Instant,
    end: Instant,
    patience: Duration,
    jobs: usize,
    out: &'a mut dyn Write,
}

/// Writes a file so that it is whole at every moment, whenever this process is killed.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_added_extension("tmp");
    fs::write(&draft, bytes).and_then(|()| fs::rename(&draft, path)).map_err(cannot_write(path))
}

fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot write {path:?}: {error}"))
}

impl<'a> Runner<'a> {
    pub fn new(options: &Options, out: &'a mut dyn Write) -> io::Result<Self> {
        let (start, seconds) = (Instant::now(), options.minutes * 60.0);
        let logs = options.out.join("logs");
        fs::create_dir_all(&logs).map_err(cannot_write(&options.out))?;
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (minutes, machine) = (options.minutes, machine::describe(cores));
        let patience = options.patience.unwrap_or((seconds / 6.0).clamp(5.0, 30.0));
        Ok(Self {
            report: Report { finished: false, minutes, seconds: 0.0, machine, parts: Vec::new() },
            folder: options.out.clone(),
            start,
            end: start + Duration::from_secs_f64(seconds).saturating_sub(RESERVE),
            patience: Duration::from_secs_f64(patience),
            jobs: options.jobs.map_or((cores / 2).clamp(2, 8), usize::from),
            out,
        })
    }

    pub fn time_left(&self) -> Duration {
        self.end.saturating_duration_since(Instant::now())
    }

    /// Adds parts that are yet to run, and gives their places.
    pub fn plan(&mut self, parts: impl IntoIterator<Item = Part>) -> Range<usize> {
        let first = self.report.parts.len();
        self.report.parts.extend(parts);
        first..self.report.parts.len()
    }

    /// Runs a part, which should fit `share` of time. Only the end of the whole report's time stops
    /// it at once: until then it may finish its step, which is how a hang is told from slowness.
    pub fn run(&mut self, index: usize, share: Duration) -> io::Result<()> {
        let share = share.min(self.time_left());
        if share.is_zero() {
            self.report.parts[index].end(State::LeftOut, NO_TIME);
            return Ok(());
        }
        let (start, part) = (Instant::now(), &mut self.report.parts[index]);
        part.state = State::Running;
        let subject = part.subject.chars().filter(char::is_ascii_alphanumeric).take(20);
        let stem = format!("{}-{}", name(part.part), String::from_iter(subject));
        let stem = stem.trim_end_matches('-');
        let log = self.folder.join("logs").join(stem).with_extension("txt");
        self.save()?;
        let watched = self.watch(index, share, &log, self.folder.join(stem).with_extension("svg"));

        let part = &mut self.report.parts[index];
        if let Err(error) = watched {
            part.end(State::Failed, format!("cannot run the part: {error}"));
        }
        let failed = part.cases_that(Ending::Failed).count();
        if failed > 0 && !part.state.is_failure() {
            let also: String = part.reason.iter().map(|why| format!(", and {why}")).collect();
            part.end(State::Failed, format!("{failed} of {} cases failed{also}", part.cases.len()));
        }
        (part.seconds, part.output) =
            (start.elapsed().as_secs_f64(), tail(&log).unwrap_or_default());
        let (state, subject) = (name(part.state), markdown::printable(&part.subject));
        let reason = part.reason.iter().flat_map(|it| it.lines().next()).map(markdown::printable);
        let reason: String = reason.map(|reason| format!(": {reason}")).collect();
        let line = format!("{state:<9} {subject:<9} {} ({:.1} s)", name(part.part), part.seconds);
        // The files are the report, so it goes on if nobody reads this.
        _ = writeln!(self.out, "{line}{reason}");
        self.save()
    }

    fn watch(
        &mut self,
        index: usize,
        share: Duration,
        log: &Path,
        plot: PathBuf,
    ) -> io::Result<()> {
        let (part, journal) = (&self.report.parts[index], log.with_extension("jsonl"));
        // The suite ends each case that hangs, and says nothing while a long one runs.
        let (patience, case_limit) = (self.patience, self.patience * 2);
        let is_suite = part.part == Kind::Suite;
        let overrun = if is_suite { case_limit + Duration::from_secs(1) } else { patience * 2 };
        let (output, _) = (File::create(log)?, File::create(&journal)?);
        let mut command = Command::new(std::env::current_exe()?);
        command
            .args(["report-part", "--", &name(part.part), &part.subject])
            .args([&journal, &plot]);
        command.args([share, case_limit].map(|time| time.as_millis().to_string()));
        command.arg(self.jobs.to_string()).stdout(output.try_clone()?).stderr(output);

        let mut journal = Journal { file: BufReader::new(File::open(journal)?), line: Vec::new() };
        let (mut group, start) = (Group::spawn(&mut command)?, Instant::now());
        let (mut moved, mut saved, mut returned) = (start, start, false);
        loop {
            // Read first, so that the journal of a process that has ended is read to its end.
            let (status, mut has_results) = (group.status()?, false);
            let part = &mut self.report.parts[index];
            while let Some(entry) = journal.next()? {
                // A loop that only logs has still hung.
                if !matches!(entry, Entry::Logged(_)) {
                    moved = Instant::now();
                    has_results |= !matches!(entry, Entry::Doing(_));
                }
                returned |= matches!(entry, Entry::Returned);
                part.note(entry);
            }
            let (now, still) = (Instant::now(), moved.elapsed());
            let (state, reason) = match status {
                Some(status) if status.success() && returned => break,
                Some(status) => (State::Crashed, format!("its process ended with {status}")),
                None if still > patience && !is_suite => {
                    part.threads = wakeline_meter::threads_of(group.id());
                    (State::Hung, format!("it did not move on for {patience:.0?}"))
                }
                None if now > self.end || now > start + share + overrun => {
                    (State::CutShort, format!("{NO_TIME}, {still:.1?} into a step"))
                }
                None => {
                    if has_results || moved > saved && now > saved + SAVE_STEPS {
                        self.save()?;
                        saved = now;
                    }
                    std::thread::sleep(POLL);
                    continue;
                }
            };
            // An error that came first is the cause.
            if part.state != State::Failed {
                part.end(state, reason);
            }
            return Ok(());
        }
        let part = &mut self.report.parts[index];
        match part.state {
            State::Failed => return Ok(()),
            State::Running if part.left_out.is_empty() => part.state = State::Done,
            State::Running => part.end(State::CutShort, NO_TIME),
            _ => {}
        }
        part.doing = None;
        Ok(())
    }

    fn save(&mut self) -> io::Result<()> {
        self.report.seconds = self.start.elapsed().as_secs_f64();
        replace(&self.folder.join("report.json"), &serde_json::to_vec_pretty(&self.report)?)?;
        replace(&self.folder.join("report.md"), page::Page(&self.report).to_string().as_bytes())
    }

    pub fn finish(mut self) -> crate::Result<ExitCode> {
        self.report.finished = true;
        self.save()?;
        let page = self.folder.join("report.md");
        _ = writeln!(
            self.out,
            "\n{} The report is {}",
            page::verdict(&self.report),
            page.display()
        );
        let mut failures = self.report.parts.iter().filter(|part| part.state.is_failure());
        let Some(first) = failures.next() else { return Ok(ExitCode::SUCCESS) };
        let reason = first.reason.iter().flat_map(|reason| reason.lines().next());
        let what = format!("{} {}: {}", first.subject, name(first.part), String::from_iter(reason));
        Err(markdown::printable(what.trim()).into())
    }
}

/// Reads a journal while it is written.
struct Journal {
    file: BufReader<File>,
    /// The start of a line whose end has not come yet.
    line: Vec<u8>,
}

impl Journal {
    fn next(&mut self) -> io::Result<Option<Entry>> {
        self.file.read_until(b'\n', &mut self.line)?;
        if !self.line.ends_with(b"\n") {
            return Ok(None);
        }
        Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line))?))
    }
}

fn tail(path: &Path) -> io::Result<String> {
    let (mut file, mut bytes) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(OUTPUT_BYTES)))?;
    file.take(OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim().into())
}
