use std::time::Duration;

use wakeline_core::{Ending, Time};

use crate::idle::{Activity, MOST_EDGES, Shares};
use crate::summary::{MOST_NAMES, OTHERS};
use crate::{Record, Summarizer, TraceFile, WaitRecord, WorkRecord};

fn during(start: u64, end: u64) -> std::ops::Range<Time> {
    Time::from_nanos(start)..Time::from_nanos(end)
}

#[test]
fn each_moment_goes_to_the_first_activity_that_is_going_on() {
    use Activity::*;
    for seed in 0..200 {
        let (mut random, mut shares) = (fastrand::Rng::with_seed(seed), Shares::default());
        let mut moments = [User; 64];
        shares.add(User, &during(0, 64));
        for _ in 0..random.usize(..12) {
            let activity = [Running, Queueing, Waking, Held][random.usize(..4)];
            let (start, end) = (random.usize(..64), random.usize(..=64));
            shares.add(activity, &during(start as u64, end as u64));
            moments[start..end.max(start)].iter_mut().for_each(|it| *it = activity.min(*it));
        }
        let count = |activity| moments.iter().filter(|it| **it == activity).count() as u64;
        let expected = [Running, Queueing, Waking, Held, User].map(count);
        assert_eq!(shares.finish(), expected.map(Duration::from_nanos), "seed {seed}");
    }
}

#[test]
fn a_long_run_is_added_up_exactly_in_bounded_memory() {
    let (mut shares, steps) = (Shares::default(), MOST_EDGES as u64);
    shares.edge(Activity::Held, Time::ZERO, true);
    for step in 0..steps {
        shares.add(Activity::Running, &during(10 * step + 3, 10 * step + 10));
        assert!(shares.edges.len() < MOST_EDGES);
    }
    assert_eq!(shares.finish(), [7 * steps, 0, 0, 3 * steps, 0].map(Duration::from_nanos));
}

#[test]
fn names_past_the_limit_share_a_row() {
    let mut summarizer = Summarizer::default();
    for value in (0..MOST_NAMES as u64 + 10).chain([0]) {
        let (name, ready, ran) = (value.to_string().into(), Time::ZERO, during(0, 1));
        let work = WorkRecord { stream: 1, value, name, size: None, in_replay: false, ready, ran };
        summarizer.add(&Record::Work(work));
    }
    let rows = summarizer.finish(String::new()).kernels;
    let first = [&rows[0], &rows[1]].map(|row| (&*row.name, row.count));
    assert_eq!((rows.len(), first), (MOST_NAMES + 1, [(OTHERS, 10), ("0", 2)]));
}

#[test]
fn waits_that_overlap_get_tracks_of_their_own_up_to_a_limit() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut trace = TraceFile::new(file.reopen().unwrap()).unwrap();
    for (start, end) in (0..70).map(|start| (start, 100)).chain([(101, 102)]) {
        let (phases, parked_because, forecast, marks, finish, was_held) = Default::default();
        let wait = WaitRecord {
            stream: 1,
            value: 1,
            during: during(start, end),
            ending: Ending::Spin,
            phases,
            parked_because,
            forecast,
            marks,
            finish,
            was_held,
        };
        trace.add(1, &Record::Wait(wait));
        trace.flush().unwrap();
    }
    let text = std::fs::read_to_string(file.path()).unwrap();
    let count = |part| text.matches(part).count();
    assert_eq!(["1: waits", r#""name":"wait""#, r#""dropped":1"#, "]"].map(count), [64, 65, 6, 1]);
}

#[test]
fn a_stream_that_is_held_or_busy_keeps_its_tracks_while_others_come_and_go() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut trace = TraceFile::new(file.reopen().unwrap()).unwrap();
    let mut hold = |stream, begins: bool| {
        trace.add(1, &Record::Hold { stream, time: Time::ZERO, cause: begins.then(String::new) });
    };
    hold(1, true);
    hold(3, false);
    (4..20_000).flat_map(|request| [request, 2]).for_each(|stream| hold(stream, false));
    [1, 3].into_iter().for_each(|stream| hold(stream, false));
    trace.flush().unwrap();
    let text = std::fs::read_to_string(file.path()).unwrap();
    assert_eq!([1, 2, 3].map(|it| text.matches(&format!("stream {it}:")).count()), [1, 1, 2]);
}
