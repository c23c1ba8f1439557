//! What a good request gets.

use serde_json::{Value, json};

use super::{Server, ask};
use crate::tiny::{CONTEXT, END, Tiny};
use crate::{generate, json};

#[test]
fn a_completion_has_openais_fields_and_the_command_lines_text() {
    let server = Server::start(&Tiny::new(1), &[]);
    let models = server.call("GET", "/v1/models", ()).json();
    assert_eq!(
        (&models["object"], &models["data"][0]["id"]),
        (&json!("list"), &json!(server.name()))
    );

    let expected = json(generate("Wake up", server.name()).args(["--tokens", "16"]));
    let answer = server.post(&json!({ "model": server.name(), "prompt": "Wake up" })).json();
    let choice = json!({ "index": 0, "text": expected["text"], "logprobs": null, "finish_reason": "length" });
    assert_eq!(answer["choices"], json!([choice]));
    assert_eq!(
        answer["usage"],
        json!({ "prompt_tokens": 7, "completion_tokens": 16, "total_tokens": 23 })
    );
    assert_eq!([&answer["object"], &answer["model"]], ["text_completion", server.name()]);
    assert!(answer["id"].is_string() && answer["created"].as_u64() > Some(1_700_000_000));

    // The default length is cut to fit.
    let answer = server.post(&json!({ "prompt": "a".repeat(CONTEXT - 2) })).json();
    assert_eq!(answer["usage"]["total_tokens"], CONTEXT);
}

#[test]
fn a_stream_has_whole_characters_then_the_reason_and_then_the_usage() {
    let script = "é\n😀".bytes().map(usize::from).chain([END, 33]);
    let server = Server::start(&Tiny::saying(script), &[]);
    let pieces = |events: &[Value]| {
        let piece =
            |it: &Value| json!([it["choices"][0]["text"], it["choices"][0]["finish_reason"]]);
        Value::from_iter(events.iter().map(piece))
    };
    let mut body = ask("a", 20, true);
    let all = json!([["é", null], ["\n", null], ["😀", null], ["", "stop"]]);
    assert_eq!(pieces(&server.post(&body).events()), all);

    body["stream_options"] = json!({ "include_usage": true });
    let mut events = server.post(&body).events();
    let last = events.pop().unwrap();
    assert_eq!((&last["choices"], &last["usage"]["completion_tokens"]), (&json!([]), &json!(8)));
    assert!(events.iter().all(|it| it["id"] == last["id"] && it["usage"].is_null()));
    assert_eq!(pieces(&events), all);

    // The text ends inside the last character.
    let cut = json!([["é", null], ["\n", null], ["\u{fffd}", "length"]]);
    assert_eq!(pieces(&server.post(&ask("a", 5, true)).events()), cut);
    assert_eq!(pieces(&[server.post(&ask("a", 20, false)).json()]), json!([["é\n😀", "stop"]]));
}

#[test]
fn neutral_fields_nulls_and_a_byte_order_mark_change_nothing() {
    let server = Server::start(&Tiny::new(1), &[]);
    let expected = server.text("Hi", 16, false);
    let short = server.folder.path().file_name().unwrap().to_str().unwrap().to_uppercase();
    let neutral = json!({
        "model": format!(" {short} "), "prompt": ["Hi"], "max_tokens": 16, "temperature": 0.0,
        "top_p": 1.0, "n": 1, "best_of": 1, "stream": false, "stream_options": {}, "echo": false,
        "frequency_penalty": 0, "presence_penalty": -0.0, "logit_bias": {}, "logprobs": null,
        "stop": [], "suffix": "", "seed": 7, "user": "someone",
    });
    let mut nulls = Value::from_iter(neutral.as_object().unwrap().keys().map(|key| (key, ())));
    nulls["prompt"] = "Hi".into();
    for body in [neutral.to_string(), nulls.to_string(), format!("\u{feff}{neutral:#}\r\n")] {
        let reply = server.call("POST", "/v1/completions", body);
        assert_eq!(reply.json()["choices"][0]["text"], expected, "{}", reply.text);
    }
}
