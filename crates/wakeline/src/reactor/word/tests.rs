//! These hang if a pause does not end. With no instruction, a pause is a plain spin.

use std::num::NonZeroU32;
use std::thread;
use std::time::Duration;

use wakeline_core::Line;

use super::{instruction, pause};

#[test]
fn an_instruction_is_named_only_with_the_feature() {
    let possible: &[&str] = match cfg!(feature = "word-wait") {
        true if cfg!(target_arch = "x86_64") => &["umwait", "mwaitx"],
        true if cfg!(target_arch = "aarch64") => &["wfet", "wfe"],
        _ => &[],
    };
    assert!(instruction().is_none_or(|name| possible.contains(&name)));
}

#[test]
#[ignore = "needs the word-wait feature, and a processor with umwait, mwaitx or wfe"]
fn the_processors_own_instruction_pauses_and_resumes() {
    assert!(instruction().is_some(), "the probe found no instruction");
    a_pause_ends_though_nobody_stores();
    pausing_in_a_loop_sees_a_store_across_the_wrap_and_then_a_failure();
}

#[test]
fn a_pause_ends_though_nobody_stores() {
    let line = Line::new(0);
    for micros in [0, 1, 200] {
        pause(&line, 1, Duration::from_micros(micros));
    }
    assert_eq!((line.load(), line.error()), (0, None));
}

#[test]
fn pausing_in_a_loop_sees_a_store_across_the_wrap_and_then_a_failure() {
    let line = Line::new(u64::MAX);
    thread::scope(|scope| {
        scope.spawn(|| {
            line.store(1);
            line.fail(NonZeroU32::MIN);
        });
        while !line.has_reached(1) {
            pause(&line, 1, Duration::MAX);
        }
        while line.error().is_none() {
            pause(&line, 2, Duration::MAX);
        }
        assert_eq!(line.load(), 1);
    });
}
