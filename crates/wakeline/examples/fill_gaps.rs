//! CPU work fills the gaps between device waits, on one thread.
//!
//! A chain of device jobs of about 2 ms each, and some unrelated CPU work, run in two forms: one
//! after the other, and overlapped as two tasks. The device is the CPU back end, so the gain needs
//! a second core.
//!
//! `cargo run --release -p wakeline --example fill_gaps`

use std::hint::black_box;
use std::time::{Duration, Instant};

use wakeline::executor::{Usage, yield_now};
use wakeline::{Device, Grid, Kernel, Result, Source, Stream};

const ROUNDS: usize = 7;
const JOBS: u32 = 50;
const JOB: Duration = Duration::from_millis(2);
/// A task cannot be preempted, so a finished job waits for the piece in progress.
const PIECES_IN_A_JOB: u32 = 40;
/// The CPU work is three quarters as much as the device's.
const PIECES: u32 = JOBS * PIECES_IN_A_JOB * 3 / 4;

/// Stands for real work: a chain of steps that cannot be skipped.
fn churn(mut state: u64, steps: u32) -> u64 {
    for _ in 0..steps {
        state = black_box((state ^ state >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    }
    state
}

/// How many steps take about one [`JOB`] on this machine.
fn calibrate() -> u32 {
    const TRIAL: u32 = 200_000;
    let trial = |_| {
        let start = Instant::now();
        churn(1, TRIAL);
        start.elapsed()
    };
    let best = (0..9).map(trial).min().unwrap_or(JOB);
    (f64::from(TRIAL) * JOB.div_duration_f64(best)) as u32
}

/// Each job is awaited before the next is launched, as when the host must see every result.
async fn device_work(stream: &Stream, kernel: &Kernel, steps: u32) -> Result<u64> {
    let mut state = stream.upload(&[1u64])?;
    for _ in 0..JOBS {
        // SAFETY: the kernel takes a `u32` and a buffer of one `u64`, and runs as one block.
        unsafe { stream.launch(kernel, Grid::new(1, 1), (steps, &mut state)) }?;
        stream.record().await?;
    }
    Ok(stream.download(&state).await?[0])
}

async fn cpu_work(steps: u32) -> u64 {
    let mut state = 2;
    for _ in 0..PIECES {
        state = churn(state, steps / PIECES_IN_A_JOB);
        yield_now().await;
    }
    state
}

struct Round {
    result: (u64, u64),
    took: Duration,
    usage: Usage,
}

fn round(stream: &Stream, kernel: &Kernel, steps: u32, overlap: bool) -> Result<Round> {
    let mut executor = wakeline::executor()?;
    let handle = executor.handle();
    let start = Instant::now();
    let result = executor.run(async {
        let early = overlap.then(|| handle.spawn(cpu_work(steps)));
        let from_device = device_work(stream, kernel, steps).await?;
        let from_cpu = early.unwrap_or_else(|| handle.spawn(cpu_work(steps))).await;
        Result::<_>::Ok((from_device, from_cpu))
    })??;
    Ok(Round { result, took: start.elapsed(), usage: executor.usage() })
}

/// Prints the median round, and gives its time.
fn summarize(name: &str, mut rounds: Vec<Round>) -> Duration {
    rounds.sort_by_key(|round| round.took);
    let (least, most) = (rounds[0].took, rounds[rounds.len() - 1].took);
    let Round { took, usage: Usage { busy, idle, .. }, .. } = rounds[rounds.len() / 2];
    println!("{name:<20} {took:.1?} ({least:.1?} to {most:.1?}), busy {busy:.1?}, idle {idle:.1?}");
    took
}

fn main() -> Result<()> {
    let device = Device::open("cpu")?;
    let source = Source::new().cpu("churn", |_, args| {
        // SAFETY: there is one block, so nothing else touches the buffer.
        let state = unsafe { args.write::<u64>(1, ..) };
        state[0] = churn(state[0], args.scalar(0));
    });
    let kernel = wakeline::block_on(device.build(source))?.kernel("churn")?;
    let (stream, steps) = (device.stream()?, calibrate());

    // The forms alternate, so that a change in the machine's load falls on both.
    let (mut serial, mut overlapped) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        serial.push(round(&stream, &kernel, steps, false)?);
        overlapped.push(round(&stream, &kernel, steps, true)?);
    }
    let expected = serial[0].result;
    assert!(serial.iter().chain(&overlapped).all(|round| round.result == expected));

    println!("{JOBS} device jobs of about {JOB:?}; the median of {ROUNDS} rounds");
    let serial = summarize("one after the other", serial);
    let overlapped = summarize("overlapped", overlapped);
    println!("same result, gain {:.2}x", serial.div_duration_f64(overlapped));
    Ok(())
}
