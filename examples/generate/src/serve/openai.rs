//! OpenAI's format: what a client may ask, and what it is told.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::SystemTime;

use serde_json::{Map, Value, json};

/// The body of `POST /v1/completions`.
#[derive(Default)]
pub struct Ask {
    pub prompt: String,
    pub max_tokens: Option<usize>,
    pub stream: bool,
    pub include_usage: bool,
}

impl Ask {
    /// Reads a request to the model called `served`. A field that is null counts as left out.
    pub fn parse(body: &[u8], served: &str) -> Result<Self, Refusal> {
        let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|why| {
            Refusal::new(400, format!("cannot read the body as a JSON object: {}", brief(why)))
        })?;
        if let Some(Value::Object(options)) = fields.get("stream_options").cloned() {
            fields.remove("stream_options");
            fields
                .extend(options.into_iter().map(|(key, it)| (format!("stream_options.{key}"), it)));
        }
        let mut ask = Self::default();
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            let must = |be: &str| {
                Refusal::invalid(name, format!("{name} must be {be}, not {}", brief(value)))
            };
            let flag = || value.as_bool().ok_or_else(|| must("true or false"));
            let only = |neutral: Value| {
                let is_equal = value.as_f64().is_some_and(|it| Some(it) == neutral.as_f64());
                let why = || must(&format!("{neutral} on this server"));
                if is_equal || *value == neutral { Ok(()) } else { Err(why()) }
            };
            match name.as_str() {
                "model" => check_model(value.as_str().ok_or_else(|| must("a string"))?, served)?,
                "prompt" => {
                    // Some clients always send a list.
                    let one =
                        value.as_array().filter(|it| it.len() == 1).map_or(value, |it| &it[0]);
                    ask.prompt = one.as_str().ok_or_else(|| must("one string"))?.into();
                }
                "max_tokens" => {
                    let count = value.as_u64().filter(|count| *count > 0);
                    ask.max_tokens =
                        Some(count.ok_or_else(|| must("a whole number from 1 up"))? as usize);
                }
                "stream" => ask.stream = flag()?,
                "stream_options" => return Err(must("an object")),
                "stream_options.include_usage" => ask.include_usage = flag()?,
                "temperature" | "frequency_penalty" | "presence_penalty" => only(json!(0))?,
                "n" | "best_of" | "top_p" => only(json!(1))?,
                "echo" | "stream_options.include_obfuscation" => only(json!(false))?,
                "logit_bias" => only(json!({}))?,
                "logprobs" => only(json!(null))?,
                "stop" => only(json!([]))?,
                "suffix" => only(json!(""))?,
                // Neither can change which token is the likeliest.
                "seed" | "user" => {}
                _ => {
                    let name = brief(name);
                    return Err(Refusal::invalid(&name, format!("{name:?} is not a known field")));
                }
            }
        }
        Ok(ask)
    }
}

/// A model also answers to the last part of its name or path, in either case.
fn check_model(asked: &str, served: &str) -> Result<(), Refusal> {
    let short = served.rsplit(['/', '\\']).find(|part| !part.is_empty()).unwrap_or(served);
    if [served, short].iter().any(|name| name.eq_ignore_ascii_case(asked.trim())) {
        return Ok(());
    }
    let why = format!("there is no model {:?}: this server has {served:?}", brief(asked));
    Err(Refusal { status: 404, ..Refusal::invalid("model", why).code("model_not_found") })
}

/// The start of a client's text, to quote in a refusal.
pub fn brief(text: impl Display) -> String {
    let text = text.to_string();
    text.char_indices().nth(120).map_or(text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

/// Some of a completion's text. The last piece says how the completion finished.
pub struct Piece {
    pub text: String,
    pub finish: Option<Finish>,
}

#[derive(Clone, Copy)]
pub struct Finish {
    /// Whether the end-of-text token came, which counts among the completion's tokens.
    pub ended: bool,
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
}

/// Writes one request's answer.
pub struct Answer {
    /// The fields that all its objects share.
    head: Value,
    include_usage: bool,
}

impl Answer {
    pub fn new(model: &str, include_usage: bool) -> Self {
        let id = format!("cmpl-{:032x}", fastrand::u128(..));
        let head =
            json!({ "id": id, "object": "text_completion", "created": now(), "model": model });
        Self { head, include_usage }
    }

    /// The answer that is not streamed, from a piece with all the text.
    pub fn whole(&self, piece: &Piece) -> Value {
        self.object(Some(piece), piece.finish)
    }

    /// The server-sent events of a piece, or of a fault that came too late for a status.
    pub fn events(&self, piece: &Result<Piece, Refusal>) -> String {
        let event = |data: &dyn Display| format!("data: {data}\n\n");
        let piece = match piece {
            Ok(piece) => piece,
            Err(refusal) => return event(&refusal.json()),
        };
        let mut events = event(&self.object(Some(piece), None));
        if piece.finish.is_some() {
            if self.include_usage {
                events += &event(&self.object(None, piece.finish));
            }
            events += &event(&"[DONE]");
        }
        events
    }

    fn object(&self, choice: Option<&Piece>, usage: Option<Finish>) -> Value {
        let mut object = self.head.clone();
        let choices = choice.into_iter().map(|Piece { text, finish }| {
            let reason = finish.map(|finish| if finish.ended { "stop" } else { "length" });
            json!({ "index": 0, "text": text, "logprobs": null, "finish_reason": reason })
        });
        object["choices"] = choices.collect();
        object["usage"] =
            json!(usage.map(|Finish { prompt_tokens, completion_tokens, .. }| json!({
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            })));
        object
    }
}

/// The body of `GET /v1/models`. A model's files do not say when it was made.
pub fn models(served: &str) -> Value {
    let model = json!({ "id": served, "object": "model", "created": 0, "owned_by": "generate" });
    json!({ "object": "list", "data": [model] })
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}

/// An error, with its HTTP status.
pub struct Refusal {
    pub status: u16,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: u16, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// The request's `field` is at fault.
    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self { param: Some(field.into()), ..Self::new(400, message) }
    }

    /// The server or its device is at fault, which whoever runs it is told too.
    pub fn fault(why: impl Display) -> Self {
        _ = writeln!(io::stderr(), "generate: a request failed: {why}");
        Self::new(500, format!("the request failed: {why}"))
    }

    pub fn code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn json(&self) -> Value {
        let Self { status, message, param, code } = self;
        let kind = match status {
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        json!({ "error": { "message": message, "type": kind, "param": param, "code": code } })
    }
}
