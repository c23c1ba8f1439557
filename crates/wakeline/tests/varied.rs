//! `auto` on a real stream whose work is never the same twice.

#[expect(dead_code, reason = "this test queues its own steps")]
mod common;

use std::time::Duration;

use common::{Steady, making_way};
use wakeline::{Device, Ending, Grid, block_on};

#[test]
fn a_grid_that_grows_with_each_step_is_still_predicted() {
    // A loaded machine only makes it take longer.
    let predicted = (0..50).any(|_| {
        let steady = Steady::new(&Device::open("cpu").unwrap());
        steady.stream.device().assume_a_spare_core();
        (1..=1_000).any(|threads| {
            steady.queue_over(Grid::new(1, threads), 0);
            let report = block_on(making_way(steady.launch(1_000)));
            report.ending == Ending::Spin && report.slept > Duration::ZERO
        })
    });
    assert!(predicted);
}
