//! Streams: priorities, adoption, graph capture and full launch queues.

use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;

use futures::FutureExt;
use wakeline::ErrorKind::{Driver, InvalidInput};
use wakeline::{Device, Priority, Stream, Threading, WaitPlan, block_on};

use super::harness::{Tests, eventually, is_asleep};
use super::raw::{Api, calls, foreign, live, out, set, signal};
use super::support::{Bench, fails, hold, leaves, with_handle};

/// Modes of a graph capture.
const GLOBAL: u32 = 0;
const THREAD_LOCAL: u32 = 1;

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let mut add = |name, body: fn(Api), settings| {
            _ = tests.add_for(api, &format!("streams::{name}"), body).on(settings)
        };
        add("priorities_reach_the_driver", priorities_reach_the_driver, "");
        add("an_adopted_stream_covers_foreign_work", an_adopted_stream_covers_foreign_work, "");
        add("a_dropped_adopted_stream_is_followed", a_dropped_adopted_stream_is_followed, "");
        add("a_capturing_stream_is_refused", a_capturing_stream_is_refused, "");
        // No program can query an event beside a global capture on ROCm 7.
        let global = |api| a_foreign_capture_is_unharmed(api, GLOBAL);
        add("a_foreign_capture_is_unharmed", global, "rocm=6");
        add("a_foreign_capture_is_unharmed_with_no_pools", global, "rocm=6 pools=off writes=off");
        add("a_full_launch_queue_blocks_nobody", a_full_launch_queue_blocks_nobody, "queues=32");
        add("slow_allocations_block_nobody", slow_allocations_block_nobody, "");
        add(
            "a_waker_may_queue_work_and_drop_everything",
            a_waker_may_queue_work_and_drop_everything,
            "",
        );
        add("the_notifier_sleeps", the_notifier_sleeps, "");
        add("driver_objects_stay_flat", driver_objects_stay_flat, "");
    }
    tests.add_for(Api::Hip, "streams::a_spoilt_capture_is_reported", a_spoilt_capture_is_reported);
    let thread_local = |api| a_foreign_capture_is_unharmed(api, THREAD_LOCAL);
    tests.add_for(Api::Hip, "streams::a_thread_local_capture_is_unharmed", thread_local);
}

fn priorities_reach_the_driver(api: Api) {
    let device = Device::open(api.to_string()).unwrap();
    let priorities = [Priority::Low, Priority::Normal, Priority::High].map(|priority| {
        let ask = |api, stream| {
            out(|it| ok!(api, cuStreamGetPriority | hipStreamGetPriority(stream, it)))
        };
        with_handle(&device.stream_with(priority).unwrap(), ask)
    });
    assert_eq!(priorities, if api == Api::Cuda { [0, 0, -5] } else { [1, 0, -1] });
}

fn adopt(api: Api, stream: usize) -> wakeline::Result<Stream> {
    // SAFETY: the tests never destroy their streams.
    unsafe { Stream::adopt(api.raw(stream), ()) }
}

fn an_adopted_stream_covers_foreign_work(api: Api) {
    api.enter(1);
    let (memory, streams) = (api.alloc(4), [api.stream(), 0]);
    let before = live();
    for theirs in streams {
        let ours = adopt(api, theirs).unwrap();
        let latch = api.hold(theirs);
        api.fill(memory, 1, theirs);
        let event = ours.record();
        assert!(!event.is_complete().unwrap());
        drop(latch);
        block_on(event).unwrap();
        // Its frees would wait for the next latch, of which wakeline knows nothing.
        drop(ours);
        leaves(&before);
    }
    fails(adopt(api, 2), InvalidInput, &["per-thread"]);
    leaves(&before);
    // A breach, unless the awaits have shown the fills to be done.
    foreign(|| ok!(api, cuMemFree_v2 | hipFree(memory)));
}

fn a_dropped_adopted_stream_is_followed(api: Api) {
    api.enter(0);
    let theirs = api.stream();
    let (ours, latch) = (adopt(api, theirs).unwrap(), api.hold(theirs));
    let (device, _earlier) = (ours.device().clone(), ours.record());
    drop(ours);
    let (all, closed) = (device.synchronize(), device.close());
    assert!(!all.is_complete().unwrap());
    drop(latch);
    all.wait().and_then(|()| block_on(closed)).unwrap();
}

pub fn end_capture(api: Api, stream: usize) {
    let graph = out(|it| ok!(api, cuStreamEndCapture | hipStreamEndCapture(stream, it)));
    ok!(api, cuGraphDestroy | hipGraphDestroy(graph));
}

fn a_capturing_stream_is_refused(api: Api) {
    api.enter(0);
    let (theirs, before) = (api.stream(), live());
    let early = adopt(api, theirs).unwrap();
    let latch = api.hold(theirs);
    let earlier = early.record();
    ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(theirs, THREAD_LOCAL));
    fails(adopt(api, theirs), InvalidInput, &["capturing"]);
    fails(block_on(early.record()), InvalidInput, &["capturing"]);
    drop(latch);
    block_on(earlier).unwrap();
    end_capture(api, theirs);
    block_on(adopt(api, theirs).unwrap().record()).unwrap();
    drop(early);
    leaves(&before);
}

/// The capture is begun on the thread that goes on to use wakeline.
fn a_foreign_capture_is_unharmed(api: Api, mode: u32) {
    api.enter(0);
    let (theirs, memory) = (api.stream(), api.alloc(4));
    let before = live();
    ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(theirs, mode));
    api.fill(memory, 1, theirs);
    let work = || {
        let plans = ["auto", "block", "spin", "flag", "flag+predict", "flag;rows>=1:block"];
        let modes = [Some(Threading::Inline), Some(Threading::Dedicated), None];
        for (plan, mode) in plans.into_iter().flat_map(|plan| modes.map(|mode| (plan, mode))) {
            let builder =
                Device::builder(api.to_string()).wait(plan.parse().unwrap()).pool_limit(0);
            let device = match mode {
                Some(mode) => builder.threading(mode).open().unwrap(),
                None => {
                    let (device, runner) = builder.open_manual().unwrap();
                    thread::spawn(|| runner.run());
                    device
                }
            };
            let bench = Bench::on(device).unwrap();
            (0..5).for_each(|_| bench.works());
            let (start, end) = (bench.stream.record_timed(), bench.stream.record_timed());
            end.wait().and_then(|()| end.elapsed_since(&start)).unwrap();
            block_on(bench.device.close()).unwrap();
        }
    };
    thread::scope(|scope| (scope.spawn(work), work()).1);
    leaves(&before);
    end_capture(api, theirs);
}

fn a_spoilt_capture_is_reported(api: Api) {
    api.enter(0);
    let (theirs, bench) = (api.stream(), Bench::open(api, 0));
    let mut y = block_on(bench.device.alloc(1)).unwrap();
    let latch = hold(&bench.stream);
    bench.bump(&bench.stream, &mut y).unwrap();
    let event = bench.stream.record();
    ok!(hipStreamBeginCapture(theirs, GLOBAL));
    fails(event.is_complete(), Driver, &["graph capture", "thread-local"]);
    // These query again, and the device must outlast that.
    (0..5).for_each(|_| _ = bench.device.memory());
    assert_eq!(call!(hipStreamEndCapture(theirs, &mut 0)), 901);
    drop(latch);
    bench.works();
    drop((bench, y, event));
    leaves("stream");
}

/// The simulator ends the process if a call finds the queue full.
fn a_full_launch_queue_blocks_nobody(api: Api) {
    api.enter(0);
    let words = [api.pinned(4), api.pinned(4)];
    let before = live();
    for (threading, word) in [Threading::Inline, Threading::Dedicated].into_iter().zip(words) {
        let bench =
            Bench::on(Device::builder(api.to_string()).threading(threading).open().unwrap())
                .unwrap();
        let (held, other) = (&bench.stream, bench.device.stream().unwrap());
        let (mut y, mut wide) = (held.zeros(1).unwrap(), held.zeros::<[u32; 3]>(5000).unwrap());
        let free = bench.device.stream().unwrap();
        for stream in [held, &other] {
            with_handle(stream, move |api, stream| api.wait_for_word(stream, word));
        }
        for _ in 0..1200 {
            // Launches, records, waits and commands of many calls all take slots.
            bench.bump(held, &mut y).unwrap();
            drop((held.record(), held.record_timed()));
            held.fill(&mut wide, [1, 2, 3]).unwrap();
            bench.bump(&other, &mut other.zeros(1).unwrap()).unwrap();
            held.wait_for(&other.record()).unwrap();
        }
        block_on(bench.job(&free, 7)).unwrap();
        signal(word);
        assert_eq!(block_on(held.download(&y)).unwrap(), [1200]);
    }
    leaves(&before);
}

fn slow_allocations_block_nobody(api: Api) {
    let bench = Bench::open(api, 0);
    let allocate = || bench.stream.zeros::<u32>(1).unwrap();
    // The first holds up all the others, for longer than it takes to ask for them.
    set("pool_delay_ms=500");
    let first = allocate();
    set("pool_delay_ms=0");
    let rest: Vec<_> = (0..1500).map(|_| allocate()).collect();
    for buffer in [&first, &rest[1499]] {
        assert_eq!(block_on(bench.stream.download(buffer)).unwrap(), [0]);
    }
}

fn a_waker_may_queue_work_and_drop_everything(api: Api) {
    struct Last(Mutex<Option<(Bench, mpsc::Sender<wakeline::Download<u32>>)>>);
    impl Wake for Last {
        fn wake(self: Arc<Self>) {
            let Some((bench, sender)) = self.0.lock().unwrap().take() else { return };
            let mut y = bench.stream.upload(&[1]).unwrap();
            bench.bump(&bench.stream, &mut y).unwrap();
            sender.send(bench.stream.download(&y)).unwrap();
        }
    }
    let bench = Bench::on(Device::builder(api.to_string()).wait(WaitPlan::block()).open().unwrap())
        .unwrap();
    let (latch, mut event, (sender, receiver)) =
        (hold(&bench.stream), bench.stream.record(), mpsc::channel());
    let waker = Waker::from(Arc::new(Last(Mutex::new(Some((bench, sender))))));
    assert!(event.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    drop(latch);
    assert_eq!(block_on(receiver.recv().unwrap()).unwrap(), [2]);
    drop(event);
    leaves("");
}

/// The simulator's wait spins unless the event has the flags that the vendor asks for.
fn the_notifier_sleeps(api: Api) {
    let stream =
        Device::builder(api.to_string()).wait(WaitPlan::block()).open().unwrap().stream().unwrap();
    let (latch, mut event) = (hold(&stream), stream.record());
    let before = calls(api.name("cuEventSynchronize", "hipEventSynchronize"));
    assert!(event.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
    eventually("it waits", || {
        calls(api.name("cuEventSynchronize", "hipEventSynchronize")) > before
    });
    eventually("it sleeps", || (0..50).all(|_| is_asleep("wakeline-notify") == Some(true)));
    drop(latch);
    block_on(event).unwrap();
}

fn driver_objects_stay_flat(api: Api) {
    let bench = Bench::open(api, 0);
    (0..2000).for_each(|seed| block_on(bench.job(&bench.stream, seed)).unwrap());
    for maker in [
        api.name("cuEventCreate", "hipEventCreateWithFlags"),
        api.name("cuMemHostAlloc", "hipHostMalloc"),
        api.name("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync"),
    ] {
        assert!((1..100).contains(&calls(maker)), "{maker} was called {} times", calls(maker));
    }
}
