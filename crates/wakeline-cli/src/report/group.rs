//! A child process together with all that it starts.

use std::io;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// Dropping it kills them all.
pub struct Group(Child);

impl Group {
    /// The child must call [`die_with_parent`].
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(command, 0);
        command.stdin(Stdio::piped()).spawn().map(Self)
    }

    pub fn status(&mut self) -> io::Result<Option<ExitStatus>> {
        self.0.try_wait()
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        // Windows finds a tree only by its living root, and soon gives the number to another.
        if cfg!(unix) || matches!(self.status(), Ok(None)) {
            kill_all(self.0.id());
            _ = self.0.kill();
        }
        // Not for ever: a process that is stuck in a kernel's driver cannot be killed.
        let start = Instant::now();
        while matches!(self.status(), Ok(None)) && start.elapsed() < Duration::from_millis(300) {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// Kills this process's group once the parent's end of its input closes. Ctrl-C reaches only the
/// parent's group, and a parent that is killed outright can tell nobody.
pub fn die_with_parent() -> io::Result<()> {
    let watch = || {
        _ = io::copy(&mut io::stdin(), &mut io::sink());
        kill_all(std::process::id());
        std::process::exit(1)
    };
    std::thread::Builder::new().name("report-watch".into()).spawn(watch).map(drop)
}

#[cfg(unix)]
fn kill_all(leader: u32) {
    use rustix::process::{Pid, Signal, kill_process_group};
    if let Some(group) = Pid::from_raw(leader.cast_signed()) {
        _ = kill_process_group(group, Signal::KILL);
    }
}

#[cfg(not(unix))]
fn kill_all(root: u32) {
    _ = Command::new("taskkill").args(["/F", "/T", "/PID", &root.to_string()]).output();
}
