//! A wait that needs the closure around it to return gives an error, however roundabout the need.

use std::sync::{Mutex, mpsc};

use wakeline::Result;

use super::prelude::*;

cases! {
    EachMode => [
        a_call_cannot_close_its_own_device,
        a_call_cannot_read_a_buffer_that_is_written_behind_it,
        a_call_cannot_wait_through_other_streams_and_devices,
        a_need_that_shows_only_after_the_wait_began_is_found,
        a_call_cannot_wait_for_room_behind_itself,
        two_calls_cannot_wait_for_each_other,
        a_call_and_a_run_cannot_wait_for_each_other,
        a_call_may_wait_for_what_does_not_need_it,
    ],
}

/// A closure in a stream that waits for its orders, so that a case can first queue work behind it.
struct Inside(mpsc::Sender<Orders>, mpsc::Receiver<Result<()>>);

type Orders = Box<dyn FnOnce() -> Result<()> + Send>;

impl Inside {
    fn call(stream: &Stream) -> Result<Self> {
        let ((give, orders), (tell, told)) = (mpsc::channel::<Orders>(), mpsc::channel());
        stream.call(move || _ = tell.send(orders.recv().expect("orders")()))?;
        Ok(Self(give, told))
    }

    fn begin(&self, orders: impl FnOnce() -> Result<()> + Send + 'static) -> &Self {
        self.0.send(Box::new(orders)).expect("the closure listens");
        self
    }

    #[track_caller]
    fn outcome(&self) -> Result<()> {
        self.1.recv_timeout(PATIENCE).expect("the wait inside the call ends")
    }

    #[track_caller]
    fn deadlocks(&self, orders: impl FnOnce() -> Result<()> + Send + 'static) {
        fails(self.begin(orders).outcome(), Deadlock, &["deadlock"]);
    }
}

fn a_call_cannot_close_its_own_device(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    Inside::call(&stream)?.deadlocks(|| block_on(device.close()));
    works(&stream);
    Ok(())
}

fn a_call_cannot_read_a_buffer_that_is_written_behind_it(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (other, mut x) = (device.stream()?, stream.zeros::<u32>(4)?);
    let inside = Inside::call(&stream)?;
    stream.fill(&mut x, 1)?;
    let (data, later) = (other.download(&x), other.download(&x));
    inside.deadlocks(|| block_on(data).map(drop));
    assert_eq!(block_on(later)?, [1; 4], "only the wait fails");
    Ok(())
}

fn a_call_cannot_wait_through_other_streams_and_devices(cx: &Context) -> Outcome {
    let ((device, stream), far) = (cx.open()?, Device::open("cpu")?);
    let (inside, mut last) = (Inside::call(&stream)?, stream.record());
    for device in [&device, &far, &device, &far] {
        let next = device.stream()?;
        next.wait_for(&last)?;
        last = next.record();
    }
    inside.deadlocks(move || far.synchronize().wait());
    Ok(last.wait()?)
}

fn a_need_that_shows_only_after_the_wait_began_is_found(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (other, inside) = (device.stream()?, Inside::call(&stream)?);
    let gate = gate(&other)?;
    other.wait_for(&stream.record())?;
    let end = other.record();
    inside.deadlocks(move || {
        let task = Task::start(end.plan(WaitPlan::block()));
        gate.signal(1);
        task.finish()
    });
    works(&other);
    Ok(())
}

fn a_call_cannot_wait_for_room_behind_itself(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.backlog_limits(1, 1024))?;
    let other = device.stream()?;
    for full in [other, stream.clone()] {
        stream.record().wait()?;
        block_on(stream.reserve(1, 0))?;
        let inside = Inside::call(&stream)?;
        // Refused by the call's own stream, which the call has filled.
        _ = full.wait_for(&stream.record());
        inside.deadlocks(move || block_on(full.reserve(1, 0)));
    }
    Ok(())
}

fn two_calls_cannot_wait_for_each_other(cx: &Context) -> Outcome {
    let ((_, a), b) = (cx.open()?, Device::open("cpu")?.stream()?);
    let (first, second) = (Inside::call(&a)?, Inside::call(&b)?);
    let (a_end, b_end, polled) = (a.record(), b.record(), Timeline::new());
    let go = polled.at(1);
    // A future may yet be given up, so only the other wait is sure to last.
    second.begin(move || go.wait().and_then(|()| a_end.wait()));
    first.deadlocks(move || {
        let task = Task::start(b_end.plan(WaitPlan::block()));
        polled.signal(1);
        task.finish()
    });
    Ok(second.outcome()?)
}

fn a_call_and_a_run_cannot_wait_for_each_other(cx: &Context) -> Outcome {
    let ((device, _), stream) = (cx.open()?, Device::open("cpu")?.stream()?);
    let (inside, end) = (Inside::call(&stream)?, stream.record());
    let (run, next) = (device.run(move || end.wait()), device.run(|| ()));
    inside.deadlocks(|| block_on(next));
    Ok(block_on(run)??)
}

fn a_call_may_wait_for_what_does_not_need_it(cx: &Context) -> Outcome {
    let ((device, a), kept) = (cx.open()?, Arc::new(Mutex::new(None)));
    let (b, earlier) = (device.stream()?, a.record_timed());
    let (inside, gate) = (Inside::call(&a)?, gate(&b)?);
    b.wait_for(&earlier)?;
    let before_the_need = b.record();
    b.wait_for(&a.record())?;
    inside.begin(move || {
        let task = Task::start(before_the_need);
        gate.signal(1);
        task.finish()
    });
    inside.outcome()?;

    // A future that one call has polled and put aside holds up nothing.
    let (first, second, polled) = (Inside::call(&a)?, Inside::call(&b)?, Timeline::new());
    let (a_end, b_end, go, keep) = (a.record(), b.record(), Timeline::new(), kept.clone());
    let (has_polled, may_go) = (polled.at(1), go.at(1));
    first.begin(move || {
        *keep.lock().unwrap() = Some(Task::start(b_end));
        polled.signal(1);
        may_go.wait()
    });
    second.begin(move || {
        has_polled.wait()?;
        let task = Task::start(a_end);
        go.signal(1);
        task.finish()
    });
    Ok(second.outcome().and(first.outcome())?)
}
