//! The forecast and the budget, on one kernel whose duration varies, in virtual time.

mod common;

use common::{Machine, Noise, Op, Summary, WAKE, micros, op, us};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wakeline_core::*;

/// 600 runs of one kernel, of which 100 warm up.
fn runs(plan: &str, mut each: impl FnMut(u64, &mut Noise) -> Op) -> Summary {
    let mut noise = Noise::new();
    Machine::new(plan).series(100, (0..600).map(|n| vec![each(n, &mut noise)]))
}

#[test]
fn noise_is_spun_across() {
    runs("auto", |_, noise| op(1, noise.around(2_500.0, 0.01))).assert(0.9, 0.05);
    runs("auto", |_, noise| op(1, noise.around(2_500.0, 0.03))).assert(0.85, 0.09);
}

#[test]
fn growth_is_followed() {
    for step in [2, 40] {
        runs("auto", |n, noise| op(1, noise.around((2_000 + n % 200 * step) as f64, 0.002)))
            .assert(0.85, 0.04);
    }
}

#[test]
fn a_beat_of_any_short_period_is_learnt() {
    for period in [2, 3, 7, 16] {
        let took = |n| if n % period == 1 { 1_000.0 } else { 3_000.0 };
        let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
        let all: Vec<_> =
            (0..900).map(|n| (n, machine.run(1, noise.around(took(n), 0.002)))).collect();
        let odd_ones: Vec<_> =
            all.into_iter().skip(100).filter(|(n, _)| n % period == 1).map(|it| it.1).collect();
        Summary::of(&odd_ones).assert(0.9, 0.08);
    }
}

#[test]
fn a_new_size_is_predicted_from_its_neighbours() {
    let curves: [fn(f64) -> f64; 3] =
        [|_| 2_500.0, |x| 1_000.0 + x * 7e3, |x| 2_000.0 + x * x * 2e3];
    for curve in curves {
        let sized = |_, noise: &mut Noise| {
            let x = noise.between(0.0, 1.0);
            Op { size: (x * 1e6) as u64, ..op(1, noise.around(curve(x), 0.002)) }
        };
        runs("auto", sized).assert(0.85, 0.06);
    }
}

#[test]
fn sizes_that_repeat_need_no_curve() {
    let sized = |_, noise: &mut Noise| {
        let size = noise.between(0.0, 4.0) as usize;
        Op { size: size as u64, ..op(1, us([3_000, 1_000, 8_000, 2_000][size])) }
    };
    runs("auto", sized).assert(0.98, 0.03);
}

#[test]
fn rows_are_fitted_and_keys_are_kept_apart() {
    let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
    let mut run = |_| {
        (machine.rows, machine.key) =
            (noise.between(1.0, 500.0) as u64, noise.between(0.0, 2.0) as u64);
        machine.run(1, us(1_000 + machine.rows * [3, 11][machine.key as usize]))
    };
    Summary::of(&(0..600).map(&mut run).collect::<Vec<_>>()[100..]).assert(0.95, 0.03);
}

#[test]
fn a_larger_budget_catches_more() {
    let jittered = |plan| runs(plan, |_, noise| op(1, micros(noise.between(1_600.0, 2_400.0))));
    jittered("auto:cpu=0.3").assert(0.9, 0.3);
    let (default, small) = (jittered("auto"), jittered("auto:cpu=0.05"));
    default.assert(0.35, 0.1);
    assert!(small.cpu <= 0.05 && small.caught < default.caught - 0.1, "{small:?}");
}

#[test]
fn work_that_nothing_predicts_parks_and_says_so() {
    let (mut machine, mut noise) = (Machine::new("auto"), Noise::new());
    let all: Vec<_> =
        (0..300).map(|_| machine.run(1, micros(noise.between(200.0, 20_000.0)))).collect();
    let parked =
        all.iter().filter(|run| run.report.parked_because == Some(ParkReason::Unpredictable));
    assert!(parked.filter(|run| run.steps == [Step::Park]).count() > 200);
}

#[test]
fn a_spell_of_short_work_leaves_no_debt_for_long_work() {
    let mut machine = Machine::new("auto");
    // Too late a timer to sleep in such work, which is then spun for beyond its budget.
    machine.oversleep = us(120);
    let mut noise = Noise::new();
    machine.series(0, (0..3_000).map(|_| vec![op(1, micros(noise.between(90.0, 104.0)))]));
    machine.series(60, vec![vec![op(1, us(5_000))]; 80]).assert(1.0, 0.04);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_work_makes_auto_later_than_a_notification_or_breaks_its_budget(
        cpu in prop::sample::select(vec![0.05, 0.1, 0.3]),
        spells in prop::collection::vec((2_000.0..20_000.0, 0.0..0.6, 1..40u32, 5..80usize), 6..10),
    ) {
        let (mut machine, mut noise, mut all) = (Machine::new(&format!("auto:cpu={cpu}")), Noise::new(), Vec::new());
        for (mean, spread, ops, count) in spells {
            for _ in 0..count {
                machine.oversleep = micros(noise.between(0.0, 500.0 * spread));
                let took = micros(mean * noise.between(1.0 - spread, 1.0 + spread));
                all.push(machine.step(&vec![op(1, took / ops); ops as usize]));
            }
        }
        prop_assert!(all.iter().all(|run| run.latency <= WAKE));
        let summary = Summary::of(&all);
        prop_assert!(summary.cpu <= cpu * 1.05, "{:?}", summary);
    }
}
