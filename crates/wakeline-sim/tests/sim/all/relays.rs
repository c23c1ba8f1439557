//! Following another library's events: what only the driver can show.

use std::ffi::CStr;
use std::ptr::without_provenance_mut;

use wakeline::ErrorKind::DeviceLost;
use wakeline::{Device, Event, RawEvent, Relay, block_on};

use super::harness::Tests;
use wakeline_hal::cuda::sys::Scope;

use super::raw::{Api, calls, live, loaded, out, set, signal};
use super::support::{fails, leaves};

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let mut add = |name, body: fn(Api), settings| {
            _ = tests.add_for(api, &format!("relays::{name}"), body).on(settings)
        };
        add("a_fault_gives_its_error", a_fault_gives_its_error, "");
        add("a_silent_fault_gives_its_error", a_fault_gives_its_error, "silent=on");
        add("waits_in_turn_reuse_one_stream", waits_in_turn_reuse_one_stream, "");
        add("repeated_waits_share_streams", repeated_waits_share_streams, "");
        add("full_hardware_queues_hold_up_no_work", full_hardware_queues_hold_up_no_work, "");
    }
    tests.add_for(Api::Cuda, "relays::functions_are_found_by_name", functions_are_found_by_name);
}

fn open(api: Api) -> Relay {
    api.enter(0);
    // SAFETY: the context stays retained.
    unsafe { Device::adopt(api.current(), ()) }.unwrap().relay()
}

fn follow(api: Api, relay: &Relay, event: usize) -> Event {
    let raw = if api == Api::Cuda { RawEvent::cuda } else { RawEvent::hip };
    // SAFETY: the tests never destroy their events.
    unsafe { relay.follow(raw(without_provenance_mut(event))) }
}

fn streams_made(api: Api) -> u64 {
    calls(api.name("cuStreamCreateWithPriority", "hipStreamCreateWithPriority"))
}

fn a_fault_gives_its_error(api: Api) {
    let (relay, stream, memory) = (open(api), api.stream(), api.alloc(4));
    let (_, bump) = api.build(c"__global__ void bump(unsigned n, unsigned *y) {}", c"_Z4bumpv");
    let latch = api.hold(stream);
    set("fault=1:700");
    api.launch(bump, 1, memory, stream);
    let theirs = api.record(stream);
    let event = follow(api, &relay, theirs);
    drop(latch);
    fails(block_on(event), DeviceLost, &["(700)"]);
    fails(block_on(follow(api, &relay, theirs)), DeviceLost, &["(700)"]);
}

fn waits_in_turn_reuse_one_stream(api: Api) {
    api.enter(0);
    let stream = api.stream();
    let (theirs, before) = (api.record(stream), live());
    let (relay, made) = (open(api), streams_made(api));
    for _ in 0..100 {
        let latch = api.hold(stream);
        ok!(api, cuEventRecord | hipEventRecord(theirs, stream));
        let event = follow(api, &relay, theirs);
        assert!(!event.is_complete().unwrap());
        drop(latch);
        block_on(event).unwrap();
    }
    assert_eq!(streams_made(api), made + 1);
    drop(relay);
    leaves(&before);
}

/// As when a caller times out on a hung event and tries again. A full stream would block, which is a breach.
fn repeated_waits_share_streams(api: Api) {
    api.enter(0);
    let (stream, word) = (api.stream(), api.pinned(4));
    api.wait_for_word(stream, word);
    let (theirs, before) = (api.record(stream), live());
    let (relay, made) = (open(api), streams_made(api));
    let mut events = Vec::from_iter((0..8000).map(|_| follow(api, &relay, theirs)));
    let order = |ours| {
        let (_, ours) = Scope::of_stream(ours).expect("it is of this API");
        api.wait_for_word(ours.0.expose_provenance(), word);
        Ok(())
    };
    // SAFETY: the closure only makes the stream wait.
    events.extend((0..200).map(|_| unsafe { relay.follow_ordered(order) }));
    assert!(streams_made(api) - made < 64);
    assert!(events.iter().all(|event| !event.is_complete().unwrap()));
    signal(word);
    events.into_iter().try_for_each(block_on).unwrap();
    drop(relay);
    leaves(&before);
}

/// With a slow wait in every hardware queue of the relay's, the other library's streams still run, and
/// its finished events are still seen.
fn full_hardware_queues_hold_up_no_work(api: Api) {
    let (relay, slow, other) = (open(api), api.stream(), api.stream());
    let latch = api.hold(slow);
    let held = [(); 10].map(|()| follow(api, &relay, api.record(slow)));
    let finished = api.record(other);
    api.synchronize(other);
    block_on(follow(api, &relay, finished)).unwrap();
    drop(latch);
    held.into_iter().try_for_each(block_on).unwrap();
}

fn functions_are_found_by_name(_: Api) {
    let find = |name: &CStr, version| {
        let (mut function, mut code) = (std::ptr::null(), 0);
        let status = out(|it| {
            code = call!(cuGetProcAddress_v2(name.as_ptr(), &mut function, version, 0, it))
        });
        assert_eq!(status != 0, function.is_null());
        (code, function)
    };
    let export = |name| (0, loaded(name, std::ptr::null::<()>()));
    assert_eq!(find(c"cuMemAlloc", 12000), export("cuMemAlloc_v2"));
    assert_eq!(find(c"cuEventElapsedTime", 12000), export("cuEventElapsedTime"));
    assert_eq!(find(c"cuEventElapsedTime", 12080), export("cuEventElapsedTime_v2"));
    assert_eq!(find(c"hipInit", 12000), (0, std::ptr::null()));
    assert!(!find(c"cuArrayDestroy", 12000).1.is_null());
    assert_eq!(find(c"cuInit", 13000), (1, std::ptr::null()));
}
