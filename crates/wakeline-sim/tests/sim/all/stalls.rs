//! Calls that wait for the device, or take long, hold up no other thread, and none outlasts the exit.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use wakeline::{Device, Source, Stream, Timeline, block_on};

use super::harness::{Tests, eventually, is_asleep};
use super::raw::{Api, Latch, calls, live, set};
use super::support::{BUMP, Bench, hold, leaves, with_handle};
use super::ticks::skew_the_clock_of_frees;

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let mut add = |name, body: fn(Api), settings| {
            // With a hardware queue for each stream, only the context's lock can be in the way.
            let settings = format!("queues=32 {settings}");
            tests.add_for(api, &format!("stalls::{name}"), body).on(&settings);
        };
        add("releases_wait_for_an_idle_device", releases_wait_for_an_idle_device, "pools=off");
        add(
            "a_dropped_device_waits_for_its_neighbour",
            a_dropped_device_waits_for_its_neighbour,
            "",
        );
        add("a_load_waits_without_the_lock", a_load_waits_without_the_lock, "");
        add("a_lack_of_memory_forces_the_frees", a_lack_of_memory_forces_the_frees, "pools=off");
        add("many_bytes_force_the_frees", many_bytes_force_the_frees, "pools=off");
        add("many_items_force_the_frees", many_items_force_the_frees, "");
        add("age_forces_the_frees", age_forces_the_frees, "");
        add("frees_cannot_fall_far_behind", frees_cannot_fall_far_behind, "pools=off");
        add("a_build_needs_no_idle_device", a_build_needs_no_idle_device, "");
        add("a_build_passes_streams_held_on_the_host", a_build_passes_streams_held_on_the_host, "");
        add("a_build_needs_no_gap_between_closures", a_build_needs_no_gap_between_closures, "");
        add("a_build_passes_a_record_that_is_lost", a_build_passes_a_record_that_is_lost, "");
        add("a_running_closure_counts_as_work", a_running_closure_counts_as_work, "");
        add("a_growing_pool_blocks_nobody", a_growing_pool_blocks_nobody, "");
        add("the_exit_waits_for_a_call", the_exit_waits_for_a_call, "");
    }
}

fn unpooled(api: Api) -> Bench {
    Bench::on(Device::builder(api.to_string()).pool_limit(0).open().unwrap()).unwrap()
}

/// How many calls that free or unload have been made.
fn releases(api: Api) -> u64 {
    let cuda = ["cuMemFree_v2", "cuMemFreeHost", "cuModuleUnload"];
    let hip = ["hipFree", "hipHostFree", "hipModuleUnload"];
    (if api == Api::Cuda { cuda } else { hip }).map(calls).iter().sum()
}

/// Round trips that free nothing, for long enough that a worker would have got into the driver.
fn goes_on(device: &Device, is_undisturbed: impl Fn() -> bool) {
    let stream = device.stream().unwrap();
    for _ in 0..50 {
        thread::sleep(Duration::from_millis(1));
        assert!(is_undisturbed(), "a call that waits for the device was made while it is busy");
        stream.record_timed().wait().unwrap();
    }
}

fn releases_wait_for_an_idle_device(api: Api) {
    let Bench { device, stream, kernel } = unpooled(api);
    let memory =
        (block_on(device.alloc::<u8>(9)).unwrap(), block_on(device.pinned::<u8>(9)).unwrap());
    let latch = hold(&stream);
    drop((memory, kernel));
    goes_on(&device, || releases(api) == 0);
    drop(latch);
    stream.record().wait().unwrap();
    eventually("all three are released", || releases(api) == 3);
}

fn a_dropped_device_waits_for_its_neighbour(api: Api) {
    let bench = Bench::open(api, 0);
    let (neighbour, latch) = (Bench::open(api, 0), hold(&bench.stream));
    drop(neighbour);
    goes_on(&bench.device, || releases(api) == 0);
    drop((latch, bench));
    leaves("");
}

fn a_load_waits_without_the_lock(api: Api) {
    let bench = Bench::open(api, 0);
    let (load, latch) = (api.name("cuModuleLoadDataEx", "hipModuleLoadData"), hold(&bench.stream));
    let mut build = bench.device.build(Source::new().cuda(BUMP).hip(BUMP));
    let compiled = api.name("nvrtcDestroyProgram", "hiprtcDestroyProgram");
    eventually("it is compiled", || calls(compiled) == 2);
    goes_on(&bench.device, || calls(load) == 1);
    assert!((&mut build).now_or_never().is_none());
    // Nobody records or awaits the held work, and the build must still see it end.
    drop(latch);
    block_on(build).unwrap();
}

fn a_lack_of_memory_forces_the_frees(api: Api) {
    let bench = unpooled(api);
    let (x, latch) = (block_on(bench.device.pinned::<u8>(9)).unwrap(), hold(&bench.stream));
    drop(x);
    let alloc = api.name("cuMemHostAlloc", "hipHostMalloc");
    let before = calls(alloc);
    set(&format!("fail={alloc}:1:2"));
    let y = bench.device.pinned::<u8>(9);
    eventually("it finds no memory", || calls(alloc) > before);
    // The second try comes only after the free.
    goes_on(&bench.device, || releases(api) == 0 && calls(alloc) == before + 1);
    drop(latch);
    let _y = block_on(y).unwrap();
    assert_eq!(releases(api), 1);
}

/// Holds the bench's stream, and drops a buffer of that size meanwhile.
fn hold_and_drop(bench: &Bench, bytes: usize) -> Latch {
    let (other, gate) = (bench.device.stream().unwrap(), Timeline::new());
    // The fill never runs, so the simulator need not find that much real memory.
    other.wait_for(&gate.at(1)).unwrap();
    let (large, latch) = (other.zeros::<u8>(bytes).unwrap(), hold(&bench.stream));
    eventually("it is allocated", || live().contains("device allocation"));
    gate.fail("not wanted");
    drop((large, other));
    latch
}

fn many_bytes_force_the_frees(api: Api) {
    skew_the_clock_of_frees(-60);
    let bench = unpooled(api);
    never_idle_until(&bench.stream, hold_and_drop(&bench, 256 << 20), || releases(api) > 0);
}

fn many_items_force_the_frees(api: Api) {
    skew_the_clock_of_frees(-60);
    drop_beside_work(api, 1024);
}

fn age_forces_the_frees(api: Api) {
    skew_the_clock_of_frees(10);
    drop_beside_work(api, 1);
}

/// Small buffers are freed, though the device is never idle.
fn drop_beside_work(api: Api, count: usize) {
    let bench = unpooled(api);
    let small: Vec<_> = (0..count).map(|_| bench.device.pinned::<u8>(9)).collect();
    let small: Vec<_> = small.into_iter().map(|it| block_on(it).unwrap()).collect();
    let first = hold(&bench.stream);
    drop(small);
    never_idle_until(&bench.stream, first, || releases(api) > 0);
}

fn frees_cannot_fall_far_behind(api: Api) {
    let bench = unpooled(api);
    let latch = hold_and_drop(&bench, 1 << 30);
    eventually("the free is put off", || is_asleep("wakeline-free").is_some());
    let alloc = api.name("cuMemHostAlloc", "hipHostMalloc");
    let (before, y) = (calls(alloc), bench.device.pinned::<u8>(9));
    goes_on(&bench.device, || calls(alloc) == before);
    drop(latch);
    let _y = block_on(y).unwrap();
    assert_eq!(releases(api), 1);
}

fn builds(device: &Device) {
    let mut build = device.build(Source::new().cuda(BUMP).hip(BUMP));
    eventually("it is built", || (&mut build).now_or_never().map(Result::unwrap).is_some());
}

fn a_build_passes_streams_held_on_the_host(api: Api) {
    let bench = Bench::open(api, 0);
    let [gated, calling, follower] = [(); 3].map(|()| bench.device.stream().unwrap());
    let (gate, (sender, receiver)) = (Timeline::new(), mpsc::channel::<()>());
    let mut buffers = [&gated, &calling].map(|stream| stream.zeros(1).unwrap());
    gated.wait_for(&gate.at(1)).unwrap();
    calling.call(move || _ = receiver.recv()).unwrap();
    for (stream, y) in [&gated, &calling].into_iter().zip(&mut buffers) {
        bench.bump(stream, y).unwrap();
        follower.wait_for(&stream.record()).unwrap();
    }
    let end = follower.record();
    builds(&bench.device);
    assert!(!end.is_complete().unwrap());
    gate.signal(1);
    drop(sender);
    end.wait().unwrap();
}

fn a_build_needs_no_gap_between_closures(api: Api) {
    let Bench { device, stream, .. } = Bench::open(api, 0);
    let ((built, is_built), (begun, has_begun)) = (mpsc::channel::<()>(), mpsc::channel());
    // Work that no record covers, and which only a query of the stream could see to be done.
    with_handle(&stream, |_, _| ());
    let capture = move |api, stream| {
        ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream, 2));
        begun.send(()).unwrap();
        _ = is_built.recv();
        super::streams::end_capture(api, stream);
    };
    let closure = thread::spawn(move || with_handle(&stream, capture));
    has_begun.recv().unwrap();
    builds(&device);
    drop(built);
    closure.join().unwrap();
}

/// Every query of an event gives the error for one that went into a graph.
fn a_build_passes_a_record_that_is_lost(api: Api) {
    let bench = Bench::open(api, 0);
    let latch = hold(&bench.stream);
    let _event = bench.stream.record();
    let query = api.name("cuEventQuery", "hipEventQuery");
    set(&String::from_iter((1..5000).map(|nth| format!("fail={query}:{nth}:907 "))));
    drop(latch);
    builds(&bench.device);
}

fn a_build_needs_no_idle_device(api: Api) {
    let bench = Bench::open(api, 0);
    let (load, first) = (api.name("cuModuleLoadDataEx", "hipModuleLoadData"), hold(&bench.stream));
    let build = bench.device.build(Source::new().cuda(BUMP).hip(BUMP));
    never_idle_until(&bench.stream, first, || calls(load) == 2);
    block_on(build).unwrap();
}

/// Keeps the stream moving, with each latch in place before the one ahead of it opens.
fn never_idle_until(stream: &Stream, first: Latch, is_called: impl Fn() -> bool) {
    thread::scope(|scope| {
        let mut latch = first;
        eventually("the call is made on a busy device", || {
            let (sender, placed) = mpsc::channel();
            // Sent from within the closure. The call may begin as soon as the latch is placed, and then
            // `enqueue` does not return until that latch has opened.
            let place = move |api: Api, stream| drop(sender.send(api.hold(stream)));
            scope.spawn(move || {
                let _event = stream.record();
                with_handle(stream, place);
            });
            // The call blocks that thread until the latch that we hold opens.
            eventually("a latch is placed", || {
                placed.try_recv().map(|next| latch = next).is_ok() || is_called()
            });
            is_called()
        });
    });
}

fn a_running_closure_counts_as_work(api: Api) {
    let bench = unpooled(api);
    let x = block_on(bench.device.pinned::<u8>(9)).unwrap();
    let latch = with_handle(&bench.stream, move |api, stream| {
        let latch = api.hold(stream);
        drop(x);
        // Time for a worker to get into the driver.
        thread::sleep(Duration::from_millis(100));
        latch
    });
    goes_on(&bench.device, || releases(api) == 0);
    drop(latch);
    eventually("it is freed", || releases(api) == 1);
}

fn a_growing_pool_blocks_nobody(api: Api) {
    let bench = Bench::open(api, 0);
    let alloc = api.name("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync");
    set(&format!("hang={alloc}"));
    let _large = bench.stream.zeros::<u8>(64 << 20).unwrap();
    eventually("the pool grows", || calls(alloc) == 1);
    bench.works();
}

fn the_exit_waits_for_a_call(api: Api) {
    extern "C" fn linger() {
        thread::sleep(Duration::from_millis(200));
    }
    // SAFETY: the handler only sleeps. It runs after the simulator's, which is registered later.
    assert_eq!(unsafe { libc::atexit(linger) }, 0);
    let (device, (sender, begun)) = (Device::open(api.to_string()).unwrap(), mpsc::channel());
    drop(device.run(move || {
        sender.send(()).unwrap();
        thread::sleep(Duration::from_millis(100));
        api.current();
    }));
    begun.recv().unwrap();
}
