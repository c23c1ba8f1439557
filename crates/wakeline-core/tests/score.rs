//! `auto` is never the wrong default: machines on which its usual ways would harm, in virtual time.

mod common;

use common::{Machine, Noise, Summary, micros, op, us};
use wakeline_core::*;

#[test]
fn a_device_that_needs_the_spinners_core_is_left_to_it() {
    for took in [10, 200, 2_000, 10_000] {
        let round_trip = |plan| {
            let mut machine = Machine::new(plan);
            machine.shares_core = true;
            let steps = vec![vec![op(1, us(took))]; (2_000_000 / (took + 400)) as usize];
            machine.series(0, steps).mean_round_trip
        };
        let rate = round_trip("block").div_duration_f64(round_trip("auto"));
        assert!(rate >= 0.98, "{took} µs: {rate}");
    }
}

#[test]
fn a_rest_says_why_and_ends_once_the_core_is_free() {
    let mut machine = Machine::new("auto");
    machine.shares_core = true;
    let last = (0..1_000).map(|_| machine.run(1, us(2_000))).last().unwrap();
    assert_eq!(last.report.parked_because, Some(ParkReason::NoSpareCore));
    machine.shares_core = false;
    machine.series(700, vec![vec![op(1, us(2_000))]; 800]).assert(1.0, 0.04);
}

#[test]
fn beside_busy_threads_only_short_work_is_spun_for() {
    let mut machine = Machine::new("auto");
    _ = (machine.steady(1, us(2_000)), machine.steady(2, us(30)));
    machine.estimator.note_no_spare_core(machine.clock.now());
    assert_eq!(machine.run(1, us(2_000)).report.parked_because, Some(ParkReason::NoSpareCore));
    assert_eq!(machine.run(2, us(30)).report.ending, Ending::Spin);
    machine.clock.advance(us(1_000_000));
    assert_eq!(machine.run(1, us(2_000)).report.ending, Ending::Spin);
}

#[test]
fn a_spinner_that_keeps_losing_its_core_parks() {
    let machine = &mut Machine::new("auto");
    let stalled = (0..100).filter(|_| {
        let mut wait = machine.start(1);
        let spins = matches!(wait.step(machine.clock.now(), false, &machine.core), Step::Spin(_));
        let finish = machine.clock.now() + us(10);
        machine.clock.advance(if spins { us(3_000) } else { us(60) });
        wait.step(machine.clock.now(), true, &machine.core);
        assert_eq!(wait.was_held_up(Finish::Seen(finish)), spins);
        wait.learn(Finish::Seen(finish), &mut machine.estimator);
        spins
    });
    assert_eq!(stalled.count(), 2);
}

#[test]
fn late_notifications_are_learnt_and_forgotten() {
    for (least, most, latency) in
        [(200.0, 200.0, 1), (2_000.0, 2_000.0, 1), (1_600.0, 2_400.0, 200)]
    {
        let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
        let mut steps = || {
            (0..300).map(|_| vec![op(1, micros(noise.between(least, most)))]).collect::<Vec<_>>()
        };
        machine.lateness = us(1_000);
        let late = machine.series(100, steps());
        assert!(late.median_latency < us(latency), "{least} to {most} µs: {late:?}");
        machine.lateness = us(0);
        machine.series(0, steps());
        assert_eq!(machine.run(2, us(50_000)).wakes, 0, "a parked wait still queries");
    }
}

#[test]
fn under_late_notifications_a_parked_wait_queries() {
    let mut machine = Machine::new("auto");
    machine.lateness = us(1_000);
    (0..4).for_each(|_| drop(machine.run(1, us(2_000))));
    let unknown: Vec<_> =
        (2..20).map(|kernel| machine.run(kernel, us(500 + kernel * 97))).collect();
    assert!(Summary::of(&unknown).median_latency < us(200));
    assert!(unknown.iter().all(|run| run.report.parked_because == Some(ParkReason::Unknown)));
}
