//! The forward pass on every back end.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::LazyLock;

use serde_json::json;

use crate::tiny::{CONTEXT, Tiny};
use crate::{generate, json};

const PROMPT: &str = "Wake up";

/// As many tokens as the context holds.
static EXPECTED: LazyLock<Vec<usize>> =
    LazyLock::new(|| Tiny::new(2).continuation(PROMPT, CONTEXT - PROMPT.len()));

fn check(device: &str, prepare: impl Fn(&mut Command) -> &mut Command) {
    let run = |tiny: &Tiny, prompt, count: usize, flags: &[&str]| {
        let folder = tiny.folder();
        let mut command = generate(prompt, folder.path());
        command.args(["--device", device, "--tokens", &count.to_string()]).args(flags);
        let outcome = json(prepare(&mut command));
        assert_eq!(outcome["device"], device);
        outcome["tokens"].clone()
    };
    assert!(BTreeSet::from_iter(&*EXPECTED).len() > 30, "a model that repeats itself shows little");
    let tiny = Tiny::new(2);
    assert_eq!(run(&tiny, PROMPT, EXPECTED.len(), &[]), json!(*EXPECTED), "{device}");
    // This fails unless plain launches give what the replays do.
    assert_eq!(run(&tiny, PROMPT, 12, &["--compare"]), json!(EXPECTED[..12]), "{device}");

    // Of equal logits the first wins, whichever threads hold them.
    let mut tied = Tiny::saying([70]);
    let row = tied.row("wte.weight", 70).to_vec();
    for twin in [71, 130, 198] {
        tied.row("wte.weight", twin).copy_from_slice(&row);
    }
    assert_eq!(run(&tied, "a", 1, &[]), json!([70]), "{device}");
}

#[test]
fn every_device_matches_the_reference() {
    for info in wakeline::devices() {
        check(&info.to_string(), |command| command);
    }
}

/// The other tests get the native form, where a device has one.
#[test]
fn the_reference_form_of_graphs_gives_the_same_tokens() {
    check("cpu:0", |command| command.env("WAKELINE_GRAPHS", "reference"));
}

#[cfg(target_os = "linux")]
#[test]
fn simulated_cuda_and_hip_match_the_reference() {
    let simulator = wakeline_sim::Setup::new("").install().unwrap();
    for device in ["cuda:0", "hip:1"] {
        check(device, |command| simulator.apply(command));
    }
}

#[test]
fn the_wgsl_translates_for_metal() {
    use naga::back::msl;
    use naga::valid::{Capabilities, ValidationFlags, Validator};

    let module = naga::front::wgsl::parse_str(include_str!("../../src/kernels/gpt2.wgsl")).unwrap();
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::empty());
    let analysis = validator.validate(&module).unwrap();
    let options = msl::Options { lang_version: (3, 0), ..Default::default() };
    let (_, written) =
        msl::write_string(&module, &analysis, &options, &Default::default()).unwrap();
    assert_eq!(written.entry_point_names.into_iter().map(Result::unwrap).count(), 10);
}
