//! Random programs do what a sequential model says.
//!
//! `WAKELINE_MODEL_CALLS` sets how many calls a case makes, and `WAKELINE_MODEL_SEED` its first seed.

use fastrand::Rng;

use super::graphs::has_native_form;
use super::prelude::*;
use crate::context::Stop;
use crate::model::{Settings, Tally, World};

cases! {
    EachMode => [random_programs_keep_the_guarantees, a_lost_device_or_refused_call_gives_no_wrong_ok],
}

/// How many calls the main case makes by default.
const CALLS: u64 = 3500;
/// How often programs run on the devices of one seed.
const ROUNDS: usize = 10;

fn random_programs_keep_the_guarantees(cx: &Context) -> Outcome {
    explore(cx, false, CALLS)
}

fn a_lost_device_or_refused_call_gives_no_wrong_ok(cx: &Context) -> Outcome {
    explore(cx, true, 500)
}

fn explore(cx: &Context, havoc: bool, calls: u64) -> Outcome {
    let calls = setting("WAKELINE_MODEL_CALLS")?.unwrap_or(calls);
    let first = setting("WAKELINE_MODEL_SEED")?.unwrap_or(cx.trial.mode as u64 * 1_000_000);
    let (mut tally, mut seed) = (Tally::default(), first);
    let native = has_native_form(cx)?;
    while tally.calls < calls {
        // Shown even if the process dies.
        eprintln!("WAKELINE_MODEL_SEED={seed}");
        tally += play(cx, seed, havoc, native).map_err(|stop| match stop {
            Stop::Fail(why) => Stop::Fail(format!("WAKELINE_MODEL_SEED={seed} failed {why}")),
            skip => skip,
        })?;
        seed = seed.wrapping_add(1);
    }
    println!("seeds {first}..{seed}: {tally:?}");
    let Tally { succeeded, failed, healed, replays, cancels, .. } = tally;
    let rarest = succeeded.min(failed).min(healed).min(replays).min(cancels);
    assert!(calls < CALLS || rarest > 0, "the programs were too tame");
    Ok(())
}

fn play(cx: &Context, seed: u64, havoc: bool, native: bool) -> Outcome<Tally> {
    let (mut rng, mut tally) = (Rng::with_seed(seed), Tally::default());
    let world = World::open(cx, rng.usize(1..=2), Settings::random(&mut rng, havoc, native))?;
    for _ in 0..ROUNDS {
        tally += world.play(&mut rng)?;
        if world.is_lost() {
            return Ok(tally);
        }
    }
    world.close();
    Ok(tally)
}
