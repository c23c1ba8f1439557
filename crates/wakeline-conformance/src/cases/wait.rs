//! Waits end, on any executor and with any plan, and cost little meanwhile.

use std::future::poll_fn;

use wakeline::{Ending, ParkReason};

use super::prelude::*;

cases! {
    EachMode => [
        a_job_resolves_through_the_latest_waker_with_no_further_call,
        every_plan_resolves_on_every_executor,
        a_timeout_fires_while_other_tasks_run,
        waiters_on_one_value_are_independent,
        a_driver_that_cannot_notify_is_still_awaited,
    ],
    Once => [
        a_long_wait_takes_few_polls,
        the_threads_rest_while_a_wait_is_parked,
        an_idle_device_wakes_no_thread,
        signals_end_no_sleep_and_stop_no_timer,
        block_parks_and_spin_does_not,
        each_future_takes_a_plan_and_gives_a_report,
        auto_learns_to_sleep_and_notices_early_work,
    ],
}

fn a_job_resolves_through_the_latest_waker_with_no_further_call(cx: &Context) -> Outcome {
    let plan = cx.plan_or_block()?;
    let (_, stream) = cx.open_with(|builder| builder.wait(plan))?;
    let (latch, first, mut event) = (Latch::hold(&stream)?, Count::default(), stream.record());
    assert!(poll(&mut event, &waker(first.adder())).is_pending());
    let (second, by_itself) = (Task::start(event), first.get());
    latch.open();
    second.finish()?;
    assert_eq!(first.get(), by_itself);
    Ok(())
}

fn every_plan_resolves_on_every_executor(cx: &Context) -> Outcome {
    let banded = "flag:park_us=100+predict:margin_us=50;rows>=8:block";
    for plan in cx.plans(&["auto", "spin", "block", banded])? {
        let (_, stream) = cx.open_with(|builder| builder.wait(plan))?;
        let job = |id: u32| {
            let stream = stream.clone();
            async move {
                for round in 0..10 {
                    let buffer = stream.upload(&[id, round]).unwrap();
                    let data = stream.download(&buffer).key(id).rows(round as usize);
                    assert_eq!(data.await.unwrap(), [id, round]);
                }
            }
        };
        block_on(job(0));
        futures::executor::block_on(job(1));
        smol::block_on(smol::Executor::new().run(job(2)));
        tokio::runtime::Builder::new_current_thread().build()?.block_on(job(3));
        let threads = tokio::runtime::Builder::new_multi_thread().worker_threads(2).build()?;
        threads.block_on(threads.spawn(job(4)))?;
    }
    Ok(())
}

fn a_timeout_fires_while_other_tasks_run(cx: &Context) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    for plan in cx.plans(&["auto", "spin", "block"])? {
        let (device, stream) = cx.open_with(|builder| builder.wait(plan))?;
        let latch = Latch::hold(&stream)?;
        let data = stream.download(&stream.zeros::<u8>(4096)?);
        runtime.block_on(async {
            let (mut data, other) = (data, tokio::spawn(async {}));
            while !other.is_finished() {
                assert!(tokio::time::timeout(Duration::from_millis(10), &mut data).await.is_err());
            }
        });
        assert!(device.memory().in_use >= 4096 && device.memory().staging_in_use >= 4096);
        latch.open();
        eventually("the memory is released", || {
            (device.memory().in_use, device.memory().staging_in_use) == (0, 0)
        });
    }
    Ok(())
}

fn waiters_on_one_value_are_independent(cx: &Context) -> Outcome {
    let plan = cx.plan_or_block()?;
    let (device, stream) = cx.open_with(|builder| builder.wait(plan))?;
    let (latch, mut cancelled) = (Latch::hold(&stream)?, stream.record());
    let woken = Arc::new(Count::default());
    let held = woken.clone();
    assert!(poll(&mut cancelled, &waker(move || held.add())).is_pending());
    let [a, b] = [(); 2].map(|()| Task::start(cancelled.clone()));
    drop((cancelled, device, stream));
    assert_eq!(Arc::strong_count(&woken), 1, "a cancelled wait keeps its waker");
    latch.open();
    Ok(b.finish().and(a.finish())?)
}

#[cfg(not(target_os = "linux"))]
fn signals_end_no_sleep_and_stop_no_timer(_: &Context) -> Outcome {
    skip("signalling each thread is tried only on Linux")
}

#[cfg(target_os = "linux")]
fn signals_end_no_sleep_and_stop_no_timer(cx: &Context) -> Outcome {
    extern "C" fn ignore(_: i32) {}
    // SAFETY: zeros are an action with no flags, so calls are interrupted. The handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as *const () as _;
        libc::sigaction(libc::SIGUSR1, &action, std::ptr::null_mut());
    }
    let (probe, (_device, stream, rig)) = (Probe::new()?, cx.rigged()?);
    let (latch, event, process) = (Latch::hold(&stream)?, stream.record(), std::process::id());
    let (task, timeout) = (Task::start(event.clone()), Duration::from_millis(30));
    let sleeper = thread::Builder::new().name("wakeline-sleep".into()).spawn(move || {
        let began = Instant::now();
        event.wait_timeout(timeout).map(|finished| (finished, began.elapsed() >= timeout))
    })?;
    while !sleeper.is_finished() {
        for status in probe.threads() {
            let id = status.lines().find_map(|line| line.strip_prefix("Pid:\t"));
            let id: u32 = id.expect("a thread's id").parse()?;
            // SAFETY: it reaches only a thread of this process, where it is handled.
            unsafe { libc::syscall(libc::SYS_tgkill, process, id, libc::SIGUSR1) };
        }
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!(sleeper.join().expect("no panic")?, (false, true));
    eventually("no thread is left spinning", || probe.switches_at_rest().is_some());
    // Only a timer tells a parked task of this.
    rig.lost.set();
    fails(task.finish(), DeviceLost, &["planted fault"]);
    latch.open();
    Ok(())
}

fn a_driver_that_cannot_notify_is_still_awaited(cx: &Context) -> Outcome {
    let (_, stream, rig) = cx.rigged_with(|builder| builder.wait(WaitPlan::block()))?;
    rig.cannot_notify.set();
    let (latch, mut event, woken) = (Latch::hold(&stream)?, stream.record(), Count::default());
    assert!(poll(&mut event, &waker(woken.adder())).is_pending());
    latch.open();
    eventually("the waiter is woken", || woken.get() > 0);
    works(&stream);
    Ok(())
}

/// Awaits work that lasts `duration` from the first poll, and counts the polls.
fn polls_during(stream: &Stream, duration: Duration) -> Outcome<usize> {
    let (mut latch, mut event, mut polls) = (Some(Latch::hold(stream)?), stream.record(), 0);
    block_on(poll_fn(|task| {
        let outcome = poll(&mut event, task.waker());
        polls += 1;
        if let Some(latch) = latch.take() {
            thread::spawn(move || {
                thread::sleep(duration);
                latch.open();
            });
        }
        outcome
    }))?;
    Ok(polls)
}

fn a_long_wait_takes_few_polls(cx: &Context) -> Outcome {
    // The other plans spin by design.
    let (_, stream) = cx.open_with(|builder| builder.wait(WaitPlan::auto()))?;
    let (latch, mut event, woken) = (Latch::hold(&stream)?, stream.record(), Count::default());
    let (waker, mut polls) = (waker(woken.adder()), 0);
    while woken.get() >= polls {
        assert!(poll(&mut event, &waker).is_pending());
        polls += 1;
        assert!(polls < 32, "the wait does not park");
    }
    thread::sleep(Duration::from_secs(1));
    assert_eq!(woken.get(), polls - 1, "a parked wait is woken while its work goes on");
    latch.open();
    eventually("the waiter is woken", || woken.get() == polls);
    Ok(block_on(event)?)
}

/// Waits for a spell in which none of the runtime's threads runs.
#[track_caller]
fn rests(probe: &Probe, spell: Duration) {
    eventually(&format!("the threads rest for {spell:?}"), || {
        probe.switches_at_rest().is_some_and(|before| {
            thread::sleep(spell);
            probe.switches_at_rest() == Some(before)
        })
    });
}

fn the_threads_rest_while_a_wait_is_parked(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    let (probe, (_, stream)) = (Probe::new()?, cx.open_with(|it| it.wait(WaitPlan::block()))?);
    // By which a back end learns whether its driver's blocking wait sleeps.
    polls_during(&stream, Duration::from_millis(300))?;
    let (latch, task) = (Latch::hold(&stream)?, Task::start(stream.record()));
    // Past the first query for a silent fault. The next is due 100 ms later.
    thread::sleep(Duration::from_millis(150));
    rests(&probe, Duration::from_millis(50));
    latch.open();
    Ok(task.finish()?)
}

fn an_idle_device_wakes_no_thread(cx: &Context) -> Outcome {
    let (probe, (_, stream)) = (Probe::new()?, cx.open()?);
    (0..20).for_each(|_| works(&stream));
    // By which a back end learns whether its driver's blocking wait sleeps.
    polls_during(&stream, Duration::from_millis(300))?;
    // Neither unfinished work nor a wait that was given up is a reason to wake.
    let (latch, event) = (Latch::hold(&stream)?, stream.record());
    assert!(!event.wait_timeout(Duration::from_millis(2))?);
    assert!(!probe.threads().is_empty());
    rests(&probe, Duration::from_millis(2500));
    latch.open();
    Ok(event.wait()?)
}

fn block_parks_and_spin_does_not(cx: &Context) -> Outcome {
    for (plan, ending) in [(WaitPlan::block(), Ending::Park), (WaitPlan::spin(), Ending::Spin)] {
        let (device, stream) = cx.open_with(|builder| builder.wait(plan))?;
        let (latch, woken) = (Latch::hold(&stream)?, Count::default());
        let mut report = Box::pin(stream.record().report());
        assert!(poll(&mut report, &waker(woken.adder())).is_pending());
        let spins = ending == Ending::Spin;
        assert_eq!(woken.get(), spins.into(), "only a spin asks to be polled again");
        latch.open();
        let report = block_on(report)?;
        assert_eq!((report.ending, report.parks == 0), (ending, spins));
        assert_eq!(block_on(stream.record().report())?.ending, Ending::Immediate);
        let stats = device.stats();
        assert_eq!((stats.waits, stats.immediate), (2, 1));
        assert_eq!((stats.ended_spinning, stats.ended_parked), (spins.into(), (!spins).into()));
        assert_eq!(stats.parked_because.get(ParkReason::Plan), stats.ended_parked);
        assert_eq!((stats.spun, stats.parked), (report.spun, report.parked));
    }
    Ok(())
}

fn each_future_takes_a_plan_and_gives_a_report(cx: &Context) -> Outcome {
    let plans = [(WaitPlan::spin(), Ending::Spin), (WaitPlan::block(), Ending::Park)];
    for ((plan, ending), (other, _)) in plans.iter().zip(plans.iter().rev()) {
        let (device, stream) = cx.open_with(|builder| builder.wait(other.clone()))?;
        let (buffer, host) = (stream.upload(&[7u8])?, block_on(device.pinned(1))?);
        let latch = Latch::hold(&stream)?;
        let event = Task::start(Box::pin(stream.record().plan(plan.clone()).report()));
        let download = Task::start(Box::pin(stream.download(&buffer).plan(plan.clone()).report()));
        let transfer = stream.download_into(&buffer, host).plan(plan.clone());
        let transfer = Task::start(Box::pin(transfer.report()));
        latch.open();
        let (first, (data, second), (host, third)) =
            (event.finish()?, download.finish()?, transfer.finish()?);
        assert_eq!((data[0], host[0]), (7, 7));
        let reason = (*ending == Ending::Park).then_some(ParkReason::Plan);
        assert_eq!(
            [first, second, third].map(|it| (it.ending, it.parked_because)),
            [(*ending, reason); 3]
        );
        let refused = stream.download_into(&stream.zeros::<u8>(2)?, host);
        fails(block_on(refused.plan(plan.clone()).report()), InvalidInput, &["2 elements"]);
    }
    Ok(())
}

fn auto_learns_to_sleep_and_notices_early_work(cx: &Context) -> Outcome {
    cx.needs_notifications()?;
    // A machine may be too loaded to show it in one attempt. Each starts afresh, so that the early
    // ones are not learnt.
    for _ in 0..50 {
        let (_, stream) = cx.open_with(|builder| builder.wait(WaitPlan::auto()))?;
        polls_during(&stream, Duration::from_millis(60))?;
        let (latch, mut report) = (Latch::hold(&stream)?, Box::pin(stream.record().report()));
        let woken = Count::default();
        assert!(poll(&mut report, &waker(woken.adder())).is_pending());
        latch.open();
        eventually("the waiter is woken", || woken.get() > 0);
        let report = block_on(report)?;
        if report.ending == Ending::Sleep && report.slept < Duration::from_millis(30) {
            return Ok(());
        }
    }
    panic!("no predicted sleep was cut short by early work")
}
