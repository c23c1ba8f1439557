//! The loom models of the ledger of a Metal queue, against its command buffers' completed handlers.

use std::sync::atomic::AtomicBool;

use wakeline_core::loom::kit::*;
use wakeline_core::{Bell, Port};

use super::ledger::Ledger;
use crate::Error;

/// One with a batch for each value up to `last`.
fn ledger(last: u64) -> Arc<Ledger> {
    let ledger = Ledger::default();
    (1..=last).for_each(|value| assert_eq!(ledger.open(value), value - 1));
    Arc::new(ledger)
}

/// The handler of the batch of `value`, while none is open.
fn end(ledger: &Ledger, value: u64, outcome: Result<(), Error>) {
    ledger.end(value - 1, outcome.map(|()| Duration::ZERO), || panic!("no batch is open"));
}

#[test]
fn handlers_in_any_order_ring_each_bell_once_the_word_shows_its_value() {
    large_model(|| {
        let (ledger, rings) = (ledger(2), Arc::new(std::sync::atomic::AtomicU64::new(0)));
        let (same, sum) = (ledger.clone(), rings.clone());
        let bell = Bell::new(move |value| {
            assert!(same.word().unwrap().has_reached(value));
            sum.fetch_add(value, Relaxed);
        });
        let handlers = [1, 2].map(|value| {
            let ledger = ledger.clone();
            spawn(move || end(&ledger, value, Ok(())))
        });
        assert!(ledger.notify(2, &bell) && ledger.notify(1, &bell));
        handlers.into_iter().for_each(|handler| handler.join().unwrap());
        assert_eq!((rings.load(Relaxed), ledger.word().unwrap().load()), (3, 2));
    });
}

#[test]
fn a_fault_that_the_last_query_missed_is_rung_before_the_work_retires() {
    for later_command_was_refused in [false, true] {
        large_model(move || {
            let ledger = ledger(3);
            if later_command_was_refused {
                ledger.fail(3, Error::invalid("refused"));
            }
            let fail = |ledger: &Arc<Ledger>| end(ledger, 1, Err(Error::invalid("planted")));
            race(&ledger, fail, |ledger| {
                if ledger.query().fault.is_none_or(|(from, _)| from > 2) {
                    assert_eq!(once_rung(ledger, &arm(ledger, 2)), (1, Some(1)));
                }
            });
            // The fault is known now, so a ring for it would only make this waiter spin.
            let retired = Arc::new(AtomicBool::new(false));
            let same = retired.clone();
            assert!(ledger.notify(2, &Bell::new(move |_| same.store(true, Relaxed))));
            assert!(!retired.load(Relaxed));
            end(&ledger, 2, Ok(()));
            assert!(retired.load(Relaxed));
        });
    }
}

#[test]
fn a_record_that_races_the_last_handler_is_reached() {
    large_model(|| {
        let ledger = ledger(1);
        let record = |ledger: &Arc<Ledger>| {
            ledger.extend(2, None);
            assert_eq!(once_rung(ledger, &arm(ledger, 2)), (2, None));
        };
        race(&ledger, |ledger| end(ledger, 1, Ok(())), record);
        assert_eq!(ledger.word().unwrap().load(), 2);
    });
}

#[test]
fn an_open_batch_is_left_to_a_handler_only_if_that_will_commit_it() {
    large_model(|| {
        let handler = |ledger: &Arc<Ledger>| {
            let mut is_due = false;
            ledger.end(0, Ok(Duration::ZERO), || is_due = true);
            is_due
        };
        let (is_due, is_deferred) = race(&ledger(3), handler, |ledger| ledger.defer(2));
        assert_eq!(is_due, is_deferred);
    });
}
