//! The command on the simulated driver, with hangs and crashes planted.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};
use wakeline_sim::{Installed, Setup};

use crate::support::{Run, command, eventually, part};

/// `args` are separated by spaces.
fn on(sim: &Installed, args: &str) -> Command {
    let mut command = command(&Vec::from_iter(args.split(' ')));
    sim.apply(&mut command);
    command
}

fn install(settings: &str) -> Installed {
    Setup::new(settings).install().unwrap()
}

/// The parent of a process that has not ended.
fn parent(process: u32) -> Option<u32> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    fields.next().filter(|state| *state != "Z").and(fields.next())?.parse().ok()
}

fn children(of: u32) -> Vec<u32> {
    let all = fs::read_dir("/proc").unwrap().flatten();
    let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    all.filter(|process| parent(*process) == Some(of)).collect()
}

/// Plants a crash and then a hang in `call`, and expects each to end the part `name` at `step`, and
/// the probe of waits to end as `waits`.
#[track_caller]
fn costs_only(call: &str, name: &str, step: &str, waits: &str) {
    for (mishap, state) in [("crash", "crashed"), ("hang", "hung")] {
        let sim = install(&format!("{mishap}={call}"));
        let only = if name == "open" { "waits" } else { &format!("{name},waits") };
        let mut run =
            Run::start(on(&sim, &format!("report --device cuda:0 --patience 4 --only {only}")));
        let ((code, report), page) = (run.end(), run.page());
        let hit = part(&report, "cuda:0", name);
        assert!(code == Some(1) && hit["state"] == state, "{page}");
        assert!(hit["doing"].as_str().unwrap().contains(step) && page.contains(step), "{page}");
        let trace = if mishap == "hang" { "bench-survey: S" } else { "crash that was asked for" };
        assert!(page.contains(trace), "{page}");
        assert_eq!(part(&report, "", "machine")["state"], "done", "{page}");
        assert_eq!(part(&report, "cuda:0", "waits")["state"], waits, "{page}");
    }
}

#[test]
fn a_device_that_does_not_open_has_the_rest_left_out() {
    costs_only("cuDevicePrimaryCtxRetain", "open", "opening the device", "left_out");
}

#[test]
fn a_compiler_that_hangs_or_crashes_costs_one_part() {
    costs_only("nvrtcCompileProgram", "open", "compiling a kernel", "done");
}

#[test]
fn a_probe_that_hangs_or_crashes_costs_one_part() {
    costs_only("cuMemAlloc_v2", "blocking_calls", "device_memory_allocation", "done");
}

#[test]
fn a_benchmark_that_hangs_or_crashes_costs_one_part() {
    // The probe of waits makes fewer of these calls than the first section's two callbacks do.
    costs_only("cuLaunchHostFunc@120", "bench", "callback", "done");
}

#[test]
fn a_driver_that_does_not_load_costs_only_its_own_devices() {
    for (mishap, state) in [("crash", "crashed"), ("hang", "hung")] {
        let sim = install(&format!("{mishap}=cuInit"));
        let run = Run::start(on(&sim, "report --patience 4"));
        let report = run.until(|report| part(report, "hip:0", "open")["state"] == "done");
        assert_eq!(part(&report, "cuda", "list")["state"], state);
        let opened = report["parts"].as_array().unwrap().iter().filter(|it| it["part"] == "open");
        let opened: Vec<_> = opened.map(|part| part["subject"].as_str().unwrap()).collect();
        assert!(opened[0] == "hip:0" && opened.last() == Some(&"cpu:0"), "{opened:?}");
    }
}

#[test]
fn a_case_that_hangs_or_crashes_costs_only_itself() {
    for (mishap, trace) in [("crash", "crash that was asked for"), ("hang", "wakeline-react: S")] {
        let sim = install(&format!("{mishap}=cuMemcpy3DAsync_v2"));
        let args = "report --device cuda --only suite --patience 2 --minutes 0.2";
        let mut run = Run::start(on(&sim, args));
        let ((code, report), page) = (run.end(), run.page());
        let suite = part(&report, "cuda:0", "suite");
        assert!(code == Some(1) && suite["state"] == "failed" && page.contains(trace), "{page}");
        let results = suite["cases"].as_array().unwrap().iter().map(|case| &case["result"]);
        assert!(
            results.skip_while(|result| *result != "failed").any(|it| it == "passed"),
            "{page}"
        );
    }
}

/// A suite whose cases all hang, with the processes of the part and of those cases.
fn stuck_suite(sim: &Installed, minutes: &str) -> (Run, Vec<u32>) {
    let args =
        format!("report --device cuda --only suite --jobs 3 --patience 100 --minutes {minutes}");
    let run = Run::start(on(sim, &args));
    run.until(|report| part(report, "cuda:0", "suite")["left_out"][0].is_string());
    let processes = eventually("three cases ran", || {
        let part = children(run.child.id()).pop()?;
        Some([children(part), vec![part]].concat()).filter(|all| all.len() == 4)
    });
    (run, processes)
}

/// No part before the suite makes this many, and its first cases make more.
const SOON: &str = "hang=cuMemcpyDtoHAsync_v2@2";

fn await_end(processes: &[u32]) {
    eventually("all have ended", || processes.iter().all(|it| parent(*it).is_none()).then_some(()));
}

#[test]
fn the_end_of_the_time_stops_every_process_and_is_no_failure() {
    let sim = install(SOON);
    let (mut run, processes) = stuck_suite(&sim, "0.1");
    let ((code, report), page) = (run.end(), run.page());
    await_end(&processes);
    let suite = part(&report, "cuda:0", "suite");
    assert!(code == Some(0) && suite["state"] == "cut_short", "{page}");
    assert!(
        page.contains("while at `transfer::") && page.contains("Left out: `transfer::"),
        "{page}"
    );
}

#[test]
fn a_report_that_is_killed_leaves_no_process() {
    let sim = install(SOON);
    let (mut run, processes) = stuck_suite(&sim, "8");
    run.kill();
    await_end(&processes);
    assert_eq!(part(&run.report(), "cuda:0", "suite")["state"], "running");
}

#[test]
fn check_runs_as_many_cases_side_by_side_as_it_is_asked_to() {
    // Each of the three hangs in its first launch, so none makes way for another.
    let sim = install("hang=cuLaunchKernel");
    let mut check = on(&sim, "check --device cuda --jobs 2 a_linear_grid_covers");
    let mut check = check.process_group(0).stdout(Stdio::null()).spawn().unwrap();
    let count = std::panic::catch_unwind({
        let id = check.id();
        move || {
            eventually("two cases ran at once", || (children(id).len() >= 2).then_some(()));
            // Time for a third to start, if it is going to.
            std::thread::sleep(std::time::Duration::from_millis(200));
            children(id).len()
        }
    });
    kill_process_group(Pid::from_child(&check), Signal::KILL).unwrap();
    check.wait().unwrap();
    assert_eq!(count.unwrap(), 2);
}

/// What a report with only that part found.
fn found(setup: Setup, name: &str) -> [Value; 2] {
    let sim = setup.install().unwrap();
    let mut run = Run::start(on(&sim, &format!("report --device cuda --only {name}")));
    let (code, report) = run.end();
    assert_eq!(code, Some(0), "{}", run.page());
    [part(&report, "cuda:0", "open").clone(), part(&report, "cuda:0", name)["found"].clone()]
}

#[test]
fn the_depth_of_a_queue_is_found() {
    let [_, depth] = found(Setup::new("depth=40"), "queue_depth");
    for (name, most) in
        [("launches_behind_a_kernel", 40), ("launches_with_events_behind_a_kernel", 20)]
    {
        let taken = depth[name]["taken"].as_u64().unwrap();
        assert!(
            (most - 3..=most).contains(&taken) && depth[name]["then_blocked"] == true,
            "{depth}"
        );
    }
}

#[test]
fn the_room_behind_a_host_function_is_found() {
    let [_, depth] = found(Setup::new(""), "queue_depth");
    let behind = &depth["launches_behind_the_host"];
    assert!(behind["taken"] == 114 && behind["then_blocked"] == true, "{depth}");
}

#[test]
fn the_calls_that_hold_up_other_threads_are_found() {
    let [_, calls] = found(Setup::new(""), "blocking_calls");
    for (name, blocks) in [
        ("device_memory_allocation", false),
        ("device_memory_free", true),
        ("pinned_memory_free", true),
        ("module_unload", true),
    ] {
        let verdicts = ["waits_for_the_device", "blocks_other_threads"].map(|it| &calls[name][it]);
        assert_eq!(verdicts, [blocks; 2], "{name}: {calls}");
    }
}

#[test]
fn a_wait_that_spins_is_told_from_one_that_sleeps() {
    for (settings, spins) in [("spin=on", true), ("", false)] {
        let [_, waits] = found(Setup::new(settings), "waits");
        assert_eq!(waits["blocking_wait_spins"], spins, "{waits}");
        assert!(
            waits["lateness_after_200_us_of_callback"]["p50_us"].as_f64() >= Some(0.0),
            "{waits}"
        );
    }
}

#[test]
fn a_lesser_machine_gives_a_report_that_says_what_it_lacks() {
    let [open, waits] = found(Setup::new("writes=lost").without("nvrtcCompileProgram"), "waits");
    assert_eq!(open["found"]["completion_word"], json!(false));
    assert!(open["logged"].to_string().contains("a stream write did not arrive"), "{open}");
    assert!(open["found"]["cannot_compile"].as_str().unwrap().contains("NVRTC"), "{open}");
    assert!(waits["blocking_wait_cores"].is_number());
}

#[test]
fn without_a_compiler_cases_run_from_ptx_or_skip_with_that_reason() {
    let setup = Setup::new("").without("nvrtcCompileProgram").without("hiprtcCompileProgram");
    let sim = setup.install().unwrap();
    for (args, expected) in [
        ("cuda launch::", " 0 skipped, 0 failed"),
        ("cuda a_build_error", "it needs NVRTC"),
        ("hip a_block_shares", "it needs hiprtc"),
    ] {
        let output = on(&sim, &format!("check --device {args}")).output().unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.contains(expected), "{text}");
    }
    let mut run = Run::start(on(&sim, "report --device hip --only bench"));
    let (code, report) = run.end();
    assert_eq!(
        (code, &part(&report, "hip:0", "bench")["reason"]),
        (Some(0), &"it needs hiprtc".into())
    );
}
