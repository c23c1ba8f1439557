//! `wakeline report`
//!
//! This process never loads a driver. It runs each part in a child (`runner`, `inside`), which writes
//! a journal of what it does and finds (`record`). The report is saved again as each result comes.

mod group;
mod inside;
mod machine;
mod markdown;
mod page;
mod record;
mod runner;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};
pub use inside::{Request, serve};
use record::{Kind, Part, State};
use runner::Runner;
use serde_json::Value;
use wakeline_hal::NAMES;

#[derive(clap::Args)]
pub struct Options {
    /// The folder for report.md, report.json, the plots and the logs. It is made if need be
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The device to report on, such as cuda or opencl:1 [default: every device, GPUs first]
    #[arg(long, value_name = "D")]
    device: Option<String>,
    /// The most time for the whole report. What does not fit is left out
    #[arg(long, value_name = "M", default_value = "8", value_parser = amount)]
    minutes: f64,
    /// Which parts to run on each device that opens [default: all]
    #[arg(long, value_name = "PARTS", value_delimiter = ',', value_parser = PossibleValuesParser::new(measure_names()))]
    only: Vec<String>,
    /// A part that does not move on for this long has hung, as has a case that takes twice as long
    /// [default: a sixth of the whole time, from 5 to 30]
    #[arg(long, value_name = "SECONDS", value_parser = amount)]
    patience: Option<f64>,
    /// How many of the suite's cases run side by side [default: one for two cores, from 2 to 8]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
}

fn amount(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number| *number > 0.0 && *number <= 10_000.0);
    number.ok_or("it must be a number above 0 and at most 10000, such as 0.5")
}

/// What runs on each device that has opened, in order.
const MEASURES: [Kind; 5] =
    [Kind::Bench, Kind::QueueDepth, Kind::BlockingCalls, Kind::Waits, Kind::Suite];

fn measure_names() -> impl Iterator<Item = PossibleValue> {
    MEASURES.iter().filter_map(ValueEnum::to_possible_value)
}

pub fn run(options: &Options, out: &mut impl Write) -> crate::Result<ExitCode> {
    let mut runner = Runner::new(options, out)?;
    let devices = open(&mut runner, options)?;
    for (place, device) in devices.iter().enumerate() {
        // What a device does not use of its share goes to the later ones.
        let share = match &devices[place + 1..] {
            [] => 1.0,
            later if device.is_gpu && later.iter().all(|it| !it.is_gpu) => 0.85,
            _ => 0.5,
        };
        let end = Instant::now() + runner.time_left().mul_f64(share);
        for index in device.parts.clone() {
            let left = end.saturating_duration_since(Instant::now());
            let is_bench = runner.report.parts[index].part == Kind::Bench;
            runner
                .run(index, if is_bench && device.parts.len() > 1 { left * 2 / 5 } else { left })?;
        }
    }
    runner.finish()
}

/// A device that has opened.
struct Opened {
    is_gpu: bool,
    /// The places of its [`MEASURES`] in the report.
    parts: std::ops::Range<usize>,
}

/// Runs the short parts that come first, and plans the rest.
fn open(runner: &mut Runner<'_>, options: &Options) -> crate::Result<Vec<Opened>> {
    let selector = options.device.as_deref();
    let is_wanted =
        |kind: &Kind| options.only.is_empty() || options.only.contains(&record::name(kind));
    let named = selector.and_then(|text| text.split(':').next()).map(str::trim);
    let named =
        NAMES.into_iter().find(|name| named.is_some_and(|it| it.eq_ignore_ascii_case(name)));
    let backends = NAMES.into_iter().filter(|name| named.is_none_or(|named| named == *name));
    let lists = runner.plan(backends.map(|name| Part::new(Kind::List, name)));
    let machine = runner.plan([Part::new(Kind::Machine, "")]);
    lists.clone().try_for_each(|index| runner.run(index, Duration::MAX))?;

    let listed = runner.report.parts[lists].iter().filter_map(|part| part.found.get("devices"));
    let selectors = match selector {
        Some(selector) => vec![selector.into()],
        None => ranked(listed.filter_map(Value::as_array).flatten().collect()),
    };
    let mut devices = Vec::new();
    for index in runner.plan(selectors.iter().map(|selector| Part::new(Kind::Open, selector))) {
        runner.run(index, Duration::MAX)?;
        let open = &runner.report.parts[index];
        let (device, kind) = (open.subject.clone(), open.found.get("kind").cloned());
        let why = if open.state.is_failure() { "the device did not open" } else { runner::NO_TIME };
        let parts = runner
            .plan(MEASURES.into_iter().filter(is_wanted).map(|kind| Part::new(kind, &device)));
        match kind {
            Some(kind) => devices.push(Opened { is_gpu: kind == "gpu", parts }),
            None => parts.for_each(|index| runner.report.parts[index].end(State::LeftOut, why)),
        }
    }
    runner.run(machine.start, Duration::MAX)?;
    Ok(devices)
}

/// The selectors of these devices, the most valuable first. A second GPU of one model tells little.
fn ranked(devices: Vec<&Value>) -> Vec<String> {
    let rank = |(place, device): (usize, &&Value)| {
        let is_same =
            |other: &&Value| ["backend", "name"].iter().all(|key| other[key] == device[key]);
        let is_twin = devices[..place].iter().any(is_same);
        let rank = (device["kind"] != "gpu", is_twin, device["integrated"] == true, place);
        (rank, device["device"].as_str().unwrap_or_default().to_owned())
    };
    let mut ranked: Vec<_> = devices.iter().enumerate().map(rank).collect();
    ranked.sort();
    ranked.into_iter().map(|(_, selector)| selector).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn each_model_of_gpu_comes_before_its_twins_and_before_the_cpus() {
        let devices = [
            ("cuda", 0, "big", "gpu", false),
            ("cuda", 1, "big", "gpu", false),
            ("vulkan", 0, "soft", "cpu", true),
            ("vulkan", 1, "small", "gpu", true),
            ("opencl", 0, "big", "gpu", false),
        ];
        let devices = devices.map(|(backend, index, name, kind, integrated)| {
            let device = format!("{backend}:{index}");
            json!({ "device": device, "backend": backend, "name": name, "kind": kind, "integrated": integrated })
        });
        let order = super::ranked(devices.iter().collect());
        assert_eq!(order, ["cuda:0", "opencl:0", "vulkan:1", "cuda:1", "vulkan:0"]);
    }
}
