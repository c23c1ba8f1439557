//! A thread's CPU clock may move in ticks, as it does on Windows and under gVisor. This file also
//! lets a test age the frees that are put off, as both need a stand-in for the C library's clocks.

use std::ffi::c_int;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use libc::{clockid_t, timespec};
use wakeline::{Device, Stream, WaitPlan, block_on};

use super::harness::Tests;
use super::raw::{Api, calls};
use super::support::hold;

const SECOND: i64 = 1_000_000_000;
const TICK: i64 = SECOND / 64;

static IS_COARSE: AtomicBool = AtomicBool::new(false);
/// Ticks that every thread is charged on top of its own.
static STRAY_TICKS: AtomicI64 = AtomicI64::new(0);
/// Seconds that are added to the time of the thread that makes the frees which were put off.
static SKEW: AtomicI64 = AtomicI64::new(0);

pub fn coarsen_the_cpu_clock() {
    IS_COARSE.store(true, SeqCst);
}

pub fn skew_the_clock_of_frees(seconds: i64) {
    SKEW.store(seconds, SeqCst);
}

fn is_the_thread_of_frees() -> bool {
    let mut name = [0u8; 16];
    // SAFETY: a thread's name has at most 16 bytes.
    unsafe { libc::prctl(libc::PR_GET_NAME, name.as_mut_ptr()) };
    name.starts_with(b"wakeline-free")
}

/// Stands in for the C library's function, throughout this executable.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(clock: clockid_t, time: *mut timespec) -> c_int {
    type Real = unsafe extern "C" fn(clockid_t, *mut timespec) -> c_int;
    // SAFETY: the C library has this function, with this type.
    static REAL: LazyLock<Real> = LazyLock::new(|| unsafe {
        std::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"clock_gettime".as_ptr()))
    });
    // SAFETY: the caller gives a place for the time.
    let (code, time) = unsafe { (REAL(clock, time), &mut *time) };
    if clock == libc::CLOCK_THREAD_CPUTIME_ID && IS_COARSE.load(SeqCst) {
        let ticks = (time.tv_sec * SECOND + time.tv_nsec) / TICK + STRAY_TICKS.load(SeqCst);
        (time.tv_sec, time.tv_nsec) = (ticks * TICK / SECOND, ticks * TICK % SECOND);
    }
    if clock == libc::CLOCK_MONOTONIC && SKEW.load(SeqCst) != 0 && is_the_thread_of_frees() {
        time.tv_sec += SKEW.load(SeqCst);
    }
    code
}

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        tests.add_for(api, "ticks::a_stray_tick_is_no_spin", a_stray_tick_is_no_spin);
        tests.add_for(api, "ticks::a_spin_is_still_found", a_spin_is_still_found).on("spin=on");
    }
}

fn open(api: Api) -> Stream {
    coarsen_the_cpu_clock();
    Device::builder(api.to_string()).wait(WaitPlan::block()).open().unwrap().stream().unwrap()
}

/// Awaits held work, which `meanwhile` runs during. Gives whether the driver's blocking wait served.
fn blocks_in_the_driver(api: Api, stream: &Stream, meanwhile: impl FnOnce()) -> bool {
    let waits = || calls(api.name("cuEventSynchronize", "hipEventSynchronize"));
    let (latch, mut event, before) = (hold(stream), stream.record(), waits());
    assert!(event.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
    let blocks = (0..500).any(|_| (thread::sleep(Duration::from_millis(1)), waits() > before).1);
    meanwhile();
    drop(latch);
    block_on(event).unwrap();
    blocks
}

fn a_stray_tick_is_no_spin(api: Api) {
    let stream = open(api);
    for _ in 0..3 {
        assert!(blocks_in_the_driver(api, &stream, || {
            STRAY_TICKS.fetch_add(1, SeqCst);
            thread::sleep(Duration::from_millis(40));
        }));
    }
}

fn a_spin_is_still_found(api: Api) {
    let stream = open(api);
    // On a loaded machine the spinner gets too little time, so the test charges what it would take.
    let spin = || {
        STRAY_TICKS.fetch_add(64, SeqCst);
        thread::sleep(Duration::from_secs(1));
    };
    assert!((0..3).any(|_| !blocks_in_the_driver(api, &stream, spin)));
}
