//! Marks, on steps of many operations, in virtual time.

mod common;

use common::{Machine, Noise, Op, Summary, micros, op, recorded, us};
use wakeline_core::*;

/// `count` equal operations that take `total` µs.
fn equal(count: u32, total: f64) -> Vec<Op> {
    vec![op(1, micros(total) / count); count as usize]
}

/// A recorded step of distilgpt2, whose last kernels took about 3,200, 80 and 10 µs of 8,000. Only
/// the totals were recorded, so the long kernel is given a share of each, and the last two a noise.
fn token(total: f64, noise: &mut Noise) -> Vec<Op> {
    let head = noise.around(total * 0.4, 0.02);
    let end = [op(2, head), op(3, noise.around(80.0, 0.1)), op(4, noise.around(10.0, 0.1))];
    [equal(80, total - head.as_secs_f64() * 1e6 - 90.0), end.into()].concat()
}

fn decode(machine: &mut Machine, trace: &str) -> Summary {
    let mut noise = Noise::new();
    machine.series(0, recorded(trace).map(|line| token(line[0], &mut noise)))
}

const TRACES: [&str; 2] =
    [include_str!("traces/decode.txt"), include_str!("traces/decode-growing.txt")];

#[test]
fn a_total_that_nothing_predicts_is_caught_from_a_mark() {
    for (counts, totals) in [
        ((100.0, 100.0), (1_750.0, 3_250.0)),
        ((40.0, 40.0), (1_000.0, 8_000.0)),
        ((40.0, 200.0), (1_750.0, 3_250.0)),
        ((40.0, 200.0), (1_000.0, 8_000.0)),
    ] {
        let mut noise = Noise::new();
        let step =
            |_| equal(noise.between(counts.0, counts.1) as u32, noise.between(totals.0, totals.1));
        let summary = Machine::new("auto").series(50, (0..500).map(step));
        summary.assert(0.8, 0.07);
        assert!(summary.marked > 0.95, "{summary:?}");
    }
}

#[test]
fn the_recorded_steps_need_marks() {
    for trace in TRACES {
        let mut unmarked = Machine::new("auto");
        unmarked.marks = Marks::None;
        let without = decode(&mut unmarked, trace);
        assert!(without.caught < 0.8 && without.cpu <= 0.1, "{without:?}");
        decode(&mut Machine::new("auto"), trace).assert(0.9, 0.04);
    }
}

#[test]
fn a_long_tail_is_slept_in_and_a_near_mark_shortens_the_misses() {
    for trace in TRACES {
        // So slow that the last two kernels do not hide it.
        let mut machine = Machine::new("auto");
        machine.wake = us(130);
        let mut noise = Noise::new();
        let runs: Vec<_> =
            recorded(trace).map(|line| machine.step(&token(line[0], &mut noise))).collect();
        Summary::of(&runs).assert(0.75, 0.1);
        let settled = runs.iter().filter(|run| run.wanted == [3, 2]);
        assert!(settled.clone().count() > runs.len() * 3 / 4);
        assert!(
            settled.clone().filter(|run| run.report.slept > us(2_000)).count() > runs.len() / 2
        );
        assert!(settled.clone().all(|run| run.latency < us(90)));
    }
}

#[test]
fn the_search_finds_the_latest_mark_that_is_early_enough() {
    for (end, expected) in
        [(vec![10; 30], 6..=11), (vec![90], 1..=1), (vec![70, 1, 1, 1, 1, 1, 1], 7..=7)]
    {
        let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
        let mut step = || {
            let mut ops = equal(20, noise.between(2_000.0, 9_000.0));
            ops.extend(end.iter().map(|took| op(2, us(*took))));
            machine.step(&ops)
        };
        let last = (0..200).map(|_| step()).last().unwrap();
        assert!(expected.contains(&last.wanted[0]) && last.wanted[1] == 0, "{:?}", last.wanted);
        assert_eq!((last.latency, last.report.marked, last.wakes), (us(0), true, 1));
    }
}

#[test]
fn steady_steps_and_marks_that_tell_nothing_are_not_marked() {
    assert_eq!(Machine::new("auto").series(0, vec![equal(100, 2_500.0); 100]).marked, 0.0);
    for noisy_one in [0, 1] {
        let mut noise = Noise::new();
        let step = |_| {
            let mut ops = vec![op(1, us(1)), op(2, us(1))];
            ops[noisy_one].took = micros(noise.between(2_000.0, 3_000.0));
            ops
        };
        assert!(Machine::new("auto").series(50, (0..200).map(step)).marked < 0.05);
    }
}

#[test]
fn marks_that_are_placed_a_step_late_serve_as_well() {
    let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
    machine.marks = Marks::Placed([0; 2]);
    let step = |_| {
        let run = machine.step(&equal(100, noise.between(1_000.0, 8_000.0)));
        machine.marks = Marks::Placed(run.wanted);
        run
    };
    Summary::of(&(0..400).map(step).collect::<Vec<_>>()[50..]).assert(0.8, 0.07);
}

#[test]
fn the_users_mark_is_heeded_even_on_long_work_and_blamed_if_it_is_too_late() {
    for (tail, ending, reason) in [
        (100, Ending::Spin, None),
        (5_000, Ending::Spin, None),
        (20, Ending::Park, Some(ParkReason::LateMark)),
    ] {
        let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
        machine.marks = Marks::Given(1);
        for round in 0..30 {
            let run = machine.step(&[op(1, micros(noise.between(1e3, 9e5))), op(2, us(tail))]);
            let Report { marked, parked_because, spun, .. } = run.report;
            assert!(marked && spun <= us(150), "{:?}", run.report);
            assert!(
                round < 2 || (run.report.ending, parked_because) == (ending, reason),
                "{:?}",
                run.report
            );
        }
    }
}

#[test]
fn a_stall_at_the_first_mark_is_forgotten() {
    let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
    let mut step = || equal(100, noise.between(2_000.0, 4_000.0));
    machine.wake = us(3_000);
    while !machine.step(&step()).report.marked {}
    machine.wake = us(50);
    machine.series(100, (0..300).map(|_| step())).assert(0.8, 0.07);
}

#[test]
fn a_mark_that_told_nothing_is_taken_up_once_it_does() {
    let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
    let mut long = || micros(noise.between(1_000.0, 8_000.0));
    machine.series(0, (0..50).map(|_| vec![op(1, us(100)), op(2, long() + us(9_000))]));
    machine.series(350, (0..450).map(|_| vec![op(1, long()), op(2, us(100))])).assert(0.95, 0.03);
}
