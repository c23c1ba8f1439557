//! Runs the command as a user would.

use std::process::Command;

use serde_json::{Value, json};

const QUICK: &str = "slices_touch_only";

/// How many trials on the CPU device have [`QUICK`] in their name: one for each mode.
fn quick_trials() -> usize {
    let trials = wakeline_conformance::trials(&wakeline::devices()[0]);
    trials.iter().filter(|trial| trial.name().contains(QUICK)).count()
}

fn command(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    command.args(args);
    command
}

/// The exit code, stdout and stderr.
fn run(command: &mut Command) -> (Option<i32>, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

#[test]
fn devices_accounts_for_every_back_end() {
    let (code, text, _) = run(&mut command(&["devices"]));
    assert!(code == Some(0) && text.starts_with("cpu:0"), "{text}");
    let list: Value = serde_json::from_str(&run(&mut command(&["devices", "--json"])).1).unwrap();
    for backend in wakeline::backends() {
        assert!(text.lines().any(|line| line.starts_with(backend.name)), "{text}");
        let side = if backend.devices.is_ok() { "devices" } else { "absent" };
        let entry = list[side].as_array().unwrap().iter().find(|it| it["backend"] == backend.name);
        let why = backend.devices.err().map(|why| why.to_string());
        assert_eq!(entry.unwrap()["reason"].as_str(), why.as_deref());
        assert!(text.contains(&why.unwrap_or_default()), "{text}");
    }
}

#[test]
fn devices_tells_what_kernels_can_use() {
    let text = run(&mut command(&["devices"])).1;
    let list: Value = serde_json::from_str(&run(&mut command(&["devices", "--json"])).1).unwrap();
    for (info, entry) in wakeline::devices().iter().zip(list["devices"].as_array().unwrap()) {
        let lines = Vec::from_iter(text.split_once(&format!("{info} ")).unwrap().1.lines());
        assert!(lines[2].ends_with(&format!("slice alignment {}", info.slice_align)), "{text}");
        let (has, lacks) = lines[3].split_once("lacks").unwrap_or((lines[3], ""));
        for (key, word, claimed) in [
            ("float16", "half", info.float16),
            ("float64", "double", info.float64),
            ("int64_atomics", "64-bit atomics", info.int64_atomics),
            ("subgroups", "subgroups", info.subgroups),
        ] {
            assert_eq!(entry[key], claimed, "{key} of {info}");
            assert_eq!((has.contains(word), lacks.contains(word)), (claimed, !claimed), "{text}");
        }
        assert_eq!(entry["subgroup_size"], json!(info.subgroup_size));
        assert_eq!(entry["max_binding_bytes"], info.max_binding);
        assert_eq!(entry["slice_align_bytes"], info.slice_align);
    }
}

#[test]
fn check_covers_every_device_by_default() {
    let (code, text, _) = run(&mut command(&["check", QUICK]));
    assert_eq!(code, Some(0), "{text}");
    for info in wakeline::devices() {
        assert!(text.contains(&format!("passed  {info} transfer::{QUICK}")), "{text}");
    }
}

#[test]
fn check_prints_a_line_of_json_for_each_case() {
    let mut check = command(&["check", "--device", " CPU ", "--json", QUICK]);
    let (code, text, _) = run(check.env("WAKELINE_WAIT", "nap"));
    let lines: Vec<Value> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let trials = quick_trials();
    assert_eq!((code, lines.len()), (Some(0), trials + 1), "{text}");
    assert!(lines[0]["device"] == "cpu:0" && lines[0]["result"] == "passed", "{text}");
    assert_eq!(lines[trials], json!({ "passed": trials, "skipped": 0, "failed": 0 }));
}

#[test]
#[cfg(unix)]
fn a_case_that_fails_fails_the_check() {
    // A case cannot run without a folder for its output, and this is a file.
    let mut check = command(&["check", "--device", "cpu", QUICK]);
    let (code, text, _) = run(check.env("TMPDIR", env!("CARGO_BIN_EXE_wakeline")));
    assert_eq!(code, Some(1));
    let totals = format!("0 passed, 0 skipped, {} failed\n", quick_trials());
    assert!(text.contains("cannot run") && text.ends_with(&totals), "{text}");
}

#[test]
fn an_unknown_device_or_case_is_an_error() {
    for args in [&["check", "--device", "abacus"][..], &["check", "abacus"]] {
        let (code, text, error) = run(&mut command(args));
        assert_eq!((code, text.as_str()), (Some(1), ""));
        assert!(error.starts_with("error: ") && error.contains("abacus"), "{error}");
    }
}

#[test]
fn an_error_shows_each_cause_once() {
    let (code, _, error) = run(command(&["bench"]).env("WAKELINE_DEVICE", "abacus"));
    assert_eq!((code, error.matches("abacus").count()), (Some(1), 1), "{error}");
    let (code, _, error) = run(&mut command(&["bench", "--plot", "no/such/folder.svg"]));
    assert_eq!((code, error.matches("os error").count()), (Some(1), 1), "{error}");
}

#[test]
fn a_closed_pipe_ends_the_command_quietly() {
    for args in [&["devices"][..], &["check", "--device", "cpu", QUICK]] {
        let (_, closed) = std::io::pipe().unwrap();
        let (code, _, error) = run(command(args).stdout(closed));
        // Another test's child may briefly inherit the reader, and then the write succeeds.
        assert!(matches!(code, Some(0 | 1)) && error.is_empty(), "{code:?}: {error}");
    }
}
