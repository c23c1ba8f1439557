//! Measures this process, through Linux's `/proc`.

use std::fs;

use crate::context::{Outcome, skip};

pub struct Probe(());

fn field(status: &str, name: &str) -> Option<usize> {
    let line = status.lines().find_map(|line| line.strip_prefix(name))?;
    line.split_whitespace().next()?.parse().ok()
}

impl Probe {
    pub fn new() -> Outcome<Self> {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        if !cfg!(target_os = "linux") || field(&status, "VmRSS:").is_none() {
            return skip("this case measures the process through Linux's /proc");
        }
        Ok(Self(()))
    }

    /// The status of each thread that the runtime started.
    pub fn threads(&self) -> Vec<String> {
        let tasks = fs::read_dir("/proc/self/task").expect("a list of threads").flatten();
        let others = tasks.filter(|task| task.file_name() != *std::process::id().to_string());
        others
            .filter_map(|task| fs::read_to_string(task.path().join("status")).ok())
            .filter(|status| status.starts_with("Name:\twakeline-"))
            // Ours of this name has been joined, so these are a driver's that inherited it.
            .filter(|status| !status.starts_with("Name:\twakeline-open"))
            .collect()
    }

    /// How often the runtime's threads have left a core, or `None` while one of them can run.
    pub fn switches_at_rest(&self) -> Option<usize> {
        let switches = |status: &String| {
            let count = |name| field(status, name).unwrap_or(0);
            let both = count("voluntary_ctxt_switches:") + count("nonvoluntary_ctxt_switches:");
            status.contains("State:\tS").then_some(both)
        };
        self.threads().iter().map(switches).sum()
    }

    /// The resident size, without the pages of files, which come and go.
    pub fn own_bytes(&self) -> usize {
        let status = fs::read_to_string("/proc/self/status").expect("the process's status");
        let resident = field(&status, "VmRSS:").expect("a resident size");
        resident.saturating_sub(field(&status, "RssFile:").unwrap_or(0)) << 10
    }

    /// Runs `part`, which does `jobs` jobs, at least this many `times`, and asserts that the jobs do not
    /// keep even the smallest allocation. A queue that gets deeper than before grows the process too,
    /// but ever more seldom, so this goes on until five parts in a row have grown it by next to nothing.
    /// Gives how many it ran.
    pub fn assert_level(
        &self,
        times: usize,
        jobs: usize,
        mut part: impl FnMut() -> Outcome,
    ) -> Outcome<usize> {
        // The resident size alone would miss a leak into what a compiler has freed.
        let size = || [self.own_bytes(), crate::heap::allocated().unwrap_or(0)];
        let mut sizes = vec![size()];
        let is_level =
            |five: &[[usize; 2]]| (0..2).all(|n| five[5][n] < five[0][n] + (16 << 10) + 16 * jobs);
        while sizes.len() <= times || !sizes.last_chunk::<6>().is_some_and(|last| is_level(last)) {
            assert!(sizes.len() <= 40, "each {jobs} jobs left [resident, heap] bytes at {sizes:?}");
            part()?;
            sizes.push(size());
        }
        Ok(sizes.len() - 1)
    }

    /// The size of the address space that is mapped.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    pub fn mapped_bytes(&self) -> usize {
        let status = fs::read_to_string("/proc/self/status").expect("the process's status");
        field(&status, "VmSize:").expect("a mapped size") << 10
    }

    /// The time that the process has spent on a core, in hundredths of a second.
    pub fn cpu_ticks(&self) -> usize {
        let stat = fs::read_to_string("/proc/self/stat").expect("the process's figures");
        let fields = stat.rsplit_once(") ").expect("a name").1.split(' ');
        fields.skip(11).take(2).map(|ticks| ticks.parse::<usize>().expect("a time")).sum()
    }

    /// How many threads the process has, the driver's among them.
    pub fn all_threads(&self) -> usize {
        fs::read_dir("/proc/self/task").expect("a list of threads").count()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir("/proc/self/fd").expect("a list of descriptors").count()
    }

    /// The path of a loaded library whose path holds `name`.
    pub fn library(&self, name: &str) -> Option<String> {
        let maps = fs::read_to_string("/proc/self/maps").expect("the process's mappings");
        let mut paths = maps.lines().filter_map(|line| line.find('/').map(|at| &line[at..]));
        paths.find(|path| path.contains(name)).map(Into::into)
    }
}
