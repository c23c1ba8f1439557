//! The whole way from a queue to a future: the bell, the counter, the visits, the timers and the
//! reactor's thread.

use std::num::NonZeroU32;

use wakeline_core::loom::clock::set_horizon;
use wakeline_core::loom::kit::*;
use wakeline_hal::support::role::may_call_driver;

use crate::{Bell, Event, Line, LineError, Port, Progress, WaitPlan, Watch};

/// A driver's queue. With no list of requests it cannot notify.
struct Queue {
    line: Line,
    requests: Option<Mutex<Vec<(u64, Bell)>>>,
}

impl Queue {
    fn watch(plan: WaitPlan, notifies: bool) -> Watch<Arc<Self>> {
        let queue = Self { line: Line::new(0), requests: notifies.then(Mutex::default) };
        Watch::with_plan(Arc::new(queue), plan).unwrap()
    }

    fn ring(&self) {
        let Some(mut requests) = self.requests.as_ref().map(Mutex::lock) else { return };
        let reached = self.line.load();
        let due: Vec<_> = requests.extract_if(.., |(value, _)| *value <= reached).collect();
        drop(requests);
        due.into_iter().for_each(|(value, bell)| bell.ring(value));
    }

    /// Finishes the values up to `last` one by one, on the driver's thread.
    fn start(self: &Arc<Self>, last: u64) {
        let queue = self.clone();
        spawn(move || (1..=last).for_each(|value| _ = (queue.line.store(value), queue.ring())));
    }
}

impl Port for Queue {
    type Error = LineError;

    fn query(&self) -> Progress<LineError> {
        assert!(may_call_driver());
        self.line.query()
    }

    fn word(&self) -> Option<&Line> {
        Some(&self.line)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        assert!(may_call_driver());
        self.requests.iter().for_each(|requests| requests.lock().push((value, bell.clone())));
        self.ring();
        self.requests.is_some()
    }
}

/// Waiters that are never polled again.
fn idlers(event: &Event, count: usize) -> Vec<Event> {
    let mut events = vec![event.clone(); count];
    events.iter_mut().for_each(|event| assert!(poll(event, Waker::noop()).is_pending()));
    events
}

#[test]
fn a_completion_that_races_the_wait_needs_no_backstop() {
    for plan in [WaitPlan::block, WaitPlan::auto] {
        large_model(move || {
            let watch = Queue::watch(plan(), true);
            watch.port().start(1);
            watch.at(1).wait().unwrap();
        });
    }
}

#[test]
fn a_visit_wakes_those_whom_the_bell_leaves() {
    large_model(|| {
        let watch = Queue::watch(WaitPlan::block(), true);
        let _first = idlers(&watch.at(1), 2);
        watch.port().start(1);
        watch.at(1).wait().unwrap();
    });
}

#[test]
fn a_waiter_behind_a_crowd_that_cancels_gets_a_notification() {
    large_model(|| {
        let watch = Queue::watch(WaitPlan::block(), true);
        let (crowd, woken) = (idlers(&watch.at(1), 8), Arc::new(Token::default()));
        let mut last = watch.at(2);
        assert!(poll(&mut last, &woken.clone().into()).is_pending());
        drop(crowd);
        watch.port().start(2);
        woken.take();
    });
}

#[test]
fn a_waker_that_polls_on_the_drivers_thread_is_woken_again() {
    struct Inline(Mutex<Option<Event>>, Arc<Token>);
    impl Wake for Inline {
        fn wake(self: Arc<Self>) {
            let mut event = self.0.lock();
            if event.take_if(|event| poll(event, &self.clone().into()).is_ready()).is_some() {
                self.1.give();
            }
        }
    }
    large_model(|| {
        let (watch, done) = (Queue::watch(WaitPlan::block(), true), Arc::new(Token::default()));
        Arc::new(Inline(Mutex::new(Some(watch.at(1))), done.clone())).wake();
        watch.port().start(1);
        done.take();
    });
}

#[test]
fn a_queue_that_cannot_notify_needs_no_backstop() {
    large_model(|| {
        let watch = Queue::watch(WaitPlan::block(), false);
        watch.port().start(1);
        watch.at(1).wait().unwrap();
    });
}

#[test]
fn a_fault_that_signals_nothing_is_seen_within_a_second() {
    large_model(|| {
        set_horizon(Duration::from_secs(1));
        let watch = Queue::watch(WaitPlan::block(), true);
        let queue = watch.port().clone();
        spawn(move || queue.line.fail(NonZeroU32::MIN));
        assert!(watch.at(1).wait().is_err());
    });
}
