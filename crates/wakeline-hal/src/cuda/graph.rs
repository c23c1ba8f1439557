//! The native form of graphs on CUDA: a kept list as executable graphs.
//!
//! Each command becomes one explicit node, which depends on the one before. Nothing is captured. A
//! submission updates the nodes whose holes have changed, which affects only later launches, and
//! then launches the graph. Records stay outside, as a write within a graph repeats its first value.
//!
//! The driver has no node for some commands. Those are queued as they are, between two graphs.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Once};

use smallvec::SmallVec;

use super::command::{MAX_PITCH, copy_3d, with_kernel_params};
use super::context::Context;
use super::kernel::CudaKernel;
use super::memory::{CudaMemory, address};
use super::sys::{self, Bound, Driver, Scope, fetch};
use crate::support::sync::Mutex;
use crate::{Argument, Command, ErrorKind, Hole, Keeper, Kept, Part, Region, Result};

/// The most commands in a kept list. The header does not say how much of a stream's queue a graph's
/// launch takes, so each node counts as a call, and this many fit above [`MOST_CALLS`].
///
/// [`MOST_CALLS`]: super::queue::MOST_CALLS
const MOST_NODES: usize = 256;

/// The runs of a list's commands, in order. A run with no chain is queued command by command.
pub(super) struct KeptGraph(pub Vec<(Range<usize>, Option<Chain>)>);

impl Kept for KeptGraph {}

/// One executable graph, with a node for each command of a run.
pub(super) struct Chain {
    /// The graph that `executable` was made from. It is kept, as an update names a node by its handle in
    /// this graph.
    source: sys::Graph,
    /// Null until the chain is complete.
    pub executable: sys::Executable,
    last: sys::Node,
    /// Keeps the modules loaded for as long as the graphs name their kernels.
    kernels: Vec<CudaKernel>,
    /// Only the thread whose turn it is to submit locks them.
    varying: Mutex<Vec<VaryingNode>>,
    warned: Once,
    context: Arc<Context>,
}

/// A node that has holes.
struct VaryingNode {
    node: sys::Node,
    /// The place of its command in the run.
    command: usize,
    holes: Vec<Part>,
    /// What the executable has in those holes. `None` after an update that failed, and so may or
    /// may not have changed them.
    contents: Option<Contents>,
}

/// All that tells one filling of a command's holes from another.
type Contents = SmallVec<[u8; 64]>;

/// Whether the driver has every call that the native form makes.
pub(super) fn is_supported(Driver { functions: has, .. }: &Driver) -> bool {
    has.graph_create.and(has.graph_destroy).is_some()
        && has.add_kernel.and(has.add_copy).and(has.add_fill).is_some()
        && has.update_kernel.and(has.update_copy).and(has.update_fill).is_some()
        && has.instantiate.and(has.graph_launch).and(has.executable_destroy).is_some()
}

impl Keeper for super::Cuda {
    fn longest(&self) -> usize {
        MOST_NODES
    }

    fn keep(&self, commands: &[Command], mut holes: &[Hole]) -> Result<Option<Box<dyn Kept>>> {
        let (driver, mut runs, mut next) = (self.0.bind()?, Vec::new(), 0);
        while next < commands.len() {
            let (start, mut chain) = (next, Chain::new(&self.0, &driver)?);
            while let Some(command) = commands.get(next) {
                let own;
                (own, holes) = holes.split_at(holes.partition_point(|hole| hole.command == next));
                if !chain.add(&driver, command, next - start, own)? {
                    break;
                }
                next += 1;
            }
            if next > start {
                // SAFETY: the graph is valid, and the call only writes the handle.
                chain.executable = fetch(|it| unsafe { driver.instantiate(it, chain.source, 0) })?;
                runs.push((start..next, Some(chain)));
            }
            if next < commands.len() {
                runs.push((next..next + 1, None));
                next += 1;
            }
        }
        let is_of_use = runs.iter().any(|(_, chain)| chain.is_some());
        Ok(is_of_use.then(|| Box::new(KeptGraph(runs)) as _))
    }
}

impl Chain {
    fn new(context: &Arc<Context>, driver: &Bound) -> Result<Self> {
        // SAFETY: the call only writes the handle.
        let source = fetch(|graph| unsafe { driver.graph_create(graph, 0) })?;
        let (executable, last, kernels, varying) = Default::default();
        let (warned, context) = (Once::new(), context.clone());
        Ok(Self { source, executable, last, kernels, varying, warned, context })
    }

    /// Adds a node for `command`, which is at `place` in the run. False if it can have none.
    fn add(
        &mut self,
        driver: &Bound,
        command: &Command,
        place: usize,
        holes: &[Hole],
    ) -> Result<bool> {
        let (graph, context) = (self.source, self.raw_context());
        let (after, count) = if place == 0 { (ptr::null(), 0) } else { (&raw const self.last, 1) };
        // SAFETY: the command is valid and its memory is alive. The driver copies the parameters.
        let added = unsafe {
            match command {
                Command::Launch(launch) => with_kernel_params(launch, |params| {
                    fetch(|node| driver.add_kernel(node, graph, after, count, params))
                }),
                Command::Fill { to, pattern } => {
                    let fill = fill(to, pattern);
                    match fetch(|node| driver.add_fill(node, graph, after, count, &fill, context)) {
                        // Early CUDA 12 drivers refuse pool memory here.
                        Err(error) if driver.is(&error, sys::INVALID_VALUE) => return Ok(false),
                        added => added,
                    }
                }
                // Only a copy of one dimension can be updated.
                Command::Copy2d { .. } if !holes.is_empty() => return Ok(false),
                _ => {
                    let Some(copy) = copy(command) else { return Ok(false) };
                    fetch(|node| driver.add_copy(node, graph, after, count, &copy, context))
                }
            }
        };
        self.last = added?;
        if let Command::Launch(launch) = command {
            self.kernels.push(launch.native::<CudaKernel>().clone());
        }
        if !holes.is_empty() {
            let holes = Vec::from_iter(holes.iter().map(|hole| hole.part));
            let (node, contents) = (self.last, Some(contents(command, &holes)));
            self.varying.lock().push(VaryingNode { node, command: place, holes, contents });
        }
        Ok(true)
    }

    fn raw_context(&self) -> sys::Context {
        let Scope::Cuda(context) = self.context.scope else { unreachable!("HIP has no keeper") };
        context
    }

    /// Gives the executable what the run's `commands` have in their holes now. False if the driver
    /// refuses, as it may for reasons that its header leaves open. The commands can still be queued.
    ///
    /// # Errors
    /// The device is lost.
    pub fn update(&self, driver: &Bound, commands: &[Command]) -> Result<bool> {
        let (executable, context) = (self.executable, self.raw_context());
        for VaryingNode { node, command, holes, contents: has } in &mut *self.varying.lock() {
            let command = &commands[*command];
            let wanted = Some(contents(command, holes));
            if *has == wanted {
                continue;
            }
            *has = None;
            // SAFETY: as in `add`. The node is of the command's kind.
            let updated = unsafe {
                match command {
                    Command::Launch(launch) => with_kernel_params(launch, |params| {
                        driver.update_kernel(executable, *node, params)
                    }),
                    Command::Fill { to, pattern } => {
                        driver.update_fill(executable, *node, &fill(to, pattern), context)
                    }
                    _ => {
                        let copy = copy(command).expect("it has a node");
                        driver.update_copy(executable, *node, &copy, context)
                    }
                }
            };
            match updated.ok() {
                Ok(()) => *has = wanted,
                Err(error) if error.kind() == ErrorKind::DeviceLost => return Err(error),
                Err(error) => {
                    self.warned.call_once(|| {
                        tracing::warn!(%error, "an update was refused, so a replay goes call by call");
                    });
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}

fn contents(command: &Command, holes: &[Part]) -> Contents {
    // A region is identified by its allocation's id and not by its address: a node may refer to the
    // allocation itself, and a later allocation may get the same address.
    let name = |region: &Region| [region.native::<CudaMemory>().id, region.offset as u64];
    let mut contents = Contents::new();
    let mut add = |bytes: &[u8]| contents.extend_from_slice(bytes);
    for hole in holes {
        match (command, hole) {
            (Command::Launch(launch), Part::Argument(index)) => match &launch.args[*index] {
                Argument::Scalar { bytes, .. } => add(bytes),
                buffer => add(bytemuck::bytes_of(&buffer.region().map(name).unwrap_or_default())),
            },
            (Command::Launch(launch), _) => {
                add(bytemuck::bytes_of(&[launch.blocks, launch.block, [launch.shared; 3]]));
            }
            (Command::Copy { from: region, .. }, Part::From)
            | (Command::Copy { to: region, .. } | Command::Fill { to: region, .. }, _) => {
                add(bytemuck::bytes_of(&name(region)));
            }
            _ => unreachable!("no other node has holes"),
        }
    }
    contents
}

fn fill(to: &Region, pattern: &[u8]) -> sys::FillParams {
    // Every platform that has CUDA is little-endian.
    let value = pattern.iter().rev().fold(0, |value, byte| value << 8 | u32::from(*byte));
    let (element, width) = (pattern.len() as u32, to.bytes / pattern.len());
    sys::FillParams { to: address(to), pitch: to.bytes, value, element, width, height: 1 }
}

/// `command` as one of the driver's copies, if it is one.
fn copy(command: &Command) -> Option<sys::Copy3d> {
    match *command {
        // One row needs no pitch, and may be longer than the largest.
        Command::Copy { ref from, ref to } => {
            Some(copy_3d((address(from), 0), (address(to), 0), to.bytes, 1))
        }
        Command::Copy2d { ref from, from_pitch, ref to, to_pitch, width, rows }
            if from_pitch.max(to_pitch) <= MAX_PITCH =>
        {
            Some(copy_3d((address(from), from_pitch), (address(to), to_pitch), width, rows))
        }
        _ => None,
    }
}

impl Drop for Chain {
    fn drop(&mut self) {
        // Unlike a free, neither call waits for the device, so they are not put off.
        // SAFETY: both are ours, and are not used again.
        unsafe {
            if self.executable != sys::Executable::default() {
                self.context.release(|driver| driver.executable_destroy(self.executable).ok());
            }
            self.context.release(|driver| driver.graph_destroy(self.source).ok());
        }
    }
}
