//! Fails each driver call of a typical program in turn, in a process of its own.
//!
//! The program carries on past its errors. Every future must resolve, every `Ok` must be right,
//! every `Err` must show the planted code, no rule may be broken, and the threads must end.
//!
//! Most calls only make the context current and restore it. Of those every ninth is failed, or
//! all if `WAKELINE_SIM_SWEEP` is `all`.

use std::process::{self, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{env, fs};

use wakeline::{
    ArgList, Device, Error, Graph, Grid, Result, Threading, Timeline, WaitPlan, block_on,
};

use super::harness::{Tests, eventually, wind_watchdog};
use super::raw::{Api, calls, live, set};
use super::support::{Bench, leaves};

/// Holds `<function>:<nth>` in the process that is to fail that call.
const TARGET: &str = "WAKELINE_SIM_TARGET";
/// The exit code of a program that met an error.
const MET: i32 = 3;
const OUT_OF_MEMORY: i32 = 2;
const ILLEGAL_ADDRESS: i32 = 700;
const UNKNOWN: i32 = 999;

/// Parts of the names of the functions that begin and end every use of the driver.
pub const BINDING: &[&str] =
    &["etCurrent", "hipGetDevice", "hipSetDevice", "CaptureMode", "LastError"];
/// Without these no event follows the work in flight, so its memory can never be known to be idle.
const RECORDING: &[&str] = &["EventCreate", "EventRecord"];
/// The probe's word may still be written if the wait for it fails.
const RELEASING: &[&str] = &["Destroy", "Free", "Unload", "Release", "StreamSynchronize"];

pub fn is_among(parts: &[&str], function: &str) -> bool {
    parts.iter().any(|part| function.contains(part))
}

pub fn add(tests: &mut Tests) {
    use Threading::{Dedicated, Inline};
    for api in Api::BOTH {
        for (name, code, threading, settings) in [
            ("any_call_may_fail", UNKNOWN, Inline, ""),
            ("any_call_may_lack_memory", OUT_OF_MEMORY, Dedicated, "pools=off"),
            ("any_call_may_be_fatal", ILLEGAL_ADDRESS, Inline, ""),
            ("any_call_may_be_silently_fatal", ILLEGAL_ADDRESS, Dedicated, "silent=on"),
        ] {
            let sweep = move |api| match env::var(TARGET) {
                Ok(target) => fail_one(api, threading, &target, code),
                Err(_) => sweep(api, threading),
            };
            tests.add_for(api, &format!("sweep::{name}"), sweep).on(settings);
        }
    }
}

/// The errors that a program has met.
#[derive(Default)]
struct Errors(Vec<Error>);

impl Errors {
    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.0.push(error)).ok()
    }
}

/// Everything is queued before anything is awaited. A call that is refused has no effect, so
/// `expected` follows those that are accepted.
fn program(bench: &Bench, errors: &mut Errors) -> Option<()> {
    let Bench { device, stream: first, .. } = bench;
    let (second, called) = (errors.note(device.stream())?, Arc::new(AtomicBool::new(false)));
    let (mut input, output) =
        (errors.note(block_on(device.pinned(2)))?, errors.note(block_on(device.pinned(2)))?);
    let (mut x, mut y) = (errors.note(block_on(device.alloc(2)))?, errors.note(second.zeros(2))?);
    let mut expected = [0u32; 2];

    input.copy_from_slice(&[10, 20]);
    let written = first.write_from(&mut x, input).accepted();
    let written = errors.note(written.map_err(|(error, _)| error));
    written.is_some().then(|| expected = [10, 20]);
    let start = first.record_timed();
    errors.note(bench.bump(first, &mut x)).inspect(|()| expected = expected.map(|it| it + 1));
    let end = first.record_timed();

    // The driver waits for the first stream, and then the backlog for the call and the gate.
    let copied = errors.note(second.copy(&x, &mut y)).map_or([0; 2], |()| expected);
    let flag = called.clone();
    let call = errors.note(second.call(move || flag.store(true, SeqCst)));
    let gate = Timeline::new();
    errors.note(second.wait_for(&gate.at(1)));
    let pinned = second.download_into(&y, output);
    errors.note(first.write(x.slice_mut(1..).unwrap(), &[5])).inspect(|()| expected[1] = 5);
    drop(first.download(&x));
    let plain = first.download(&x);
    drop((x, y, second));
    gate.signal(1);

    if let Some(host) = errors.note(block_on(pinned)) {
        assert_eq!((&*host, called.load(SeqCst)), (&copied[..], call.is_some()));
    }
    errors.note(block_on(plain)).inspect(|data| assert_eq!(**data, expected));
    written.and_then(|written| errors.note(block_on(written)));
    errors.note(start.wait().and(end.wait()));
    errors.note(device.synchronize().wait())
}

/// A graph of `(n, grid, &mut y)` that sets `y` to `[1, 7]`, and then bumps the first `n` that `grid` covers.
fn graph(Bench { device, kernel, .. }: &Bench) -> Result<Graph> {
    let mut graph = device.graph();
    let (n, grid, mut y) = (graph.param::<u32>(), graph.grid(), graph.slot::<u32>(2));
    let mut one = graph.scratch::<u32>(1);
    graph.fill(&mut y, 7)?;
    graph.fill(&mut one, 1)?;
    graph.copy(&one, y.slice_mut(..1)?)?;
    // SAFETY: the types match, and no replay gives an `n` above 2.
    unsafe { graph.launch(kernel, grid, (n, &mut y)) }?;
    block_on(graph.build())
}

/// Replays on two streams, with each value changed in turn. The graph is dropped in flight.
fn replays(bench: &Bench, errors: &mut Errors) -> Option<()> {
    let (graph, device) = (errors.note(graph(bench))?, &bench.device);
    let streams = [errors.note(device.stream())?, errors.note(device.stream())?];
    let mut ys = [errors.note(streams[0].zeros::<u32>(2))?, errors.note(streams[1].zeros(2))?];
    let mut downloads = Vec::new();
    for (stream, n, threads, y, expected) in [
        (0, 1u32, 2, 0, [2u32, 7]),
        (0, 2, 2, 1, [2, 8]),
        (0, 2, 1, 1, [2, 7]),
        (1, 0, 2, 0, [1, 7]),
    ] {
        let (stream, y) = (&streams[stream], &mut ys[y]);
        // SAFETY: `n` is within `y`.
        let queued = unsafe { stream.replay(&graph, (n, Grid::new(1, threads), &mut *y)) };
        if errors.note(queued).is_some() {
            downloads.push((stream.download(&*y), expected));
        }
    }
    drop((graph, ys, streams));
    for (download, expected) in downloads {
        errors.note(block_on(download)).inspect(|data| assert_eq!(**data, expected));
    }
    Some(())
}

/// Imports the second part of a buffer, works on it under both names, and gives the pools' memory back.
fn imports(bench: &Bench, errors: &mut Errors) -> Option<()> {
    let (device, stream) = (&bench.device, errors.note(bench.device.stream())?);
    let mut theirs = errors.note(stream.upload(&[1u32, 2, 3]))?.split_at(1).unwrap().1;
    let raw = errors.note(theirs.raw())?;
    errors.note(stream.record().wait())?;
    // SAFETY: its one use tracks the buffer that has the memory. As the owner, that buffer would be leaked
    // with work that is lost, and keep the device's threads.
    let mut ours = errors.note(unsafe { device.import::<u32>(raw, 2, ()) })?;
    let mut args = ArgList::new();
    args.push(2u32).push(&mut ours).track(&mut theirs);
    // SAFETY: the types match, and the kernel stays within the buffer.
    let bumped = unsafe { stream.launch(&bench.kernel, Grid::linear(2), args) };
    let expected = errors.note(bumped).map_or([2, 3], |()| [3, 4]);
    let download = stream.download(&theirs);
    drop((ours, theirs));
    errors.note(block_on(download)).inspect(|data| assert_eq!(**data, expected));
    errors.note(block_on(device.trim()))
}

/// Gives the errors and, if the device opened, whether it stayed well.
fn from_open_to_close(api: Api, threading: Threading) -> (Vec<Error>, Option<bool>) {
    let mut errors = Errors::default();
    // This plan makes about the same calls on every run, and fewest where nothing has failed.
    let builder = Device::builder(format!("{api}:1")).threading(threading).wait(WaitPlan::block());
    let Some(device) = errors.note(builder.open()) else { return (errors.0, None) };
    if let Some(bench) = errors.note(Bench::on(device.clone())) {
        program(&bench, &mut errors);
        replays(&bench, &mut errors);
        imports(&bench, &mut errors);
        if !errors.0.is_empty() && device.check().is_ok() {
            let again = device.stream().and_then(|stream| block_on(bench.job(&stream, 1)));
            // A fatal error may have been given by a call whose result nobody needs.
            again.unwrap_or_else(|error| assert!(device.check().is_err(), "{error:?}"));
        }
    }
    errors.note(block_on(device.clone().close()));
    (errors.0, Some(device.check().is_ok()))
}

fn fail_one(api: Api, threading: Threading, target: &str, code: i32) {
    set(&format!("fail={target}:{code}"));
    let (errors, is_well) = from_open_to_close(api, threading);
    let unknowable =
        !errors.is_empty() && (is_among(BINDING, target) || is_among(RECORDING, target));
    if code == ILLEGAL_ADDRESS || unknowable {
        // Memory that is leaked keeps its context, and with it the context's threads.
        eventually("the threads end", || threads().all(|name| name == "wakeline-notify\n"));
    } else {
        eventually("the threads end", || threads().count() == 0);
        // A binding may serve two releases.
        let most = if is_among(BINDING, target) { 2 } else { is_among(RELEASING, target).into() };
        let left = || live().split_terminator(", ").count();
        eventually(&format!("at most {most} of {:?} are left", live()), || left() <= most);
    }
    assert!(is_well != Some(false) || code == ILLEGAL_ADDRESS, "the device has failed: {errors:?}");
    for error in &errors {
        assert!(error.to_string().contains(&format!("({code})")), "{error:?} hides its cause");
    }
    process::exit(if errors.is_empty() { 0 } else { MET });
}

fn threads() -> impl Iterator<Item = String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let names = tasks.filter_map(|task| fs::read_to_string(task.path().join("comm")).ok());
    names.filter(|name| name.starts_with("wakeline-"))
}

fn sweep(api: Api, threading: Threading) {
    let (errors, is_well) = from_open_to_close(api, threading);
    assert!(errors.is_empty() && is_well == Some(true), "{errors:?}");
    leaves("");
    let mut of_graphs = wakeline_sim::abi::names().filter(|name| name.starts_with("cuGraph"));
    assert!(of_graphs.all(|name| (calls(name) > 0) == (api == Api::Cuda)));
    let all =
        env::var("WAKELINE_SIM_SWEEP").is_ok_and(|text| text.trim().eq_ignore_ascii_case("all"));
    let (mut tried, mut met, mut broken) = (0, 0, Vec::new());
    for function in wakeline_sim::abi::names() {
        let stride = if is_among(BINDING, function) && !all { 9 } else { 1 };
        for nth in (1..=calls(function)).step_by(stride) {
            tried += 1;
            wind_watchdog();
            let mut again = Command::new(env::current_exe().unwrap());
            let status = again.env(TARGET, format!("{function}:{nth}")).status().unwrap();
            match status.code() {
                Some(0) => {}
                Some(MET) => met += 1,
                _ => broken.push(format!("{function}:{nth} gave {status}")),
            }
        }
    }
    println!("{tried} of {} calls were failed, and {met} gave an error", calls("*"));
    assert!(broken.is_empty(), "{broken:#?}");
    assert!(met > 30, "only {met} calls mattered");
}
