//! A stream's backlog, and the turn to submit.

use loom::cell::UnsafeCell;

use super::waiters::{Table, wait, wake_all};
use super::*;
use crate::backlog::{Backlog, Cost, Entry, Limits, Released, Route};
use crate::reactor::Until::Resolved;

/// A backlog with a driver that loom watches for two threads at once, and a gate that holds ops.
struct Stream {
    backlog: Backlog<bool>,
    driver: UnsafeCell<Vec<Option<u64>>>,
    gate: Table,
    room: Table,
}

/// Wakes the stream.
struct Resume(Arc<Stream>);

// SAFETY: loom checks every access to the driver, and runs its threads one at a time.
unsafe impl Sync for Stream {}

impl Wake for Resume {
    fn wake(self: Arc<Self>) {
        if self.0.backlog.wake() {
            self.0.feed(None);
        }
    }
}

impl Stream {
    fn new(ops: usize) -> Arc<Self> {
        let backlog = Backlog::new(Limits { ops, bytes: 0 });
        Arc::new(Self {
            backlog,
            driver: UnsafeCell::new(Vec::new()),
            gate: Table::new(),
            room: Table::new(),
        })
    }

    fn push(self: &Arc<Self>, gated: bool, direct: bool) -> Option<u64> {
        let ((value, _), route) = self.backlog.push(gated, Cost::default(), direct).ok()?;
        self.follow(route);
        Some(value)
    }

    fn follow(self: &Arc<Self>, route: Route<bool>) {
        match route {
            Route::Direct(entry) => self.feed(Some(entry)),
            Route::Schedule => self.feed(None),
            Route::Queued => {}
        }
    }

    /// One turn of one entry. The feeder's turns run on the thread that schedules them.
    fn feed(self: &Arc<Self>, entry: Option<Entry<bool>>) {
        let held = || self.gate.enter(1, Resolved, Arc::new(Resume(self.clone())).into()).is_ok();
        let Released { schedule, left } = match entry.or_else(|| self.backlog.pop(None)).unwrap() {
            entry @ Entry::Op { op: true, .. } if held() => self.backlog.hold(entry),
            entry => {
                let value = if let Entry::Op { value, .. } = entry { Some(value) } else { None };
                // SAFETY: loom checks this access.
                self.driver.with_mut(|log| unsafe { (*log).push(value) });
                self.backlog.release(value.map(|_| 0))
            }
        };
        wake_all(left.into_iter().flat_map(|left| self.room.advance(left, usize::MAX)));
        if schedule {
            self.feed(None);
        }
    }

    fn log(&self) -> Vec<Option<u64>> {
        // SAFETY: loom checks this access.
        self.driver.with(|log| unsafe { (*log).clone() })
    }
}

#[test]
fn racing_callers_reach_the_driver_one_at_a_time_and_in_order() {
    for direct in [true, false] {
        model(move || {
            let stream = Stream::new(9);
            race(
                &stream,
                |s| [s.push(false, true), s.push(false, true)],
                |s| s.push(false, direct),
            );
            assert_eq!(stream.log(), [Some(1), Some(2), Some(3)]);
        });
    }
}

#[test]
fn a_signal_that_races_a_hold_is_not_lost() {
    model(|| {
        let stream = Stream::new(9);
        let open = |s: &Arc<Stream>| wake_all(s.gate.advance(1, usize::MAX));
        race(&stream, open, |s| [s.push(true, true), s.push(false, true)]);
        assert_eq!(stream.log(), [Some(1), Some(2)]);
    });
}

#[test]
fn a_record_follows_all_that_its_value_covers() {
    model(|| {
        let stream = Stream::new(9);
        let (_, value) = race(
            &stream,
            |s| s.push(false, true),
            |s| {
                let ((value, _), route) = s.backlog.record(u64::MAX, true);
                s.follow(route);
                value
            },
        );
        assert_eq!(stream.log(), [Some(1), None][..=value as usize]);
    });
}

#[test]
fn a_producer_that_waits_for_room_is_woken() {
    model(|| {
        let stream = Stream::new(1);
        assert_eq!([stream.push(true, true), stream.push(false, true)], [Some(1), None]);
        let open = |s: &Arc<Stream>| wake_all(s.gate.advance(1, usize::MAX));
        let (_, woken) = race(&stream, open, |s| {
            s.backlog
                .room(Limits { ops: 1, bytes: 0 })
                .err()
                .map(|(_, left)| wait(&s.room, left + 1))
        });
        assert!(woken.is_none_or(|woken| woken.0.load(Relaxed)));
        assert_eq!(stream.push(false, true), Some(2));
    });
}

#[test]
fn a_later_wish_for_room_does_not_hide_an_earlier_one() {
    model(|| {
        let backlog = Backlog::new(Limits { ops: 2, bytes: 0 });
        (0..2).for_each(|_| drop(backlog.push((), Cost::default(), false)));
        assert!(backlog.room(Limits { ops: 1, bytes: 0 }).is_err());
        let second = backlog.pop(None).and_then(|_| backlog.pop(Some(0))).unwrap();
        assert!(backlog.room(Limits { ops: 2, bytes: 0 }).is_err());
        assert_eq!(backlog.hold(second).left, Some(1));
    });
}

#[test]
fn a_refused_call_never_shares_its_value() {
    model(|| {
        let stream = Stream::new(9);
        let refuse = |s: &Arc<Stream>| {
            let taken_back = s.backlog.retract();
            if s.backlog.release(Some(0)).schedule {
                s.feed(None);
            }
            taken_back
        };
        assert!(matches!(
            stream.backlog.push(false, Cost::default(), true),
            Ok((_, Route::Direct(_)))
        ));
        let (taken_back, value) = race(&stream, refuse, |s| s.push(false, true));
        assert_eq!(value, Some(if taken_back { 1 } else { 2 }));
        assert_eq!((stream.log(), stream.backlog.count().1), (vec![value], 1));
    });
}
