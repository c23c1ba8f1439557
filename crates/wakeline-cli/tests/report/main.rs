//! `wakeline report`, as a user would run it. What needs a driver that misbehaves is in `simulated`.

#[cfg(target_os = "linux")]
mod simulated;
mod support;

use pulldown_cmark::{Event, Options, Parser, Tag};
use support::{Run, command, part};

#[test]
fn the_first_section_and_its_plot_come_long_before_the_end() {
    let mut run = Run::start(command(&["report", "--device", " CPU "]));
    let has_plot =
        |bench: &serde_json::Value| !cfg!(target_os = "linux") || bench["plot"].is_string();
    let report = run.until(|report| {
        let bench = part(report, "cpu:0", "bench");
        bench["found"]["rows"].is_array() && has_plot(bench)
    });
    run.kill();
    let (bench, page) = (part(&report, "cpu:0", "bench"), run.page());
    assert_eq!(bench["found"]["rows"][0]["section"], "steady 2 ms");
    if let Some(plot) = bench["plot"].as_str() {
        assert!(run.file(plot).contains("wakeline auto"));
    }
    assert_eq!(part(&report, "cpu:0", "open")["found"]["completion_word"], true);
    assert!(part(&report, "", "machine")["found"]["thread_cpu_clock_step_us"].as_f64() > Some(0.0));
    // What the killed command has left is whole, and says what it lacks.
    let left = run.report();
    assert!(left["finished"] == false && part(&left, "cpu:0", "suite")["state"] == "pending");
    assert!(
        page.contains("**Unfinished:**") && page.contains("| `cpu:0` | suite | pending |"),
        "{page}"
    );
}

#[test]
fn with_no_time_everything_is_left_out_and_nothing_fails() {
    let mut run = Run::start(command(&["report", "--device", "cpu", "--minutes", "0.001"]));
    let (code, report) = run.end();
    assert_eq!((code, &report["finished"]), (Some(0), &true.into()));
    assert!(report["parts"].as_array().unwrap().iter().all(|part| part["state"] == "left_out"));
    assert!(run.page().contains("| suite | left out | `the time ran out` |"), "{}", run.page());
}

#[test]
fn other_peoples_text_stays_text() {
    let text = "-x` | @EVIL\r\n\n```\n# EVIL <b>EVIL</b> [EVIL](a) \\| ``\u{1b}[2J\n````\n*EVIL*`";
    let mut report = command(&["report", &format!("--device=cpu:{text}")]);
    report.env("WAKELINE_WAIT", text).env("CUDA_VISIBLE_DEVICES", "`");
    let mut run = Run::start(report);
    let (code, report) = run.end();
    assert_eq!((code, &report["machine"]["WAKELINE_WAIT"]), (Some(1), &text.into()));
    let (page, mut in_block, mut spans) = (run.page(), false, 0);
    for event in Parser::new_ext(&page, Options::ENABLE_TABLES) {
        match event {
            Event::Start(tag) => in_block = matches!(tag, Tag::CodeBlock(_)),
            Event::Code(code) => spans += usize::from(code.matches("EVIL").count() == 5),
            Event::Text(_) if in_block => {}
            other => assert!(!format!("{other:?}").contains("EVIL"), "{other:?} in {page}"),
        }
    }
    assert!(spans >= 3, "{page}");
    assert!(!(page + &run.file("printed")).contains('\u{1b}'));
}

#[test]
fn an_unknown_device_is_named_with_those_that_exist() {
    let mut run = Run::start(command(&["report", "--device", "cpu:7"]));
    let (code, report) = run.end();
    assert_eq!((code, &part(&report, "cpu:7", "suite")["state"]), (Some(1), &"left_out".into()));
    let printed = run.file("printed");
    assert!(
        printed.contains("error: cpu:7 open: no device \"cpu:7\": this machine has cpu:0"),
        "{printed}"
    );
}

#[test]
fn bad_options_are_named() {
    let file = env!("CARGO_BIN_EXE_wakeline");
    for (option, code, cause) in [
        ("--minutes=0", 2, "above 0"),
        ("--minutes=nan", 2, "above 0"),
        ("--minutes=1e99", 2, "at most"),
        ("--patience=-1", 2, "above 0"),
        ("--only=open", 2, "queue_depth"),
        ("--minutes=1", 1, "cannot write"),
    ] {
        let output = command(&["report", "--out", file, option]).output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(code) && error.contains(cause), "{option}: {error}");
    }
}
