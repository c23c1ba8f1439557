//! An engine awaits its own queue through the public port, with no wakeline device.
//!
//! The "device" here is a thread that takes 2 ms for each job. For a real one, `query` would ask
//! the driver, the line would be mapped memory, and `notify` would arm the driver's callback.

use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use wakeline::{Bell, Line, LineError, Port, Progress, Watch};

const JOBS: u64 = 200;

#[derive(Default)]
struct Queue {
    finished: Line,
    bells: Mutex<Vec<(u64, Bell)>>,
}

impl Queue {
    /// Rings the bells of the jobs that have finished, with no lock held.
    fn ring(&self) {
        let due = |(job, _): &mut (u64, Bell)| self.finished.has_reached(*job);
        let bells: Vec<_> = self.bells.lock().unwrap().extract_if(.., due).collect();
        for (job, bell) in bells {
            bell.ring(job);
        }
    }
}

impl Port for Queue {
    type Error = LineError;

    fn query(&self) -> Progress<LineError> {
        self.finished.query()
    }

    fn word(&self) -> Option<&Line> {
        Some(&self.finished)
    }

    fn notify(&self, job: u64, bell: &Bell) -> bool {
        self.bells.lock().unwrap().push((job, bell.clone()));
        self.ring();
        true
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let queue = Arc::new(Queue::default());
    let watch = Watch::new(queue.clone())?;
    let (submit, jobs) = mpsc::channel();
    std::thread::spawn(move || {
        for job in jobs {
            let started = Instant::now();
            while started.elapsed() < Duration::from_millis(2) {}
            queue.finished.store(job);
            queue.ring();
        }
    });

    futures::executor::block_on(async {
        for job in 1..=JOBS {
            submit.send(job)?;
            watch.at(job).await?;
        }
        let stats = watch.stats();
        println!("{} of {} waits caught the finish spinning", stats.ended_spinning, stats.waits);
        println!("slept {:.1?}, spun {:.1?}, parked {:.1?}", stats.slept, stats.spun, stats.parked);
        Ok(())
    })
}
