//! Marks wake a wait while its work goes on, and change no outcome.

use std::collections::VecDeque;
use std::sync::Mutex;

use wakeline::{Buffer, Ending, Graph, GraphForm, Raw, RawStream, Report};

use super::graphs::{forms, replay};
use super::prelude::*;
use crate::gate::Hold;
use crate::rig::{Fault, Plot, Rig};

cases! {
    EachMode => [
        a_mark_wakes_the_wait_before_the_rest_is_done,
        a_failure_after_a_mark_ends_the_wait_before_the_mark_is_reached,
        a_replay_that_a_mark_cuts_in_two_still_fails_as_one,
    ],
    Once => [
        auto_comes_to_mark_work_that_it_cannot_predict,
        auto_comes_to_mark_within_a_replay,
        a_wait_under_another_plan_leaves_autos_marks,
        a_mark_follows_another_librarys_work,
        a_mark_with_no_work_on_one_side_changes_nothing,
    ],
}

fn with_auto(cx: &Context) -> Outcome<(Device, Stream)> {
    Ok(cx.open_with(|builder| builder.wait(WaitPlan::auto()))?)
}

/// Polls the wait for `event` whenever it is woken. Opens `first` after `pause`, and `rest` once a
/// wake after that has been answered, or `patience` has passed.
fn open_in_turn(
    event: Event,
    bystander: Option<Event>,
    [first, rest]: [Latch; 2],
    pause: Duration,
    patience: Duration,
) -> Outcome<Report> {
    let (mut report, woken) = (Box::pin(event.report()), Count::default());
    let (waker, mut answered) = (waker(woken.adder()), 0);
    assert!(poll(&mut report, &waker).is_pending());
    drop(bystander.map(Task::start));
    let mut answer_for = |time: Duration, only_one: bool| {
        let began = Instant::now();
        while began.elapsed() < time {
            if woken.get() == answered {
                thread::sleep(Duration::from_micros(20));
                continue;
            }
            answered = woken.get();
            assert!(poll(&mut report, &waker).is_pending());
            if only_one {
                return true;
            }
        }
        false
    };
    answer_for(pause, false);
    first.open();
    assert!(answer_for(patience, true) || patience < PATIENCE, "the mark woke nobody");
    rest.open();
    Ok(block_on(report)?)
}

/// Holds `queue` on both sides of a mark on `awaited`.
fn is_woken_at_the_mark(queue: &Stream, awaited: &Stream) -> Outcome {
    let first = Latch::hold(queue)?;
    awaited.mark();
    let latches = [first, Latch::hold(queue)?];
    let report = open_in_turn(awaited.record(), None, latches, Duration::from_millis(5), PATIENCE)?;
    assert!(report.marked && report.parked >= Duration::from_millis(4), "{report:?}");
    assert_eq!(awaited.device().stats().marked, 1);
    Ok(())
}

fn a_mark_wakes_the_wait_before_the_rest_is_done(cx: &Context) -> Outcome {
    let (_, stream) = with_auto(cx)?;
    is_woken_at_the_mark(&stream, &stream)
}

fn a_mark_follows_another_librarys_work(cx: &Context) -> Outcome {
    let ((device, theirs), (sender, lent)) = (with_auto(cx)?, std::sync::mpsc::channel());
    let lend = move |raw: &Raw| {
        _ = sender.send(raw.stream);
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { theirs.enqueue((), lend) }?;
    theirs.record().wait()?;
    let raw = lent.recv()?;
    if !matches!(raw, RawStream::Cuda { .. } | RawStream::Hip { .. } | RawStream::OpenCl { .. }) {
        return skip("a stream of this back end cannot be adopted from a closure's handles");
    }
    // SAFETY: the owner keeps the handle, and nobody captures a graph.
    let adopted = unsafe { device.adopt_stream(raw, theirs.clone()) }?;
    is_woken_at_the_mark(&theirs, &adopted)
}

fn a_failure_after_a_mark_ends_the_wait_before_the_mark_is_reached(cx: &Context) -> Outcome {
    let (_, stream) = with_auto(cx)?;
    let latch = Latch::hold(&stream)?;
    stream.mark();
    let (gate, task) = (gate(&stream)?, Task::start(stream.record()));
    gate.fail("given up");
    fails(task.finish(), ErrorKind::Timeline, &["given up"]);
    stream.mark();
    latch.open();
    Ok(())
}

fn auto_comes_to_mark_work_that_it_cannot_predict(cx: &Context) -> Outcome {
    comes_to_mark(cx, false)
}

fn a_wait_under_another_plan_leaves_autos_marks(cx: &Context) -> Outcome {
    comes_to_mark(cx, true)
}

/// With a `bystander`, each step is also waited for under `block`, once `auto` has begun its wait.
fn comes_to_mark(cx: &Context, bystander: bool) -> Outcome {
    cx.needs_notifications()?;
    let (_, stream) = with_auto(cx)?;
    steps_come_to_be_marked(&stream, bystander, || {
        Ok([Latch::hold(&stream)?, Latch::hold(&stream)?])
    })
}

/// How many steps `auto` is given to place a mark.
const ROUNDS: u64 = 1_000;

/// How long a step's first latch stays shut, which nothing foretells.
fn pause(round: u64) -> Duration {
    Duration::from_millis(4 + round * 7 % 23)
}

/// Waits for the steps that `queue` makes, until one is woken by a mark between its latches.
fn steps_come_to_be_marked(
    stream: &Stream,
    bystander: bool,
    mut queue: impl FnMut() -> Outcome<[Latch; 2]>,
) -> Outcome {
    stream.device().assume_a_spare_core();
    for round in 0..ROUNDS {
        let latches = queue()?;
        let (event, patience) = (stream.record(), Duration::from_millis(1));
        let other = bystander.then(|| event.clone().plan(WaitPlan::block()));
        let report = open_in_turn(event, other, latches, pause(round), patience)?;
        // It spins only after its mark, so it heard of that while the rest was still held.
        if report.marked && report.spun > Duration::ZERO {
            return Ok(());
        }
    }
    panic!("no wait was woken by a mark: {:?}", stream.device().stats());
}

/// A graph that waits at a latch and then makes many launches, with what its replays have come to.
struct Stepper {
    graph: Graph,
    /// For the graph's closures to call, in turn.
    holds: Arc<Mutex<VecDeque<Hold>>>,
    /// Only the first launch writes `early`, and only the last writes `late`.
    early: Buffer<u32>,
    late: Buffer<u32>,
    replays: u32,
}

impl Stepper {
    const LAUNCHES: u32 = 24;

    fn new(stream: &Stream, kernels: &Kernels, ends_at_a_latch: bool) -> Outcome<Self> {
        let (mut graph, holds) =
            (stream.device().graph(), Arc::new(Mutex::new(VecDeque::<Hold>::new())));
        let (amount, mut late, mut spare) = (graph.param::<u32>(), graph.slot(1), graph.scratch(1));
        let (mut early, next) = (stream.zeros::<u32>(1)?, holds.clone());
        let wait = move |raw: &Raw| {
            let hold = next.lock().unwrap().pop_front();
            hold.expect("a latch for each closure of a replay")(raw)
        };
        // SAFETY: the closure only queues a wait on the given stream.
        unsafe { graph.enqueue((), wait.clone()) }?;
        kernels.bump_in(&mut graph, &mut early)?;
        kernels.add_in(&mut graph, amount, &early, &mut spare)?;
        (3..Self::LAUNCHES).try_for_each(|_| kernels.bump_in(&mut graph, &mut spare))?;
        kernels.add_in(&mut graph, amount, &spare, &mut late)?;
        if ends_at_a_latch {
            // SAFETY: as above.
            unsafe { graph.enqueue((), wait) }?;
        }
        let (graph, late) = (block_on(graph.build())?, stream.zeros(1)?);
        stream.record().wait()?;
        Ok(Self { graph, holds, early, late, replays: 0 })
    }

    /// Queues a replay with a new value, and gives its latches.
    fn queue<const N: usize>(&mut self, stream: &Stream) -> Outcome<[Latch; N]> {
        let mut latches = Vec::new();
        for _ in 0..N {
            let (latch, hold) = Latch::new(stream.device())?;
            self.holds.lock().unwrap().push_back(hold);
            latches.push(latch);
        }
        self.replays += 1;
        replay(stream, &self.graph, (100 * self.replays, &mut self.late))?;
        Ok(std::array::from_fn(|_| latches.remove(0)))
    }

    /// Asserts that each launch has run once in every replay, and with that replay's value.
    fn check(&self, reader: &Stream) -> Outcome {
        let late = 201 * self.replays + Self::LAUNCHES - 3;
        assert_eq!(
            [read(reader, &self.early)?, read(reader, &self.late)?],
            [[self.replays], [late]]
        );
        Ok(())
    }

    /// Waits for a replay with one latch. Gives its outcome, and whether it reached the driver in two
    /// parts with a record between them.
    fn run(
        &mut self,
        stream: &Stream,
        rig: &Rig,
        form: GraphForm,
    ) -> Outcome<(wakeline::Result<()>, bool)> {
        let (records, native_replays) = (rig.records.get(), rig.native_replays.get());
        let ([latch], pause) = (self.queue(stream)?, pause(self.replays.into()));
        let outcome = thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(pause);
                latch.open();
            });
            block_on(stream.record())
        });
        let is_halved = rig.native_replays.get() == native_replays + 2;
        Ok((
            outcome,
            rig.records.get() > records + 1 && (form == GraphForm::Reference || is_halved),
        ))
    }
}

fn auto_comes_to_mark_within_a_replay(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    for form in forms(cx)? {
        let (device, stream) =
            cx.open_with(|builder| builder.wait(WaitPlan::auto()).graph_form(form))?;
        let mut stepper = Stepper::new(&stream, &Kernels::build(&device)?, true)?;
        steps_come_to_be_marked(&stream, false, || stepper.queue(&stream))?;
        stepper.check(&stream)?;
    }
    Ok(())
}

/// A rigged driver is taken to notify only at records, so its replays are cut on every back end.
fn a_replay_that_a_mark_cuts_in_two_still_fails_as_one(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    'forms: for form in forms(cx)? {
        let (device, reader, rig) =
            cx.rigged_with(|builder| builder.wait(WaitPlan::auto()).graph_form(form))?;
        device.assume_a_spare_core();
        let (kernels, mut rounds) = (Kernels::build(&device)?, 0..ROUNDS);
        // A fault has to be planted before it is known whether its replay is cut, so this may take several.
        loop {
            let mut stepper = Stepper::new(&reader, &kernels, false)?;
            let (stream, plot) = (device.stream()?, Plot::of_newest_stream());
            let mut was_cut = false;
            // The first replay also records for what it needs of another stream.
            while !was_cut || stepper.replays < 2 {
                assert!(
                    rounds.next().is_some(),
                    "no {form:?} replay was cut: {:?}",
                    device.stats()
                );
                let (outcome, is_cut) = stepper.run(&stream, &rig, form)?;
                was_cut = outcome.map(|()| is_cut)?;
            }
            stepper.check(&reader)?;
            // At the last launch of the next replay.
            let offered = u64::from((stepper.replays + 1) * (1 + Stepper::LAUNCHES));
            plot.plant(offered - 1, Fault::Fail);
            let (outcome, is_cut) = stepper.run(&stream, &rig, form)?;
            fails(outcome, Driver, &["planted"]);
            fails(read(&reader, &stepper.early), Poisoned, &["planted"]);
            fails(read(&reader, &stepper.late), Poisoned, &["planted"]);
            if is_cut {
                continue 'forms;
            }
        }
    }
    Ok(())
}

fn a_mark_with_no_work_on_one_side_changes_nothing(cx: &Context) -> Outcome {
    let (device, stream) = with_auto(cx)?;
    stream.mark();
    assert_eq!(block_on(stream.record().report())?.ending, Ending::Immediate);
    let (latch, ops) = (Latch::hold(&stream)?, stream.total_ops());
    stream.mark();
    let task = Task::start(stream.record());
    latch.open();
    task.finish()?;
    works(&stream);
    assert_eq!((device.stats().marked, stream.total_ops()), (0, ops + 2));
    Ok(())
}
