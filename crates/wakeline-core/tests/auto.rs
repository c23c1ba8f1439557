//! The `auto` plan, in virtual time.

mod common;

use common::{Machine, WAKE, us};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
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
}

#[test]
fn very_long_work_parks_at_once() {
    assert_eq!(Machine::new("auto").steady(1, us(1_000_000)).steps, [Step::Park]);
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
fn jittered_work_parks_at_once() {
    let mut machine = Machine::new("auto");
    for round in 0..200 {
        let run = machine.run(1, us(1_600 + round * 337 % 800));
        assert!(round < 8 || run.steps == [Step::Park], "round {round}: {:?}", run.steps);
    }
}

#[test]
fn a_surprise_costs_one_wake_and_leaves_the_forecast_alone() {
    for surprise in [100, 20_000] {
        let mut machine = Machine::new("auto");
        machine.steady(1, us(2_000));
        let run = machine.run(1, us(surprise));
        assert_eq!(run.latency, WAKE);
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
fn spinning_rests_when_it_keeps_running_out() {
    // As on one core: the work gets done only once the waiter stops spinning.
    let mut machine = Machine::new("auto");
    let mut spins = 0;
    for _ in 0..700 {
        let mut wait = machine.start(1);
        while let Step::Spin(until) = wait.step(machine.clock.now(), false, &machine.budget) {
            machine.clock.advance_to(until);
        }
        machine.clock.advance(us(5));
        wait.step(machine.clock.now(), true, &machine.budget);
        wait.learn(None, &mut machine.estimator);
        spins += u32::from(wait.report().spun > us(0));
    }
    assert_eq!(spins, 60);
}

#[test]
fn one_wait_spins_at_a_time_and_an_abandoned_lease_expires() {
    let machine = Machine::new("auto");
    let step = |wait: &mut Wait| wait.step(machine.clock.now(), false, &machine.budget);
    let mut first = machine.start(1);
    assert!(matches!(step(&mut first), Step::Spin(_)));
    assert_eq!(step(&mut machine.start(2)), Step::Park);
    first.cancel(&machine.budget);
    assert!(matches!(step(&mut machine.start(3)), Step::Spin(_)));
    assert_eq!(step(&mut machine.start(4)), Step::Park);
    machine.clock.advance(us(100));
    assert!(matches!(step(&mut machine.start(5)), Step::Spin(_)));
}

#[test]
fn time_that_other_tasks_take_between_slices_is_not_counted_as_spun() {
    let machine = Machine::new("auto");
    let mut wait = machine.start(1);
    assert_eq!(wait.step(Time::ZERO, false, &machine.budget), Step::Spin(Time::ZERO + us(20)));
    wait.step(Time::ZERO + us(5_000), true, &machine.budget);
    assert_eq!(wait.report().spun, us(20));
}

#[test]
fn a_start_that_was_not_observed_teaches_nothing() {
    let mut machine = Machine::new("auto");
    let mut work = Work::new(Signature::of(&[1]), Time::ZERO);
    work.exact = false;
    let wait = Wait::new(&machine.plan, work, Time::ZERO, &machine.estimator);
    wait.learn(Some(Time::ZERO + us(2_000)), &mut machine.estimator);
    assert_eq!(machine.run(1, us(2_000)).report.slept, us(0));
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

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn auto_is_never_later_than_a_notification_and_its_spin_is_bounded(
        runs in prop::collection::vec((0..3u64, 0..3usize, 1..300u64, 0..500u64), 1..120),
    ) {
        let mut machine = Machine::new("auto");
        for (kernel, size, jitter, oversleep) in runs {
            machine.oversleep = us(oversleep);
            let run = machine.run(kernel, us([0, 2_000, 50_000][size] + jitter));
            prop_assert!(run.latency <= WAKE);
            prop_assert!(run.report.spun <= us(1_200), "{:?}", run.report);
        }
    }
}
