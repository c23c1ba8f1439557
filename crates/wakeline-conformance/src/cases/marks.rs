//! Marks wake a wait while its work goes on, and change no outcome.

use wakeline::{Ending, Raw, RawStream, Report};

use super::prelude::*;

cases! {
    EachMode => [
        a_mark_wakes_the_wait_before_the_rest_is_done,
        a_failure_after_a_mark_ends_the_wait_before_the_mark_is_reached,
    ],
    Once => [
        auto_comes_to_mark_work_that_it_cannot_predict,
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
    // A loaded machine only makes it take longer.
    for round in 0..1_000 {
        let latches = [Latch::hold(&stream)?, Latch::hold(&stream)?];
        let pause = Duration::from_millis(4 + round * 7 % 23);
        let (event, patience) = (stream.record(), Duration::from_millis(1));
        let other = bystander.then(|| event.clone().plan(WaitPlan::block()));
        let report = open_in_turn(event, other, latches, pause, patience)?;
        // It spins only after its mark, so it heard of that while the rest was still held.
        if report.marked && report.spun > Duration::ZERO {
            return Ok(());
        }
    }
    panic!("no wait was woken by a mark: {:?}", stream.device().stats())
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
