//! Errors from the driver, fatal and harmless.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use futures::future::join_all;
use wakeline::ErrorKind::{DeviceLost, Driver, OutOfMemory};
use wakeline::{Device, WaitPlan, block_on};

use super::harness::{Tests, eventually};
use super::raw::{Api, calls, set};
use super::support::{Bench, fails, hold, leaves};

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let mut add = |name: &str, body: Box<dyn FnOnce(Api)>, settings: &str| {
            tests.add_for(api, &format!("faults::{name}"), body).on(settings);
        };
        for (name, plan) in
            [("auto", WaitPlan::auto()), ("block", WaitPlan::block()), ("spin", WaitPlan::spin())]
        {
            for (form, settings) in [("loud", ""), ("silent", "silent=on")] {
                let plan = plan.clone();
                let name = format!("a_{form}_fault_reaches_every_waiter::{name}");
                add(&name, Box::new(|api| a_fault_reaches_every_waiter(api, plan)), settings);
            }
        }
        add(
            "finished_work_that_failed_is_an_error",
            Box::new(finished_work_that_failed_is_an_error),
            "",
        );
        add("everything_drops_after_a_fault", Box::new(everything_drops_after_a_fault), "");
        add("harmless_errors_spare_the_device", Box::new(harmless_errors_spare_the_device), "");
        add("close_reports_a_failed_free", Box::new(close_reports_a_failed_free), "pools=off");
        add("close_reports_a_failed_pool_free", Box::new(close_reports_a_failed_free), "");
        add(
            "a_driver_that_shuts_down_is_no_panic",
            Box::new(a_driver_that_shuts_down_is_no_panic),
            "",
        );
    }
}

fn a_fault_reaches_every_waiter(api: Api, plan: WaitPlan) {
    let bench = Bench::on(Device::builder(api.to_string()).wait(plan).open().unwrap()).unwrap();
    let (neighbour, latch) = (Bench::open(api, 1), hold(&bench.stream));
    let streams = [(); 4].map(|()| bench.device.stream().unwrap());
    let mut y = bench.stream.zeros(1).unwrap();
    bench.bump(&bench.stream, &mut y).unwrap();
    let launch = |at: usize| {
        bench.bump(&streams[at % 4], &mut y).unwrap();
        streams[at % 4].record()
    };
    let waits = join_all((0..100).map(launch).collect::<Vec<_>>());
    set("fault=1:700");
    let (results, start) = block_on(futures::future::join(waits, async {
        drop(latch);
        Instant::now()
    }));
    // Well within a second on an idle machine.
    assert!(start.elapsed() < Duration::from_secs(10));
    results.into_iter().for_each(|result| fails(result, DeviceLost, &["700"]));
    fails(bench.device.check(), DeviceLost, &["700"]);
    neighbour.works();
}

/// The word is written and the event finishes, but the query says that the context has failed.
fn finished_work_that_failed_is_an_error(api: Api) {
    let bench = Bench::open(api, 0);
    let mut y = bench.stream.upload(&[1]).unwrap();
    bench.stream.record().wait().unwrap();
    set(&format!("fail={}:1:719", api.name("cuEventQuery", "hipEventQuery")));
    let launched = bench.bump(&bench.stream, &mut y);
    let (event, data) = (bench.stream.record(), bench.stream.download(&y));
    fails(launched.and(block_on(event)), DeviceLost, &["719"]);
    fails(block_on(data), DeviceLost, &["719"]);
}

fn everything_drops_after_a_fault(api: Api) {
    let bench = Bench::open(api, 0);
    let (mut y, host) =
        (bench.stream.upload(&[1]).unwrap(), block_on(bench.device.pinned::<u8>(9)).unwrap());
    set("fault=1:710");
    bench.bump(&bench.stream, &mut y).unwrap();
    fails(bench.stream.record().wait(), DeviceLost, &["710"]);
    // Later calls show the first cause, whatever the driver says now.
    set("fail=*:1:719");
    fails(bench.stream.zeros::<u8>(1), DeviceLost, &["710"]);
    fails(bench.device.stream(), DeviceLost, &["710"]);
    fails(block_on(bench.device.clone().close()), DeviceLost, &["710"]);
    let unwinding = AssertUnwindSafe(move || {
        let _held = (bench, y, host);
        resume_unwind(Box::new("planned"))
    });
    assert!(catch_unwind(unwinding).unwrap_err().is::<&str>());
}

fn harmless_errors_spare_the_device(api: Api) {
    let bench = Bench::on(Device::builder(api.to_string()).pool_limit(0).open().unwrap()).unwrap();
    let fail = |cuda, hip, code: i32| set(&format!("fail={}:1:{code}", api.name(cuda, hip)));
    let mut y = block_on(bench.device.alloc(1)).unwrap();

    fail("cuLaunchKernel", "hipModuleLaunchKernel", 701);
    let launched = bench.bump(&bench.stream, &mut y).and_then(|()| bench.stream.record().wait());
    fails(launched, Driver, &["LaunchKernel", "701"]);
    bench.works();

    fail("cuMemHostAlloc", "hipHostMalloc", 2);
    fail("cuMemHostAlloc", "hipHostMalloc", 2);
    match block_on(bench.device.pinned::<u8>(1 << 20)) {
        // The runtime may free what it has pooled, and try again.
        Ok(host) => assert_eq!(host.len(), 1 << 20),
        refused => fails(refused, OutOfMemory, &[]),
    }
    fail("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync", 1);
    fails(block_on(bench.device.alloc::<u8>(1 << 20)), Driver, &["FromPoolAsync"]);
    bench.works();

    let free = api.name("cuMemFreeAsync", "hipFreeAsync");
    let before = calls(free);
    fail(free, free, 1);
    drop(y);
    eventually("a free is tried", || calls(free) > before);
    bench.works();
    bench.device.check().unwrap();
    if api == Api::Hip {
        assert_eq!(call!(hipGetLastError()), 0, "an error was left for another library to find");
    }
}

fn close_reports_a_failed_free(api: Api) {
    let device = Device::open(api.to_string()).unwrap();
    drop(block_on(device.alloc::<u8>(100)).unwrap());
    block_on(device.clone().close()).unwrap();
    drop(block_on(device.alloc::<u8>(100)).unwrap());
    set(api.name(
        "fail=cuMemFreeAsync:1:1 fail=cuMemFree_v2:1:1",
        "fail=hipFreeAsync:1:1 fail=hipFree:1:1",
    ));
    fails(block_on(device.close()), Driver, &["Free"]);
    leaves("device allocation");
}

fn a_driver_that_shuts_down_is_no_panic(api: Api) {
    let bench = Bench::open(api, 0);
    let (y, _latch) = (bench.stream.upload(&[1]).unwrap(), hold(&bench.stream));
    let event = bench.stream.record();
    let (result, ()) = block_on(futures::future::join(event, async { set("exiting=on") }));
    assert_eq!(result.unwrap_err().code(), Some(4));
    drop((y, bench));
}
