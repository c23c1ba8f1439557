#[macro_use]
mod raw;

mod compilers;
mod contexts;
mod faults;
mod graph_rules;
mod graphs;
mod harness;
mod injection;
mod interop;
mod loading;
mod params;
mod programs;
mod relays;
mod rules;
mod stalls;
mod streams;
mod suite;
mod support;
mod sweep;
mod ticks;
mod vendors;

use std::process::ExitCode;

pub fn main() -> ExitCode {
    if let Some(code) = suite::serve() {
        return code;
    }
    let mut tests = harness::Tests::default();
    let topics = [
        rules::add,
        graph_rules::add,
        injection::add,
        loading::add,
        vendors::add,
        compilers::add,
        params::add,
        programs::add,
        contexts::add,
        streams::add,
        relays::add,
        graphs::add,
        stalls::add,
        ticks::add,
        faults::add,
        sweep::add,
        interop::add,
        suite::add,
    ];
    topics.into_iter().for_each(|add| add(&mut tests));
    tests.run()
}
