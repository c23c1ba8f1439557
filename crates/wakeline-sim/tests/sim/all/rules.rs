//! Each of the simulator's rules fires, and the same work done properly passes.

use std::ffi::c_void;
use std::{ptr, thread};

use super::harness::{Tests, eventually};
use super::raw::{Api, NOT_READY, foreign, live, out, set};

/// A name, part of the message, and the offence, given a stream and 16 words on device 0.
type Offence = (&'static str, &'static str, fn(Api, usize, usize));

const BLOCKS: &str = "a blocking call on an executor thread";
const SPOILS: &str = "graph capture";

const SHARED: &[Offence] = &[
    ("wrong_device", "stream belongs to", |api, stream, memory| {
        api.enter(1);
        api.fill(memory, 1, stream);
    }),
    ("memory_of_another_device", "another context or device", |api, _, memory| {
        api.enter(1);
        api.fill(memory, 1, api.stream());
    }),
    ("stale_stream", "no live stream", |api, stream, _| {
        foreign(|| ok!(api, cuStreamDestroy_v2 | hipStreamDestroy(stream)));
        api.record(stream);
    }),
    ("stale_event", "no live event", |api, stream, _| {
        let event = api.record(stream);
        foreign(|| ok!(api, cuEventDestroy_v2 | hipEventDestroy(event)));
        call!(api, cuEventQuery | hipEventQuery(event));
    }),
    ("use_after_free", "use after free", |api, stream, memory| {
        free(api, memory);
        api.bump(1, memory, stream);
    }),
    ("double_free", "double free", |api, _, memory| (0..2).for_each(|_| free(api, memory))),
    ("fill_out_of_range", "out of range", |api, stream, memory| api.fill(memory + 4, 16, stream)),
    ("copy_out_of_range", "out of range", |api, stream, memory| _ = api.read(memory, 17, stream)),
    ("kernel_out_of_range", "out of range", |api, stream, memory| {
        api.bump(17, memory, stream);
        api.synchronize(stream);
    }),
    ("free_in_flight", "freed while queued work", |api, stream, memory| {
        api.fill(memory, 1, stream);
        free(api, memory);
    }),
    ("free_of_pinned_memory_in_flight", "freed while queued work", |api, stream, memory| {
        let host = api.pinned(4);
        ok!(api, cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(memory, host, 4, stream));
        foreign(|| call!(api, cuMemFreeHost | hipHostFree(host)));
    }),
    ("unordered_pool_free", "work on another stream", |api, stream, _| {
        let (_, memory) = api.pooled(4, stream);
        api.synchronize(stream);
        api.fill(memory, 1, api.stream());
        call!(api, cuMemFreeAsync | hipFreeAsync(memory, stream));
    }),
    ("unordered_pool_use", "does not wait for its allocation", |api, stream, _| {
        api.fill(api.pooled(4, stream).1, 1, api.stream());
    }),
    ("pool_destroyed_in_flight", "pool is destroyed", |api, stream, _| {
        let (pool, _) = api.pooled(4, stream);
        call!(api, cuMemPoolDestroy | hipMemPoolDestroy(pool));
    }),
    ("unload_in_flight", "unloaded while queued work", |api, stream, memory| {
        let module = api.bump(1, memory, stream);
        foreign(|| call!(api, cuModuleUnload | hipModuleUnload(module)));
    }),
    ("pageable_copy", "pageable", |api, stream, memory| {
        let host = [0u8; 4];
        call!(
            api,
            cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(memory, host.as_ptr().addr(), 4, stream)
        );
    }),
    ("wrong_direction", "direction", |api, stream, memory| {
        let host = api.pinned(4);
        call!(api, cuMemcpyHtoDAsync_v2 | hipMemcpyHtoDAsync(host, memory, 4, stream));
    }),
    ("call_in_a_host_function", "may make no driver call", |api, stream, _| {
        extern "C" fn offend(_: *mut c_void) {
            call!(cuInit(0));
        }
        ok!(api, cuLaunchHostFunc | hipLaunchHostFunc(stream, Some(offend), ptr::null_mut()));
        api.synchronize(stream);
    }),
    ("kernel_with_no_twin", "no native twin", |api, stream, memory| {
        let source = c"extern \"C\" __global__ void novel(int n, int *y) {}";
        api.launch(api.build(source, c"novel").1, 1, memory, stream);
    }),
    ("kernel_unlike_its_twin", "[2, 8] bytes", |api, stream, memory| {
        let source = c"extern \"C\" { __global__ void bump(short n, int *y) {} }";
        api.launch(api.build(source, c"bump").1, 1, memory, stream);
    }),
    ("blocking_synchronize", BLOCKS, |api, stream, _| {
        call!(api, cuStreamSynchronize | hipStreamSynchronize(stream));
    }),
    ("blocking_allocation", BLOCKS, |api, _, _| {
        _ = call!(api, cuMemAlloc_v2 | hipMalloc(&mut 0, 4))
    }),
    ("blocking_free", BLOCKS, |api, _, memory| _ = call!(api, cuMemFree_v2 | hipFree(memory))),
    ("blocking_stream_destroy", BLOCKS, |api, stream, _| {
        call!(api, cuStreamDestroy_v2 | hipStreamDestroy(stream));
    }),
    ("blocking_event_destroy", BLOCKS, |api, stream, _| {
        call!(api, cuEventDestroy_v2 | hipEventDestroy(api.record(stream)));
    }),
    ("blocking_load", BLOCKS, |api, _, _| {
        call!(api, cuModuleLoadData | hipModuleLoadData(&mut 0, ptr::null()));
    }),
    ("blocking_compile", BLOCKS, |api, _, _| {
        call!(api, nvrtcCompileProgram | hiprtcCompileProgram(0, 0, ptr::null()));
    }),
    ("full_launch_queue", "the launch queue is full", |api, stream, memory| {
        api.wait_for_word(stream, api.pinned(4));
        (0..1000).for_each(|_| api.fill(memory, 1, stream));
    }),
    ("crowd_behind_a_host_function", "behind a host function", |api, stream, memory| {
        let _latch = api.hold(stream);
        (0..115).for_each(|_| api.fill(memory, 1, stream));
    }),
    ("large_pool_allocation", BLOCKS, |api, stream, _| _ = api.pooled(16 << 20, stream)),
    ("free_under_a_graph", "a graph names it", |api, stream, memory| {
        set("capture=on");
        api.fill(memory, 1, stream);
        ok!(api, cuStreamEndCapture | hipStreamEndCapture(stream, &mut 0));
        free(api, memory);
    }),
    ("query_of_a_capturing_stream", SPOILS, |api, stream, _| {
        ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream, 2));
        call!(api, cuStreamQuery | hipStreamQuery(stream));
    }),
    ("query_of_a_captured_event", SPOILS, |api, stream, _| {
        ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream, 2));
        call!(api, cuEventQuery | hipEventQuery(api.record(stream)));
    }),
    ("query_beside_a_global_capture", "not in relaxed mode", |api, stream, _| {
        query_beside_a_capture(api, stream, 0);
    }),
    ("call_after_fork", "fork", |api, _, _| {
        let init = || call!(api, cuInit | hipInit(0));
        // SAFETY: the child makes one call and exits, and the parent passes on its code.
        unsafe {
            if libc::fork() == 0 {
                libc::_exit(init());
            }
            libc::_exit(libc::WEXITSTATUS(out(|status| _ = libc::wait(status))));
        }
    }),
    ("unknown_setting", "\"pool=off\" is no setting", |_, _, _| set("pool=off")),
];

const CUDA: &[Offence] = &[
    ("no_context", "no context is current", |api, stream, memory| {
        _ = thread::spawn(move || api.fill(memory, 1, stream)).join();
    }),
    ("released_context", "was destroyed", |api, _, _| {
        foreign(|| ok!(cuDevicePrimaryCtxRelease_v2(0)));
        api.stream();
    }),
    ("context_released_in_flight", "context is destroyed while", |api, stream, memory| {
        api.fill(memory, 1, stream);
        foreign(|| call!(cuDevicePrimaryCtxRelease_v2(0)));
    }),
    ("blocking_retain", BLOCKS, |_, _, _| _ = call!(cuDevicePrimaryCtxRetain(&mut 0, 0))),
    ("blocking_context_create", BLOCKS, |_, _, _| _ = call!(cuCtxCreate_v2(&mut 0, 0, 0))),
    ("blocking_l2_reset", BLOCKS, |_, _, _| _ = call!(cuCtxResetPersistingL2Cache())),
];

const HIP: &[Offence] = &[("query_of_an_awaited_event", "holds its lock", |api, stream, _| {
    let (_latch, event) = (api.hold(stream), api.record(stream));
    thread::spawn(move || foreign(|| call!(hipEventSynchronize(event))));
    eventually("it breaks the rule", || call!(hipEventQuery(event)) != NOT_READY);
})];

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let own = if api == Api::Cuda { CUDA } else { HIP };
        for &(name, message, offend) in SHARED.iter().chain(own) {
            let body = move |api: Api| {
                api.enter(0);
                offend(api, api.stream(), api.alloc(64));
            };
            tests.add_for(api, &format!("rule::{name}"), body).breaches(message);
        }
        tests.add_for(
            api,
            "rule::proper_work_passes_and_leaks_show",
            proper_work_passes_and_leaks_show,
        );
        tests
            .add_for(api, "rule::relaxed_mode_spares_a_capture", |api| {
                api.enter(0);
                query_beside_a_capture(api, api.stream(), 2);
            })
            .on("rocm=6");
    }
    tests.add("cuda::rule::no_init", || _ = call!(cuDeviceGetCount(&mut 0))).breaches("cuInit");
}

fn free(api: Api, memory: usize) {
    foreign(|| call!(api, cuMemFree_v2 | hipFree(memory)));
}

fn query_beside_a_capture(api: Api, stream: usize, mut mode: u32) {
    let event = api.record(api.stream());
    ok!(api, cuStreamBeginCapture_v2 | hipStreamBeginCapture(stream, 0));
    let query = move || {
        ok!(api, cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode(&mut mode));
        eventually("it completes", || call!(api, cuEventQuery | hipEventQuery(event)) == 0);
    };
    thread::spawn(query).join().unwrap();
    ok!(api, cuStreamEndCapture | hipStreamEndCapture(stream, &mut 0));
}

fn proper_work_passes_and_leaks_show(api: Api) {
    api.enter(0);
    let (first, second) = (api.stream(), api.stream());
    let (module, bump) =
        api.build(c"__global__ void bump(unsigned n, unsigned *y) {}", c"_Z4bumpv");
    let latch = api.hold(first);
    let (pool, memory) = api.pooled(12, first);
    api.fill(memory, 2, first);
    let event = api.record(first);
    ok!(api, cuStreamWaitEvent | hipStreamWaitEvent(second, event, 0));
    api.launch(bump, 1, memory, second);
    assert_eq!(call!(api, cuStreamQuery | hipStreamQuery(second)), NOT_READY);
    drop(latch);
    assert_eq!(api.read(memory, 3, second), [8, 7, 0xa5a5_a5a5]);
    assert!(live().starts_with("stream, stream, event, device allocation, pool, module"));
    let release = move || {
        api.enter(0);
        ok!(api, cuMemFreeAsync | hipFreeAsync(memory, first));
        ok!(api, cuMemPoolDestroy | hipMemPoolDestroy(pool));
        ok!(api, cuModuleUnload | hipModuleUnload(module));
        for stream in [first, second] {
            ok!(api, cuStreamDestroy_v2 | hipStreamDestroy(stream));
        }
        if api == Api::Cuda {
            (0..2).for_each(|_| ok!(cuDevicePrimaryCtxRelease_v2(0)));
        }
    };
    thread::Builder::new().name("wakeline-chore".into()).spawn(release).unwrap().join().unwrap();
    assert_eq!(live(), "event");
}
