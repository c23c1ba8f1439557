//! The loom models of the marks of a CUDA or HIP stream, and the thread that sleeps on the oldest.

mod driver;

use driver::{GPU, Gpu};
use wakeline_core::loom::kit::*;
use wakeline_core::{Bell, Port, Progress};

use super::context::{Context, new_stream};
use super::marks::{CudaMarks, Mark};
use super::sys::Api;
use crate::Error;

#[derive(Clone)]
struct Stream(Arc<CudaMarks>);

impl Stream {
    /// One with a mark for each value up to `last`.
    fn new(api: Api, last: u64) -> (Self, &'static Gpu) {
        let context = Arc::new(driver::open(api));
        let raw = new_stream(&context.bind().unwrap(), 0).unwrap();
        let stream = Self(Arc::new(CudaMarks::new(context, raw, None, true)));
        (1..=last).for_each(|value| stream.record(value));
        (stream, &GPU)
    }

    fn record(&self, value: u64) {
        let (Context { events, .. }, driver) = (&*self.0.context, self.0.context.bind().unwrap());
        let record = || {
            let event = events.take(&driver, false).unwrap();
            GPU.record(event.raw, value);
            event
        };
        let (event, twin) = (record(), (driver.api == Api::Hip).then(record));
        self.0.push(Mark { value, event, twin, calls: value, timing: None }, false);
    }
}

impl Port for Stream {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.0.query()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        self.0.notify(value, bell)
    }
}

#[test]
fn a_request_that_races_its_work_and_the_end_of_the_notifier_is_rung() {
    large_model(|| {
        let (stream, gpu) = Stream::new(Api::Cuda, 2);
        race(
            &gpu,
            |gpu| (1..=2).for_each(|value| gpu.finish(value)),
            |_| {
                assert!(matches!(once_rung(&stream, &arm(&stream, 1)), (1.., None)));
                assert_eq!(once_rung(&stream, &arm(&stream, 2)), (2, None));
            },
        );
    });
}

#[test]
fn an_earlier_request_is_rung_first_though_a_query_frees_its_event_for_reuse() {
    for api in [Api::Cuda, Api::Hip] {
        large_model(move || {
            let (stream, gpu) = Stream::new(api, 2);
            let [second, first] = [2, 1].map(|value| arm(&stream, value));
            gpu.finish(1);
            assert_eq!(stream.query().reached, 1);
            stream.record(3);
            first.take();
            gpu.finish(2);
            assert_eq!(once_rung(&stream, &second), (2, None));
        });
    }
}

#[test]
fn a_crash_rings_every_bell() {
    large_model(|| {
        let (stream, gpu) = Stream::new(Api::Cuda, 2);
        let (_, armed) = race(&gpu, |gpu| gpu.crash(), |_| [1, 2].map(|at| arm(&stream, at)));
        armed.iter().for_each(|rung| assert_eq!(once_rung(&stream, rung), (0, Some(1))));
    });
}

#[test]
fn a_wait_that_fails_rings_its_bell_and_a_later_request_is_taken_again() {
    large_model(|| {
        let (stream, gpu) = Stream::new(Api::Cuda, 1);
        gpu.refuse_a_wait();
        assert_eq!(once_rung(&stream, &arm(&stream, 1)), (0, None));
        stream.0.context.notifiers.settle();
        assert!(!stream.notify(1, &Bell::new(|_| panic!("a refused request is rung"))));
        let rung = arm(&stream, 1);
        gpu.finish(1);
        assert_eq!(once_rung(&stream, &rung), (1, None));
    });
}

#[test]
fn a_stream_that_is_dropped_during_a_wait_is_destroyed_after_it() {
    large_model(|| {
        let (stream, gpu) = Stream::new(Api::Hip, 1);
        let rung = arm(&stream, 1);
        race(&gpu, |gpu| gpu.finish(1), |_| drop(stream));
        rung.take();
        gpu.await_release();
    });
}
