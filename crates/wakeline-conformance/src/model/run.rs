//! Runs a program on the runtime and on the oracle, and panics where they differ.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use wakeline::{Buffer, Error, ErrorKind, Event, Result, Stream, Timeline};

use super::Tally;
use super::calls::{Answer, Handles, Lane, Log, answer};
use super::oracle::{Cause, Fate, Oracle};
use super::pending::Pending;
use super::program::{EVENTS, FIRST_CANCEL, Layout, Span, Step, TIMELINES, VALUES, Work};
use super::recipe::Replay;
use super::world::World;
use crate::context::Stop;
use crate::gate::Latch;
use crate::rig::{Fault, Plot};
use crate::support::{PATIENCE, eventually};

/// How long released work has to itself. No outcome depends on it.
const HEAD_START: Duration = Duration::from_micros(100);

/// What a future must give.
#[derive(Default)]
struct Expected {
    /// The step that made it.
    step: usize,
    fate: Fate,
    data: Vec<u32>,
    /// Its stream, and how many host calls come before it there.
    after: Option<(Arc<Log>, u64)>,
    /// It covers streams that were dropped, and so may show their failure.
    may_fail: bool,
}

pub struct Run<'a> {
    world: &'a World,
    layout: &'a Layout,
    /// Whether no other program uses the devices.
    alone: bool,
    oracle: Oracle<'a>,
    handles: Handles,
    futures: Vec<(Answer, Expected)>,
    forgotten: Vec<Answer>,
    latches: Vec<Latch>,
    /// For each hold that ends in a cancel: its stream, and the event and the fate of the work before it.
    cancels: BTreeMap<usize, (Stream, Event, Fate)>,
    /// Of every stream that the program has had.
    logs: Vec<Arc<Log>>,
    /// The work of the streams that have been dropped.
    dropped: Fate,
    released: u64,
    pub tally: &'a mut Tally,
    pub step: usize,
}

impl<'a> Run<'a> {
    pub fn new(
        world: &'a World,
        layout: &'a Layout,
        alone: bool,
        tally: &'a mut Tally,
    ) -> Result<Self> {
        let timeline = |_| {
            let timeline = Timeline::new();
            let events = std::array::from_fn(|at| timeline.at(at as u64 + 1));
            (Some(timeline), events)
        };
        let alloc = |&(device, len): &(usize, _)| {
            Pending::new(world.devices[device].device.alloc(len)).wait()
        };
        let lanes = layout.streams.iter().map(|device| lane(world, *device));
        let handles = Handles {
            lanes: lanes.collect::<Result<_>>()?,
            buffers: layout.buffers.iter().map(alloc).collect::<Result<_>>()?,
            graphs: vec![None; layout.graphs.len()],
            events: vec![Timeline::new().at(0); EVENTS],
            timelines: (0..TIMELINES).map(timeline).collect(),
        };
        Ok(Self {
            world,
            layout,
            alone,
            oracle: Oracle::new(layout),
            logs: handles.lanes.iter().map(|lane| lane.log.clone()).collect(),
            handles,
            futures: Vec::new(),
            forgotten: Vec::new(),
            latches: Vec::new(),
            cancels: BTreeMap::new(),
            dropped: Fate::default(),
            released: 0,
            tally,
            step: 0,
        })
    }

    pub fn take(&mut self, step: &Step) {
        let pending = self.futures.len();
        let place = |any: usize| any.checked_rem(pending);
        match *step {
            Step::Queue { work: Work::Replay(Replay { graph, .. }), .. } if !self.has(graph) => {}
            Step::Queue { stream, work: Work::Hold(hold @ FIRST_CANCEL..), .. } => {
                let (held, before) =
                    (self.handles.lanes[stream].stream.clone(), self.oracle.streams[stream]);
                let (recorded, count) = (held.record(), held.total_ops());
                self.queue(stream, &Work::Hold(hold), None);
                if held.total_ops() > count {
                    self.cancels.insert(hold, (held, recorded, before));
                }
            }
            Step::Queue { stream, ref work, fault } => self.queue(stream, work, fault),
            Step::Record { stream, event, timed } => {
                let lane = &mut self.handles.lanes[stream];
                let recorded =
                    if timed { lane.stream.record_timed() } else { lane.stream.record() };
                lane.commands += u64::from(timed);
                self.expect(stream, answer(recorded.clone()), Vec::new());
                self.handles.events[event] = recorded;
                self.oracle.events[event] = self.oracle.streams[stream];
            }
            // It would wait for the other program's holds.
            Step::Synchronize { .. } if !self.alone => {}
            Step::Synchronize { device } => {
                let mut fate = Fate::default();
                fate.may_need = self.dropped.may_need;
                let streams = self.layout.streams.iter().zip(&self.oracle.streams);
                streams.filter(|(on, _)| **on == device).for_each(|(_, last)| fate.follow(*last));
                let all = answer(self.world.devices[device].device.synchronize());
                let (step, may_fail) = (self.step, true);
                self.futures.push((all, Expected { step, fate, may_fail, ..Expected::default() }));
            }
            Step::Alloc { buffer, imported } => {
                let (device, len) = self.layout.buffers[buffer];
                let device = &self.world.devices[device].device;
                // An import releases its sub-buffers, after which PoCL 7.1 may crash if the memory is reused.
                let imported =
                    imported && (self.world.settings.no_pool || device.info().backend != "opencl");
                self.open_latches();
                let allocated =
                    Pending::new(device.alloc(len)).wait().and_then(|new| match imported {
                        // SAFETY: the buffer keeps its memory valid, and has no more work.
                        true => unsafe { device.import(new.raw()?, len, new) },
                        false => Ok(new),
                    });
                if let Some(new) = self.unless_havoc(allocated) {
                    let old = std::mem::replace(&mut self.handles.buffers[buffer], new);
                    drop(device.run(|| drop(old)));
                    self.oracle.renew(buffer);
                }
            }
            Step::Recut { buffer } => {
                let (old, is_named) =
                    (self.handles.buffers.remove(buffer), self.oracle.is_named(buffer));
                let new = recut(old, is_named);
                self.handles.buffers.insert(buffer, new);
            }
            Step::Trim { device } => drop(self.world.devices[device].device.trim()),
            Step::RunAhead { stream, ops } => self.handles.lanes[stream].stream.run_ahead(ops),
            Step::Interrupt { .. } if !self.world.settings.havoc => {}
            Step::Interrupt { stream } => {
                self.handles.lanes[stream].stream.cancel();
                self.take(&Step::Renew { stream });
            }
            Step::Renew { stream } => {
                let Some(new) = self.unless_havoc(lane(self.world, self.layout.streams[stream]))
                else {
                    return;
                };
                self.logs.push(new.log.clone());
                self.handles.lanes[stream] = new;
                self.dropped.come_after(std::mem::take(&mut self.oracle.streams[stream]));
            }
            Step::Build { graph } => self.build(graph),
            Step::Release(hold) => self.release(hold),
            Step::Latch { stream } => self.latch(stream),
            Step::Poll(any) => _ = place(any).map(|at| self.poll(at)),
            Step::Await(any) => _ = place(any).map(|at| self.wait(at)),
            Step::Wait { event } => {
                let fate = self.oracle.events[event];
                self.make_way(fate.may_need);
                let ended = self.handles.events[event].wait_timeout(PATIENCE);
                let result = ended.map(|ended| assert!(ended, "the event has not resolved"));
                let expected = Expected { step: self.step, fate, ..Expected::default() };
                self.judge(result.map(|()| Vec::new()), &expected);
            }
            Step::Drop(any) => drop(place(any).map(|at| self.futures.remove(at))),
            Step::Forget(any) => {
                if let Some(at) = place(any).filter(|at| !self.poll(*at)) {
                    self.forgotten.push(self.futures.remove(at).0);
                }
            }
            Step::Havoc { device, kind } => self.world.wreak(device, kind),
        }
    }

    /// Reads every buffer, lets all work end, and drops everything.
    pub fn finish(mut self) {
        for (buffer, &(device, len)) in self.layout.buffers.iter().enumerate() {
            // The first streams are one on each device.
            self.take(&Step::Renew { stream: device });
            self.queue(device, &Work::Download { from: Span(buffer, 0..len), pinned: false }, None);
        }
        self.handles.lanes.clear();
        self.handles.buffers.clear();
        self.handles.graphs.clear();
        while !self.futures.is_empty() {
            self.wait(self.futures.len() / 2);
        }
        (0..TIMELINES * VALUES).for_each(|hold| self.release(hold));
        self.open_latches();
        let havoc = self.world.settings.havoc;
        for log in &self.logs {
            // The closures share it, so then each has run or been dropped.
            eventually("the host calls are over", || Arc::strong_count(log) == 1);
            let (calls, due) = (log.calls.load(SeqCst), log.due.load(SeqCst));
            assert!(calls == due || (havoc && calls < due), "{calls} host calls ran, not {due}");
        }
    }

    /// Builds the graph if it is the first time that it is needed. Only havoc can make that fail.
    fn has(&mut self, graph: usize) -> bool {
        if self.handles.graphs[graph].is_none() {
            self.build(graph);
        }
        self.handles.graphs[graph].is_some()
    }

    fn build(&mut self, graph: usize) {
        let recipe = &self.layout.graphs[graph];
        let draft = self.handles.draft(&self.world.devices[recipe.device], recipe);
        let built = draft.and_then(|draft| {
            let mut built = Pending::new(draft.build());
            if let Poll::Ready(built) = built.poll() {
                return built;
            }
            self.open_latches();
            built.wait()
        });
        if let Some(built) = self.unless_havoc(built) {
            self.handles.graphs[graph] = Some(built);
            self.oracle.build(graph);
        }
    }

    fn queue(&mut self, stream: usize, work: &Work, fault: Option<Fault>) {
        if let Work::Write { pinned: true, .. } | Work::Download { pinned: true, .. } = work {
            self.open_latches();
        }
        let mut fate = self.oracle.inherited(stream, work);
        let runs = !fate.fails();
        let lane = &self.handles.lanes[stream];
        let (commands, conflicts) = (self.oracle.commands(work), self.oracle.conflicts(work));
        let fault = fault.filter(|_| runs && commands > 0);
        if let Some(fault) = fault {
            let victim = if let Work::Replay(replay) = work { replay.victim % commands } else { 0 };
            lane.plot.plant(lane.commands + victim, fault);
        }
        let (before, had_failed) = (lane.stream.total_ops(), lane.log.has_failed.load(SeqCst));
        let on = &self.world.devices[self.layout.streams[stream]];
        let mut result = self.handles.call(on, &self.layout.graphs, stream, work);
        let lane = &mut self.handles.lanes[stream];
        let queued = lane.stream.total_ops() - before;
        if let (Ok(Some(future)), 0) = (&mut result, queued) {
            result = Err(future.wait().expect_err("a transfer that was not queued succeeded"));
        }
        assert_eq!(queued, result.is_ok().into(), "only an accepted call counts as an operation");
        self.tally.calls += 1;
        let future = match result {
            Ok(future) => future,
            Err(error) => {
                if fault.is_some() && !lane.plot.withdraw() {
                    let is_final = self.oracle.is_final(stream, work);
                    assert!(!is_final, "the driver's refusal failed the call, and not the stream");
                    lane.commands += 1;
                    fate.doom(Cause::Driver);
                }
                self.tally.poisoned += u64::from(error.kind() == ErrorKind::Poisoned);
                self.tally.refused += 1;
                let is_full = self.world.settings.cramped && error.kind() == ErrorKind::BacklogFull;
                let is_conflict = conflicts && error.to_string().contains("two uses writes it");
                let is_due =
                    is_full || is_conflict || fate.explains(&error) || self.is_havoc(&error);
                return assert!(is_due, "the call was refused: {error:?}");
            }
        };
        assert!(!had_failed, "a stream that had failed took a call");
        assert!(!conflicts, "a slot took a buffer that the graph names, though one of them writes");
        self.tally.replays += u64::from(matches!(work, Work::Replay(_)));
        lane.commands += commands;
        lane.log.due.fetch_add((runs && matches!(work, Work::Call { .. })).into(), SeqCst);
        if fault.is_some() {
            fate.doom(Cause::Driver);
        }
        self.tally.healed += u64::from(self.oracle.apply(stream, work, fate));
        if let Some(future) = future {
            let data = match work {
                Work::Download { from, .. } => self.oracle.data(from).to_vec(),
                _ => Vec::new(),
            };
            self.expect(stream, future, data);
        }
    }

    fn expect(&mut self, stream: usize, future: Answer, data: Vec<u32>) {
        let (log, fate) = (&self.handles.lanes[stream].log, self.oracle.streams[stream]);
        let after = Some((log.clone(), log.due.load(SeqCst)));
        self.futures
            .push((future, Expected { step: self.step, fate, data, after, may_fail: false }));
    }

    /// Says whether the future has ended.
    fn poll(&mut self, at: usize) -> bool {
        let Poll::Ready(result) = self.futures[at].0.poll() else { return false };
        let (_, expected) = self.futures.remove(at);
        self.judge(result, &expected);
        true
    }

    fn wait(&mut self, at: usize) {
        let (mut future, expected) = self.futures.remove(at);
        self.make_way(expected.fate.may_need);
        self.judge(future.wait(), &expected);
    }

    fn judge(&mut self, result: Result<Vec<u32>>, expected: &Expected) {
        let Expected { step, fate, after, .. } = expected;
        let data = match result {
            Ok(data) => data,
            Err(error) => {
                let is_due = fate.explains(&error)
                    || self.is_havoc(&error)
                    || (expected.may_fail && Fate::ANY_FAILURE.explains(&error));
                assert!(is_due, "the future of step {step} failed: {error:?}");
                after.iter().for_each(|(log, _)| log.has_failed.store(true, SeqCst));
                return self.tally.failed += 1;
            }
        };
        assert!(!fate.fails(), "the future of step {step} succeeded, but its work cannot have");
        let is_early = fate.needs & !self.released != 0 && !self.world.settings.havoc;
        assert!(!is_early, "the future of step {step} passed a hold");
        let skipped = after.as_ref().is_some_and(|(log, due)| log.calls.load(SeqCst) < *due);
        assert!(!skipped, "the future of step {step} passed a host call");
        assert_eq!(data.len(), expected.data.len(), "the length in the future of step {step}");
        for (at, (got, want)) in data.iter().zip(&expected.data).enumerate() {
            assert_eq!(got, want, "element {at} in the future of step {step}");
        }
        self.tally.succeeded += 1;
    }

    fn is_havoc(&self, error: &Error) -> bool {
        let shows = |cause: Cause| error.to_string().contains(cause.text());
        self.world.settings.havoc && (shows(Cause::Driver) || shows(Cause::Cancel))
    }

    fn unless_havoc<T>(&self, result: Result<T>) -> Option<T> {
        result.inspect_err(|error| assert!(self.is_havoc(error), "{error:?}")).ok()
    }

    fn latch(&mut self, stream: usize) {
        if !self.world.settings.latches || self.oracle.streams[stream].fails() {
            return;
        }
        let lane = &mut self.handles.lanes[stream];
        match self.world.latch(&lane.stream) {
            Ok(latch) => self.latches.push(latch),
            Err(Stop::Skip(_)) => return,
            Err(Stop::Fail(why)) => panic!("{why}"),
        }
        lane.commands += 1;
    }

    /// A latch may hold up any stream, as a long kernel may, so nothing blocks while one is shut.
    fn open_latches(&mut self) {
        if !self.latches.is_empty() {
            // For work that would spoil what is latched, as by reusing its memory.
            thread::sleep(5 * HEAD_START);
        }
        self.latches.drain(..).for_each(Latch::open);
    }

    /// Releases the newest first, which gives work that wrongly does not wait a chance to overtake.
    fn make_way(&mut self, holds: u64) {
        while let Some(newest) = (holds & !self.released).checked_ilog2() {
            self.release(newest as usize);
            thread::sleep(HEAD_START);
        }
        self.open_latches();
    }

    /// Cancels the stream of `hold` once the work before the hold is over, so that just the rest is skipped.
    fn cancel(&mut self, hold: usize) {
        self.released |= 1 << hold;
        let Some((stream, before, fate)) = self.cancels.remove(&hold) else { return };
        self.make_way(fate.may_need);
        assert!(!matches!(before.wait_timeout(PATIENCE), Ok(false)), "the event has not resolved");
        stream.cancel();
        self.tally.cancels += 1;
    }

    fn release(&mut self, hold: usize) {
        if hold >= FIRST_CANCEL {
            return self.cancel(hold);
        }
        let (index, value) = (hold / VALUES, hold % VALUES + 1);
        let (timeline, last) = (&mut self.handles.timelines[index].0, self.layout.timelines[index]);
        self.released |= ((1 << value) - 1) << (index * VALUES);
        timeline.iter().for_each(|timeline| timeline.signal(value.min(last) as u64));
        // Dropping it is the other way to fail it.
        if let Some(timeline) = timeline.take_if(|_| value > last).filter(|_| index % 2 == 0) {
            timeline.fail("as planned");
        }
    }
}

/// The only part of `buffer`, or the buffer itself if a graph names it, which must be the reason.
fn recut(buffer: Buffer<u32>, is_named: bool) -> Buffer<u32> {
    let bytes = buffer.cast::<u8>();
    assert_eq!(bytes.is_err(), is_named, "{bytes:?}");
    match bytes {
        Ok(bytes) => {
            bytes.into_chunks(usize::MAX).expect("one chunk").remove(0).cast().expect("words")
        }
        Err(refusal) => refusal.into_buffer().split_at(0).expect_err("it is named").into_buffer(),
    }
}

fn lane(world: &World, device: usize) -> Result<Lane> {
    let stream = world.devices[device].device.stream()?;
    Ok(Lane { stream, plot: Plot::of_newest_stream(), commands: 0, log: Arc::default() })
}
