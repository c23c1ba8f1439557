//! What the command prints.

use serde_json::json;

use crate::tiny::{END, Tiny};
use crate::{generate, json, stdout};

#[test]
fn a_character_that_spans_tokens_is_printed_whole() {
    let folder = Tiny::saying("é😀 日本".bytes().map(usize::from)).folder();
    let run = |count| stdout(generate("a", folder.path()).args(["--tokens", count]));
    assert_eq!(run("13"), "aé😀 日本\n");
    // The text ends inside the last character.
    assert_eq!(run("12"), "aé😀 日\u{fffd}\n");
}

#[test]
fn the_end_of_the_text_stops_the_loop_and_is_not_printed() {
    let folder = Tiny::saying([104, 105, END, 33]).folder();
    assert_eq!(stdout(&mut generate("a", folder.path())), "ahi\n");
    let outcome = json(&mut generate("a", folder.path()));
    assert_eq!((&outcome["tokens"], &outcome["text"]), (&json!([104, 105, END]), &json!("hi")));
    // A measurement keeps its length.
    let compared = json(generate("a", folder.path()).args(["--compare", "--tokens", "4"]));
    assert_eq!(compared["tokens"], json!([104, 105, END, 33]));
}

#[test]
fn the_waits_are_the_loops_alone_and_one_for_each_token() {
    let folder = Tiny::new(1).folder();
    let mut command = generate("A prompt", folder.path());
    let outcome = json(command.args(["--tokens", "9"]).env("WAKELINE_WAIT", "block"));
    let count = |name: &str| outcome["waits"][name].as_u64().unwrap();
    assert_eq!((count("waits"), count("immediate") + count("ended_parked")), (9, 9));
    let reasons = outcome["waits"]["parked_because"].as_object().unwrap().values();
    assert_eq!(reasons.map(|it| it.as_u64().unwrap()).sum::<u64>(), count("ended_parked"));
    // In seconds, and within the loop's own time.
    let seconds = 9.0 / outcome["tokens_per_second"].as_f64().unwrap();
    assert!(outcome["waits"]["parked"].as_f64().unwrap() <= seconds, "{outcome}");
}

#[test]
fn compare_gives_each_plan_its_own_way_of_waiting() {
    let folder = Tiny::new(2).folder();
    let command = || {
        let mut command = generate("a", folder.path());
        command.args(["--compare", "--tokens", "25"]);
        command
    };
    let compared = json(&mut command());
    let [auto, block, spin] = &compared["plans"].as_array().unwrap()[..] else { panic!() };
    assert_eq!([&auto["plan"], &block["plan"], &spin["plan"]], ["auto", "block", "spin"]);
    assert_eq!((&block["ended_in_spin"], &spin["parked_because"]), (&json!(0.0), &json!({})));
    let plain = &compared["plain"];
    assert_eq!(plain["plan"], "auto");
    for row in [auto, block, spin, plain] {
        let [p50, p99] = ["p50", "p99"].map(|rank| row["resume_us"][rank].as_f64().unwrap());
        let all_steps = 25e6 / row["tokens_per_second"].as_f64().unwrap();
        assert!(0.0 < p50 && p50 <= p99 && p99 < all_steps, "{row}");
        let queueing = row["queue_us"]["mean"].as_f64().unwrap();
        assert!(0.0 < queueing && 25.0 * queueing < all_steps, "{row}");
        assert_eq!(row["host_cpu"].is_number(), cfg!(target_os = "linux"));
    }
    let cores = std::thread::available_parallelism().unwrap().get();
    assert!(compared["pinned"] == cfg!(target_os = "linux") || cores == 1);

    let table = stdout(command().arg("--unpinned"));
    let has = |start| table.lines().any(|line| line.starts_with(start));
    assert!(["steal", "auto", "block", "spin", "plain"].into_iter().all(has), "{table}");
    assert!(!table.contains("pinned"), "{table}");
}

#[test]
fn a_reader_that_has_gone_is_no_error() {
    let folder = Tiny::new(0).folder();
    for flags in [&[][..], &["--json"], &["--compare"]] {
        let (_, writer) = std::io::pipe().unwrap();
        let output = generate("a", folder.path()).args(flags).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error() {
    let (folder, full) = (Tiny::new(0).folder(), std::fs::File::create("/dev/full").unwrap());
    crate::fails(generate("a", folder.path()).stdout(full), &["cannot write the output"]);
}
