//! Prompts, flags and model folders, good and bad.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::tiny::{CONTEXT, Tiny};
use crate::{fails, generate, json};

#[test]
fn a_bad_request_is_refused_before_the_weights_are_read() {
    let folder = Tiny::new(0).folder();
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    let ask = |prompt: &str| generate(prompt, folder.path());
    fails(&mut ask(""), &["the prompt is empty"]);
    fails(ask("a").args(["--tokens", "0"]), &["--tokens must be at least 1"]);
    fails(ask("abc").args(["--tokens", "137"]), &["3 tokens", "context of 139", "--tokens 136"]);
    fails(ask("abc").args(["--tokens", &usize::MAX.to_string()]), &["--tokens 136"]);
    fails(&mut ask(&"a".repeat(CONTEXT)), &["139 tokens", "no room"]);
    fails(ask("a").args(["--device", "cpu:7"]), &["cpu:7"]);
    fails(&mut ask("a"), &["cannot read", "model.safetensors"]);
}

#[test]
fn the_default_length_is_cut_to_fit() {
    let folder = Tiny::new(0).folder();
    let count =
        |len| json(&mut generate(&"a".repeat(len), folder.path()))["waits"]["waits"].clone();
    assert_eq!([count(1), count(CONTEXT - 2)], [50, 2]);
}

#[test]
fn the_seeded_model_needs_no_files_and_has_a_token_for_each_byte() {
    fails(generate("é b", "seeded").args(["--tokens", "1021"]), &["4 tokens", "context of 1024"]);
}

#[test]
fn a_model_that_is_no_folder_and_no_name_is_refused() {
    for name in ["./missing", "/missing/model", "a/b/c", "../missing", "two words", ""] {
        let folder = tempfile::tempdir().unwrap();
        fails(generate("a", name).current_dir(folder.path()), &["neither a folder nor"]);
    }
    let folder = Tiny::new(0).folder();
    fails(&mut generate("a", folder.path().join("config.json")), &["give the model's folder"]);
}

#[test]
fn a_config_that_cannot_be_run_is_refused() {
    for (field, value, words) in [
        ("model_type", json!("llama"), "\"llama\", and only \"gpt2\""),
        ("activation_function", json!("relu"), "activation_function is \"relu\""),
        ("tie_word_embeddings", json!(false), "tie_word_embeddings is false"),
        ("n_head", json!(0), "multiples of 4"),
        ("n_head", json!(2), "multiples of 4"),
        ("n_embd", json!(0), "sizes are 0"),
        ("vocab_size", json!(100_000_000), "too large"),
        ("vocab_size", json!(50), "the tokenizer does not fit"),
        ("n_positions", json!(200), "[139, 132], but config.json says [200, 132]"),
        ("n_layer", json!(1), "no tensor \"h.0.ln_1.weight\""),
        ("n_layer", json!("six"), "config.json"),
    ] {
        let mut tiny = Tiny::new(0);
        tiny.config[field] = value;
        fails(&mut generate("a", tiny.folder().path()), &[words]);
    }
}

#[test]
fn a_file_that_is_cut_off_is_named() {
    for (file, words) in [
        ("model.safetensors", "cut off"),
        ("tokenizer.json", "as a tokenizer"),
        ("config.json", "cannot run"),
    ] {
        let folder = Tiny::new(0).folder();
        let whole = fs::read(folder.path().join(file)).unwrap();
        for len in [0, 20, whole.len() - 1] {
            fs::write(folder.path().join(file), &whole[..len]).unwrap();
            fails(&mut generate("a", folder.path()), &[file, words]);
        }
    }
}

#[test]
fn weights_may_have_a_prefix_and_half_precision() {
    let tiny = Tiny::new(1);
    let (folder, expected) = (tiny.folder(), json!(tiny.continuation("ab", 8)));
    let with = |prefix, dtype| {
        fs::write(folder.path().join("model.safetensors"), tiny.weights(prefix, dtype)).unwrap();
        let mut command = generate("ab", folder.path());
        command.args(["--tokens", "8"]);
        command
    };
    for (prefix, dtype) in [("transformer.", Dtype::F32), ("", Dtype::F16), ("", Dtype::BF16)] {
        assert_eq!(json(&mut with(prefix, dtype))["tokens"], expected, "{dtype:?}");
    }
    fails(&mut with("", Dtype::I32), &["holds I32"]);
}
