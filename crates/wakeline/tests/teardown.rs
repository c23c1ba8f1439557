//! Waiters, closures and memory at the awkward moments of a stream's life.

use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use wakeline::{Device, ErrorKind, Grid, Source, Stream, Threading, Timeline, WaitPlan, block_on};

const PATIENCE: Duration = Duration::from_secs(60);

/// Queues a kernel that runs until the timeline reaches 1.
fn occupy(stream: &Stream) -> Timeline {
    let gate = Timeline::new();
    let open = gate.at(1);
    let source = Source::new().cpu("hold", move |_, _| open.wait().unwrap());
    let kernel = block_on(stream.device().build(source)).unwrap().kernel("hold").unwrap();
    // SAFETY: the kernel takes no argument.
    unsafe { stream.launch(&kernel, Grid::new(1, 1), ()) }.unwrap();
    gate
}

struct SlowWaker(mpsc::Sender<()>);

impl Wake for SlowWaker {
    fn wake(self: Arc<Self>) {
        std::thread::sleep(Duration::from_millis(20));
        _ = self.0.send(());
    }
}

#[test]
fn slow_waiters_that_outlive_their_device_are_all_woken() {
    let stream = Device::builder("cpu").wait(WaitPlan::block()).open().unwrap().stream().unwrap();
    let gate = occupy(&stream);
    let mut events = vec![stream.record(); 5];
    drop(stream);
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(SlowWaker(sender)));
    for event in &mut events {
        assert!(Pin::new(event).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    gate.signal(1);
    events.iter().for_each(|_| woken.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn the_destructor_of_a_skipped_call_may_wait_on_the_device() {
    struct Guard(Stream, mpsc::Sender<wakeline::Result<()>>);
    impl Drop for Guard {
        fn drop(&mut self) {
            _ = self.1.send(self.0.zeros::<u8>(1).and_then(|_| self.0.record().wait()));
        }
    }
    let device = Device::builder("cpu").threading(Threading::Dedicated).open().unwrap();
    let (stream, gate, (sender, dropped)) =
        (device.stream().unwrap(), Timeline::new(), mpsc::channel());
    let guard = Guard(device.stream().unwrap(), sender);
    stream.wait_for(&gate.at(1)).unwrap();
    stream.call(move || drop(guard)).unwrap();
    gate.fail("never");
    dropped.recv_timeout(PATIENCE).unwrap().unwrap();
}

#[test]
fn memory_comes_back_from_a_stream_that_nobody_awaits() {
    let device = Device::builder("cpu").memory_limit(4096).open().unwrap();
    let (a, b) = (device.stream().unwrap(), device.stream().unwrap());
    let gate = occupy(&a);
    let mut buffer = a.zeros::<u8>(4096).unwrap();
    b.fill(&mut buffer, 1).unwrap();
    gate.signal(1);
    b.record().wait().unwrap();
    drop(buffer);
    b.zeros::<u8>(4096).unwrap();
}

#[test]
fn waits_left_to_the_driver_are_bounded() {
    let device = Device::builder("cpu").backlog_limits(4, 0).open().unwrap();
    let (a, b) = (device.stream().unwrap(), device.stream().unwrap());
    let (gate, event) = (occupy(&a), a.record());
    let refusal = (0..100_000).find_map(|_| b.wait_for(&event).err());
    assert_eq!(refusal.unwrap().kind(), ErrorKind::BacklogFull);
    gate.signal(1);
    b.record().wait().unwrap();
}
