//! What a step of 100 launches costs as a graph's replay, and as the same launches one by one.

use std::sync::Arc;

use anyhow::Result;
use wakeline::{Graph, Grid, block_on};

use crate::lab::{Lab, SLOTS};
use crate::report::Slice;
use crate::session::{Case, timed};
use crate::submission::{BARE, BURST, bare, bursts};
use crate::waiters::{AUTO, BLOCK, CALLBACK, Waiter, named};
use crate::workload::empty;

pub const QUEUED: &str = "replay of 100: queueing";
pub const AWAITED: &str = "replay of 100: round trips";
pub const REPLAY: &str = "a replay";
pub const LAUNCHES: &str = "100 launches";

const STEP: usize = 100;

/// Each launch has both of the things that a replay gives: a scalar and a buffer.
fn build(lab: &Lab) -> Result<Graph> {
    let mut graph = lab.stream.device().graph();
    let (slot, mut stamps) = (graph.param::<u32>(), graph.slot::<u64>(SLOTS));
    let (kernel, ticks) = (&lab.kernels[empty(0).kernel], lab.clock.ticks(empty(0)));
    for _ in 0..STEP {
        // SAFETY: the kernel takes these types, and writes only the slot that it is given.
        unsafe { graph.launch(kernel, Grid::new(1, 1), (ticks, slot, &mut stamps)) }?;
    }
    Ok(block_on(graph.build())?)
}

/// Queues the step of this `number`, which is its scalar, so that it differs from the last.
fn step(lab: &Lab, graph: Option<&Graph>, number: usize) -> Result<()> {
    let (stamps, job) = (&mut *lab.stamps.lock().unwrap(), empty(number));
    match graph {
        // SAFETY: the buffer has that slot.
        Some(graph) => Ok(unsafe { lab.stream.replay(graph, (job.slot, stamps)) }?),
        None => (0..STEP).try_for_each(|_| lab.launch_with(job, stamps)),
    }
}

/// Both kinds of row count launches, whichever way those are queued.
pub fn cases(waiters: &[Arc<Waiter>]) -> Result<Vec<Case<'_>>> {
    // The round trips are waited for under `block`, so that no spin counts as their CPU.
    let (lab, parking) = (&*named(waiters, AUTO).lab, &*named(waiters, BLOCK).lab);
    let (graph, mut cases) = (build(lab)?, Vec::new());
    // The first replay on a stream makes its native form, on a worker.
    step(lab, Some(&graph), 0).and(lab.finishes())?;
    for (name, graph) in [(LAUNCHES, None), (REPLAY, Some(graph))] {
        let burst = move || (0..BURST / STEP).try_for_each(|at| step(lab, graph.as_ref(), at));
        cases.push(Case::new(QUEUED, name, Box::new(move |_| bursts(lab, &burst))));
    }
    let Waiter { lab: raw, driver, .. } = &**named(waiters, CALLBACK);
    if driver.launch_bare(empty(0)).transpose()?.is_some() {
        let burst = move || (0..BURST).try_for_each(|_| bare(&**driver));
        cases.push(Case::new(QUEUED, BARE, Box::new(move |_| bursts(raw, burst))));
    }
    for (name, graph) in [(LAUNCHES, None), (REPLAY, Some(build(parking)?))] {
        let measure = move |_| round_trips(parking, graph.as_ref());
        cases.push(Case::new(AWAITED, name, Box::new(measure)));
    }
    Ok(cases)
}

fn round_trips(lab: &Lab, graph: Option<&Graph>) -> Result<Slice> {
    const STEPS: usize = 200;
    step(lab, graph, 0).and(lab.finishes())?;
    block_on(timed(async {
        for number in 0..STEPS {
            step(lab, graph, number)?;
            lab.stream.record().await?;
        }
        Ok(Slice { operations: STEPS * STEP, ..Slice::default() })
    }))
}
