//! Says where a process that has hung is stuck.

use std::fs::{self, DirEntry};

/// A line for each thread of a process, with its name, its state and where in the kernel it sleeps.
pub fn threads_of(process: u32) -> Vec<String> {
    let describe = |task: DirEntry| {
        let read = |file| fs::read_to_string(task.path().join(file)).ok();
        let (name, status) = (read("comm")?, read("status")?);
        let state = status.lines().find_map(|line| line.strip_prefix("State:"))?;
        // It is "0" for a thread that runs, and where the kernel does not tell.
        let place = read("wchan").filter(|place| place.len() > 1).map(|it| format!(" in {it}"));
        Some(format!("{}: {}{}", name.trim(), state.trim(), place.unwrap_or_default()))
    };
    let tasks = fs::read_dir(format!("/proc/{process}/task"));
    tasks.into_iter().flatten().flatten().filter_map(describe).collect()
}
