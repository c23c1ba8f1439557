//! Commands as a stream's thread runs them, alone and in kept lists.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use wakeline_core::Time;

use super::Cores;
use super::launch::{CpuLaunch, first_block};
use super::memory::{copy, export, fill};
use crate::contract::{Bytes, CpuArg};
use crate::support::now;
use crate::support::sync::Mutex;
use crate::{
    Argument, Command, CpuBlock, Foreign, Hole, Kept, Part, Raw, RawStream, Result, Stamp,
};

/// One command. It has only the addresses of its memory, which the runtime keeps alive.
pub(super) enum CpuTask {
    Nothing,
    Copy {
        from: (Bytes, usize),
        to: (Bytes, usize),
        width: usize,
        rows: usize,
    },
    Fill(Bytes, Arc<[u8]>),
    Launch(Box<CpuLaunch>),
    Stamp(Stamp),
    /// A task, with the stamps of its start and its end.
    Timed(Box<(CpuTask, [Stamp; 2])>),
    Foreign(Box<Raw>, Foreign),
}

impl CpuTask {
    /// The task for `command`. Foreign work gives `Nothing`: only [`taking`](Self::taking) can take its
    /// closure.
    fn new(command: &Command) -> Self {
        match *command {
            Command::Write { ref from, ref to }
            | Command::Read { ref from, ref to }
            | Command::Copy { ref from, ref to } => {
                Self::Copy { from: (from.into(), 0), to: (to.into(), 0), width: to.bytes, rows: 1 }
            }
            Command::Copy2d { ref from, from_pitch, ref to, to_pitch, width, rows } => Self::Copy {
                from: (from.into(), from_pitch),
                to: (to.into(), to_pitch),
                width,
                rows,
            },
            Command::Fill { ref to, ref pattern } => Self::Fill(to.into(), pattern.clone()),
            Command::Repeat { .. } => unreachable!("this back end takes every fill"),
            Command::Launch(ref launch) => Self::Launch(Box::new(CpuLaunch::new(launch))),
            Command::Stamp(ref stamp) => Self::Stamp(stamp.clone()),
            Command::Foreign { .. } | Command::Record => Self::Nothing,
        }
    }

    pub fn taking(command: &mut Command) -> Self {
        let Command::Foreign { args, closure, .. } = command else { return Self::new(command) };
        let raw = Raw::new(RawStream::Cpu, args, export);
        closure.take().map_or(Self::Nothing, |closure| Self::Foreign(Box::new(raw), closure))
    }

    /// # Safety
    /// The terms of [`Queue::submit`](crate::Queue::submit) hold for its command.
    pub unsafe fn run(&self, cores: &Arc<Cores>) -> Result<()> {
        match self {
            Self::Nothing => {}
            // SAFETY: by this function's terms.
            Self::Copy { from, to, width, rows } => unsafe { copy(*from, *to, *width, *rows) },
            // SAFETY: as above.
            Self::Fill(to, pattern) => unsafe { fill(*to, pattern) },
            Self::Launch(launch) => return launch.run(cores),
            Self::Stamp(stamp) => note_time(stamp),
            Self::Timed(timed) => {
                let (task, [start, end]) = &**timed;
                note_time(start);
                // SAFETY: by this function's terms.
                let result = unsafe { task.run(cores) };
                note_time(end);
                return result;
            }
            Self::Foreign(raw, closure) => return closure(raw),
        }
        Ok(())
    }
}

fn note_time(stamp: &Stamp) {
    stamp.set(now() - Time::ZERO);
    stamp.relate(Time::ZERO, Duration::ZERO);
}

/// A list whose tasks were made once. A submission copies only what is in its holes, and that only once
/// for all the holes that have the same.
pub(super) struct KeptTasks(Arc<Reused>);

impl Kept for KeptTasks {}

struct Reused {
    /// Only the stream's thread uses them.
    tasks: Mutex<Vec<CpuTask>>,
    /// The holes, grouped so that all in one group always get the same value.
    groups: Vec<Vec<Hole>>,
}

/// One submission of a kept list.
pub(super) struct Rerun {
    list: Arc<Reused>,
    /// One for each group of holes.
    changes: Vec<Change>,
}

enum Change {
    Argument(CpuArg),
    Grid(CpuBlock),
    Task(CpuTask),
}

impl KeptTasks {
    pub fn new(commands: &[Command], holes: &[Hole]) -> Self {
        let (mut arguments, mut groups) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for hole in holes {
            let (Command::Launch(launch), Part::Argument(index)) =
                (&commands[hole.command], hole.part)
            else {
                groups.push(vec![*hole]);
                continue;
            };
            let view = match &launch.args[index] {
                Argument::Buffer { region: Some(region), written, element } => {
                    (region.offset, region.bytes, *written, element.name())
                }
                _ => Default::default(),
            };
            arguments.entry((hole.input, view)).or_default().push(*hole);
        }
        groups.extend(arguments.into_values());
        let tasks = Mutex::new(commands.iter().map(CpuTask::new).collect());
        Self(Arc::new(Reused { tasks, groups }))
    }

    pub fn rerun(&self, commands: &[Command]) -> Rerun {
        let change = |hole: Hole| match (&commands[hole.command], hole.part) {
            (Command::Launch(launch), Part::Argument(index)) => {
                Change::Argument((&launch.args[index]).into())
            }
            (Command::Launch(launch), _) => Change::Grid(first_block(launch)),
            (command, _) => Change::Task(CpuTask::new(command)),
        };
        let changes = self.0.groups.iter().map(|group| change(group[0])).collect();
        Rerun { list: self.0.clone(), changes }
    }
}

impl Rerun {
    /// Puts this submission's values into the tasks, and lends those to `run`.
    pub fn with_tasks(&mut self, run: impl FnOnce(&[CpuTask])) {
        // Taken out, so that no lock is held while kernels and wakers run.
        let mut tasks = std::mem::take(&mut *self.list.tasks.lock());
        for (group, change) in self.list.groups.iter().zip(self.changes.drain(..)) {
            if let Change::Task(task) = change {
                tasks[group[0].command] = task;
                continue;
            }
            for hole in group {
                match (&mut tasks[hole.command], hole.part, &change) {
                    (CpuTask::Launch(launch), Part::Argument(index), Change::Argument(arg)) => {
                        launch.args.replace(index, arg.clone());
                    }
                    (CpuTask::Launch(launch), _, Change::Grid(first)) => launch.first = *first,
                    _ => unreachable!("only a launch has arguments and a grid"),
                }
            }
        }
        run(&tasks);
        *self.list.tasks.lock() = tasks;
    }
}
