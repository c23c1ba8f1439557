//! The `auto` wait runs on every executor and every host, and hosts fall back as declared.

mod common;

use common::Steady;
use wakeline::{Device, DeviceBuilder, Host, Report, WaitPlan};

fn builder() -> DeviceBuilder {
    Device::builder("cpu").wait(WaitPlan::auto())
}

fn current_thread() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn assert_predicted(report: Report) {
    assert_eq!(report.parks, 0, "{report:?}");
}

// One test, as the process's waits share one right to spin, and its jobs the machine's cores.
#[test]
fn auto_sleeps_and_then_spins_everywhere() {
    let on = |builder: DeviceBuilder| Steady::new(&builder.open().unwrap()).until_predicted();
    assert_predicted(wakeline::block_on(on(builder())));
    assert_predicted(futures::executor::block_on(on(builder())));
    assert_predicted(smol::block_on(smol::spawn(on(builder()))));
    assert_predicted(wakeline::block_on(on(builder().hosts([Host::IoUring]))));
    for runtime in [current_thread(), tokio::runtime::Runtime::new().unwrap()] {
        let _inside = runtime.enter();
        for host in [Host::Std, Host::Tokio] {
            assert_predicted(runtime.block_on(runtime.spawn(on(builder().hosts([host])))).unwrap());
        }
    }
    // A device that outlives its runtime goes on predicting.
    let orphan =
        current_thread().block_on(async { builder().hosts([Host::Tokio]).open().unwrap() });
    assert_predicted(wakeline::block_on(Steady::new(&orphan).until_predicted()));
}

#[test]
fn an_unavailable_host_falls_back_or_is_refused() {
    assert_eq!(
        builder().hosts([Host::Tokio, Host::Std, Host::IoUring]).open().unwrap().host(),
        Host::Std
    );
    let error = builder().hosts([Host::Tokio]).strict(true).open().unwrap_err().to_string();
    assert!(error.contains("the tokio host is unavailable: "), "{error}");
}

#[cfg(all(target_os = "linux", feature = "tokio"))]
#[test]
fn the_tokio_host_needs_io_and_survives_a_runtime_that_is_not_driven() {
    let open = || builder().hosts([Host::Tokio]).strict(true).open();
    let bare = tokio::runtime::Builder::new_current_thread().build().unwrap();
    assert!(bare.block_on(async { open() }).unwrap_err().to_string().contains("IO is disabled"));

    let idle = current_thread();
    let device = idle.block_on(async { open() }).unwrap();
    assert_eq!(device.host(), Host::Tokio);
    let steady = Steady::new(&device);
    for _ in 0..20 {
        assert!(steady.launch(500).wait_timeout(std::time::Duration::from_secs(60)).unwrap());
    }
}
