//! A graph's commands on their way to one stream's queue.
//!
//! Each stream that replays a graph has a *copy* of its commands, with scratch of its own: a stream
//! runs in order, so its replays never overlap. A replay puts its values into the copy's holes, lends
//! the commands to the queue as a list, and takes its buffers out again.
//!
//! A replay is cut into *pieces* at each closure, at its mark, and to the longest list that the back end
//! keeps. Where the back end has a native form, each piece gets one, made on a worker when it is first
//! needed.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;
use wakeline_core::Load;
use wakeline_hal::support::Deferred;
use wakeline_hal::support::sync::{Mutex, MutexGuard};
use wakeline_hal::support::unwind::catch;
use wakeline_hal::{
    Argument, Backing, Command, Error, ErrorKind, Foreign, Hole, Kept, List, Part, Queue, Result,
    Taken,
};

use super::grid::Geometry;
use super::held::Held;
use super::op::Need;
use super::stream::InFlight;
use super::{DeviceRef, GraphForm, StreamState, nesting};
use crate::reactor::{Completer, Owner, Point, Until};

/// A copy keeps the native forms of this many *halves*: pieces that end or begin at a mark. There is a
/// limit because marks move for a while, as `auto` looks for their best place.
const MOST_HALVES: usize = 8;

/// A graph's commands, with placeholders in their holes. Each list in it is in the commands' order.
#[derive(Default)]
pub(super) struct Template {
    pub commands: Vec<Command>,
    /// One for each command.
    pub loads: Vec<Load>,
    pub holes: Vec<(Hole, Filler)>,
    /// The launches whose grid varies, each with the place of that grid among a replay's arguments.
    pub grids: Vec<(usize, usize)>,
    /// The foreign commands, each with its closure.
    pub closures: Vec<(usize, Foreign)>,
    /// The bytes of each scratch buffer, and each use of one: the command, its part, and the buffer's number.
    pub scratch: Vec<usize>,
    pub scratch_uses: Vec<(usize, Part, usize)>,
    /// The memory of the buffers that the graph names.
    pub named: Vec<Arc<dyn Backing>>,
}

/// What a hole gets of its argument.
pub(super) enum Filler {
    Scalar,
    /// The part of the buffer from `offset`. Between replays the region has `vacant` for memory.
    Slot {
        offset: usize,
        vacant: Arc<dyn Backing>,
    },
    /// The one of this number among the grids that vary.
    Grid(usize),
}

type NativeForm = Arc<Deferred<Box<dyn Kept>>>;

/// One stream's copy of a graph.
pub(super) struct StreamCopy {
    template: Arc<Template>,
    /// Used only by the thread with the stream's turn.
    commands: Mutex<Vec<Command>>,
    /// The scratch blocks. One that a worker allocates comes with the point from which it is usable.
    scratch: Vec<(Arc<dyn Backing>, Option<Point>)>,
    /// Unset where no native form is used.
    forms: Option<Mutex<Forms>>,
    /// Pieces are also cut at each multiple of this many commands.
    longest: usize,
}

#[derive(Default)]
struct Forms {
    /// The native forms, by the start and the end of their piece. `None` is a piece for which the back end
    /// made none, so that it is not asked again.
    of_piece: BTreeMap<(usize, usize), Option<NativeForm>>,
    /// The pieces among those that a mark has cut, oldest first.
    halves: VecDeque<(usize, usize)>,
}

impl StreamCopy {
    pub fn new(template: &Arc<Template>, device: &DeviceRef) -> Result<Self> {
        let (mut commands, mut scratch) = (template.commands.clone(), Vec::new());
        let mut taken = vec![None; template.scratch.len()];
        for (command, part, number) in &template.scratch_uses {
            let block: &Arc<dyn Backing> = match &mut taken[*number] {
                Some(block) => block,
                none => {
                    let taken = device.memory.take(template.scratch[*number]);
                    let (block, ready) = taken.inspect_err(|error| device.note(error))?;
                    scratch.push((block.clone() as _, ready));
                    none.insert(block)
                }
            };
            let region = commands[*command].region_mut(*part);
            region.expect("scratch is in a region").block = block.clone();
        }
        let keeper = device.backend.keeper().filter(|_| device.graph_form != GraphForm::Reference);
        let (commands, forms) = (Mutex::new(commands), keeper.map(|_| Mutex::default()));
        let longest = keeper.map_or(usize::MAX, |keeper| keeper.longest());
        Ok(Self { template: template.clone(), commands, scratch, forms, longest })
    }

    /// What a replay has to wait for until its scratch is there.
    pub fn scratch_needs(&self) -> Vec<Need> {
        let ready = self.scratch.iter().filter_map(|(_, ready)| ready.as_ref());
        let to_come = ready.filter(|ready| ready.outcome(Until::Resolved) != Some(true));
        to_come.cloned().map(Need::Data).collect()
    }
}

/// One replay, and how far it has been fed.
pub(super) struct Replay {
    copy: Arc<StreamCopy>,
    args: SmallVec<[Argument; 4]>,
    /// One for each of the template's grids. An empty one is `None`, and its launch is left out.
    grids: Vec<Option<Geometry>>,
    /// The indices of the launches that are left out, in order.
    left_out: Vec<usize>,
    /// The first command that has not been fed.
    next: usize,
    /// How many commands come before its mark.
    pub mark: Option<usize>,
}

struct Run {
    commands: Range<usize>,
    /// Whether they are a whole piece, which may have a native form.
    is_piece: bool,
}

impl Replay {
    pub fn new(
        copy: Arc<StreamCopy>,
        args: SmallVec<[Argument; 4]>,
        grids: Vec<Option<Geometry>>,
    ) -> Self {
        let empty = copy.template.grids.iter().zip(&grids).filter(|(_, grid)| grid.is_none());
        let left_out = empty.map(|((place, _), _)| *place).collect();
        Self { copy, args, grids, left_out, next: 0, mark: None }
    }

    /// How many commands have not been fed.
    pub fn left(&self) -> usize {
        self.copy.template.commands.len() - self.next
    }

    pub fn is_at_mark(&self) -> bool {
        self.mark == Some(self.next)
    }

    /// The commands from the next one on that may go in one list. They end at a closure, which goes
    /// alone, at the mark, or at a launch that is left out. If the next one is such a launch, there are none.
    fn next_run(&self) -> Run {
        let Template { commands, closures, .. } = &*self.copy.template;
        let (before, after) =
            closures.split_at(closures.partition_point(|(at, _)| *at < self.next));
        let mut start = before.last().map_or(0, |(at, _)| at + 1);
        let mut end = after.first().map_or(commands.len(), |(at, _)| *at);
        if end == self.next {
            return Run { commands: end..end + 1, is_piece: false };
        }
        let cut = self.next - self.next % self.copy.longest;
        (start, end) = (start.max(cut), end.min(cut.saturating_add(self.copy.longest)));
        match self.mark {
            Some(mark) if mark <= self.next => start = start.max(mark),
            Some(mark) => end = end.min(mark),
            None => {}
        }
        let left_out = self.left_out.get(self.left_out.partition_point(|at| *at < self.next));
        let stop = left_out.map_or(end, |at| end.min(*at));
        Run { commands: self.next..stop, is_piece: start == self.next && stop == end }
    }

    fn holes_in(&self, run: &Range<usize>) -> &[(Hole, Filler)] {
        let holes = &self.copy.template.holes;
        let before = |command| holes.partition_point(|(hole, _)| hole.command < command);
        &holes[before(run.start)..before(run.end)]
    }

    /// Lends `work` the commands of `run`, with this replay's values in their holes.
    fn with_commands<R>(&self, run: Range<usize>, work: impl FnOnce(&mut [Command]) -> R) -> R {
        // Taken out, so that no lock is held while the driver or a closure runs.
        let mut commands = std::mem::take(&mut *self.copy.commands.lock());
        let holes = self.holes_in(&run);
        for (hole, filler) in holes {
            self.fill(&mut commands[hole.command], *hole, filler);
        }
        let closures = &self.copy.template.closures;
        if let Command::Foreign { closure, .. } = &mut commands[run.start] {
            let place = closures.partition_point(|(at, _)| *at < run.start);
            *closure = Some(closures[place].1.clone());
        }
        let result = work(&mut commands[run]);
        // The copy must not keep a buffer that was only lent to one replay.
        for (hole, filler) in holes {
            if let Filler::Slot { vacant, .. } = filler
                && let Some(region) = commands[hole.command].region_mut(hole.part)
            {
                region.block = vacant.clone();
            }
        }
        *self.copy.commands.lock() = commands;
        result
    }

    #[inline]
    fn fill(&self, command: &mut Command, Hole { part, input, .. }: Hole, filler: &Filler) {
        match (filler, part) {
            (Filler::Scalar, Part::Argument(index)) => {
                if let (Argument::Scalar { bytes, .. }, Argument::Scalar { bytes: given, .. }) =
                    (&mut command.args_mut()[index], &self.args[input])
                {
                    bytes.copy_from_slice(given);
                }
            }
            (Filler::Slot { offset, .. }, _) => {
                if let Some((region, given)) =
                    command.region_mut(part).zip(self.args[input].region())
                {
                    (region.block, region.offset) = (given.block.clone(), given.offset + offset);
                }
            }
            (Filler::Grid(number), _) => {
                if let (Command::Launch(launch), Some(grid)) = (command, self.grids[*number]) {
                    (launch.blocks, launch.block, launch.shared) =
                        (grid.blocks, grid.block, grid.shared);
                }
            }
            (Filler::Scalar, _) => unreachable!("a scalar is an argument"),
        }
    }

    /// Fails if any memory of the replay could not be allocated. Its needs must have been met.
    fn check_allocated(&self) -> Result<()> {
        let scratch = self.copy.scratch.iter().map(|(block, _)| block);
        let mut all = self.copy.template.named.iter().chain(scratch).chain(self.slots());
        all.try_for_each(|block| block.memory().map(drop))
    }

    /// The memory that the slots were given.
    fn slots(&self) -> impl Iterator<Item = &Arc<dyn Backing>> {
        self.args.iter().filter_map(Argument::region).map(|region| &region.block)
    }

    /// If the next piece has yet to get its native form, has a worker make it. Gives the point at which
    /// that is done, which fails only if the reference form cannot stand in.
    pub fn make_native_form(&self, device: &DeviceRef) -> Option<Point> {
        let (forms, Run { commands: run, is_piece }) = (self.copy.forms.as_ref()?, self.next_run());
        let piece = (run.start, run.end);
        if !is_piece
            || device.tracer.is_on()
            || forms.lock().of_piece.contains_key(&piece)
            || self.check_allocated().is_err()
        {
            return None;
        }
        let shifted = |(hole, _): &(Hole, _)| Hole { command: hole.command - run.start, ..*hole };
        let holes = Vec::from_iter(self.holes_in(&run).iter().map(shifted));
        let is_half = self.mark.is_some_and(|mark| {
            (mark == run.start || mark == run.end) && mark < self.copy.template.commands.len()
        });
        let commands = self.with_commands(run, |commands| commands.to_vec());
        let ((completer, made), copy, owner) =
            (Completer::new(Owner::Other), self.copy.clone(), device.clone());
        device.workers.spawn(move || {
            let keep = || owner.backend.keeper().map_or(Ok(None), |it| it.keep(&commands, &holes));
            let nesting_of = |command: &Command| match command {
                Command::Launch(launch) => launch.kernel.nesting,
                _ => 0,
            };
            let keep = || match commands.iter().map(nesting_of).max() {
                Some(deepest @ 1..) => nesting::with_stack(deepest, keep),
                _ => keep(),
            };
            let kept = catch("making a graph's native form", keep).flatten().or_else(|error| {
                owner.note(&error);
                if owner.graph_form == GraphForm::Native || error.kind() == ErrorKind::DeviceLost {
                    return Err(error);
                }
                tracing::warn!(%error, "no native form, so the graph is replayed call by call");
                Ok(None)
            });
            let form =
                kept.map(|kept| kept.map(|kept| Arc::new(Deferred::new(kept, &owner.chores))));
            let added = form.map(|form| {
                copy.forms.iter().for_each(|it| it.lock().add(piece, is_half, form.clone()))
            });
            // Dropped before the replay can go on, so that whoever waits for it finds its memory released.
            drop((commands, copy));
            completer.complete(added);
        });
        Some(made)
    }

    /// Submits the next commands, the first of which has `value`: a whole piece in its native form, or
    /// else up to `most`. Gives what the driver has taken, and why it took no more if it refused.
    ///
    /// # Safety
    /// The replay's needs have been met, and the work is kept until a query has passed its value.
    pub unsafe fn submit_part(
        &mut self,
        stream: &StreamState,
        queue: &dyn Queue,
        value: u64,
        most: usize,
    ) -> (Option<InFlight>, Option<Error>) {
        if let Some(Err(error)) = (self.next == 0).then(|| self.check_allocated()) {
            return (None, Some(error));
        }
        let Run { commands: mut run, is_piece } = self.next_run();
        if run.is_empty() {
            self.next += 1;
            return (None, None);
        }
        // A native form cannot time its commands.
        let forms = self.copy.forms.as_ref().filter(|_| is_piece && !stream.device.tracer.is_on());
        let form = forms.and_then(|it| it.lock().of_piece.get(&(run.start, run.end))?.clone());
        if form.is_none() {
            run.end = run.end.min(run.start + most);
        }
        let Taken { count, refusal } = self.with_commands(run, |commands| {
            let kept = form.as_deref().map(|form| form.as_ref());
            // SAFETY: the builder and the call have validated the commands and what is in their holes.
            // The rest is by this function's terms.
            unsafe { stream.offer(queue, List { kept, ..List::new(value, commands) }, true) }
        });
        self.next += count;
        let work = (count > 0).then(|| {
            let weight = if form.is_some() { 1 } else { count };
            let mut held = Held(self.slots().map(|block| block.clone() as _).collect());
            held.0.extend(form.map(|form| form as _).into_iter().chain([self.copy.clone() as _]));
            InFlight { value: value + count as u64 - 1, weight, staged: 0, held }
        });
        (work, refusal)
    }
}

impl Forms {
    fn add(&mut self, piece: (usize, usize), is_half: bool, form: Option<NativeForm>) {
        self.of_piece.insert(piece, form);
        self.halves.extend(is_half.then_some(piece));
        if self.halves.len() > MOST_HALVES {
            self.halves.pop_front().and_then(|oldest| self.of_piece.remove(&oldest));
        }
    }
}

/// What a stream knows of the graphs that it has replayed.
#[derive(Default)]
pub(super) struct Replayed {
    /// By the id of each graph that is alive: the stream's copy, and the last value that has used it.
    copies: BTreeMap<u64, (Arc<StreamCopy>, u64)>,
    /// For each replay that may be unfinished, its values but the last. They count as no operation.
    voided: VecDeque<Range<u64>>,
}

impl StreamState {
    pub(super) fn replayed(&self) -> MutexGuard<'_, Replayed> {
        self.graphs.get_or_init(Box::default).lock()
    }
}

impl Replayed {
    pub fn copy_of(&self, graph: u64) -> Option<Arc<StreamCopy>> {
        self.copies.get(&graph).map(|(copy, _)| copy.clone())
    }

    /// Adds `copy` unless there is one, and gives the one that there then is.
    pub fn add(&mut self, graph: u64, copy: &Arc<StreamCopy>) -> Arc<StreamCopy> {
        self.copies.entry(graph).or_insert_with(|| (copy.clone(), 0)).0.clone()
    }

    pub fn remove(&mut self, graph: u64) -> Option<(Arc<StreamCopy>, u64)> {
        self.copies.remove(&graph)
    }

    /// Notes a replay of `graph`. `voided` is all its values but the last, which is `voided.end`.
    pub fn note(&mut self, graph: u64, voided: Range<u64>, retired: u64) {
        self.copies.entry(graph).and_modify(|(_, last)| *last = voided.end.max(*last));
        while self.voided.pop_front_if(|oldest| oldest.end <= retired).is_some() {}
        self.voided.push_back(voided);
    }

    /// How many of the values after `after` and up to `through` count as no operation.
    pub fn voided_values(&self, after: u64, through: u64) -> u64 {
        let within =
            |it: &Range<u64>| it.end.min(through + 1).saturating_sub(it.start.max(after + 1));
        self.voided.iter().map(within).sum()
    }
}
