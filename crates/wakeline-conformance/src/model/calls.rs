//! Makes the call that a piece of work stands for, and builds the graph of a recipe.

use std::borrow::BorrowMut;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use futures::{FutureExt, TryFutureExt};
use wakeline::{
    Arg, ArgList, Buffer, Error, ErrorKind, Event, Graph, GraphBuilder, Grid, Out, Raw, Rect,
    Result, Slice, SliceMut, Stream, Timeline,
};

use super::oracle::{Access, Cause, count_from};
use super::pending::Pending;
use super::program::{PART_ALIGN, Span, VALUES, Work};
use super::recipe::{Recipe, Role, THREADS};
use super::world::Rigged;
use crate::rig::Plot;

/// The future of an event or a transfer, with the data that it brings.
pub type Answer = Pending<Result<Vec<u32>>>;

pub fn answer(event: Event) -> Answer {
    Pending::new(event.map_ok(|()| Vec::new()))
}

/// What is known of a stream, even after it has been dropped.
#[derive(Default)]
pub struct Log {
    /// The host calls that have run.
    pub calls: AtomicU64,
    /// The host calls that are to run.
    pub due: AtomicU64,
    /// Whether the program has been told that the stream has failed.
    pub has_failed: AtomicBool,
}

pub struct Lane {
    pub stream: Stream,
    pub plot: Arc<Plot>,
    /// How many commands its queue is offered, if the stream stays well.
    pub commands: u64,
    pub log: Arc<Log>,
}

/// What a program holds.
pub struct Handles {
    pub lanes: Vec<Lane>,
    pub buffers: Vec<Buffer<u32>>,
    /// Unset only if havoc has spoilt every build of it.
    pub graphs: Vec<Option<Graph>>,
    pub events: Vec<Event>,
    /// Each with the events of its values, which outlive it.
    pub timelines: Vec<(Option<Timeline>, [Event; VALUES])>,
}

/// The result of another library's work.
fn foreign(fails: bool) -> Result<()> {
    if fails { Err(Error::new(ErrorKind::Other, Cause::Foreign.text())) } else { Ok(()) }
}

fn rows(to: &Span, width: usize, pitch: usize) -> Rect {
    Rect::new(width, to.1.len().div_ceil(pitch)).source(0, 0, pitch).target(0, 0, pitch)
}

fn slice_mut<'a>(
    buffers: &'a mut [impl BorrowMut<Buffer<u32>>],
    span: &Span,
) -> Result<SliceMut<'a, u32>> {
    buffers[span.0].borrow_mut().slice_mut(span.1.clone())
}

fn slices<'a>(
    buffers: &'a mut [impl BorrowMut<Buffer<u32>>],
    from: &Span,
    to: &Span,
) -> Result<(Slice<'a, u32>, SliceMut<'a, u32>)> {
    let [source, target] = buffers.get_disjoint_mut([from.0, to.0]).expect("two buffers");
    Ok((source.borrow_mut().slice(from.1.clone())?, target.borrow_mut().slice_mut(to.1.clone())?))
}

/// The arguments of the kernel `add`.
fn add<'a>(
    amount: impl Arg<'a>,
    (from, to): (Slice<'a, u32>, SliceMut<'a, u32>),
    out: bool,
) -> ArgList<'a> {
    let mut args = ArgList::new();
    args.push(to.len() as u32).push(amount).push(from);
    _ = if out { args.push(Out(to)) } else { args.push(to) };
    args
}

/// The arguments of the kernel `bump`.
fn bump<'a>(
    buffers: &'a mut [impl BorrowMut<Buffer<u32>>],
    to: &Span,
    untracked: bool,
) -> Result<ArgList<'a>> {
    let mut args = ArgList::new();
    args.push(to.1.len() as u32);
    match untracked {
        true => args.push(buffers[to.0].borrow().untracked()).track(slice_mut(buffers, to)?),
        false => args.push(slice_mut(buffers, to)?),
    };
    Ok(args)
}

impl Handles {
    /// A builder that has been given all of `recipe`.
    pub fn draft(&mut self, on: &Rigged, recipe: &Recipe) -> Result<GraphBuilder> {
        let (mut graph, kernels) = (on.device.graph(), &on.kernels);
        let (given_amount, fails, grid) =
            (graph.param::<u32>(), graph.param::<u32>(), graph.grid());
        let placeholder = |&(role, len)| match role {
            Role::Named(_) => None,
            Role::Slot => Some(graph.slot(len)),
            Role::Scratch => Some(graph.scratch(len)),
        };
        let mut placeholders = Vec::from_iter(recipe.buffers.iter().map(placeholder));
        let mut ours = Vec::from_iter(self.buffers.iter_mut().map(Some));
        let buffers =
            recipe.buffers.iter().zip(&mut placeholders).filter_map(|((role, _), it)| match role {
                Role::Named(buffer) => ours[*buffer].take(),
                Role::Slot | Role::Scratch => it.as_mut(),
            });
        let buffers = &mut Vec::from_iter(buffers);
        for (work, varies) in &recipe.nodes {
            match *work {
                Work::Fill { ref to, value } => graph.fill(slice_mut(buffers, to)?, value)?,
                Work::Copy { ref from, ref to } => {
                    let (from, to) = slices(buffers, from, to)?;
                    graph.copy(from, to)?;
                }
                Work::Rows { ref from, ref to, width, pitch } => {
                    let (source, target) = slices(buffers, from, to)?;
                    graph.copy_2d(source, target, rows(to, width, pitch))?;
                }
                Work::Within { ref to, places: [from, at], len } => {
                    graph.copy_within(slice_mut(buffers, to)?, from..from + len, at)?;
                }
                Work::Add { ref from, ref to, amount, out } => {
                    let pair = slices(buffers, from, to)?;
                    let args =
                        if *varies { add(given_amount, pair, out) } else { add(amount, pair, out) };
                    // SAFETY: the types match, and the kernel writes all of `to`, which is as long as `from`.
                    unsafe { graph.launch(&kernels.get("add"), Grid::linear(to.1.len()), args) }?;
                }
                Work::Bump { ref to, untracked } => {
                    let grid = if *varies { grid } else { Grid::linear(to.1.len()) };
                    // SAFETY: the types match, and the kernel stays within `to` over any grid.
                    unsafe {
                        graph.launch(&kernels.get("bump"), grid, bump(buffers, to, untracked)?)
                    }?;
                }
                Work::Foreign { ref to, .. } => {
                    let closure = |raw: &Raw| foreign(raw.scalar::<u32>(0)? != 0);
                    // SAFETY: the closure queues nothing.
                    unsafe { graph.enqueue((fails, slice_mut(buffers, to)?), closure) }?;
                }
                _ => unreachable!("a graph has no {work:?}"),
            }
        }
        Ok(graph)
    }

    /// A call that has a future gives its refusal there.
    pub fn call(
        &mut self,
        on: &Rigged,
        recipes: &[Recipe],
        stream: usize,
        work: &Work,
    ) -> Result<Option<Answer>> {
        let (log, stream) = (self.lanes[stream].log.clone(), &self.lanes[stream].stream.clone());
        let pinned = |len| Pending::new(on.device.pinned::<u32>(len)).wait();
        match *work {
            Work::Upload { buffer, first } => {
                let data = count_from(first, self.buffers[buffer].len());
                self.buffers[buffer] = stream.upload(&data)?;
            }
            Work::Zeros { buffer } => {
                self.buffers[buffer] = stream.zeros(self.buffers[buffer].len())?;
            }
            Work::Carve { front, buffer, first } => {
                let mid = front.map_or(PART_ALIGN, |front| self.buffers[front].len());
                // SAFETY: all of it is written next.
                let mut pool = unsafe { stream.uninit(mid + self.buffers[buffer].len()) }?;
                let data = count_from(first, pool.len());
                stream.write(&mut pool, &data)?;
                let (before, after) = pool.split_at(mid)?;
                self.buffers[buffer] = after;
                if let Some(front) = front {
                    self.buffers[front] = before;
                }
            }
            Work::Write { ref to, first, pinned: false } => {
                stream.write(slice_mut(&mut self.buffers, to)?, &count_from(first, to.1.len()))?;
            }
            Work::Write { ref to, first, pinned: true } => {
                let mut host = pinned(to.1.len())?;
                host.copy_from_slice(&count_from(first, to.1.len()));
                let written = stream.write_from(slice_mut(&mut self.buffers, to)?, host);
                return Ok(Some(Pending::new(written.map_ok(|_| Vec::new()))));
            }
            Work::Fill { ref to, value } => {
                stream.fill(slice_mut(&mut self.buffers, to)?, value)?
            }
            Work::Copy { ref from, ref to } => {
                let is_here = *self.buffers[from.0].device() == on.device;
                let (from, to) = slices(&mut self.buffers, from, to)?;
                if is_here { stream.copy(from, to) } else { stream.copy_peer(from, to) }?;
            }
            Work::Rows { ref from, ref to, width, pitch } => {
                let (source, target) = slices(&mut self.buffers, from, to)?;
                stream.copy_2d(source, target, rows(to, width, pitch))?;
            }
            Work::Within { ref to, places: [from, at], len } => {
                let whole = slice_mut(&mut self.buffers, to)?;
                if from < at {
                    let (front, back) = whole.split_at_mut(at)?;
                    stream.copy(&front.slice_mut(from..from + len)?, back.slice_mut(..len)?)?;
                } else {
                    stream.copy_within(whole, from..from + len, at)?;
                }
            }
            Work::Add { ref from, ref to, amount, out } => {
                let args = add(amount, slices(&mut self.buffers, from, to)?, out);
                // SAFETY: the types match, and the kernel writes all of `to`, which is as long as `from`.
                unsafe { stream.launch(&on.kernels.get("add"), Grid::linear(to.1.len()), args) }?;
            }
            Work::Bump { ref to, untracked } => {
                let args = bump(&mut self.buffers, to, untracked)?;
                // SAFETY: the types match, and the kernel stays within `to`.
                unsafe { stream.launch(&on.kernels.get("bump"), Grid::linear(to.1.len()), args) }?;
            }
            Work::Foreign { ref to, fails } => {
                let closure = move |_: &Raw| foreign(fails);
                // SAFETY: the closure queues nothing.
                unsafe { stream.enqueue((slice_mut(&mut self.buffers, to)?,), closure) }?;
            }
            Work::Download { ref from, pinned: is_pinned } => {
                let from = self.buffers[from.0].slice(from.1.clone())?;
                let data = match is_pinned {
                    true => {
                        let host = pinned(from.len())?;
                        stream.download_into(from, host).map_ok(|host| host.to_vec()).boxed()
                    }
                    false => stream.download(from).boxed(),
                };
                return Ok(Some(Pending::new(data)));
            }
            Work::Call { panics } => {
                let turn = log.due.load(SeqCst);
                stream.call(move || {
                    assert_eq!(log.calls.fetch_add(1, SeqCst), turn, "a host call is out of turn");
                    if panics {
                        // Unlike `panic!`, this prints nothing.
                        resume_unwind(Box::new(Cause::Panic.text()));
                    }
                })?;
            }
            Work::Hold(hold) => stream.wait_for(&self.timelines[hold / VALUES].1[hold % VALUES])?,
            Work::WaitFor { event } => stream.wait_for(&self.events[event])?,
            Work::Replay(ref replay) => {
                // Not every driver has blocks as large as those that WGSL fixes.
                let block = if on.kernels.are_wgsl() { THREADS } else { 8 };
                let grid = Grid::new(replay.threads / block, block);
                let (recipe, mut args) = (&recipes[replay.graph], ArgList::new());
                args.push(replay.amount).push(u32::from(replay.fails)).push(grid);
                let mut ours = Vec::from_iter(self.buffers.iter_mut().map(Some));
                for (slot, Span(buffer, range)) in recipe.slots().zip(replay.slots.clone()) {
                    let buffer = ours[buffer].take().expect("each slot has another buffer");
                    match recipe.access(slot) {
                        access if replay.untracked && range.len() == buffer.len() => {
                            args.push(buffer.untracked());
                            match access {
                                None => &mut args,
                                Some(Access::Read) => args.track(&*buffer),
                                Some(Access::Update) => args.track(buffer),
                                Some(Access::Overwrite) => args.track(Out(buffer)),
                            }
                        }
                        None | Some(Access::Read) => args.push(buffer.slice(range)?),
                        Some(_) => args.push(buffer.slice_mut(range)?),
                    };
                }
                let graph = self.graphs[replay.graph].as_ref().expect("it has been built");
                // SAFETY: a recipe's launches stay within their buffers, whatever they are given.
                unsafe { stream.replay(graph, args) }?;
            }
        }
        Ok(None)
    }
}
