//! The loom models of Vulkan's timelines, and the device's waiting thread in both of its ways to sleep.

mod driver;

use ash::vk;
use driver::DEVICE;
use wakeline_core::loom::kit::*;
use wakeline_core::{Bell, Port, Progress};

use super::gpu::Gpu;
use super::timeline::{Adopted, VkTimeline};
use super::waiter::{Asked, Then, WaitThread};
use crate::Error;

/// A stream with one value to a batch.
#[derive(Clone)]
struct Batcher {
    timeline: Arc<VkTimeline>,
    waiter: Arc<WaitThread>,
    gpu: Arc<Gpu>,
}

impl Batcher {
    /// The first of a new device.
    fn new(sleeps_on_many: bool) -> Self {
        let gpu = driver::open(sleeps_on_many);
        let waiter = Arc::new(WaitThread::start(&gpu, vk::Queue::null()).unwrap());
        Self { timeline: VkTimeline::new(&gpu).unwrap(), waiter, gpu }
    }

    fn sibling(&self) -> Self {
        Self { timeline: VkTimeline::new(&self.gpu).unwrap(), ..self.clone() }
    }

    fn submit(&self, value: u64) {
        self.timeline.promise(value);
        self.waiter.submitted(vk::Queue::null(), &self.timeline, value);
    }

    fn finish(&self, value: u64) {
        DEVICE.raise(self.timeline.raw(), value);
    }
}

impl Port for Batcher {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.timeline.read().map_or_else(|lost| Progress::at(0).failed_from(1, lost), Progress::at)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        if self.waiter.ask(&self.timeline, value, Then::Ring(bell.clone(), value)) == Asked::Over {
            bell.ring(value);
        }
        true
    }
}

fn in_both_ways(body: fn(Batcher)) {
    for sleeps_on_many in [true, false] {
        large_model(move || body(Batcher::new(sleeps_on_many)));
    }
}

#[test]
fn a_request_that_races_its_work_is_rung_while_later_work_goes_on() {
    in_both_ways(|stream| {
        let other = stream.sibling();
        [&stream, &other].into_iter().for_each(|stream| stream.submit(1));
        arm(&other, 1);
        let (_, rung) = race(&stream, |stream| stream.finish(1), |stream| arm(stream, 1));
        rung.take();
        other.finish(1);
    });
}

#[test]
fn an_earlier_request_is_rung_first_and_a_loss_rings_the_rest() {
    in_both_ways(|stream| {
        (1..=2).for_each(|value| stream.submit(value));
        let [second, first] = [2, 1].map(|value| arm(&stream, value));
        stream.finish(1);
        // The thread may now find that the oldest batch is the second.
        assert_eq!(stream.query().reached, 1);
        first.take();
        DEVICE.lose();
        assert!(once_rung(&stream, &second).1.is_some());
    });
}

#[test]
fn a_request_for_a_parked_batch_is_rung_once_that_has_run_or_is_refused() {
    in_both_ways(|stream| {
        stream.submit(1);
        let (parked, refused) = (arm(&stream, 2), arm(&stream, 3));
        let same = stream.clone();
        let unpark = Bell::new(move |_| {
            same.submit(2);
            same.finish(2);
        });
        // It runs on the waiting thread, where a real stream's `unpark` does.
        let then = Then::Ring(unpark, 1);
        assert!(stream.waiter.ask(&stream.timeline, 1, then) == Asked::Noted);
        stream.finish(1);
        parked.take();
        stream.waiter.cut_short(&stream.timeline, 2);
        refused.take();
    });
}

/// A stream of a failed device is dropped with its parked batches. A spin shows as an execution
/// that never ends.
#[test]
fn the_thread_sleeps_while_the_driver_lacks_the_batch_that_is_asked_about() {
    in_both_ways(|stream| {
        let (dropped, other) = (stream.sibling(), stream.clone());
        arm(&dropped, 1);
        drop(dropped);
        let rung = arm(&stream, 1);
        spawn(move || {
            other.submit(1);
            other.finish(1);
        });
        assert_eq!(once_rung(&stream, &rung), (1, None));
    });
}

#[test]
fn a_semaphore_that_is_dropped_during_a_wait_is_released_after_it() {
    struct Owner(vk::Semaphore, Arc<Token>);
    impl Drop for Owner {
        fn drop(&mut self) {
            DEVICE.destroy(self.0);
            self.1.give();
        }
    }
    large_model(|| {
        let (Batcher { waiter, gpu, .. }, released) = (Batcher::new(true), Arc::<Token>::default());
        let raw = DEVICE.create();
        let owner = Arc::new(Owner(raw, released.clone()));
        // SAFETY: the semaphore is this device's, and is destroyed only with its owner.
        let adopted = unsafe { Adopted::new(&gpu, waiter.clone(), raw, owner) };
        arm(&adopted, 1);
        drop(adopted);
        released.take();
    });
}
