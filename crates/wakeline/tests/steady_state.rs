//! Once warm, recording and awaiting allocate nothing.

#[expect(dead_code, reason = "this test needs no prediction")]
mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use common::Steady;
use wakeline::Device;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's terms are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's terms are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of 100 rounds of record and await, once warm. Each path of the wait grows its
/// tables when timing first leads there, so warming up takes as many tries as it takes, up to 20.
fn allocations(stream: &wakeline::Stream, mut queue_work: impl FnMut()) -> usize {
    let mut round = || {
        queue_work();
        let before = ALLOCATIONS.get();
        wakeline::block_on(stream.record()).unwrap();
        ALLOCATIONS.get() - before
    };
    let mut hundred = || (0..100).map(|_| round()).sum();
    (0..20).map(|_| hundred()).find(|count| *count == 0).unwrap_or_else(hundred)
}

#[test]
fn record_and_await_allocate_nothing() {
    for plan in ["auto", "block", "spin", "flag+predict"] {
        let open =
            |selector: &str| Device::builder(selector).wait(plan.parse().unwrap()).open().unwrap();
        let steady = Steady::new(&open("cpu"));
        assert_eq!(allocations(&steady.stream, || steady.queue(400)), 0, "{plan}");
        for info in wakeline::devices() {
            let stream = open(&info.to_string()).stream().unwrap();
            let mut buffer = stream.zeros::<u32>(1 << 20).unwrap();
            assert_eq!(
                allocations(&stream, || stream.fill(&mut buffer, 7).unwrap()),
                0,
                "{plan} on {info}"
            );
        }
    }
}
