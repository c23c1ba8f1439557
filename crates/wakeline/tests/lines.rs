//! Awaiting completion lines and other engines' ports.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use wakeline::{
    Bell, Device, Ending, ErrorKind, Event, Line, Port, Progress, WaitPlan, Watch, block_on,
};

fn watched(start: u64) -> (Arc<Line>, Watch<Arc<Line>>) {
    let line = Arc::new(Line::new(start));
    (line.clone(), Watch::with_plan(line, WaitPlan::auto()).unwrap())
}

fn resolves(event: &Event) -> wakeline::Result<()> {
    event.wait_timeout(Duration::from_secs(60)).map(|done| assert!(done, "the wait hung"))
}

#[test]
fn values_compare_in_wrapping_order() {
    let (line, watch) = watched(u64::MAX - 1);
    let done = || [u64::MAX - 5, u64::MAX, 1, 2].map(|n| watch.at(n).is_complete().unwrap());
    assert_eq!(done(), [true, false, false, false]);
    line.store(1);
    assert_eq!(done(), [true, true, true, false]);
}

#[test]
fn a_bare_store_reaches_every_waiter_that_has_not_cancelled() {
    for plan in ["auto", "block", "spin", "flag", "flag+predict"] {
        let line = Arc::new(Line::new(0));
        let watch = Watch::with_plan(line.clone(), plan.parse().unwrap()).unwrap();
        let mut events: Vec<_> = (0..200).map(|n| watch.at(1 + n % 20)).collect();
        assert!(events.iter_mut().all(|event| event.now_or_never().is_none()));
        let kept = futures::future::try_join_all(events.into_iter().skip(1).step_by(3));
        drop(watch);
        std::thread::spawn(move || (1..=20).for_each(|n| line.store(n)));
        assert_eq!(block_on(kept).unwrap().len(), 67, "{plan}");
    }
}

#[test]
fn a_failed_line_fails_what_it_had_not_reached_and_streams_that_wait_for_it() {
    let (line, watch) = watched(0);
    let stream = Device::open("cpu").unwrap().stream().unwrap();
    stream.wait_for(&watch.at(2)).unwrap();
    line.store(1);
    line.fail(NonZeroU32::new(77).unwrap());
    resolves(&watch.at(1)).unwrap();
    for event in [watch.at(2), stream.record()] {
        assert!(resolves(&event).unwrap_err().to_string().contains("code 77"));
    }
}

/// A port with no word, which counts its queries and notifies only when told to.
#[derive(Default)]
struct Engine {
    reached: AtomicU64,
    queries: AtomicU64,
    bell: Mutex<Option<Bell>>,
}

impl Port for Engine {
    type Error = String;

    fn query(&self) -> Progress<String> {
        self.queries.fetch_add(1, SeqCst);
        let reached = self.reached.load(SeqCst);
        assert_ne!(reached, 13, "unlucky");
        Progress::at(reached)
    }

    fn notify(&self, _: u64, bell: &Bell) -> bool {
        *self.bell.lock().unwrap() = Some(bell.clone());
        true
    }
}

#[test]
fn a_port_that_notifies_is_not_polled_and_a_lost_notification_is_caught() {
    let watch = Watch::with_plan(Engine::default(), WaitPlan::block()).unwrap();
    let mut report = Box::pin(watch.at(1).report());
    let started = Instant::now();
    assert!((&mut report).now_or_never().is_none());
    while watch.port().queries.load(SeqCst) < 4 {
        std::thread::sleep(Duration::from_millis(5));
    }
    // One query made the watch and one was the poll's, so two were the backstop's.
    assert!(
        started.elapsed() > Duration::from_millis(50)
            && watch.port().bell.lock().unwrap().is_some()
    );
    watch.port().reached.store(1, SeqCst);
    let report = block_on(report).unwrap();
    assert!(report.parks == 1 && report.backstop_queries >= 2, "{report:?}");
}

#[test]
fn a_port_that_panics_fails_its_waiters() {
    let watch = Watch::with_plan(Engine::default(), WaitPlan::block()).unwrap();
    watch.port().reached.store(13, SeqCst);
    assert_eq!(resolves(&watch.at(20)).unwrap_err().kind(), ErrorKind::Panic);
}

#[test]
fn a_predicted_sleep_on_a_bare_line_is_ended_by_a_refresh() {
    struct Tell(mpsc::Sender<std::thread::ThreadId>);
    impl Wake for Tell {
        fn wake(self: Arc<Self>) {
            _ = self.0.send(std::thread::current().id());
        }
    }
    let ((line, watch), (sender, woken)) = (watched(0), mpsc::channel());
    let waker = Waker::from(Arc::new(Tell(sender)));
    let mut ended_by_refresh = false;
    // Two jobs in three teach a duration, and the third ends at once. Noise only delays the lesson.
    for job in 1..=30_000 {
        let mut report = Box::pin(watch.at(job).report());
        if job % 3 > 0 {
            let (line, end) = (line.clone(), Instant::now() + Duration::from_millis(1));
            std::thread::spawn(move || (while Instant::now() < end {}, line.store(job)));
            block_on(report).unwrap();
            continue;
        }
        assert!(report.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        line.store(job);
        watch.refresh();
        let by_us = woken.try_iter().filter(|id| *id == std::thread::current().id()).count() > 0;
        ended_by_refresh = block_on(report).unwrap().ending == Ending::Sleep && by_us;
        if ended_by_refresh {
            break;
        }
    }
    assert!(ended_by_refresh);
}

#[test]
fn a_port_is_not_dropped_on_the_thread_that_rings() {
    struct Reporting(Arc<Engine>, mpsc::Sender<std::thread::ThreadId>);
    impl Port for Reporting {
        type Error = String;
        fn query(&self) -> Progress<String> {
            self.0.query()
        }
        fn notify(&self, value: u64, bell: &Bell) -> bool {
            self.0.notify(value, bell)
        }
    }
    impl Drop for Reporting {
        fn drop(&mut self) {
            _ = self.1.send(std::thread::current().id());
        }
    }
    struct Cancel(Mutex<Option<Event>>);
    impl Wake for Cancel {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().take();
        }
    }
    let (engine, (sender, dropped)) = (Arc::new(Engine::default()), mpsc::channel());
    let mut event =
        Watch::with_plan(Reporting(engine.clone(), sender), WaitPlan::block()).unwrap().at(1);
    let cancel = Arc::new(Cancel(Mutex::new(None)));
    assert!(event.poll_unpin(&mut Context::from_waker(&cancel.clone().into())).is_pending());
    *cancel.0.lock().unwrap() = Some(event);
    let bell = engine.bell.lock().unwrap().take().unwrap();
    bell.ring(1);
    assert_ne!(dropped.recv_timeout(Duration::from_secs(60)).unwrap(), std::thread::current().id());
}
