//! The measurements that are not round trips of one job.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use tokio::runtime::{Builder, Runtime};
use wakeline::{Device, Timeline, WaitPlan, block_on};
use wakeline_meter::{Pinning, open_as_device, spawn_as_device};

use crate::driver::hold;
use crate::lab::{Lab, SLOTS};
use crate::report::Slice;
use crate::session::{Case, timed};
use crate::waiters::{AUTO, CALLBACK, Waiter, Way, named};
use crate::workload::{Job, SHARED_KERNEL, Workload, empty};

pub const CROWD: &str = "10,000 in flight";
pub const FEW_WAITERS: &str = "1,000 waiters";
pub const MANY_WAITERS: &str = "100,000 waiters";
pub const MANY_STREAMS: &str = "64 streams";
pub const NEIGHBOUR: &str = "I/O task beside 2 ms jobs";

pub fn cases<'a>(
    runtime: &'a Runtime,
    waiters: &'a [Arc<Waiter>],
    pinning: Option<&'a Pinning>,
) -> Result<Vec<Case<'a>>> {
    let (callback, auto) = (named(waiters, CALLBACK), named(waiters, AUTO));
    let mut cases = Vec::new();
    for waiter in [callback, auto].into_iter().filter(|_| callback.driver.holds_a_crowd()) {
        cases.push(Case::new(CROWD, waiter.name, Box::new(move |_| crowd(runtime, waiter))));
    }
    let selector = auto.lab.stream.device().info().to_string();
    let roomy =
        Device::builder(selector).wait(WaitPlan::auto()).backlog_limits(usize::MAX, usize::MAX);
    let roomy = open_as_device(|| roomy.open())?;
    for (section, count) in [(FEW_WAITERS, 1_000), (MANY_WAITERS, 100_000)] {
        let device = roomy.clone();
        cases.push(Case::new(section, AUTO, Box::new(move |_| waiter_table(&device, count))));
    }
    // On a device of its own, so that its threads stay out of the other sections.
    let first = Lab::new(&roomy, auto.lab.clock)?;
    let labs = (0..64).map(|_| first.sibling().map(Arc::new)).collect::<Result<Vec<_>>>()?;
    let wide = Builder::new_multi_thread().worker_threads(4).build()?;
    cases.push(Case::new(MANY_STREAMS, AUTO, Box::new(move |_| many_streams(&wide, &labs))));
    for waiter in [callback, auto] {
        cases.push(Case::new(
            NEIGHBOUR,
            waiter.name,
            Box::new(move |seed| neighbour(waiter, pinning, seed)),
        ));
    }
    Ok(cases)
}

/// Empty kernels with a task each, all queued and polled before the device may start on them. The
/// time and the CPU are those of the whole: queueing, waiting and resuming.
fn crowd(runtime: &Runtime, waiter: &Arc<Waiter>) -> Result<Slice> {
    let (release, clock, ours) = (hold(&waiter.lab)?, waiter.lab.clock, waiter.clone());
    let task = async move {
        let (polled, mut resumed) = (Arc::new(AtomicUsize::new(0)), Vec::with_capacity(SLOTS));
        let run = async {
            let mut tasks = Vec::with_capacity(SLOTS);
            for slot in 0..SLOTS {
                let polled = polled.clone();
                let begin = move || polled.fetch_add(1, SeqCst);
                tasks.push(if let Way::Wakeline = ours.way {
                    ours.lab.launch(empty(slot))?;
                    let done = ours.lab.stream.record();
                    tokio::spawn(async move {
                        begin();
                        done.await?;
                        anyhow::Ok(clock.now())
                    })
                } else {
                    let (ticket, done) = ours.launch_with_oneshot(empty(slot))?;
                    tokio::spawn(async move {
                        let (_ticket, _) = (ticket, begin());
                        done.await?;
                        Ok(clock.now())
                    })
                });
            }
            while polled.load(SeqCst) < SLOTS {
                tokio::task::yield_now().await;
            }
            // On a thread of its own, as a driver may run work or callbacks in this call.
            spawn_as_device(release)?;
            // The last first, so that this task is not itself woken for each of the others.
            for task in tasks.into_iter().rev() {
                resumed.push(task.await??);
            }
            Ok(Slice { operations: SLOTS, ..Slice::default() })
        };
        anyhow::Ok((timed(run).await?, resumed))
    };
    let (slice, resumed) = runtime.block_on(runtime.spawn(task))??;
    let pairs = waiter
        .lab
        .finishes()?
        .into_iter()
        .zip(resumed.into_iter().rev())
        .filter(|_| clock.is_shared());
    Ok(Slice {
        latencies: pairs
            .map(|(finished, resumed)| (clock.micros(finished, resumed), None))
            .collect(),
        ..slice
    })
}

/// 100,000 waits, `count` at a time, each on a value of its own: a poll that parks, a wake, and the
/// poll that resumes.
fn waiter_table(device: &Device, count: usize) -> Result<Slice> {
    let stream = device.stream()?;
    let (mut nothing, mut total) = (stream.zeros::<u8>(0)?, Slice::default());
    for _ in 0..100_000 / count {
        let gate = Timeline::new();
        stream.wait_for(&gate.at(1))?;
        let mut events = (0..count)
            .map(|_| stream.fill(&mut nothing, 0).map(|()| stream.record()))
            .collect::<Result<Vec<_>, _>>()?;
        let started = std::time::Instant::now();
        let parked = events.iter_mut().all(|event| event.now_or_never().is_none());
        gate.signal(1);
        stream.record().wait()?;
        let resumed = events.iter_mut().all(|event| event.now_or_never().is_some());
        (total.wall, total.operations) = (total.wall + started.elapsed(), total.operations + count);
        ensure!(parked && resumed, "a waiter did not wait, or did not resume");
    }
    Ok(total)
}

/// Each stream awaits short jobs in a task of its own, on four threads.
fn many_streams(runtime: &Runtime, labs: &[Arc<Lab>]) -> Result<Slice> {
    const JOBS: usize = 50;
    let device = labs[0].stream.device();
    let before = device.stats().spun;
    let serve = |lab: Arc<Lab>| async move {
        for _ in 0..JOBS {
            lab.launch(Job::new(SHARED_KERNEL, 20.0))?;
            lab.stream.record().await?;
        }
        anyhow::Ok(())
    };
    block_on(timed(async {
        let served = try_join_all(labs.iter().map(|lab| runtime.spawn(serve(lab.clone())))).await?;
        served.into_iter().collect::<Result<()>>()?;
        Ok(Slice {
            operations: JOBS * labs.len(),
            spun: Some(device.stats().spun - before),
            ..Slice::default()
        })
    }))
}

/// How late a task reads datagrams on loopback, while another on its thread awaits 2 ms jobs.
fn neighbour(waiter: &Arc<Waiter>, pinning: Option<&Pinning>, seed: u64) -> Result<Slice> {
    const DATAGRAMS: usize = 200;
    let (clock, runtime) = (waiter.lab.clock, Builder::new_current_thread().enable_io().build()?);
    let socket = runtime.block_on(tokio::net::UdpSocket::bind("127.0.0.1:0"))?;
    let (sender, done) =
        (std::net::UdpSocket::bind("127.0.0.1:0")?, Arc::new(AtomicBool::new(false)));
    sender.connect(socket.local_addr()?)?;
    let stop = done.clone();
    let client = spawn_as_device(move || {
        let mut random = fastrand::Rng::with_seed(seed);
        while !stop.load(SeqCst) {
            std::thread::sleep(Duration::from_micros(random.u64(300..1_700)));
            _ = sender.send(&clock.now().to_ne_bytes());
        }
    })?;
    std::thread::sleep(Duration::from_micros(200));
    pinning.iter().for_each(|pinning| pinning.apply());
    let (waiter, finish) = (waiter.clone(), done.clone());
    let jobs = runtime.spawn(async move {
        while !finish.load(SeqCst) {
            waiter.round_trip(Job::new(Workload::Steady2Ms.kernel(), 2_000.0)).await?;
        }
        anyhow::Ok(())
    });
    let reader = runtime.spawn(timed(async move {
        let (mut latencies, mut sent) = (Vec::new(), [0; 8]);
        while latencies.len() < DATAGRAMS {
            socket.recv(&mut sent).await?;
            latencies.push((clock.micros(u64::from_ne_bytes(sent), clock.now()), None));
        }
        Ok(Slice { latencies, operations: DATAGRAMS, ..Slice::default() })
    }));
    let slice = runtime.block_on(reader);
    done.store(true, SeqCst);
    runtime.block_on(jobs)??;
    client.join().map_err(|_| anyhow!("the sender panicked"))?;
    slice?
}
