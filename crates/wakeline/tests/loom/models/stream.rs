//! A stream's hand-overs: from a caller to the feeder, to the driver, and back to those who wait.

#[path = "../shim/driver.rs"]
mod driver;

use driver::Driver;
use driver::Fate::{self, Faults, IsRefused, Runs};

use super::*;
use crate::backend::Origin;
use crate::buffer::{Access, Allocation, Span};
use crate::memory::Block;
use crate::reactor::{Point, Until};
use crate::stream::{Core, Stream};
use crate::workers::Pool;
use crate::{Device, Error, ErrorKind, Event, Priority, RawStream, Result, Signature, Timeline};

struct Rig {
    device: Device,
    driver: Driver,
    /// Host calls run on the thread that is lent to this.
    workers: Arc<Pool>,
}

impl Rig {
    fn stream(&self) -> Stream {
        Stream::new(&self.device, Origin::New(Priority::Normal))
    }
}

/// Runs `body` on a device whose queues take two commands. A stream that never lets go of the
/// device shows as a deadlock.
fn on_device(preemptions: usize, body: impl Fn(&Rig) + Copy + Send + Sync + 'static) {
    let run = move || {
        // The order in which the device's threads start and end is for other models.
        loom::stop_exploring();
        let driver = Driver::new(2);
        let (device, lent) = Device::open(Arc::new(driver.clone()));
        thread::yield_now();
        loom::explore();
        body(&Rig { device, driver, workers: lent.workers });
        lent.chores.work();
        loom::stop_exploring();
    };
    bounded(Some(preemptions), move || crate::sync::thread::spawn(run).join().unwrap());
}

/// Queues a command that alone keeps its memory.
fn queue(stream: &Arc<Core>, fate: Fate) -> Result<u64> {
    stream.queue(fate.command(Arc::default()), &[])
}

/// Blocks until the device has finished with `point`, well or badly.
fn retire(point: Point) {
    let woken = Arc::new(Token::default());
    while let Some(_waiter) = point.counter.wait(point.value, Until::Retired, woken.clone().into())
    {
        woken.take();
        point.counter.refresh();
    }
    assert_eq!(point.outcome(Until::Retired), Some(true));
}

#[test]
fn racing_callers_and_the_feeder_submit_one_at_a_time() {
    on_device(1, |rig| {
        let stream = rig.stream();
        let theirs = stream.clone();
        let other = spawn(move || _ = queue(&theirs, Runs).unwrap());
        let value = queue(&stream, Runs).unwrap();
        stream.record().wait().unwrap();
        assert!(rig.driver.log().contains(&(0, value)));
        other.join().unwrap();
    });
}

#[test]
fn memory_is_released_before_a_wait_ends_whoever_queries() {
    on_device(2, |rig| {
        let (stream, released) = (rig.stream(), Arc::new(crate::sync::AtomicBool::new(false)));
        rig.driver.pause();
        stream.queue(Runs.command(Arc::new(Block(Some(released.clone())))), &[]).unwrap();
        let done = stream.record();
        rig.driver.resume();
        let sees_it_released = move |done: &Event| {
            assert!(!done.is_complete().unwrap() || released.load(Relaxed));
        };
        race(&done, sees_it_released.clone(), sees_it_released);
    });
}

#[test]
fn a_signal_that_races_the_hold_brings_the_feeder_back_and_makes_room() {
    for fate in [Runs, IsRefused] {
        on_device(1, move |rig| {
            let (stream, gate) = (rig.stream(), Timeline::new());
            let opened = gate.at(1);
            spawn(move || gate.signal(1));
            stream.wait(&opened);
            // A refusal is the caller's or the stream's, by who had the turn.
            let outcome = queue(&stream, fate)
                .and_then(|_| stream.wait_for_room())
                .and_then(|()| stream.record().wait());
            assert_eq!(outcome.is_ok(), matches!(fate, Runs));
            assert_eq!(rig.driver.log(), outcome.map_or(vec![], |()| vec![(0, 2)]));
        });
    }
}

#[test]
fn a_query_that_races_a_submission_leaves_no_memory_behind() {
    on_device(2, |rig| {
        let (stream, block) = (rig.stream(), Arc::<Block>::default());
        let command = Runs.command(block.clone());
        race(&*stream, |core| core.counter.refresh(), |core| core.queue(command, &[]).unwrap());
        stream.record().wait().unwrap();
        assert_eq!(Arc::strong_count(&block), 1);
    });
}

#[test]
fn a_full_driver_gets_the_rest_after_the_last_handle_has_gone() {
    on_device(1, |rig| {
        let stream = rig.stream();
        rig.driver.pause();
        (0..2).for_each(|_| _ = queue(&stream, Runs).unwrap());
        let driver = rig.driver.clone();
        spawn(move || driver.resume());
        queue(&stream, Runs).unwrap();
        let done = stream.record();
        drop(stream);
        done.wait().unwrap();
        assert_eq!(rig.driver.log(), [(0, 1), (0, 2), (0, 3)]);
    });
}

#[test]
fn a_host_call_runs_between_its_neighbours_unless_the_first_fails() {
    for fate in [Runs, Faults] {
        on_device(1, move |rig| {
            let (stream, seen) = (rig.stream(), Arc::new(std::sync::OnceLock::new()));
            let (workers, driver, theirs) = (rig.workers.clone(), rig.driver.clone(), seen.clone());
            rig.driver.pause();
            queue(&stream, fate).unwrap();
            let watched = driver.clone();
            stream.call(move || theirs.set(watched.log()).unwrap());
            spawn(move || (driver.resume(), workers.work()).1);
            queue(&stream, Runs).unwrap();
            let ran = stream.record().wait().is_ok();
            assert_eq!(ran, matches!(fate, Runs));
            assert_eq!(seen.get(), ran.then_some(&vec![(0, 1)]));
        });
    }
}

#[test]
fn a_host_call_that_races_the_news_of_a_fault_never_runs() {
    on_device(1, |rig| {
        let stream = rig.stream();
        // From here a job runs where it is spawned.
        rig.workers.abandon();
        queue(&stream, Faults).unwrap();
        race(&*stream, |core| core.counter.refresh(), |core| core.call(|| panic!("the call ran")));
        stream.record().wait().unwrap_err();
    });
}

#[test]
fn a_native_wait_passes_on_a_fault_whoever_queries() {
    on_device(1, |rig| {
        let (first, second) = (rig.stream(), rig.stream());
        rig.driver.pause();
        queue(&first, Faults).unwrap();
        second.wait(&first.record());
        let (after, theirs) = (second.record(), second.record());
        rig.driver.resume();
        spawn(move || assert!(!theirs.is_complete().is_ok_and(|complete| complete)));
        after.wait().unwrap_err();
    });
}

#[test]
fn a_failed_stream_drains_only_after_the_write_that_it_would_have_replaced() {
    on_device(1, |rig| {
        let [(first, opens), (second, fails)] = [(); 2].map(|()| (rig.stream(), Timeline::new()));
        let buffer = Allocation::new(&rig.device, None, 1, None);
        for (stream, gate) in [(&first, &opens), (&second, &fails)] {
            stream.wait(&gate.at(1));
            let written = (Span { allocation: &buffer, bytes: 1 }, Access::Update);
            stream.queue(Runs.command(Arc::default()), &[written]).unwrap();
        }
        let failed = second.record();
        fails.fail("planted");
        failed.wait().unwrap_err();
        spawn(move || opens.signal(1));
        retire(failed.point);
        assert_eq!(rig.driver.log(), [(0, 2)]);
    });
}

#[test]
fn the_loss_of_the_device_ends_a_hold_that_it_races() {
    on_device(1, |rig| {
        let (stream, gate, device) = (rig.stream(), Timeline::new(), rig.device.clone());
        spawn(move || device.core().note(&Error::new(ErrorKind::DeviceLost, "planted")));
        stream.wait(&gate.at(1));
        assert_eq!(stream.record().wait().unwrap_err().kind(), ErrorKind::DeviceLost);
        // Its drop would end the hold too.
        std::mem::forget(gate);
    });
}

#[test]
fn the_end_of_work_that_races_a_refusal_is_reached() {
    on_device(2, |rig| {
        let stream = rig.stream();
        let (_, end) = race(
            &*stream,
            |core| queue(core, IsRefused),
            |core| core.end_of_work(Signature::default()),
        );
        retire(end);
    });
}

#[test]
fn a_last_handle_that_races_a_refusal_lets_go_of_the_device() {
    on_device(2, |rig| {
        let stream = rig.stream();
        race(&stream.clone(), |core| queue(core, IsRefused).unwrap_err(), |_| drop(stream));
    });
}

#[test]
fn an_adopted_stream_outlives_what_the_device_queues_on_it() {
    for end_of in [Core::end_of_work, |core: &_, site| Core::outcome_of_work(core, site).point] {
        on_device(1, move |rig| {
            let stream = Stream::new(&rig.device, Origin::Adopted(RawStream::Cpu, Arc::new(())));
            rig.driver.pause();
            let (end, ()) = race(
                &stream.clone(),
                move |core| end_of(core, Signature::default()),
                |_| drop(stream),
            );
            rig.driver.resume();
            retire(end);
        });
    }
}

#[test]
fn a_wait_with_a_mark_loses_no_wake() {
    on_device(2, |rig| {
        let (stream, driver) = (rig.stream(), rig.driver.clone());
        driver.pause();
        queue(&stream, Runs).unwrap();
        stream.mark_here();
        queue(&stream, Runs).unwrap();
        let event = stream.record().plan(crate::WaitPlan::auto());
        let device = spawn(move || driver.resume());
        event.wait().unwrap();
        device.join().unwrap();
    });
}
