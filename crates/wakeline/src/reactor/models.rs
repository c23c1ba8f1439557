//! The loom models of a counter's marks and its table of waiters.

use wakeline_core::loom::kit::*;

use super::waiters::Until::{Resolved, Retired};
use super::waiters::Waiters;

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
        let produce = |(table, data): &(Arc<Table>, Arc<Plain<u8>>)| {
            data.change(|data| *data = 7);
            table.advance(1, 0);
        };
        race(&(Arc::new(Table::new()), Arc::default()), produce, |(table, data)| {
            if table.outcome(1, Resolved) == Some(true) {
                assert_eq!(data.get(), 7);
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
