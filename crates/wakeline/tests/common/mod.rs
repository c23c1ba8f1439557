//! Steady work for the wait to learn.

use std::time::{Duration, Instant};

use wakeline::{Device, Ending, Grid, Kernel, Report, Source, Stream};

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
        // SAFETY: the kernel takes one `u64`, and touches no memory.
        unsafe { self.stream.launch(&self.kernel, Grid::new(1, 1), (micros,)) }.unwrap();
    }

    pub fn launch(&self, micros: u64) -> wakeline::Event {
        self.queue(micros);
        self.stream.record()
    }

    /// Runs jobs until a timer has ended a sleep and the spin after it has caught the finish. A
    /// loaded machine only makes that take longer.
    pub async fn until_predicted(self) -> Report {
        for _ in 0..50_000 {
            let report = self.launch(1_000).report().await.unwrap();
            if report.ending == Ending::Spin && report.slept > Duration::ZERO {
                return report;
            }
        }
        panic!("no wait was predicted: {:?}", self.stream.device().stats());
    }
}
