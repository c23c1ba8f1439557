//! Steady work for the wait to learn.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::{Duration, Instant};

use wakeline::{Device, Ending, Event, Grid, Kernel, Report, Source, Stream};

pub struct Steady {
    pub stream: Stream,
    kernel: Kernel,
}

impl Steady {
    pub fn new(device: &Device) -> Self {
        let source = Source::new().cpu("busy", |_, args| {
            let until = Instant::now() + Duration::from_micros(args.scalar(0));
            while Instant::now() < until {}
        });
        let kernel = wakeline::block_on(device.build(source)).unwrap().kernel("busy").unwrap();
        Self { stream: device.stream().unwrap(), kernel }
    }

    pub fn queue(&self, micros: u64) {
        self.queue_over(Grid::new(1, 1), micros);
    }

    pub fn queue_over(&self, grid: Grid, micros: u64) {
        // SAFETY: the kernel takes one `u64`, and touches no memory.
        unsafe { self.stream.launch(&self.kernel, grid, (micros,)) }.unwrap();
    }

    pub fn launch(&self, micros: u64) -> Event {
        self.queue(micros);
        self.stream.record()
    }

    /// Runs jobs until a timer has ended a sleep and the spin after it has caught the finish. A
    /// loaded machine only makes that take longer.
    pub async fn until_predicted(self) -> Report {
        self.stream.device().assume_a_spare_core();
        for _ in 0..50_000 {
            let report = making_way(self.launch(1_000)).await;
            if report.ending == Ending::Spin && report.slept > Duration::ZERO {
                return report;
            }
        }
        panic!("no wait was predicted: {:?}", self.stream.device().stats());
    }
}

/// Notes a wake, and passes it on.
struct Noting(AtomicBool, Waker);

impl Wake for Noting {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
        self.1.wake_by_ref();
    }
}

/// Awaits `event`, but lets its work finish after the first slice of a spin. A loaded machine may
/// keep the kernel on the spinner's core, where no spin would ever see it end.
pub async fn making_way(event: Event) -> Report {
    let mut report = pin!(event.clone().report());
    let report = poll_fn(|task| {
        let woken = Arc::new(Noting(false.into(), task.waker().clone()));
        let poll = report.as_mut().poll(&mut Context::from_waker(&woken.clone().into()));
        while poll.is_pending() && woken.0.load(SeqCst) && !event.is_complete().unwrap() {
            std::thread::sleep(Duration::from_micros(10));
        }
        poll
    });
    report.await.unwrap()
}
