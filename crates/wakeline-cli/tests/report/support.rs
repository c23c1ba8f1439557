//! Starts the command, and reads the report while it is written.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    command.args(args);
    command
}

/// Null if the report has no such part yet.
pub fn part<'a>(report: &'a Value, subject: &str, name: &str) -> &'a Value {
    let mut parts = report["parts"].as_array().into_iter().flatten();
    parts.find(|part| part["subject"] == subject && part["part"] == name).unwrap_or(&Value::Null)
}

#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < Duration::from_secs(90), "it never happened that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A report under way. What the command prints goes to the file `printed`.
pub struct Run {
    pub child: Child,
    folder: TempDir,
}

impl Run {
    pub fn start(mut command: Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let printed = File::create(folder.path().join("printed")).unwrap();
        command
            .arg("--out")
            .arg(folder.path())
            .stdout(printed.try_clone().unwrap())
            .stderr(printed);
        Self { child: command.spawn().unwrap(), folder }
    }

    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap()
    }

    pub fn page(&self) -> String {
        self.file("report.md")
    }

    /// Null before it is first written, and whole at any moment after that.
    pub fn report(&self) -> Value {
        let bytes = fs::read(self.folder.path().join("report.json"));
        bytes.map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap())
    }

    #[track_caller]
    pub fn until(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let report = eventually("the report had that", || {
            Some(self.report()).filter(|report| holds(report) || report["finished"] == true)
        });
        assert!(holds(&report), "{}", self.page());
        report
    }

    /// The exit code and the report.
    pub fn end(&mut self) -> (Option<i32>, Value) {
        (eventually("the command ended", || self.child.try_wait().unwrap()).code(), self.report())
    }

    pub fn kill(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.kill();
    }
}
