//! What a bad request, a bad flag and a faulty device get.

use serde_json::json;

use super::{Server, ask};
use crate::tiny::{CONTEXT, Tiny};
use crate::{fails, generate};

#[test]
fn a_field_that_cannot_be_honoured_is_named() {
    let server = Server::start(&Tiny::new(0), &[]);
    for (field, value, words) in [
        ("temperature", json!(0.7), "temperature must be 0"),
        ("temperature", json!("0"), "not \"0\""),
        ("top_p", json!(0.5), "top_p must be 1"),
        ("n", json!(2), "n must be 1"),
        ("best_of", json!(2), "best_of must be 1"),
        ("frequency_penalty", json!(1), "must be 0"),
        ("presence_penalty", json!(1), "must be 0"),
        ("echo", json!(true), "echo must be false"),
        ("logprobs", json!(0), "logprobs must be null"),
        ("logit_bias", json!({ "1": 5 }), "logit_bias must be {}"),
        ("stop", json!("\n"), "stop must be []"),
        ("suffix", json!("é".repeat(9_000)), "éé…"),
        ("stream", json!("yes"), "true or false"),
        ("stream_options", json!(true), "an object"),
        ("top_k", json!(5), "\"top_k\" is not a known field"),
        ("model", json!(5), "a string"),
        ("max_tokens", json!(0), "from 1 up"),
        ("max_tokens", json!(-1), "from 1 up"),
        ("max_tokens", json!(1.5), "whole number"),
        ("max_tokens", json!(CONTEXT), "context of 139 tokens: give a max_tokens of 138"),
        ("max_tokens", json!(u64::MAX), "a max_tokens of 138"),
        ("prompt", json!("a".repeat(CONTEXT)), "139 tokens leave no room in the model's context"),
        ("prompt", json!(""), "the prompt is empty"),
        ("prompt", json!(null), "the prompt is empty"),
        ("prompt", json!(["a", "b"]), "one string"),
        ("prompt", json!([97]), "one string"),
    ] {
        for stream in [false, true] {
            let mut body = ask("a", 1, stream);
            body[field] = value.clone();
            assert_eq!(server.post(&body).is_error(400, words)["param"], field);
        }
    }
    assert_eq!(server.stat("steps_queued"), 0);
}

#[test]
fn a_bad_body_model_route_or_method_is_named() {
    let server = Server::start(&Tiny::new(0), &[]);
    let post = |body: &[u8]| server.call("POST", "/v1/completions", body);
    for body in [&b""[..], b"{\"prompt\": ", b"[]", b"{\"prompt\": \"\xff\"}", &[b'['; 9_000]] {
        post(body).is_error(400, "as a JSON object");
    }
    let error = server.post(&json!({ "model": "gpt-4", "prompt": "a" })).is_error(404, "\"gpt-4\"");
    assert_eq!(error["code"], "model_not_found");
    server
        .call("POST", "/v1/chat/completions", "{}")
        .is_error(404, "no route /v1/chat/completions");
    server.call("POST", "/v1/models", "{}").is_error(405, "takes GET, not POST");
    let reply = server.call("GET", "/v1/completions", ());
    reply.is_error(405, "takes POST, not GET");
    assert_eq!(reply.headers["allow"], "POST");

    let padded = |len: usize| format!("{}{}", " ".repeat(len - 14), json!({ "prompt": "a" }));
    assert_eq!(post(padded(256 << 10).as_bytes()).status, 200);
    for body in [padded((256 << 10) + 1), padded(20 << 20)] {
        post(body.as_bytes()).is_error(413, "at most 262144 bytes");
        let unstated = ureq::SendBody::from_owned_reader(std::io::Cursor::new(body));
        server.call("POST", "/v1/completions", unstated).is_error(413, "at most 262144 bytes");
    }
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let server = Server::start(&Tiny::new(0), &[]);
    let serve = || generate("--serve", server.name());
    let port = server.address.split_once(':').unwrap().1;
    fails(serve().args(["--port", port]), &["cannot listen on port", port]);
    fails(serve().args(["--port", "0", "--pages", "0"]), &["--pages must be at least 1"]);
    fails(serve().args(["--port", "0", "--pages", "99999999999"]), &["KV pool", "the most is"]);
    for flag in ["--port", "--pages", "--queue"] {
        fails(generate("a", server.name()).args([flag, "1"]), &[flag, "go with --serve"]);
    }
    for flags in [&["a"][..], &["--tokens", "1"], &["--json"], &["--compare"], &["--unpinned"]] {
        let output = serve().args(["--port", port]).args(flags).output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains("'--serve' cannot be used with"), "{error}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_device_fault_fails_those_that_run_those_that_wait_and_those_that_follow() {
    for silent in ["off", "on"] {
        // A step has 17 kernels, so the fault is some way into the first answer.
        let settings = format!("fault=400:700 silent={silent}");
        let simulator = wakeline_sim::Setup::new(&settings).install().unwrap();
        let flags = ["--device", "cuda", "--pages", "8"];
        let server = Server::start_with(&Tiny::new(1), &flags, &|it| _ = simulator.apply(it));
        let post = || server.post(&ask("a", 100, true));
        let mut replies = std::thread::scope(|scope| {
            [(); 3].map(|()| scope.spawn(post)).map(|client| client.join().unwrap())
        });
        replies.sort_by_key(|reply| reply.status);
        // The first has had its status already, so it ends with an error in place of `[DONE]`.
        let last = replies[0].text.trim_end().lines().last().unwrap();
        assert!(last.starts_with("data: {\"error\"") && last.contains("server_error"), "{last}");
        for reply in replies[1..].iter().chain([&server.post(&ask("a", 1, false))]) {
            reply.is_error(500, "ILLEGAL_ADDRESS");
        }
        assert_eq!(server.stat("pages_free"), 8);
    }
}
