//! The conformance suite on the simulator: all of it, and its quick part on lesser drivers and
//! behind the real compilers.

use std::env;
use std::process::ExitCode;

use wakeline::Device;
use wakeline_conformance::{Trial, Verdict};
use wakeline_sim::Setup;

use super::harness::{REQUEST, Tests, skip};
use super::raw::{Api, calls};
use super::support::leaves;
use super::{ticks, vendors};

/// Cases that exit with handles, or lose a device and so can never know that its memory is idle.
const LEAKING: &[&str] =
    &["exit::", "a_silent_fatal_fault", "a_lost_device", "signals_end_no_sleep"];
const QUICK: &[&str] = &["transfer::", "launch::", "events::", "order::", "memory::"];
const WAITING: &[&str] = &["wait::", "wakers::", "faults::"];
const COMPILING: &[&str] = &["launch::", "input::", "sources::"];
const LESSER: &[(&str, &str)] = &[
    ("no_writes", "writes=off"),
    ("refused_writes", "writes=refused"),
    ("lost_writes", "writes=lost"),
    ("no_pools", "pools=off"),
    ("slow_pools", "pool_delay_ms=1"),
    ("spinning_waits", "spin=on"),
    ("oldest_driver", "cuda=12.0 rocm=5"),
    ("other_driver", "cuda=13.0 rocm=6"),
];
/// Machines that matter to only a few cases.
const NARROW: &[(&str, &str, &[&str])] = &[
    ("coarse_clock", "", &["wait::"]),
    ("old_graphs", "cuda=12.0 reuse=on pool_delay_ms=1", &["graphs::"]),
    ("one_queue", "queues=1", &["events::a_timed_event_tells_when_it_finished"]),
];

/// In a trial's own process, runs it and then looks at what the driver has seen.
pub fn serve() -> Option<ExitCode> {
    let name = env::var(REQUEST).unwrap_or_default();
    if name.contains("::coarse_clock::") {
        ticks::coarsen_the_cpu_clock();
    }
    let code = wakeline_conformance::serve()?;
    if code == ExitCode::SUCCESS && !LEAKING.iter().any(|part| name.contains(part)) {
        leaves("");
        if name.starts_with("cuda::suite::model::") {
            // Only a rare seed would fill the queue behind one.
            assert_eq!(calls("cuLaunchHostFunc"), 0);
        }
        if name.contains("::real_") {
            assert_eq!(calls("nvrtcCompileProgram") + calls("hiprtcCompileProgram"), 0);
        }
    }
    Some(code)
}

pub fn add(tests: &mut Tests) {
    // This process is not on the simulator, so it cannot list the devices.
    let mut info = Device::open("cpu").unwrap().info().clone();
    for api in Api::BOTH {
        info.backend = api.name("cuda", "hip");
        let [first, second] = [0, 1].map(|index| {
            info.index = index;
            wakeline_conformance::trials(&info)
        });
        let spread = |turn: usize| {
            let pairs = first.iter().zip(&second).enumerate();
            pairs.map(move |(at, (first, second))| [first, second][(at + turn) % 2])
        };
        let mut add = |group: &str, trial: &Trial, setup: &Result<Setup, String>| {
            let (name, trial) = (format!("{api}::{group}::{}", trial.name()), trial.clone());
            tests.add(name, move || run(&trial)).with(setup.clone());
        };
        spread(0).for_each(|trial| add("suite", trial, &Ok(Setup::default())));
        let lesser = LESSER.iter().map(|(name, settings)| (*name, Ok(Setup::new(settings)), QUICK));
        let real =
            vendors::compilers(api).into_iter().map(|(name, setup)| (name, setup, COMPILING));
        // HIP's waits are probed, so that from the start there are no notifications.
        let polled = (api == Api::Hip).then(|| ("polled", Ok(Setup::new("spin=on")), WAITING));
        let narrow = NARROW
            .iter()
            .map(|(name, settings, topics)| (*name, Ok(Setup::new(settings)), *topics));
        let groups = lesser.chain(real).chain(polled).chain(narrow);
        for (turn, (group, setup, topics)) in groups.enumerate() {
            let is_wanted = |trial: &&Trial| {
                let name = trial.name();
                // A second `::` comes before a threading mode.
                topics.iter().any(|topic| name.starts_with(topic))
                    && name.matches("::").count() == 1
            };
            spread(turn).filter(is_wanted).for_each(|trial| add(group, trial, &setup));
        }
    }
}

fn run(trial: &Trial) {
    // SAFETY: no precondition. This stops our watchdog, as a trial has its own.
    unsafe { libc::alarm(0) };
    match trial.run() {
        Verdict::Passed => (),
        Verdict::Skipped(why) => skip(&why),
        Verdict::Failed(why) => panic!("on {}: {why}", trial.device()),
        other => panic!("on {}: {other:?}", trial.device()),
    }
}
