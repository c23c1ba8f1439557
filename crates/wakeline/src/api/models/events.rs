//! `block_on`, timelines and the results of jobs.

use wakeline_core::loom::kit::*;
use wakeline_hal::support::threads::ThreadPool;

use super::super::task::Task;
use crate::reactor::Owner;
use crate::{Error, ErrorKind, Timeline, block_on};

#[test]
fn block_on_loses_no_wake() {
    large_model(|| block_on(woken_from_afar(|| ())));
}

#[test]
fn block_on_loses_no_wake_to_a_future_that_parks_the_thread() {
    large_model(|| {
        block_on(woken_from_afar(|| {
            thread::current().unpark();
            thread::park();
        }));
    });
}

#[test]
fn a_timeline_that_is_signalled_and_dropped_resolves_each_value_rightly() {
    large_model(|| {
        let timeline = Timeline::new();
        let events = [2, 1].map(|value| timeline.at(value));
        spawn(move || timeline.signal(1));
        let outcomes = events.map(|event| event.wait().map_err(|error| error.kind()));
        assert_eq!(outcomes, [Err(ErrorKind::Timeline), Ok(())]);
    });
}

#[test]
fn a_signal_that_races_a_failure_gives_one_answer_for_good() {
    large_model(|| {
        let timeline = Timeline::new();
        let (event, theirs) = (timeline.at(1), timeline.clone());
        let threads = [spawn(move || theirs.signal(1)), spawn(move || timeline.fail("why"))];
        let first = event.wait().is_ok();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(event.is_complete().ok(), first.then_some(true));
    });
}

#[test]
fn a_task_hands_over_its_value_or_its_error() {
    for value in [Some(7), None] {
        large_model(move || {
            let workers = ThreadPool::start("model", 1).unwrap();
            let job = move || value.ok_or(Error::new(ErrorKind::Other, "no value"));
            let result = block_on(Task::spawn(Ok(&workers), Owner::Other, "a job", job));
            assert_eq!(result.map_err(|error| error.kind()), value.ok_or(ErrorKind::Other));
        });
    }
}
