//! The Metal back end under the real runtime, on a model of Metal.
#![cfg(not(target_os = "macos"))]

mod bindings;
mod kernels;
mod parts;
mod queue;
mod transfers;

use std::time::{Duration, Instant};

use wakeline::{Device, ErrorKind, Result, Stream};
use wakeline_hal::metal_model::{self, Failure, Gpu};

struct Rig {
    model: metal_model::Device,
    device: Device,
    stream: Stream,
}

impl Rig {
    fn new() -> Result<Self> {
        let model = metal_model::Device::default();
        let backend = model.open()?;
        // SAFETY: it is the real back end, over a model that keeps Metal's rules.
        let device = unsafe { Device::builder("cpu").wrap(|_| backend) }.open()?;
        Ok(Self { model, stream: device.stream()?, device })
    }

    /// One whose command buffers end only by [`end`](Self::end).
    fn held() -> Result<Self> {
        Self::new().inspect(|rig| rig.gpu().held = true)
    }

    fn gpu(&self) -> std::sync::MutexGuard<'_, Gpu> {
        self.model.0.lock()
    }

    /// The size of each command buffer that has been committed.
    fn commits(&self) -> Vec<usize> {
        self.gpu().commits.iter().map(|commit| commit.commands).collect()
    }

    /// Runs the handler of the command buffer with this number, once it has been committed. It
    /// ends at a time, or with a code.
    fn end(&self, number: usize, outcome: Result<f64, i64>) {
        eventually(|| self.gpu().commits.len() > number);
        let handler = self.gpu().commits[number].handler.take().expect("it has not ended");
        handler(outcome.map_err(|code| Failure { code, text: "planted".into() }));
    }
}

#[track_caller]
fn eventually(holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never came about");
        std::thread::sleep(Duration::from_micros(100));
    }
}

#[track_caller]
fn fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("it should fail");
    let named = words.iter().all(|word| error.to_string().contains(word));
    assert!(error.kind() == kind && named, "expected {kind:?} with {words:?}, but got {error:?}");
}

#[test]
fn other_systems_say_why_there_is_no_metal() {
    fails(Device::open("metal"), ErrorKind::NoDevice, &["metal is absent", "only macOS"]);
}
