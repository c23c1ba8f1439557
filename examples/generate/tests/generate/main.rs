//! Runs the command as a user would, on tiny models that the tests write. Nothing is downloaded.

mod devices;
mod hub;
mod input;
mod output;
mod reference;
mod serve;
mod server;
mod tiny;

use std::process::Command;

use serde_json::Value;

/// The command on `cpu`, with none of the user's settings, and no way to the network.
fn generate(prompt: &str, model: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("HF_") || upper.ends_with("_PROXY") || upper == "WAKELINE_WAIT" {
            command.env_remove(name);
        }
    }
    command.env("WAKELINE_DEVICE", "cpu").env("HF_HUB_OFFLINE", "1");
    command.env("HF_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/no-cache"));
    command.arg(prompt).arg("--model").arg(model);
    command
}

#[track_caller]
fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--json"))).unwrap()
}

/// The command must fail with one line that holds all of `words`, and print nothing else.
#[track_caller]
fn fails(command: &mut Command, words: &[&str]) {
    let output = command.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), error.lines().count()), (Some(1), 1), "{error}");
    assert!(words.iter().all(|word| error.contains(word)), "{error} lacks {words:?}");
    assert!(output.stdout.is_empty());
}
