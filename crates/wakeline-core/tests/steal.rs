//! Replays recorded spells in which a hypervisor was slow to rouse idle cores.

mod common;

use core::time::Duration;

use common::{Machine, Summary, micros, recorded, us};

/// How long a device's thread waits for more work before it sleeps.
const LINGER: Duration = us(30);

/// Steady 2 ms jobs. A waiter that resumes late finds the device asleep, so its next job starts late.
fn replay(plan: &str, spell: &str) -> Summary {
    let (mut machine, mut asleep) = (Machine::new(plan), true);
    let run = |line: Vec<f64>| {
        let [start, overrun, timer, wake] = [0, 1, 2, 3].map(|column| micros(line[column]));
        (machine.oversleep, machine.wake) = (timer, wake);
        let run = machine.run(1, us(2_000) + overrun + start * asleep.into());
        asleep = run.latency > LINGER;
        run
    };
    Summary::of(&recorded(spell).map(run).collect::<Vec<_>>())
}

#[test]
fn steady_work_is_still_caught_while_time_is_stolen() {
    for (spell, caught) in
        [(include_str!("traces/steal-3.txt"), 0.75), (include_str!("traces/steal-17.txt"), 0.6)]
    {
        let (auto, block) = (replay("auto", spell), replay("block", spell));
        auto.assert(caught, 0.1);
        assert!(auto.mean_round_trip < block.mean_round_trip - us(50), "{auto:?}, {block:?}");
    }
}
