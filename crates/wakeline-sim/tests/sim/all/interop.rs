//! Real cudarc on the simulator. Its bindings are generated from NVIDIA's headers, so it checks the
//! simulator's ABI as well as wakeline's `cudarc` feature.

use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUevent_flags};
use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, LaunchConfig, PushKernelArg,
};
use wakeline::ErrorKind::InvalidInput;
use wakeline::{Stream, block_on};
use wakeline_sim::Setup;

use super::harness::{Tests, eventually};
use super::raw::{Api, calls, foreign, live, out, set};
use super::support::{BUMP, Bench, fails, leaves};
use super::vendors;

pub fn add(tests: &mut Tests) {
    let settings = "blocking=on pageable=on";
    tests.add("cudarc::alone", alone).on(settings);
    tests.add("cudarc::alone_with_no_pools", alone).on("blocking=on pageable=on pools=off");
    let real = vendors::folder("WAKELINE_CUDA12", vendors::CUDA_LIBRARIES);
    let real = real.map(|folder| Setup::new(settings).without("libnvrtc").then_search(folder));
    tests.add("cudarc::alone_with_real_ptx", alone).with(real);
    tests.add("cudarc::pitched_copies", pitched_copies).on(settings);
    tests.add("cudarc::its_streams_can_be_awaited", its_streams_can_be_awaited);
    tests.add("cudarc::a_capture_takes_nothing_of_a_record", a_capture_takes_nothing_of_a_record);
    tests.add("cudarc::a_captured_buffer_is_never_reused", a_captured_buffer_is_never_reused);
}

fn load(context: &Arc<CudaContext>) -> CudaFunction {
    let module = context.load_module(cudarc::nvrtc::compile_ptx(BUMP).unwrap()).unwrap();
    module.load_function("bump").unwrap()
}

fn bump(stream: &Arc<CudaStream>, function: &CudaFunction, y: &mut CudaSlice<u32>) {
    let n = y.len() as u32;
    // SAFETY: the types match, and the kernel stays within `y`.
    unsafe {
        stream.launch_builder(function).arg(&n).arg(y).launch(LaunchConfig::for_num_elems(n))
    }
    .unwrap();
}

fn alone() {
    assert_eq!(CudaContext::device_count().unwrap(), 2);
    let context = CudaContext::new(1).unwrap();
    assert_eq!(context.compute_capability().unwrap(), (9, 0));
    assert_eq!(context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE).unwrap(), 32);
    let (first, second) = (context.default_stream(), context.new_stream().unwrap());
    let timed = || second.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT)).unwrap();
    let (x, mut y) = (first.clone_htod(&[1u32, 2, 3]).unwrap(), second.alloc_zeros(3).unwrap());
    assert_eq!(second.clone_dtoh(&y).unwrap(), [0; 3]);
    let start = timed();
    second.memcpy_dtod(&x, &mut y).unwrap();
    let function = load(&context);
    bump(&second, &function, &mut y);
    assert!(start.elapsed_ms(&timed()).unwrap() > 0.0);
    assert_eq!(first.clone_dtoh(&y).unwrap(), [2, 3, 4]);
    drop((x, y, function, start));
    drop((first, second, context));
    leaves("");
}

/// The structs come from cudarc, so their layouts are the header's.
fn pitched_copies() {
    use cudarc::driver::DevicePtr;
    use cudarc::driver::sys::{self, CUmemorytype::*};
    use std::ptr::{null, null_mut};

    let stream = CudaContext::new(0).unwrap().default_stream();
    let cube = stream.clone_htod(&(0..27).collect::<Vec<u8>>()).unwrap();
    let (address, (mut square, mut part)) = (cube.device_ptr(&stream).0, ([0u8; 6], [0u8; 8]));
    #[rustfmt::skip]
    let flat = sys::CUDA_MEMCPY2D {
        srcXInBytes: 1, srcY: 2, srcMemoryType: CU_MEMORYTYPE_DEVICE, srcHost: null(),
        srcDevice: address, srcArray: null_mut(), srcPitch: 4,
        dstXInBytes: 1, dstY: 0, dstMemoryType: CU_MEMORYTYPE_HOST, dstHost: square.as_mut_ptr().cast(),
        dstDevice: 0, dstArray: null_mut(), dstPitch: 3,
        WidthInBytes: 2, Height: 2,
    };
    #[rustfmt::skip]
    let deep = sys::CUDA_MEMCPY3D {
        srcXInBytes: 0, srcY: 1, srcZ: 1, srcLOD: 0, srcMemoryType: CU_MEMORYTYPE_DEVICE, srcHost: null(),
        srcDevice: address, srcArray: null_mut(), reserved0: null_mut(), srcPitch: 3, srcHeight: 3,
        dstXInBytes: 0, dstY: 0, dstZ: 0, dstLOD: 0, dstMemoryType: CU_MEMORYTYPE_HOST,
        dstHost: part.as_mut_ptr().cast(), dstDevice: 0, dstArray: null_mut(), reserved1: null_mut(),
        dstPitch: 2, dstHeight: 2,
        WidthInBytes: 2, Height: 2, Depth: 2,
    };
    // SAFETY: both copies stay within their memory, and one to pageable memory is synchronous.
    unsafe {
        sys::cuMemcpy2DAsync_v2(&flat, null_mut()).result().unwrap();
        sys::cuMemcpy3DAsync_v2(&deep, null_mut()).result().unwrap();
    }
    assert_eq!((square, part), ([0, 9, 10, 0, 13, 14], [12, 13, 15, 16, 21, 22, 24, 25]));
}

/// Only cudarc's calls are excused from the rules.
fn its_streams_can_be_awaited() {
    let context = foreign(|| CudaContext::new(1)).unwrap();
    for theirs in [context.default_stream(), foreign(|| context.new_stream()).unwrap()] {
        let (ours, function) = (Stream::from_cudarc(&theirs).unwrap(), foreign(|| load(&context)));
        let latch = Api::Cuda.hold(theirs.cu_stream().addr());
        let mut y = foreign(|| theirs.clone_htod(&[5])).unwrap();
        foreign(|| bump(&theirs, &function, &mut y));
        let event = ours.record();
        assert!(!event.is_complete().unwrap());
        drop(latch);
        block_on(event).unwrap();
        // A breach, unless the await has shown the launch to be done.
        foreign(|| drop(function));
        assert_eq!(foreign(|| theirs.clone_dtoh(&y)).unwrap(), [6]);
        Bench::on(ours.device().clone()).unwrap().works();
        drop(ours);
        // Its frees would wait for the next latch, of which wakeline knows nothing.
        eventually("the device is released", || !live().contains("pinned"));
        foreign(|| drop((y, theirs)));
    }
    foreign(|| drop(context));
    leaves("");
}

/// Runs `call` while a capture begins just after wakeline has looked for one. The graph stays.
pub fn overtaken_by_a_capture(theirs: &CudaStream, call: impl FnOnce() -> wakeline::Result<()>) {
    set("capture=on");
    fails(call(), InvalidInput, &["capturing"]);
    out(|graph| ok!(cuStreamEndCapture(theirs.cu_stream().addr(), graph)));
}

fn a_capture_takes_nothing_of_a_record() {
    let theirs = foreign(|| CudaContext::new(0)?.new_stream()).unwrap();
    let (before, ours) = (live(), Stream::from_cudarc(&theirs).unwrap());
    overtaken_by_a_capture(&theirs, || block_on(ours.record()));
    drop(ours);
    // To free a word that the graph names would be a breach.
    leaves(&format!("{before}, graph"));
    foreign(|| drop(theirs));
}

fn a_captured_buffer_is_never_reused() {
    let theirs = foreign(|| CudaContext::new(0)?.new_stream()).unwrap();
    let ours = Stream::from_cudarc(&theirs).unwrap();
    let (device, mut y) = (ours.device().clone(), ours.zeros::<u8>(4096).unwrap());
    block_on(ours.record()).unwrap();
    overtaken_by_a_capture(&theirs, || ours.fill(&mut y, 1).and_then(|()| block_on(ours.record())));
    drop((y, ours));
    fails(block_on(device.clone().close()), InvalidInput, &["capturing"]);
    assert_eq!((device.memory().in_use, calls("cuMemFreeAsync")), (4096, 0));
    foreign(|| drop(theirs));
}
