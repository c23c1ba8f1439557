//! A pool that is full.

use std::io::Read;

use super::{LONG, LONG_PAGES, Server, ask, long};
use crate::tiny::Tiny;

#[test]
fn a_full_pool_queues_requests_in_order_and_then_gives_429() {
    let pages = (LONG_PAGES + 1).to_string();
    let server = Server::start(&long(2), &["--pages", &pages, "--queue", "2"]);
    let endless = server.send(&ask("a", LONG - 1, false));
    server.wait_until("pages_free", |free| free == 1);
    // What fits runs beside it.
    let expected = server.text("b", 9, false);

    let large = server.send(&ask("b", 20, false));
    server.wait_until("waiting", |waiting| waiting == 1);
    std::thread::scope(|scope| {
        // It would fit the free page, but it came later.
        let small = scope.spawn(|| server.text("b", 9, true));
        server.wait_until("waiting", |waiting| waiting == 2);
        for stream in [false, true] {
            let reply = server.post(&ask("b", 1, stream));
            reply.is_error(429, "the KV pool is full, and so is the queue of 2");
            assert_eq!(reply.headers["retry-after"], "1");
        }
        // A client that hangs up in the queue gives up its place, and its claim on that page.
        drop(large);
        assert_eq!(small.join().unwrap(), expected);
    });

    let (mut large, mut answer) = (server.send(&ask("b", 20, false)), String::new());
    server.wait_until("waiting", |waiting| waiting == 1);
    drop(endless);
    large.read_to_string(&mut answer).unwrap();
    assert!(
        answer.starts_with("HTTP/1.1 200") && answer.contains("\"total_tokens\":21"),
        "{answer}"
    );
}

#[test]
fn a_request_that_could_never_fit_the_pool_is_refused_at_once() {
    let server = Server::start(&Tiny::new(1), &["--pages", "2"]);
    server.post(&ask("a", 32, false)).is_error(400, "the KV pool, which holds 32 tokens");
    assert_eq!(server.post(&ask("a", 31, false)).status, 200);
}

#[cfg(target_os = "linux")]
#[test]
fn a_client_that_does_not_read_holds_no_pages() {
    // Each event has the model's name, so a long one makes the answer more than the sockets can hold.
    let mut tiny = long(0);
    let loud = Vec::from_iter(tiny.row("wte.weight", b'a'.into()).iter().map(|x| 64.0 * x));
    (0..LONG).for_each(|position| tiny.row("wpe.weight", position).copy_from_slice(&loud));
    let folder = tiny.folder();
    let name = format!("{}{}", folder.path().display(), "/.".repeat(1_900));
    let server = Server::spawn(crate::generate("--serve", name), folder);
    let (mut stalled, mut answer) = (server.send(&ask("a", 2_000, true)), String::new());
    server.wait_until("steps_queued", |steps| steps == 2_000);
    server.wait_until("pages_free", |free| free == 4 * LONG_PAGES);

    stalled.read_to_string(&mut answer).unwrap();
    assert!(answer.len() > 7_500_000 && answer.contains("[DONE]"), "{} bytes", answer.len());
}
