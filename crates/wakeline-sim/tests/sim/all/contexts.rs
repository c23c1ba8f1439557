//! Contexts and devices: whose they are, which is current, and what may cross between them.

use std::sync::Arc;
use std::thread;

use futures::future::try_join_all;
use wakeline::ErrorKind::{Driver, Unsupported};
use wakeline::{Device, Threading, block_on};

use super::harness::{Tests, eventually};
use super::raw::{Api, calls, foreign, live, out, set};
use super::support::{Bench, fails, hold, leaves};

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let mut add =
            |name, body: fn(Api)| _ = tests.add_for(api, &format!("contexts::{name}"), body);
        add("each_step_on_a_fresh_thread", |api| each_step_on_a_fresh_thread(api, false));
        add("a_foreign_context_is_put_back", |api| each_step_on_a_fresh_thread(api, true));
        add("two_devices_share_nothing", two_devices_share_nothing);
        add("run_has_the_context_current", run_has_the_context_current);
        add("an_own_context_has_its_flags", an_own_context_has_its_flags);
        add(
            "an_adopted_context_is_kept_and_not_released",
            an_adopted_context_is_kept_and_not_released,
        );
        add("the_driver_copies_between_devices", the_driver_copies_between_devices);
        add("a_copy_may_outlive_its_source_device", a_copy_may_outlive_its_source_device);
        add("the_l2_reset_is_one_call", the_l2_reset_is_one_call);
    }
}

fn each_step_on_a_fresh_thread(api: Api, has_foreign: bool) {
    fn step<T: Send>((api, has_foreign): (Api, bool), work: impl FnOnce() -> T + Send) -> T {
        let checked = || {
            ok!(api, cuInit | hipInit(0));
            if has_foreign {
                api.enter(1);
            }
            let (before, result) = (api.current(), work());
            assert_eq!(api.current(), before);
            let mut mode = 0;
            ok!(
                api,
                cuThreadExchangeStreamCaptureMode | hipThreadExchangeStreamCaptureMode(&mut mode)
            );
            assert_eq!(mode, 0, "the capture mode was not put back");
            result
        };
        thread::scope(|scope| scope.spawn(checked).join().unwrap())
    }
    // A fresh thread has HIP's device 0 current, so ours is the other one.
    let (on, index) = ((api, has_foreign), i32::from(!has_foreign));
    let device = step(on, || Device::open(format!("{api}:{index}"))).unwrap();
    let bench = step(on, || Bench::on(device)).unwrap();
    let mut y = step(on, || bench.stream.zeros(3)).unwrap();
    step(on, || bench.bump(&bench.stream, &mut y)).unwrap();
    let download = step(on, || bench.stream.download(&y));
    assert_eq!(step(on, || block_on(download)).unwrap(), [1; 3]);
    assert!(step(on, || bench.device.memory()).free.is_some());
    step(on, || drop(bench));
    step(on, || drop(y));
    leaves(if has_foreign { api.name("context", "") } else { "" });
}

fn two_devices_share_nothing(api: Api) {
    // Each number picks one order of dropping the four things.
    for mut order in 0..24 {
        let benches = [0, 1].map(|index| Bench::open(api, index));
        let task = async |task: u32| {
            for turn in task..task + 2 {
                let bench = &benches[turn as usize % 2];
                bench.job(&bench.stream, turn).await?;
            }
            benches[task as usize % 2].stream.upload(&[task])
        };
        let tasks = if order == 0 { 100 } else { 4 };
        let buffers = block_on(try_join_all((0..tasks).map(task))).unwrap();
        let (even, odd): (Vec<_>, Vec<_>) =
            buffers.into_iter().enumerate().partition(|(at, _)| at % 2 == 0);
        let [first, second] = benches;
        let mut things: Vec<Box<dyn Send>> =
            vec![Box::new(first), Box::new(second), Box::new(even), Box::new(odd)];
        for left in (1..=4).rev() {
            things.remove(order % left);
            order /= left;
        }
        leaves("");
    }
}

fn run_has_the_context_current(api: Api) {
    let builder = || Device::builder(format!("{api}:1"));
    let (manual, runner) = builder().open_manual().unwrap();
    let runner = thread::spawn(|| runner.run());
    for device in [
        builder().open().unwrap(),
        builder().threading(Threading::Dedicated).open().unwrap(),
        manual,
    ] {
        assert_eq!(block_on(device.run(move || api.current())).unwrap(), device.raw());
    }
    runner.join().unwrap();
    leaves("");
}

fn an_own_context_has_its_flags(api: Api) {
    let flags = move || out(|it| ok!(api, cuCtxGetFlags | hipGetDeviceFlags(it)));
    let shared = Bench::open(api, 1);
    assert_eq!(block_on(shared.device.run(flags)).unwrap(), 0);
    let own =
        Bench::on(Device::builder(format!("{api}:1")).own_context(4).open().unwrap()).unwrap();
    assert_eq!(block_on(own.device.run(flags)).unwrap(), 4);
    assert_eq!(own.device.raw() == shared.device.raw(), api == Api::Hip);
    fails(
        Device::builder(api.to_string()).own_context(!0).open(),
        Driver,
        &[api.name("cuCtxCreate", "hipSetDeviceFlags")],
    );
    [own, shared].iter().for_each(Bench::works);
    leaves("");
}

fn an_adopted_context_is_kept_and_not_released(api: Api) {
    /// Notes what the driver has when it is dropped.
    struct Owner(Arc<std::sync::OnceLock<String>>);
    impl Drop for Owner {
        fn drop(&mut self) {
            _ = self.0.set(live());
        }
    }
    api.enter(1);
    if api == Api::Cuda {
        foreign(|| ok!(cuCtxCreate_v2(&mut 0, 0, 1)));
    }
    let (theirs, at_drop) = (live(), Arc::default());
    // SAFETY: the context is never destroyed.
    let device = unsafe { Device::adopt(api.current(), Owner(Arc::clone(&at_drop))) }.unwrap();
    assert_eq!((device.raw(), device.info().index), (api.current(), 1));
    let bench = Bench::on(device).unwrap();
    bench.works();
    let buffer = bench.stream.zeros::<u8>(1).unwrap();
    drop(bench);
    assert_eq!(at_drop.get(), None);
    drop(buffer);
    eventually("the owner is dropped", || at_drop.get().is_some());
    assert_eq!(at_drop.get(), Some(&theirs));
}

fn the_driver_copies_between_devices(api: Api) {
    let [here, there] = [0, 1].map(|index| Bench::open(api, index));
    let latch = hold(&there.stream);
    let (mut from, mut to) = (there.stream.upload(&[1, 2]).unwrap(), here.stream.zeros(2).unwrap());
    here.stream.copy_peer(&from, &mut to).unwrap();
    // The copy comes between the upload and this, and keeps the buffer alive.
    there.bump(&there.stream, &mut from).unwrap();
    drop((from, there, latch));
    assert_eq!(block_on(here.stream.download(&to)).unwrap(), [1, 2]);
    assert_eq!(calls(api.name("cuMemcpyPeerAsync", "hipMemcpyPeerAsync")), 1);
    // Between the two APIs, no driver can.
    let other = Bench::open(if api == Api::Cuda { Api::Hip } else { Api::Cuda }, 0);
    let mut far = other.stream.zeros(2).unwrap();
    other.stream.copy_peer(&to, &mut far).unwrap();
    assert_eq!(block_on(other.stream.download(&far)).unwrap(), [1, 2]);
    drop((here, to, other, far));
    leaves("");
}

/// To free the source on any thread but a worker would be a breach.
fn a_copy_may_outlive_its_source_device(api: Api) {
    let [here, there] = [0, 1].map(|index| Bench::open(api, index));
    let (from, mut to) = (there.stream.upload(&[1, 2]).unwrap(), here.stream.zeros(2).unwrap());
    there.stream.record().wait().unwrap();
    let latch = hold(&here.stream);
    here.stream.copy_peer(&from, &mut to).unwrap();
    let copied = here.stream.record();
    drop((from, there));
    // Time for that device's threads to end.
    assert!(!copied.wait_timeout(std::time::Duration::from_millis(100)).unwrap());
    drop(latch);
    assert_eq!(block_on(here.stream.download(&to)).unwrap(), [1, 2]);
    drop((here, to, copied));
    leaves("");
}

fn the_l2_reset_is_one_call(api: Api) {
    let bench = Bench::open(api, 1);
    if api == Api::Cuda {
        block_on(bench.device.reset_persisting_l2()).unwrap();
        assert_eq!(calls("cuCtxResetPersistingL2Cache"), 1);
        set("fail=cuCtxResetPersistingL2Cache:1:801");
    }
    fails(block_on(bench.device.reset_persisting_l2()), Unsupported, &[]);
    bench.works();
}
