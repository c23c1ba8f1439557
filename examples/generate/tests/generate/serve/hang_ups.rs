//! Clients that hang up, on every device.

use std::io::Read;
use std::net::Shutdown::Both;
use std::net::TcpStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{LONG, LONG_PAGES, Server, ask, long, on_every_device};
use crate::tiny::Tiny;
use crate::{generate, json};

#[test]
fn a_hang_up_leaves_at_most_two_steps_to_run_and_frees_the_pages() {
    let tiny = long(2);
    on_every_device(|device| {
        let server = Server::start_with(&tiny, &["--pages", &LONG_PAGES.to_string()], device);
        let expected = server.text("Wake up", 20, false);
        // While it decodes, and then while it reads a long prompt.
        for (len, stream) in [(1, false), (1, true), (2_000, false), (2_000, true)] {
            let (steps, skipped) = (server.stat("steps_queued"), server.stat("ops_skipped"));
            let client = server.send(&ask(&"a".repeat(len), LONG - len, stream));
            server.wait_until("steps_queued", |now| now >= steps + if len == 1 { 20 } else { len });
            let waiter = server.send(&ask("b", 99, stream));
            server.wait_until("waiting", |waiting| waiting == 1);
            let leave = |client: TcpStream| {
                client.shutdown(Both).unwrap();
                // The server sees the hang-up no later than this question, so nothing else is waited for.
                server.stat("steps_queued")
            };
            leave(waiter);
            assert_eq!(server.stat("waiting"), 0);
            let steps = leave(client);
            assert_eq!(server.stat("pages_free"), LONG_PAGES);
            assert!(server.stat("most_ops_left") <= 2, "{}", server.stat("most_ops_left"));
            assert!(len == 1 || server.stat("ops_skipped") > skipped, "no work was skipped");
            // This takes pages that the skipped work was to write, and its steps are the only new ones.
            assert_eq!(server.text("Wake up", 20, stream), expected);
            assert_eq!(server.stat("steps_queued"), steps + 26);
        }
    });
}

#[test]
fn in_a_storm_of_hang_ups_the_other_answers_are_right_and_memory_stays_flat() {
    let tiny = Tiny::new(1);
    on_every_device(|device| {
        // Few pages, so that they change hands at once and requests wait for them.
        let server = Server::start_with(&tiny, &["--pages", "16"], device);
        let prompts = [("a", 20), ("Wake up", 12), ("A prompt of more than a page", 8)];
        let cases = prompts.map(|(prompt, count)| {
            let mut command = generate(prompt, server.name());
            device(command.args(["--tokens", &count.to_string()]));
            (prompt, count, json(&mut command)["text"].take())
        });
        let at_rest = server.stat("bytes_in_use");
        let storm = |hang_ups: usize| {
            let (server, is_over) = (&server, &AtomicBool::new(false));
            std::thread::scope(|scope| {
                for (prompt, count, expected) in &cases {
                    scope.spawn(move || {
                        for round in (0..).take_while(|round| *round < 2 || !is_over.load(Relaxed))
                        {
                            assert_eq!(server.text(prompt, *count, round % 2 == 0), *expected);
                        }
                    });
                }
                let rude =
                    [1, 2, 3].map(|seed| scope.spawn(move || hang_up(server, seed, hang_ups)));
                let outcomes = rude.map(|client| client.join());
                is_over.store(true, Relaxed);
                assert!(outcomes.iter().all(Result::is_ok));
            });
            server.wait_until("pages_free", |free| free == 16);
            server.wait_until("bytes_in_use", |bytes| bytes <= at_rest);
            (server.stat("bytes_pooled"), resident(server))
        };
        let (warm, after) = (storm(20), storm(60));
        eprintln!("pooled and resident bytes went from {warm:?} to {after:?}");
        assert!(after.0 < warm.0 + (1 << 20) && after.1 < warm.1 + (8 << 20));
        // A device that keeps up with the server has nothing to skip, so this may take more hang-ups.
        let has_skipped = |_| server.stat("ops_skipped") > 0;
        let mut storms = std::iter::once(after).chain((0..10).map(|_| storm(20)));
        assert!(storms.any(has_skipped), "no work was skipped");
        let left = server.stat("most_ops_left");
        assert!(left <= 2, "a hang-up left {left} operations to run");
    });
}

/// Hangs up `count` times: at once, once the server has done more steps, or once the text has begun.
fn hang_up(server: &Server, seed: u64, count: usize) {
    let mut random = fastrand::Rng::with_seed(seed);
    for round in 0..count {
        let (when, len) = (round % 4, random.usize(1..60));
        let (steps, len) = (server.stat("steps_queued"), if when == 3 { 2 } else { len });
        let prompt = String::from_iter((0..len).map(|_| random.lowercase()));
        let mut client = server.send(&ask(&prompt, 60, when > 1));
        match when {
            0 => {}
            1 | 2 => server.wait_until("steps_queued", |now| now >= steps + len),
            _ => client.read_exact(&mut [0]).unwrap(),
        }
    }
}

/// The process's own memory, where the system tells.
fn resident(server: &Server) -> usize {
    if !cfg!(target_os = "linux") {
        return 0;
    }
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}
