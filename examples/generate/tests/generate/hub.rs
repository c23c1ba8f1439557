//! Downloads and the cache.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use tempfile::TempDir;

use crate::server::{COMMIT, Manner, Server};
use crate::tiny::Tiny;
use crate::{fails, generate, stdout};

/// A server, and an empty cache.
struct Hub {
    server: Server,
    home: TempDir,
}

impl Hub {
    fn new() -> Self {
        let server = Server::start(&Tiny::saying([111, 107]));
        Self { server, home: tempfile::tempdir().unwrap() }
    }

    fn ask(&self, model: &str) -> Command {
        let mut command = generate("a", model);
        command.env("HF_ENDPOINT", &self.server.url).env("HF_HOME", self.home.path());
        command.env("HF_HUB_OFFLINE", "0").args(["--tokens", "2"]);
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--tiny--model").join(path)
    }

    fn behave(&self, manner: Manner) {
        self.server.state.lock().unwrap().manner = manner;
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.server.state.lock().unwrap().requests)
    }
}

#[test]
fn a_model_is_fetched_once_into_the_shared_layout() {
    let hub = Hub::new();
    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
    assert_eq!(fs::read_to_string(hub.cached("refs/main")).unwrap(), COMMIT);
    #[cfg(unix)]
    for (file, blob) in [("model.safetensors", "weights"), ("config.json", "of-config.json")] {
        let link = fs::read_link(hub.cached(&format!("snapshots/{COMMIT}/{file}"))).unwrap();
        assert_eq!(link, PathBuf::from("../../blobs").join(blob));
    }
    let pinned = format!("GET /tiny/model/resolve/{COMMIT}/model.safetensors");
    assert!(hub.take_requests().contains(&pinned));

    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
    assert_eq!(stdout(hub.ask("tiny/model").env("HF_HUB_OFFLINE", "1")), "aok\n");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn the_variables_choose_the_cache() {
    let (hub, other) = (Hub::new(), tempfile::tempdir().unwrap());
    stdout(hub.ask("tiny/model").env("HF_HUB_CACHE", other.path()));
    assert!(other.path().join("models--tiny--model/refs/main").exists());
    stdout(hub.ask("tiny/model").env("HF_HOME", " ").env("XDG_CACHE_HOME", other.path()));
    assert!(other.path().join("huggingface/hub/models--tiny--model/refs/main").exists());
    assert!(!hub.cached("").exists());
}

#[test]
fn a_renamed_model_is_followed() {
    assert_eq!(stdout(&mut Hub::new().ask("old-name")), "aok\n");
}

#[test]
fn a_private_model_needs_its_token() {
    let hub = Hub::new();
    hub.server.state.lock().unwrap().token = Some("made-up");
    fails(&mut hub.ask("tiny/model"), &["HF_TOKEN"]);
    assert_eq!(stdout(hub.ask("tiny/model").env("HF_TOKEN", "made-up")), "aok\n");

    fs::remove_dir_all(hub.cached("")).unwrap();
    fs::write(hub.home.path().join("token"), "made-up\n").unwrap();
    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
}

#[test]
fn a_model_that_cannot_be_had_gives_the_reason_and_leaves_nothing() {
    let hub = Hub::new();
    fails(hub.ask("tiny/model").env("HF_HUB_OFFLINE", "True"), &["tiny/model", "HF_HUB_OFFLINE"]);
    assert_eq!(hub.take_requests(), [""; 0]);
    fails(&mut hub.ask("tiny/unknown"), &["tiny/unknown", "no such model"]);
    fails(&mut hub.ask("portal"), &["check HF_ENDPOINT"]);

    let dead = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", dead.local_addr().unwrap());
    thread::spawn(move || dead.incoming().for_each(drop));
    fails(hub.ask("tiny/model").env("HF_ENDPOINT", &url), &["cannot reach", &url, "seeded"]);
    assert_eq!(fs::read_dir(hub.home.path()).unwrap().count(), 0);
}

#[test]
fn a_download_that_fails_is_not_kept() {
    let hub = Hub::new();
    for (manner, words) in
        [(Manner::HangsUp, "broke off"), (Manner::Short, "broke off"), (Manner::Busy, "503")]
    {
        hub.behave(manner);
        fails(&mut hub.ask("tiny/model"), &["model.safetensors", words]);
        assert!(!hub.cached("blobs/weights").exists());
        assert!(!hub.cached("blobs/weights.incomplete").exists());
    }
    hub.behave(Manner::Whole);
    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
}

#[test]
fn a_download_that_was_killed_is_not_taken_for_whole() {
    let hub = Hub::new();
    hub.behave(Manner::Stalls);
    let mut child = hub.ask("tiny/model").spawn().unwrap();
    while !hub.cached("blobs/weights.incomplete").metadata().is_ok_and(|it| it.len() > 0) {
        assert!(child.try_wait().unwrap().is_none() && !hub.cached("blobs/weights").exists());
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();
    fails(hub.ask("tiny/model").env("HF_HUB_OFFLINE", "1"), &["model.safetensors", "OFFLINE"]);
    hub.behave(Manner::Whole);
    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
}

#[test]
fn deleting_a_damaged_file_mends_the_cache() {
    let hub = Hub::new();
    stdout(&mut hub.ask("tiny/model"));
    let path = hub.cached(&format!("snapshots/{COMMIT}/model.safetensors"));
    fs::File::options().write(true).open(&path).unwrap().set_len(1000).unwrap();
    fails(&mut hub.ask("tiny/model"), &["cut off", "delete it"]);
    fs::remove_file(path).unwrap();
    assert_eq!(stdout(&mut hub.ask("tiny/model")), "aok\n");
}

#[test]
fn commands_that_start_together_share_one_download() {
    let hub = Hub::new();
    let start =
        |_| hub.ask("tiny/model").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    for child in [(); 4].map(start) {
        assert_eq!(child.wait_with_output().unwrap().stdout, b"aok\n");
    }
    assert_eq!(hub.take_requests().iter().filter(|it| *it == "GET /store").count(), 1);
}
