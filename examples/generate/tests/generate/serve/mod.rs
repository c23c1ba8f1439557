//! `--serve`, as its clients see it.

mod answers;
mod hang_ups;
mod limits;
mod refusals;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::generate;
use crate::tiny::{Tiny, WIDTH};

/// Only a test that has already failed waits so long.
const GIVE_UP: Duration = Duration::from_secs(120);
/// The context of [`long`], and the pages that it takes.
const LONG: usize = 8192;
const LONG_PAGES: usize = LONG / 16;

/// A model whose context takes minutes to fill, so a request for all of it runs until it is hung up on.
fn long(layers: usize) -> Tiny {
    let mut tiny = Tiny::new(layers);
    tiny.config["n_positions"] = LONG.into();
    let (shape, rows) = tiny.tensors.get_mut("wpe.weight").unwrap();
    (shape[0], *rows) = (LONG, rows.iter().copied().cycle().take(LONG * WIDTH).collect());
    tiny
}

/// Runs `check` for each device that is present and for the simulator's, with what selects that device.
fn on_every_device(check: impl Fn(&dyn Fn(&mut Command))) {
    for info in wakeline::devices() {
        eprintln!("on {info}");
        check(&|command| _ = command.args(["--device", &info.to_string()]));
    }
    #[cfg(target_os = "linux")]
    for device in ["cuda:0", "hip:1"] {
        eprintln!("on the simulated {device}");
        let simulator = wakeline_sim::Setup::new("").install().unwrap();
        check(&|command| _ = simulator.apply(command).args(["--device", device]));
    }
}

struct Server {
    process: Child,
    address: String,
    folder: TempDir,
}

struct Reply {
    status: u16,
    headers: ureq::http::HeaderMap,
    text: String,
}

impl Server {
    fn start(tiny: &Tiny, flags: &[&str]) -> Self {
        Self::start_with(tiny, flags, &|_| {})
    }

    fn start_with(tiny: &Tiny, flags: &[&str], prepare: &dyn Fn(&mut Command)) -> Self {
        let folder = tiny.folder();
        let mut command = generate("--serve", folder.path());
        prepare(command.args(flags));
        Self::spawn(command, folder)
    }

    fn spawn(mut command: Command, folder: TempDir) -> Self {
        let process = command.args(["--port", "0"]).stdout(Stdio::piped()).spawn().unwrap();
        let (mut server, mut line) =
            (Self { process, address: String::new(), folder }, String::new());
        BufReader::new(server.process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let port = line.trim().strip_prefix("listening on http://127.0.0.1:").expect("no address");
        server.address = format!("127.0.0.1:{port}");
        server
    }

    fn name(&self) -> &str {
        self.folder.path().to_str().unwrap()
    }

    fn call(&self, method: &str, path: &str, body: impl ureq::AsSendBody) -> Reply {
        let settings = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
        let agent = settings.timeout_global(Some(GIVE_UP)).build().new_agent();
        let uri = format!("http://{}{path}", self.address);
        let request = ureq::http::Request::builder().method(method).uri(uri).body(body).unwrap();
        let (head, mut body) = agent.run(request).unwrap().into_parts();
        let text = body.read_to_string().unwrap();
        Reply { status: head.status.as_u16(), headers: head.headers, text }
    }

    fn post(&self, body: &Value) -> Reply {
        self.call("POST", "/v1/completions", body.to_string())
    }

    /// The text of a completion that must succeed.
    #[track_caller]
    fn text(&self, prompt: &str, max_tokens: usize, stream: bool) -> String {
        let reply = self.post(&ask(prompt, max_tokens, stream));
        assert_eq!(reply.status, 200, "{}", reply.text);
        let objects = if stream { reply.events() } else { vec![reply.json()] };
        objects.iter().map(|it| it["choices"][0]["text"].as_str().unwrap()).collect()
    }

    /// Sends a request, and leaves the answer to the caller. Dropping the socket hangs up.
    fn send(&self, body: &Value) -> TcpStream {
        let (mut socket, body) = (TcpStream::connect(&self.address).unwrap(), body.to_string());
        let head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close";
        let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        socket.write_all(request.as_bytes()).unwrap();
        socket.set_read_timeout(Some(GIVE_UP)).unwrap();
        socket
    }

    fn stat(&self, name: &str) -> usize {
        self.call("GET", "/stats", ()).json()[name].as_u64().unwrap() as usize
    }

    #[track_caller]
    fn wait_until(&self, name: &str, holds: impl Fn(usize) -> bool) {
        let started = Instant::now();
        while !holds(self.stat(name)) {
            assert!(started.elapsed() < GIVE_UP, "{name} is still {}", self.stat(name));
            // Leaves the cores to the server.
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

impl Reply {
    fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json");
        serde_json::from_str(&self.text).unwrap()
    }

    /// The objects of a stream that has ended well.
    #[track_caller]
    fn events(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream");
        let events = self.text.strip_suffix("data: [DONE]\n\n").expect(&self.text);
        let object = |event: &str| serde_json::from_str(event.strip_prefix("data: ").unwrap());
        events.split_terminator("\n\n").map(|event| object(event).unwrap()).collect()
    }

    /// It must be an error in OpenAI's format, whose message holds `words`. Gives that error.
    #[track_caller]
    fn is_error(&self, status: u16, words: &str) -> Value {
        assert_eq!(self.status, status, "{}", self.text);
        let error = self.json()["error"].take();
        assert!(error["message"].as_str().unwrap().contains(words), "{error} lacks {words:?}");
        assert!(error["type"].is_string() && error.get("param").and(error.get("code")).is_some());
        error
    }
}

fn ask(prompt: &str, max_tokens: usize, stream: bool) -> Value {
    json!({ "prompt": prompt, "max_tokens": max_tokens, "stream": stream })
}
