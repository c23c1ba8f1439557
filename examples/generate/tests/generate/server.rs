//! A stand-in for Hugging Face on the loopback interface, which has the one model `tiny/model`.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use crate::tiny::Tiny;

pub const COMMIT: &str = "0123abcd";

/// How the server treats a download of the weights.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Manner {
    #[default]
    Whole,
    /// Promises all, and hangs up halfway.
    HangsUp,
    /// Sends half, as if that were all.
    Short,
    /// Sends half, and waits for the client to go.
    Stalls,
    Busy,
}

#[derive(Default)]
pub struct State {
    pub manner: Manner,
    /// The token that the model needs.
    pub token: Option<&'static str>,
    /// Each as `METHOD PATH`.
    pub requests: Vec<String>,
}

pub struct Server {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start(model: &Tiny) -> Self {
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), model.folder());
        let url = format!("http://{}", listener.local_addr().unwrap());
        let files = ["config.json", "tokenizer.json", "model.safetensors"]
            .map(|name| (name, fs::read(folder.path().join(name)).unwrap()));
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|it| answer(it.unwrap(), &files, &shared))
        });
        Self { url, state }
    }
}

fn answer(mut client: TcpStream, files: &[(&str, Vec<u8>)], state: &Mutex<State>) {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
    let Some(request) = head.first().and_then(|it| it.strip_suffix(" HTTP/1.1")) else { return };
    let (method, path) = request.split_once(' ').unwrap();
    let (manner, token) = {
        let mut state = state.lock().unwrap();
        state.requests.push(request.into());
        (state.manner, state.token)
    };
    let allowed =
        token.is_none_or(|token| head.contains(&format!("authorization: Bearer {token}")));
    let file = |name| &files.iter().find(|(known, _)| *known == name).unwrap().1[..];
    let weights = file("model.safetensors");
    let half = &weights[..weights.len() / 2];
    let whole = |body: &[u8]| format!("200 OK\r\ncontent-length: {}", body.len());
    let empty = |status: &str| (format!("{status}\r\ncontent-length: 0"), &[][..]);

    let (status, body) = match path.split('/').collect::<Vec<_>>()[1..] {
        ["old-name", ref rest @ ..] => {
            empty(&format!("307 Moved\r\nlocation: /tiny/model/{}", rest.join("/")))
        }
        ["tiny", "model", "resolve", "main" | COMMIT, "model.safetensors"] if allowed => {
            empty(&format!(
                "302 Found\r\nlocation: /store\r\nx-repo-commit: {COMMIT}\r\netag: \"redirect\"\r\n\
                 x-linked-etag: \"weights\"\r\nx-linked-size: {}",
                weights.len()
            ))
        }
        ["tiny", "model", "resolve", "main" | COMMIT, name] if allowed => {
            let about = format!("x-repo-commit: {COMMIT}\r\netag: W/\"of-{name}\"");
            (format!("{}\r\n{about}", whole(file(name))), file(name))
        }
        ["store"] => match manner {
            Manner::Whole => (whole(weights), weights),
            Manner::HangsUp | Manner::Stalls => (whole(weights), half),
            Manner::Short => (whole(half), half),
            Manner::Busy => empty("503 Service Unavailable"),
        },
        ["portal", ..] => empty("200 OK"),
        _ => empty("401 Unauthorized"),
    };
    _ = write!(client, "HTTP/1.1 {status}\r\nconnection: close\r\n\r\n");
    if method == "GET" {
        _ = client.write_all(body);
    }
    if (path, manner) == ("/store", Manner::Stalls) {
        _ = client.peek(&mut [0]);
    }
}
