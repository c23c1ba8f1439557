//! Model-checks the real waiter table and backlog, compiled here against loom's primitives.

#![allow(dead_code, reason = "the models call only the parts that race")]

#[path = "../src/stream/backlog.rs"]
mod backlog;
#[path = "../src/reactor/waiters.rs"]
mod waiters;

/// Stands in for the crate's module of the same name.
mod sync {
    pub use loom::sync::atomic::AtomicU64;

    pub struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Wake, Waker};

use backlog::{Backlog, Cost, Entry, Limits, Released, Route};
use loom::cell::UnsafeCell;
use loom::thread;
use waiters::Until::{Resolved, Retired};
use waiters::Waiters;

thread_local!(static OTHER_FIRST: Cell<bool> = const { Cell::new(false) });

/// Explores from both starting orders. From one alone, loom misses a load that races another
/// thread's store when that thread loads the same atomic first.
fn model(body: impl Fn() + Copy + Send + Sync + 'static) {
    for other_first in [false, true] {
        OTHER_FIRST.set(other_first);
        loom::model(body);
    }
}

/// Runs `a` and `b` against each other, in every order.
fn race<T: Clone + 'static, A: 'static, B>(
    shared: &T,
    a: impl FnOnce(&T) -> A + 'static,
    b: impl FnOnce(&T) -> B,
) -> (A, B) {
    let theirs = shared.clone();
    let other = thread::spawn(move || a(&theirs));
    if OTHER_FIRST.get() {
        thread::yield_now();
    }
    let b = b(shared);
    (other.join().unwrap(), b)
}

/// Not one of loom's: it only records, and must add no ordering of its own.
#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

fn wake_all(wakers: impl IntoIterator<Item = Waker>) {
    wakers.into_iter().for_each(Waker::wake);
}

type Table = Waiters<&'static str>;

/// Enters a waiter, and gives a flag that is set once it knows that its wait is over.
fn wait(table: &Table, value: u64) -> Arc<Woken> {
    let woken = Arc::new(Woken::default());
    wake_all(table.enter(value, Resolved, woken.clone().into()).err());
    woken
}

#[test]
fn a_waiter_that_races_an_advance_or_a_fault_is_not_lost() {
    let advance = |table: &Arc<Table>| wake_all(table.advance(1, usize::MAX));
    let fail = |table: &Arc<Table>| wake_all(table.fail(1, &"fault", Resolved));
    for end in [advance, fail] {
        model(move || {
            let ((), woken) = race(&Arc::new(Table::new()), end, |table| wait(table, 1));
            assert!(woken.0.load(Relaxed));
        });
    }
}

#[test]
fn an_answer_never_changes() {
    model(|| {
        let table = Arc::new(Table::new());
        let theirs = table.clone();
        let fault = thread::spawn(move || drop(theirs.fail(0, &"lost", Retired)));
        let (_, first) =
            race(&table, |table| drop(table.advance(1, 0)), |table| table.status(1, Resolved));
        fault.join().unwrap();
        assert!(first.is_none() || first == table.status(1, Resolved));
    });
}

#[test]
fn work_that_failed_and_then_retired_never_reads_ok() {
    model(|| {
        let settle =
            |table: &Arc<Table>| drop((table.fail(2, &"fault", Resolved), table.advance(2, 0)));
        let table = Arc::new(Table::new());
        // The reader is the new thread, as loom shows no stale value to one that has yielded.
        let (seen, _) = race(&table, |table| table.status(2, Resolved), settle);
        assert_ne!(seen, Some(Ok(())));
        assert_eq!(
            (table.status(1, Resolved), table.status(2, Retired)),
            (Some(Ok(())), Some(Ok(())))
        );
    });
}

#[test]
fn ok_makes_the_data_visible() {
    model(|| {
        let produce = |(table, data): &(Rc<Table>, Rc<UnsafeCell<u8>>)| {
            // SAFETY: loom checks this access.
            data.with_mut(|data| unsafe { *data = 7 });
            table.advance(1, 0);
        };
        race(&(Rc::new(Table::new()), Rc::new(UnsafeCell::new(0))), produce, |(table, data)| {
            if table.outcome(1, Resolved) == Some(true) {
                // SAFETY: loom checks this access.
                assert_eq!(data.with(|data| unsafe { *data }), 7);
            }
        });
    });
}

#[test]
fn the_oldest_waiter_stays_attended_when_the_armed_one_cancels() {
    model(|| {
        let table = Arc::new(Table::new());
        let enter =
            |table: &Table, value| table.enter(value, Resolved, Waker::noop().clone()).unwrap();
        // A crowd on one value, so that a later waiter gets no notification of its own.
        let crowd: Vec<_> = (0..8).map(|_| enter(&table, 1).0).collect();
        let theirs = table.clone();
        let cancel =
            thread::spawn(move || crowd.into_iter().for_each(|key| drop(theirs.leave(key))));
        let (visit, armed) =
            race(&table, |table| table.ring(1, usize::MAX).1, |table| enter(table, 2).1);
        cancel.join().unwrap();
        assert!(armed || visit);
        assert_eq!(table.attend(), (!armed).then_some(2));
    });
}

#[test]
fn a_waiter_that_races_a_spinner_standing_down_is_still_listened_for() {
    model(|| {
        let table = Arc::new(Table::new());
        let enter = |table: &Arc<Table>| table.enter(1, Resolved, Waker::noop().clone()).unwrap();
        table.leave(enter(&table).0);
        race(&table, |table| table.stand_down(), enter);
        assert_eq!((table.listening.load(Relaxed), table.attend()), (1, None));
    });
}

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
            let taken_back = s.backlog.retract(Cost::default());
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
