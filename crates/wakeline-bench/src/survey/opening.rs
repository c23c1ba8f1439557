//! What a device has to wait with once it is open, and whether a first job runs on it.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use wakeline::{Device, Priority, Source, WaitPlan, block_on};
use wakeline_hal::{Origin, Place};

use super::{News, Teller, time, with_backend};

const NOTHING_IN_C: &str = r#"extern "C" __global__ void nothing() {}"#;

/// An empty kernel, in each form that needs a compiler.
pub fn nothing() -> Source {
    Source::new()
        .cuda(NOTHING_IN_C)
        .hip(NOTHING_IN_C)
        .opencl("kernel void nothing() {}")
        .wgsl("@compute @workgroup_size(1) fn nothing() {}")
        .cpu("nothing", |_, _| {})
}

fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub fn run(selector: &str, tell: Teller) -> Result<()> {
    tell.doing("opening the device");
    let start = std::time::Instant::now();
    let (device, backend) = with_backend(selector, |it| Ok(it.wait(WaitPlan::auto()).open()?))?;
    tell.0(News::Opened(device.info().clone()));
    tell.found("open_ms", millis(start.elapsed()).into());

    tell.doing("asking the back end what it has");
    let queue = backend.queue(&Origin::New(Priority::Normal))?;
    tell.0(News::Found(json!({
        "completion_word": queue.word().is_some(),
        "assumed_queue_depth": Some(backend.depth()).filter(|depth| *depth < usize::MAX),
        "allocates_without_blocking": !backend.alloc_blocks(Place::Device, 1),
        "free_memory_bytes": device.memory().free,
    })));
    drop((queue, backend));

    copy(&device, tell)?;
    tell.doing("compiling a kernel");
    // A missing compiler is a finding: CUDA runs PTX without one.
    match time(|| Ok(block_on(device.build(nothing())).map(drop)?)) {
        Ok(took) => tell.found("compile_ms", millis(took).into()),
        Err(why) => tell.found("cannot_compile", why.to_string().into()),
    }
    tell.doing("closing the device");
    Ok(block_on(device.close())?)
}

fn copy(device: &Device, tell: Teller) -> Result<()> {
    tell.doing("copying to the device and back");
    let (stream, data) = (device.stream()?, [1u32, 2, 3]);
    let back = block_on(stream.download(&stream.upload(&data)?))?;
    ensure!(back == data, "{data:?} came back from the device as {back:?}");
    tell.doing("reading the device's clock");
    let end = stream.record_timed();
    let timed = end.wait().and_then(|()| end.finished_at());
    tell.found("timed_events", timed.map_or_else(|why| why.to_string().into(), |_| true.into()));
    Ok(())
}
