//! A stream's hand-overs: from a caller to the feeder, to the driver, and back to those who wait.

use wakeline_core::Signature;
use wakeline_core::loom::kit::*;

use super::driver::{Block, FAULTS, IS_REFUSED, RUNS};
use super::rig::{Setup, WORKER, on_device, queue, queue_on, retire};
use crate::engine::{Burst, Limits, StreamState};
use crate::{Error, ErrorKind, Event, GraphForm, RawStream, Timeline, block_on};

#[test]
fn racing_callers_and_the_feeder_submit_one_at_a_time() {
    on_device(1, |rig| {
        let stream = rig.stream();
        let theirs = stream.clone();
        let other = spawn(move || queue(theirs.state(), 1).unwrap());
        queue(stream.state(), 2).unwrap();
        stream.record().wait().unwrap();
        assert!(rig.driver.tags().contains(&2));
        other.join().unwrap();
    });
}

#[test]
fn memory_is_released_before_a_wait_ends_whoever_queries() {
    on_device(2, |rig| {
        let (stream, released) = (rig.stream(), Arc::new(sync::AtomicBool::new(false)));
        let flag = released.clone();
        rig.driver.pause();
        queue_on(stream.state(), RUNS, Block::on_release(move || flag.store(true, Relaxed)))
            .unwrap();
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
    for fate in [RUNS, IS_REFUSED] {
        on_device(1, move |rig| {
            let (stream, gate) = (rig.stream(), Timeline::new());
            let opened = gate.at(1);
            spawn(move || gate.signal(1));
            stream.wait_for(&opened).unwrap();
            // A refusal is the caller's or the stream's, by who had the turn.
            let outcome = queue(stream.state(), fate)
                .and_then(|()| block_on(stream.reserve(1, 0)))
                .and_then(|()| stream.record().wait());
            assert_eq!(outcome.is_ok(), fate == RUNS);
            assert_eq!(rig.driver.log(), outcome.map_or(vec![], |()| vec![(0, 2)]));
        });
    }
}

#[test]
fn a_query_that_races_a_submission_leaves_no_memory_behind() {
    on_device(2, |rig| {
        let (stream, block) = (rig.stream(), Arc::<Block>::default());
        race(
            stream.state(),
            |state| state.counter.refresh(),
            |state| queue_on(state, RUNS, block.clone()).unwrap(),
        );
        stream.record().wait().unwrap();
        assert_eq!(Arc::strong_count(&block), 1);
    });
}

#[test]
fn a_full_driver_gets_the_rest_after_the_last_handle_has_gone() {
    on_device(1, |rig| {
        let stream = rig.stream();
        rig.driver.pause();
        (0..2).for_each(|_| queue(stream.state(), RUNS).unwrap());
        let driver = rig.driver.clone();
        spawn(move || driver.resume());
        queue(stream.state(), RUNS).unwrap();
        let done = stream.record();
        drop(stream);
        done.wait().unwrap();
        assert_eq!(rig.driver.log(), [(0, 1), (0, 2), (0, 3)]);
    });
}

#[test]
fn a_host_call_runs_between_its_neighbours_unless_the_first_fails() {
    for fate in [RUNS, FAULTS] {
        on_device(1, move |rig| {
            let (stream, seen) = (rig.stream(), Arc::new(std::sync::OnceLock::new()));
            let (driver, theirs) = (rig.driver.clone(), seen.clone());
            rig.driver.pause();
            queue(stream.state(), fate).unwrap();
            let watched = driver.clone();
            stream.call(move || theirs.set(watched.log()).unwrap()).unwrap();
            spawn(move || (driver.resume(), thread::stand_in_for(WORKER)).1);
            let ran = queue(stream.state(), RUNS).and_then(|()| stream.record().wait()).is_ok();
            assert_eq!(ran, fate == RUNS);
            assert_eq!(seen.get(), ran.then_some(&vec![(0, 1)]));
        });
    }
}

#[test]
fn a_host_call_that_races_the_news_of_a_fault_never_runs() {
    on_device(1, |rig| {
        let stream = rig.stream();
        queue(stream.state(), FAULTS).unwrap();
        preempt_at_loads();
        let counter = stream.state().counter.clone();
        spawn(move || (counter.refresh(), thread::stand_in_for(WORKER)).1);
        // It is refused if the fault is known by then.
        _ = stream.call(|| panic!("the call ran"));
        stream.record().wait().unwrap_err();
    });
}

#[test]
fn a_native_wait_passes_on_a_fault_whoever_queries() {
    on_device(1, |rig| {
        let (first, second) = (rig.stream(), rig.stream());
        rig.driver.pause();
        queue(first.state(), FAULTS).unwrap();
        second.wait_for(&first.record()).unwrap();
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
        let mut buffer = rig.buffer(Arc::default());
        for (stream, gate) in [(&first, &opens), (&second, &fails)] {
            stream.wait_for(&gate.at(1)).unwrap();
            stream.fill(buffer.slice_mut(..1).unwrap(), RUNS).unwrap();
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
        spawn(move || device.state().note(&Error::new(ErrorKind::DeviceLost, "planted")));
        let outcome = stream.wait_for(&gate.at(1)).and_then(|()| stream.record().wait());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::DeviceLost);
        // Its drop would end the hold too.
        std::mem::forget(gate);
    });
}

#[test]
fn the_end_of_work_that_races_a_refusal_is_reached() {
    on_device(2, |rig| {
        let stream = rig.stream();
        let (_, end) = race(
            stream.state(),
            |state| queue(state, IS_REFUSED),
            |state| state.end_of_work(Signature::default()),
        );
        retire(end);
    });
}

#[test]
fn a_last_handle_that_races_a_refusal_lets_go_of_the_device() {
    on_device(2, |rig| {
        let stream = rig.stream();
        race(
            &stream.state().clone(),
            |state| queue(state, IS_REFUSED).unwrap_err(),
            |_| drop(stream),
        );
    });
}

#[test]
fn an_adopted_stream_outlives_what_the_device_queues_on_it() {
    for end_of in
        [StreamState::end_of_work, |state: &_, site| StreamState::outcome_of_work(state, site).0]
    {
        on_device(1, move |rig| {
            // SAFETY: this driver looks at no handle.
            let stream = unsafe { rig.device.adopt_stream(RawStream::Cpu, ()) }.unwrap();
            rig.driver.pause();
            let (end, ()) = race(
                &stream.state().clone(),
                move |state| end_of(state, Signature::default()),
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
        queue(stream.state(), RUNS).unwrap();
        stream.mark();
        queue(stream.state(), RUNS).unwrap();
        let event = stream.record().plan(crate::WaitPlan::auto());
        let device = spawn(move || driver.resume());
        event.wait().unwrap();
        device.join().unwrap();
    });
}

#[test]
fn a_backlog_that_drains_as_a_list_keeps_its_order_against_a_push_and_a_record() {
    for (second, expected) in [(2, &[1, 2, 3, 4][..]), (IS_REFUSED, &[1])] {
        Setup { preemptions: 1, depth: 8, form: GraphForm::Reference }.run(move |rig| {
            let (stream, gate, woken) = (rig.stream(), Timeline::new(), Arc::<Token>::default());
            stream.wait_for(&gate.at(1)).unwrap();
            queue(stream.state(), 1).unwrap();
            // Its notification can be asked for only once the list has reached the driver.
            let mut first = stream.record();
            assert!(poll(&mut first, &woken.clone().into()).is_pending());
            [second, 3].into_iter().for_each(|tag| queue(stream.state(), tag).unwrap());
            spawn(move || gate.signal(1));
            let last = queue(stream.state(), 4).map(|()| stream.record());
            woken.take();
            first.wait().unwrap();
            assert_eq!(last.and_then(|last| last.wait()).is_ok(), second != IS_REFUSED);
            retire(stream.state().end_of_work(Signature::default()));
            assert_eq!(rig.driver.tags(), expected);
            assert!(rig.driver.longest_list() >= 4);
        });
    }
}

#[test]
fn work_that_a_burst_has_saved_is_fed_once_for_a_wait_that_races_its_end_or_comes_first() {
    for blocks_in_the_burst in [false, true] {
        Setup { preemptions: 1, depth: 8, form: GraphForm::Reference }.run(move |rig| {
            let (stream, mut burst) = (rig.stream(), Burst::default());
            burst.add(stream.state());
            queue(stream.state(), 1).unwrap();
            assert_eq!(rig.driver.longest_list(), 0, "the work is not being saved");
            let theirs = stream.clone();
            let waiter = spawn(move || theirs.record().wait().unwrap());
            queue(stream.state(), 2).unwrap();
            if !blocks_in_the_burst {
                burst.end();
            }
            waiter.join().unwrap();
            burst.end();
            stream.record().wait().unwrap();
            assert_eq!(rig.driver.tags(), [1, 2]);
        });
    }
}

#[test]
fn a_cancel_that_races_the_feeder_fails_all_that_it_skips() {
    on_device(1, |rig| {
        let (stream, block) = (rig.stream(), Arc::<Block>::default());
        stream.run_ahead(1);
        rig.driver.pause();
        queue(stream.state(), RUNS).unwrap();
        let first = stream.record();
        queue_on(stream.state(), RUNS, block.clone()).unwrap();
        let (second, driver) = (stream.record(), rig.driver.clone());
        spawn(move || driver.resume());
        stream.cancel();
        first.wait().unwrap();
        let succeeded = second.wait().is_ok();
        retire(second.point.clone());
        assert!(!succeeded || rig.driver.log().len() == 2);
        assert_eq!(Arc::strong_count(&block), 1);
    });
}

#[test]
fn a_host_call_that_races_a_cancel_is_over_when_it_retires() {
    on_device(1, |rig| {
        let (stream, ran) = (rig.stream(), Arc::new(sync::AtomicBool::new(false)));
        let (theirs, flag, gone) = (stream.clone(), ran.clone(), Arc::new(Token::default()));
        spawn(move || {
            theirs.cancel();
            // The worker ends only with the device.
            drop(theirs);
            thread::stand_in_for(WORKER);
        });
        let tell = gone.clone();
        let held = Block::on_release(move || tell.give());
        if stream.call(move || drop((flag.store(true, Relaxed), held))).is_ok() {
            retire(stream.state().end_of_work(Signature::of(&[0])));
            let had_run = ran.load(Relaxed);
            gone.take();
            assert_eq!(had_run, ran.load(Relaxed), "the call ran after it had retired");
        }
    });
}

#[test]
fn work_that_needs_what_a_racing_cancel_skips_never_runs() {
    on_device(1, |rig| {
        let (first, second, gate) = (rig.stream(), rig.stream(), Timeline::new());
        let mut buffer = rig.buffer(Arc::default());
        first.wait_for(&gate.at(1)).unwrap();
        first.fill(&mut buffer, 1).unwrap();
        drop(first.record());
        spawn(move || first.cancel());
        let queued = second.fill(buffer.slice_mut(..1).unwrap(), 2);
        queued.and_then(|()| second.record().wait()).unwrap_err();
        retire(second.state().end_of_work(Signature::of(&[0])));
        assert_eq!(rig.driver.tags(), []);
    });
}

#[test]
fn work_that_has_been_waited_for_takes_no_room_in_the_backlog() {
    on_device(1, |rig| {
        let (stream, gate) = (rig.stream(), Timeline::new());
        stream.wait_for(&gate.at(1)).unwrap();
        queue(stream.state(), RUNS).unwrap();
        let done = stream.record();
        gate.signal(1);
        done.wait().unwrap();
        assert_eq!(stream.state().room_for(Limits { ops: 2, bytes: 0 }), Ok(()));
    });
}
