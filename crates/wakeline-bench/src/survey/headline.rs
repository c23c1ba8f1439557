//! The benchmark's main sections, one after another, so that a short run has the best of them whole.

use std::time::{Duration, Instant};

use anyhow::Result;
use wakeline::Device;

use super::{News, Teller};
use crate::clock::Clock;
use crate::plot;
use crate::session::{Session, cases, open_device};
use crate::workload::Workload::{self, *};

const SECTIONS: [Workload; 6] = [Steady2Ms, Steady200Us, Empty, Noise3, ManyKernels, Steady10Ms];
const MOST_ROUNDS: u64 = 5;

pub fn run(selector: &str, time: Duration, tell: Teller) -> Result<()> {
    let (end, names) = (Instant::now() + time, SECTIONS.map(Workload::name));
    let to_do = |from| tell.0(News::ToDo(names[from..].iter().map(|&name| name.into()).collect()));
    to_do(0);
    tell.doing("opening the device");
    let device = open_device(Device::builder(selector))?;
    tell.doing("building and timing a kernel");
    let clock = Clock::of(&device, true)?;
    tell.doing("preparing each way of waiting");
    let session = Session::new(device, clock, true, &[])?;

    let mut cases = cases(&session.runtime, &session.waiters);
    cases.retain(|case| names.contains(&&*case.section));
    cases.sort_by_key(|case| names.iter().position(|name| *name == case.section));
    let (mut slices, mut done) = (vec![Vec::new(); cases.len()], 0);
    for (index, section) in cases.chunk_by(|a, b| a.section == b.section).enumerate() {
        let (start, upto) = (Instant::now(), done + section.len());
        // The first sections have the most waiters.
        let Some(share) = end.checked_duration_since(start).map(|left| left * 2 / 5) else { break };
        for round in 0..=MOST_ROUNDS {
            session.round(round, section, &mut slices[done..upto], |case| {
                tell.doing(format_args!("{}: {}", case.section, case.waiter));
            })?;
            if round == 0 {
                continue;
            }
            let report = session.report(&cases[..upto], &slices[..upto]);
            tell.0(News::Found(serde_json::to_value(&report)?));
            to_do(index + 1);
            if index == 0 && plot::check(names.into_iter()).is_ok() {
                tell.0(News::Plot(plot::draw(&report)?));
            }
            if start.elapsed().mul_f64((round + 2) as f64 / (round + 1) as f64) > share {
                break;
            }
        }
        done = upto;
    }
    tell.doing("closing the device");
    Ok(())
}
