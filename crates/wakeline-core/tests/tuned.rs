//! Each field of the tuned plans, in virtual time.

mod common;

use common::{Machine, Op, WAKE, op, us};
use wakeline_core::*;

/// A machine with an exact timer, after steady runs of 2,048 µs.
fn warm(plan: &str) -> Machine {
    let mut machine = Machine::new(plan);
    machine.oversleep = us(0);
    machine.steady(1, us(2_048));
    machine
}

fn slept(machine: &mut Machine) -> u128 {
    machine.run(1, us(2_048)).report.slept.as_micros()
}

#[test]
fn block_parks_and_spin_spins() {
    let run = warm("block").run(1, us(2_048));
    assert_eq!((run.steps, run.latency), (vec![Step::Park], WAKE));
    assert_eq!(run.report.parked, us(2_048) + WAKE);
    let run = warm("poll").run(1, us(2_048));
    assert_eq!((run.report.spun, run.latency, run.report.parks), (us(2_048), us(0), 0));
}

#[test]
fn park_us_bounds_each_watch() {
    let parks = |plan| warm(plan).run(1, us(2_000)).report.parks;
    assert_eq!((parks("flag:park_us=100"), parks("flag:park_us=500")), (20, 4));
}

#[test]
fn backstop_us_paces_the_queries() {
    let queries = |plan| warm(plan).run(1, us(2_050)).report.backstop_queries;
    assert_eq!((queries("flag"), queries("flag:park_us=900,backstop_us=250")), (2, 8));
}

#[test]
fn margin_us_ends_the_sleep_early() {
    assert_eq!(slept(&mut warm("poll+predict:margin_us=48")), 2_000);
    assert_eq!(slept(&mut warm("flag+predict:margin_us=548")), 1_500);
}

#[test]
fn min_sleep_us_skips_a_short_sleep() {
    assert_eq!(slept(&mut warm("poll+predict:margin_us=48,min_sleep_us=2000")), 2_000);
    assert_eq!(slept(&mut warm("poll+predict:margin_us=48,min_sleep_us=2001")), 0);
}

#[test]
fn max_sleep_us_caps_the_sleep() {
    assert_eq!(slept(&mut warm("poll+predict:max_sleep_us=700")), 700);
}

#[test]
fn window_is_how_long_a_short_run_counts() {
    let mut machine = warm("poll+predict:margin_us=24,window=3");
    machine.run(1, us(1_024));
    let sleeps: Vec<_> = (0..4).map(|_| slept(&mut machine)).collect();
    assert_eq!(sleeps, [1_000, 1_000, 1_000, 2_024]);
}

#[test]
fn oversleeping_lowers_the_estimate() {
    let mut machine = warm("poll+predict:margin_us=48");
    machine.oversleep = us(200);
    assert_eq!(machine.run(1, us(2_048)).report.ending, Ending::Sleep);
    let run = machine.run(1, us(2_048));
    assert_eq!((run.report.ending, run.latency), (Ending::Spin, us(0)));
}

#[test]
fn only_identical_work_is_predicted() {
    let mut machine = warm("poll+predict");
    let same = op(1, us(2_048));
    for other in [&[Op { size: 1, ..same }][..], &[same, same]] {
        assert_eq!(machine.step(other).report.slept, us(0));
    }
    assert_eq!(slept(&mut machine), 1_948);
    machine.rows = 1;
    assert_eq!(slept(&mut machine), 0);
}

#[test]
fn the_highest_band_reached_wins() {
    let mut machine = Machine::new("spin;rows>=64:flag;rows>=32:block");
    let mut parks = |rows| {
        machine.rows = rows;
        machine.run(1, us(1_000)).report.parks
    };
    assert_eq!([0, 31, 32, 63, 64, 999].map(&mut parks), [0, 0, 1, 1, 10, 10]);
}
