//! Each setting does what it says.

use std::sync::atomic::{AtomicU64, Ordering::Acquire};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use libloading::Library;

use super::harness::{Tests, eventually, is_asleep};
use super::raw::{Api, NOT_READY, calls, foreign, out, set, signal};

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        tests.add_for(api, "setting::the_nth_call_fails", the_nth_call_fails);
        tests.add_for(api, "setting::a_fault_ends_waits", |api| fault(api, false));
        tests
            .add_for(api, "setting::a_silent_fault", |api| fault(api, true))
            .on(" ROCm = 7,\r\nSilent=ON ");
        tests.add_for(api, "setting::writes", writes);
        tests.add_for(api, "setting::pools", pools);
        tests.add_for(api, "setting::queues", streams_share_hardware_queues).on("queues=2");
        tests.add_for(api, "rule::a_free_holds_up_other_calls", a_free_holds_up_other_calls);
        tests.add_for(api, "setting::waits_sleep_or_spin", waits_sleep_or_spin);
        tests
            .add_for(api, "setting::a_full_queue_holds_a_worker", a_full_queue_holds_a_worker)
            .on("depth=2");
    }
    tests.add("setting::the_nth_call_hangs", the_nth_call_hangs).on("hang=cuInit@2");
    tests
        .add("setting::a_call_crashes", || _ = (call!(cuInit(0)), call!(hipInit(0))))
        .on("crash=cuInit@2 crash=hipInit")
        .crashes("hipInit on thread");
    tests.add("cuda::rule::a_call_at_exit", a_call_at_exit).crashes("while the process exits");
    tests.add("setting::old_drivers_lack_symbols", old_drivers_lack_symbols).on("cuda=12.0 rocm=5");
}

fn the_nth_call_fails(api: Api) {
    let name = if api == Api::Cuda { "cuInit" } else { "hipInit" };
    set(&format!("fail={name}:2:999 fail=*:5:2"));
    assert_eq!(call!(cuDriverGetVersion(&mut 0)), 0);
    assert_eq!([(); 5].map(|()| call!(api, cuInit | hipInit(0))), [0, 999, 0, 2, 0]);
    assert_eq!((calls(name), calls("*")), (5, 6));
}

fn the_nth_call_hangs() {
    ok!(cuInit(0));
    let hung = thread::Builder::new().name("hung".into()).spawn(|| call!(cuInit(0))).unwrap();
    eventually("it calls", || calls("cuInit") == 2);
    ok!(cuInit(0));
    eventually("it sleeps", || is_asleep("hung") == Some(true));
    assert!(!hung.is_finished());
}

fn load(word: usize) -> u64 {
    // SAFETY: it is live pinned memory.
    unsafe { AtomicU64::from_ptr(ptr::with_exposed_provenance_mut(word)) }.load(Acquire)
}

fn fault(api: Api, silent: bool) {
    api.enter(0);
    let (stream, word) = (api.stream(), api.pinned(8));
    let (_, bump) = api.build(c"__global__ void bump(unsigned n, unsigned *y) {}", c"_Z4bumpv");
    let latch = api.hold(stream);
    set("fault=1:700");
    api.launch(bump, 1, api.alloc(4), stream);
    ok!(api, cuStreamWriteValue64_v2 | hipStreamWriteValue64(stream, word, 1, 0));
    let (event, awaited) = (api.record(stream), api.record(stream));
    let waiter = thread::spawn(move || {
        api.enter(0);
        foreign(|| call!(api, cuEventSynchronize | hipEventSynchronize(awaited)))
    });
    eventually("it waits", || calls("cuEventSynchronize") + calls("hipEventSynchronize") == 1);
    drop(latch);
    eventually("a query tells", || call!(api, cuEventQuery | hipEventQuery(event)) == 700);
    assert_eq!(call!(api, cuStreamCreate | hipStreamCreateWithFlags(&mut 0, 1)), 700);
    api.enter(1);
    api.synchronize(api.stream());
    assert_ne!(load(word), 1);
    if silent {
        // Only time can show that nothing happens.
        thread::sleep(Duration::from_millis(50));
        assert!(!waiter.is_finished());
    } else {
        assert_eq!(waiter.join().unwrap(), 700);
    }
}

fn writes(api: Api) {
    api.enter(0);
    let (stream, word) = (api.stream(), api.pinned(8));
    let attribute = if api == Api::Cuda { 122 } else { 10013 };
    for (value, (mode, promised, code)) in
        (1..).zip([("on", 1, 0), ("lost", 1, 0), ("refused", 1, 801), ("off", 0, 801)])
    {
        set(&format!("writes={mode}"));
        let said =
            out(|it| ok!(api, cuDeviceGetAttribute | hipDeviceGetAttribute(it, attribute, 0)));
        let got =
            call!(api, cuStreamWriteValue64_v2 | hipStreamWriteValue64(stream, word, value, 0));
        api.synchronize(stream);
        assert_eq!((said, got, load(word)), (promised, code, 1), "{mode}");
    }
}

fn pools(api: Api) {
    api.enter(0);
    let (stream, start) = (api.stream(), Instant::now());
    set("pool_delay_ms=30");
    api.pooled(4, stream);
    api.synchronize(stream);
    assert!(start.elapsed() >= Duration::from_millis(30));
    set("pools=off");
    let attribute = if api == Api::Cuda { 115 } else { 88 };
    assert_eq!(
        out(|it| ok!(api, cuDeviceGetAttribute | hipDeviceGetAttribute(it, attribute, 0))),
        0
    );
    assert_eq!(call!(api, cuMemAllocAsync | hipMallocAsync(&mut 0, 4, stream)), 801);
}

fn a_full_queue_holds_a_worker(api: Api) {
    api.enter(0);
    let stream = api.stream();
    let (latch, first) = (api.hold(stream), api.record(stream));
    let worker = thread::spawn(move || {
        api.enter(0);
        foreign(|| api.record(stream))
    });
    eventually("it calls", || calls("cuEventRecord") + calls("hipEventRecord") == 2);
    assert_eq!(call!(api, cuEventQuery | hipEventQuery(first)), NOT_READY);
    assert!(!worker.is_finished());
    drop(latch);
    worker.join().unwrap();
}

fn waits_sleep_or_spin(api: Api) {
    api.enter(0);
    let stream = api.stream();
    let (latch, event) = (api.hold(stream), api.record(stream));
    let waiter = thread::Builder::new().name("wakeline-notify".into()).spawn(move || {
        api.enter(0);
        ok!(api, cuEventSynchronize | hipEventSynchronize(event));
    });
    eventually("it waits", || calls("cuEventSynchronize") + calls("hipEventSynchronize") == 1);
    eventually("it sleeps", || is_asleep("wakeline-notify") == Some(true));
    set("spin=on");
    eventually("it spins", || (0..50).all(|_| is_asleep("wakeline-notify") == Some(false)));
    drop(latch);
    waiter.unwrap().join().unwrap();
}

fn a_free_holds_up_other_calls(api: Api) {
    api.enter(0);
    let (stream, word, memory) = (api.stream(), api.pinned(4), api.alloc(4));
    let context = if api == Api::Cuda { out(|it| ok!(cuCtxGetCurrent(it))) } else { 0 };
    api.wait_for_word(stream, word);
    let start = |name: &str, function, call: Box<dyn FnOnce() + Send>| {
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            if api == Api::Cuda {
                ok!(cuCtxSetCurrent(context));
            }
            foreign(call)
        });
        eventually("it calls", || calls(function) > 0);
        eventually("it is blocked", || (0..50).all(|_| is_asleep(name) == Some(true)));
        thread.unwrap()
    };
    let free = Box::new(move || ok!(api, cuMemFree_v2 | hipFree(memory)));
    let free = start("free", api.name("cuMemFree_v2", "hipFree"), free);
    let record = Box::new(move || _ = api.record(stream));
    let other = start("other", api.name("cuEventCreate", "hipEventCreateWithFlags"), record);
    assert!(!free.is_finished() && !other.is_finished());
    signal(word);
    free.join().and(other.join()).unwrap();
}

fn streams_share_hardware_queues(api: Api) {
    api.enter(0);
    let (streams, word) = ([(); 3].map(|()| api.stream()), api.pinned(4));
    api.wait_for_word(streams[0], word);
    let behind = api.record(streams[2]);
    (0..20).for_each(|_| (api.record(streams[1]), api.synchronize(streams[1])).1);
    assert_eq!(call!(api, cuEventQuery | hipEventQuery(behind)), NOT_READY);
    signal(word);
    api.synchronize(streams[2]);
}

fn a_call_at_exit() {
    extern "C" fn late() {
        call!(cuInit(0));
    }
    // SAFETY: the handler is part of the executable. It runs after those registered later.
    assert_eq!(unsafe { libc::atexit(late) }, 0);
    ok!(cuInit(0));
}

fn old_drivers_lack_symbols() {
    // SAFETY: the library runs nothing when it is loaded, and no symbol is called.
    let has = |file: &str, symbol: &str| unsafe {
        Library::new(file).unwrap().get::<*const ()>(symbol).is_ok()
    };
    assert!(has("libcuda.so.1", "cuFuncGetAttribute") && !has("libcuda.so.1", "cuFuncLoad"));
    assert!(has("libhiprtc.so.5", "hiprtcGetCode"));
    assert!(!has("libhiprtc.so.5", "hipGetDevicePropertiesR0600"));
    assert_eq!(out(|it| ok!(cuDriverGetVersion(it))), 12000);
}
