//! The loom models of a stream's backlog, and of the turn to submit.

use wakeline_core::Load;
use wakeline_core::loom::kit::*;

use super::backlog::{Backlog, Cost, Entry, Limits, Position, Released, Route};
use crate::reactor::Until::Resolved;
use crate::reactor::{Counter, Owner};

/// The work of one operation.
const ONE: Limits = Limits { ops: 1, bytes: 0 };

/// A backlog with a driver that loom watches for two threads at once, and a gate that holds ops.
struct Stream {
    backlog: Backlog<bool>,
    driver: Plain<Vec<Option<u64>>>,
    gate: Arc<Counter>,
    room: Arc<Counter>,
}

/// Wakes the stream.
struct Resume(Arc<Stream>);

fn push<T>(backlog: &Backlog<T>, op: T, direct: bool) -> Option<(Position, Route<T>)> {
    let cost = Cost { loads: &[Load::new(Default::default(), 0)], ..Cost::default() };
    backlog.push(op, cost, direct, |_, _| ()).ok()
}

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
            driver: Plain::default(),
            gate: Counter::new(Owner::Other, None),
            room: Counter::new(Owner::Other, None),
        })
    }

    fn push(self: &Arc<Self>, gated: bool, direct: bool) -> Option<u64> {
        let ((value, _), route) = push(&self.backlog, gated, direct)?;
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
        let held = || self.gate.enter(1, Resolved, Arc::new(Resume(self.clone())).into()).is_some();
        let Released { schedule, left } = match entry.or_else(|| self.backlog.pop()).unwrap() {
            entry @ Entry::Op { op: true, .. } if held() => self.backlog.hold(entry),
            entry => {
                let value = if let Entry::Op { value, .. } = entry { Some(value) } else { None };
                self.driver.change(|log| log.push(value));
                value.inspect(|_| self.backlog.finish(ONE));
                self.backlog.release()
            }
        };
        left.inspect(|left| self.room.advance(*left));
        if schedule {
            self.feed(None);
        }
    }

    fn log(&self) -> Vec<Option<u64>> {
        self.driver.get()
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
        let open = |s: &Arc<Stream>| s.gate.advance(1);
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
        let open = |s: &Arc<Stream>| s.gate.advance(1);
        let (_, woken) = race(&stream, open, |s| {
            let ((_, left), woken) = (s.backlog.room(ONE).err()?, Arc::<Woken>::default());
            s.room.enter(left + 1, Resolved, woken.clone().into()).map(|_| woken)
        });
        assert!(woken.is_none_or(|woken| woken.0.load(Relaxed)));
        assert_eq!(stream.push(false, true), Some(2));
    });
}

#[test]
fn a_later_wish_for_room_does_not_hide_an_earlier_one() {
    model(|| {
        let backlog = Backlog::new(Limits { ops: 2, bytes: 0 });
        (0..2).for_each(|_| assert!(push(&backlog, (), false).is_some()));
        assert!(backlog.room(ONE).is_err());
        backlog.pop().inspect(|_| backlog.finish(ONE));
        let second = backlog.pop().unwrap();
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
            s.backlog.finish(ONE);
            if s.backlog.release().schedule {
                s.feed(None);
            }
            taken_back
        };
        assert!(matches!(push(&stream.backlog, false, true), Some((_, Route::Direct(_)))));
        let (taken_back, value) = race(&stream, refuse, |s| s.push(false, true));
        assert_eq!(value, Some(if taken_back { 1 } else { 2 }));
        assert_eq!((stream.log(), stream.backlog.count().1), (vec![value], 1));
    });
}
