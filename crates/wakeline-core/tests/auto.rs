//! The `auto` plan on steady work, in virtual time.

mod common;

use common::{Machine, WAKE, us};
use wakeline_core::*;

#[test]
fn steady_work_is_slept_through_and_caught_by_a_short_spin() {
    for took in [200, 2_000, 10_000] {
        let run = Machine::new("auto").steady(1, us(took));
        assert_eq!((run.latency, run.report.ending), (us(0), Ending::Spin), "{took} µs");
        assert!(run.report.spun <= us(15), "{:?}", run.report);
        assert_eq!(run.report.slept + run.report.spun, us(took));
    }
}

#[test]
fn short_work_is_spun_for() {
    let run = Machine::new("auto").steady(1, us(40));
    assert_eq!((run.latency, run.report.slept, run.report.spun), (us(0), us(0), us(40)));
}

#[test]
fn unknown_work_parks_after_a_brief_spin() {
    let run = Machine::new("auto").run(1, us(1_000_000));
    assert_eq!((run.report.spun, run.report.parks, run.steps.len()), (us(20), 1, 2));
    assert_eq!(run.report.parked_because, Some(ParkReason::Unknown));
}

#[test]
fn very_long_work_parks_at_once() {
    let run = Machine::new("auto").steady(1, us(1_000_000));
    assert_eq!((run.steps, run.report.parked_because), (vec![Step::Park], Some(ParkReason::Long)));
}

#[test]
fn the_margin_follows_the_machine_both_ways() {
    let mut machine = Machine::new("auto");
    for oversleep in [20, 400, 30] {
        machine.oversleep = us(oversleep);
        for _ in 0..5 {
            machine.steady(1, us(2_000));
        }
        let run = machine.run(1, us(2_000));
        assert_eq!(run.latency, us(0), "oversleeping {oversleep} µs");
        assert!(run.report.spun <= us(15), "{:?}", run.report);
    }
}

#[test]
fn a_few_very_late_timers_do_not_lengthen_the_spin() {
    let mut machine = Machine::new("auto");
    for round in 0..200 {
        machine.oversleep = us(if round % 4 == 0 { 1_500 } else { 60 });
        let run = machine.run(1, us(2_000));
        assert!(run.report.spun <= us(45), "round {round}: {:?}", run.report);
    }
}

#[test]
fn each_signature_has_its_own_forecast() {
    let mut machine = Machine::new("auto");
    for round in 0..200u64 {
        let (kernel, took) = if round.count_ones() % 2 == 0 { (1, 200) } else { (2, 2_000) };
        let run = machine.run(kernel, us(took));
        assert!(round < 50 || (run.latency == us(0) && run.report.spun <= us(15)), "{round}");
    }
}

#[test]
fn a_surprise_costs_one_wake_and_leaves_the_forecast_alone() {
    for (surprise, reason) in [(100, None), (20_000, Some(ParkReason::Overdue))] {
        let mut machine = Machine::new("auto");
        machine.steady(1, us(2_000));
        let run = machine.run(1, us(surprise));
        assert_eq!((run.latency, run.report.parked_because), (WAKE, reason));
        assert!(run.report.spun <= us(70), "{:?}", run.report);
        assert_eq!(machine.run(1, us(2_000)).latency, us(0));
    }
}

#[test]
fn a_lasting_change_is_learnt() {
    let mut machine = Machine::new("auto");
    machine.steady(1, us(2_000));
    assert_eq!(machine.steady(1, us(500)).latency, us(0));
    assert_eq!(machine.steady(1, us(5_000)).latency, us(0));
}

#[test]
fn one_wait_spins_at_a_time_and_an_abandoned_lease_expires() {
    let machine = Machine::new("auto");
    let step = |wait: &mut Wait| wait.step(machine.clock.now(), false, &machine.core);
    let mut first = machine.start(1);
    assert!(matches!(step(&mut first), Step::Spin(_)));
    let mut second = machine.start(2);
    assert_eq!(step(&mut second), Step::Park);
    assert_eq!(second.report().parked_because, Some(ParkReason::OtherSpinner));
    first.cancel(&machine.core);
    assert!(matches!(step(&mut machine.start(3)), Step::Spin(_)));
    assert_eq!(step(&mut machine.start(4)), Step::Park);
    machine.clock.advance(us(100));
    assert!(matches!(step(&mut machine.start(5)), Step::Spin(_)));
}

#[test]
fn time_that_other_tasks_take_between_slices_is_not_counted_as_spun() {
    let machine = Machine::new("auto");
    let mut wait = machine.start(1);
    assert_eq!(wait.step(Time::ZERO, false, &machine.core), Step::Spin(Time::ZERO + us(20)));
    wait.step(Time::ZERO + us(5_000), true, &machine.core);
    assert_eq!(wait.report().spun, us(20));
}

#[test]
fn a_start_that_was_not_observed_teaches_nothing() {
    let mut machine = Machine::new("auto");
    let mut work = Work::new(Signature::of(&[1]), Time::ZERO);
    work.timed = false;
    let wait = Wait::new(&machine.plan, work, Time::ZERO, &machine.estimator);
    wait.learn(Finish::Seen(Time::ZERO + us(2_000)), &mut machine.estimator);
    assert!(matches!(machine.start(1).step(Time::ZERO, false, &machine.core), Step::Spin(_)));
}

#[test]
fn churn_evicts_cold_signatures_and_keeps_hot_ones() {
    let mut machine = Machine::new("auto");
    machine.steady(1, us(2_000));
    machine.steady(2, us(2_000));
    for kernel in 3..20_000 {
        machine.run(kernel, us(30));
        if kernel % 16 == 0 {
            assert_eq!(machine.run(1, us(2_000)).latency, us(0));
        }
    }
    assert_eq!(machine.run(2, us(2_000)).report.slept, us(0));
}
