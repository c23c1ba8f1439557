//! Trace files, and `wakeline trace`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;
use wakeline::{Device, DeviceKind, Grid, Source, Stream, Summary, Timeline, block_on};

/// `chain(rounds, &mut x)` makes `rounds` times [`STEPS`] steps, each of which needs the last one's result.
const OPENCL: &str = "kernel void chain(uint rounds, global uint *x) {
    uint y = x[0];
    for (uint i = 0; i < rounds * 512; i++) y = (y ^ (y >> 15)) * 0x9e3779b1u + 1;
    x[0] = y;
}";
/// lavapipe ends a thread's loops after 65,535 rounds.
const WGSL: &str = "@group(0) @binding(0) var<storage, read_write> x: array<u32>;
    @group(0) @binding(1) var<uniform> rounds: u32;
    fn a(y: u32) -> u32 { return (y ^ (y >> 15u)) * 0x9e3779b1u + 1u; }
    fn b(y: u32) -> u32 { return a(a(a(a(a(a(a(a(y)))))))); }
    fn c(y: u32) -> u32 { return b(b(b(b(b(b(b(b(y)))))))); }
    @compute @workgroup_size(1) fn chain() {
        var y = x[0];
        for (var i = 0u; i < rounds; i++) { y = c(c(c(c(c(c(c(c(y)))))))); }
        x[0] = y;
    }";
const STEPS: u32 = 512;
/// A step is four instructions in a row, so no processor makes one in fewer microseconds.
const LEAST_STEP: f64 = 0.0005;

/// The host's time, in a trace's microseconds.
fn now() -> f64 {
    wakeline_hal::support::now().as_nanos() as f64 / 1e3
}

/// The exit code, stdout and stderr of `wakeline trace`.
fn summarize(path: &Path, flags: &[&str]) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    let output = command.arg("trace").arg(path).args(flags).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

fn json_summary(path: &Path) -> Value {
    serde_json::from_str(&summarize(path, &["--json"]).1).unwrap()
}

/// A start and an end.
fn span(event: &Value) -> (f64, f64) {
    let start = event["ts"].as_f64().unwrap();
    (start, start + event["dur"].as_f64().unwrap_or(0.0))
}

struct Trace {
    events: Vec<Value>,
    summary: Summary,
    path: PathBuf,
    _folder: TempDir,
}

impl Trace {
    fn of(device: &Device, work: impl FnOnce(&Stream)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("trace.json");
        let profile = device.profile().save(&path).unwrap();
        work(&device.stream().unwrap());
        let summary = block_on(profile.finish()).unwrap();
        let events = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        let trace = Self { events, summary, path, _folder: folder };
        trace.check_nesting();
        trace
    }

    /// The format's rule: of two slices on a track, one lies within the other or after it.
    fn check_nesting(&self) {
        let mut tracks = BTreeMap::<_, Vec<_>>::new();
        for slice in self.events.iter().filter(|event| event["ph"] == "X") {
            let (start, end) = span(slice);
            let nanos = [start, end].map(|time| (time * 1e3).round() as u64);
            tracks.entry(slice["tid"].as_u64()).or_default().push(nanos);
        }
        for slices in tracks.values() {
            for ([a, b], [c, d]) in slices.iter().flat_map(|x| slices.iter().map(move |y| (x, y))) {
                assert!(!(a < c && c < b && b < d), "{a}..{b} crosses {c}..{d}");
            }
        }
    }

    fn named(&self, name: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["name"] == name).collect()
    }
}

#[test]
fn a_kernel_of_known_length_has_that_length_at_its_place_on_the_hosts_clock() {
    let is_driver =
        |info: &&_| matches!(info, wakeline::DeviceInfo { backend: "opencl" | "vulkan", .. });
    for info in wakeline::devices().iter().filter(is_driver).filter(|it| it.kind == DeviceKind::Cpu)
    {
        let device = Device::open(info.to_string()).unwrap();
        let program = block_on(device.build(Source::new().opencl(OPENCL).wgsl(WGSL))).unwrap();
        let (kernel, mut calls) = (program.kernel("chain").unwrap(), Vec::new());
        let trace = Trace::of(&device, |stream| {
            let mut x = stream.upload(&[1u32]).unwrap();
            for rounds in [1, 20_000, 1, 60_000] {
                let before = now();
                // SAFETY: the types match, and the kernel uses one element.
                unsafe { stream.launch(&kernel, Grid::new(1, 1), (rounds, &mut x)) }.unwrap();
                stream.record().wait().unwrap();
                calls.push((before, f64::from(rounds * STEPS) * LEAST_STEP, now()));
            }
        });
        let runs = trace.named("chain");
        assert_eq!(runs.len() as u64 + trace.summary.untimed.min(4), 4, "on {info}");
        for ((start, end), (before, least, after)) in runs.into_iter().map(span).zip(calls) {
            // The device's clock may run a little faster than the host's.
            let is_within = before <= start && end <= after + (after - before) / 100.0;
            assert!(
                is_within && end - start >= least,
                "{start}..{end} of {before}..{after} on {info}"
            );
        }
    }
}

#[test]
fn a_closures_slice_holds_the_times_that_it_read_itself() {
    let (device, seen) = (Device::open("cpu").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let noted = seen.clone();
    let source = Source::new().cpu("nap", move |_, _| {
        noted.lock().unwrap().push(now());
        std::thread::sleep(Duration::from_millis(5));
        noted.lock().unwrap().push(now());
    });
    let nap = block_on(device.build(source)).unwrap().kernel("nap").unwrap();
    let trace = Trace::of(&device, |stream| {
        // SAFETY: the kernel touches no memory.
        (0..4).for_each(|_| unsafe { stream.launch(&nap, Grid::new(1, 1), ()) }.unwrap());
    });
    let (naps, seen) = (trace.named("nap"), seen.lock().unwrap());
    let in_order = naps.iter().map(|nap| span(nap)).zip(seen.chunks(2));
    let times =
        Vec::from_iter(in_order.flat_map(|((start, end), own)| [start, own[0], own[1], end]));
    assert!(times.len() == 16 && times.is_sorted_by(|a, b| *a <= b + 0.002), "{times:?}");
}

#[test]
fn a_file_shows_holds_waits_arrows_and_memory() {
    let device = Device::builder("cpu").wait("block".parse().unwrap()).open().unwrap();
    let trace = Trace::of(&device, |stream| {
        // SAFETY: it is never read.
        let (timeline, mut x) = (Timeline::new(), unsafe { stream.uninit::<u8>(1 << 20) }.unwrap());
        stream.wait_for(&timeline.at(1)).unwrap();
        stream.fill(&mut x, 1).unwrap();
        let mut event = std::pin::pin!(stream.record());
        let mut context = std::task::Context::from_waker(std::task::Waker::noop());
        assert!(event.as_mut().poll(&mut context).is_pending());
        // The feeder has met the hold by the time that it runs this.
        block_on(device.run(|| ())).unwrap();
        std::thread::sleep(Duration::from_millis(100));
        timeline.signal(1);
        block_on(event).unwrap();
    });
    let one = |name| match trace.named(name)[..] {
        [event] => event,
        ref others => panic!("{name}: {others:?} in {:#?}", trace.events),
    };
    let (fill, park) = (one("(fill)"), one("park"));
    let wait = trace.named("wait").into_iter().find(|it| it["args"]["ending"] == "park").unwrap();
    let hold = one("a timeline, or another event of no stream");
    assert!(hold["ph"] == "B" && span(hold).0 <= span(fill).0 && fill["args"]["bytes"] == 1 << 20);
    assert!(span(wait).0 <= span(park).0 && park["tid"] == wait["tid"]);
    assert_eq!(wait["args"]["parked_because"], "plan");
    let [from, to] = trace.named("wake")[..] else { panic!("{:#?}", trace.events) };
    assert!(from["id"] == to["id"] && from["tid"] == fill["tid"] && to["tid"] == wait["tid"]);
    assert!((span(from).0 - span(fill).1).abs() < 0.01 && (span(to).0 - span(wait).1).abs() < 0.01);
    let memory = trace.named("device memory").into_iter().map(|it| it["args"]["bytes"].as_u64());
    assert_eq!(Vec::from_iter(memory.flatten().skip_while(|it| *it == 0).take(1)), [1 << 20]);
}

#[test]
fn a_wait_with_a_forecast_shows_it_with_its_sleep_and_its_spin() {
    let plan = "flag+predict".parse().unwrap();
    let device = Device::builder("cpu").wait(plan).open().unwrap();
    let source = Source::new().cpu("nap", |_, _| std::thread::sleep(Duration::from_millis(5)));
    let nap = block_on(device.build(source)).unwrap().kernel("nap").unwrap();
    let trace = Trace::of(&device, |stream| {
        for _ in 0..60 {
            // SAFETY: the kernel touches no memory.
            unsafe { stream.launch(&nap, Grid::new(1, 1), ()) }.unwrap();
            stream.record().wait().unwrap();
        }
    });
    assert!(trace.named("wait").iter().any(|wait| wait["args"]["forecast"].is_number()));
    assert!(!trace.named("sleep").is_empty() && !trace.named("spin").is_empty());
}

#[test]
fn the_command_gives_the_profiles_summary_and_names_stay_text() {
    const NAME: &str = "a\"},\\\n\u{1b}[2J\u{0}é</script>";
    let device = Device::open("cpu").unwrap();
    let program = block_on(device.build(Source::new().cpu(NAME, |_, _| ()))).unwrap();
    let trace = Trace::of(&device, |stream| {
        // SAFETY: the kernel touches no memory.
        unsafe { stream.launch(&program.kernel(NAME).unwrap(), Grid::new(1, 1), ()) }.unwrap();
        stream.call(|| ()).unwrap();
        block_on(stream.download(&stream.zeros::<u8>(9).unwrap())).unwrap();
    });
    assert_eq!(trace.named(NAME).len(), 1);
    let (code, text, _) = summarize(&trace.path, &[]);
    assert_eq!((code, &text), (Some(0), &trace.summary.to_string()));
    assert!(text.contains("[2J") && !text.contains(['\u{1b}', '\0']), "{text:?}");

    let json = json_summary(&trace.path);
    let (cpu, kernels) = (&json["devices"][0], &trace.summary.kernels);
    let place = kernels.iter().position(|row| row.name == NAME).unwrap();
    assert!(cpu["kernels"][place]["name"] == NAME && cpu["kernels"][place]["count"] == 1, "{json}");
    assert_eq!(cpu["busy_us"], trace.summary.busy.as_nanos() as f64 / 1e3);
    assert!(cpu["waits"] == 1 && json["cut_short"] == false, "{json}");

    let saved = std::fs::read_to_string(&trace.path).unwrap();
    std::fs::write(&trace.path, format!("\u{feff}{}", saved.replace('\n', "\r\n"))).unwrap();
    assert_eq!(json_summary(&trace.path), json);
    std::fs::write(&trace.path, &saved[..saved.len() - 20]).unwrap();
    assert_eq!(json_summary(&trace.path)["cut_short"], true);
}

/// Users keep their traces, so this one must open in every release.
#[test]
fn a_file_of_version_1_opens() {
    let json = json_summary(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/trace-1.json"));
    let expected = serde_json::json!({
        "device": "cpu:0 (a processor)",
        "span_us": 200.0,
        "busy_us": 70.0,
        "idle": { "queueing_us": 15.0, "waking_us": 20.0, "held_us": 40.0, "user_us": 55.0 },
        "kernels": [{ "name": "blur", "count": 2, "total_us": 70.0, "longest_us": 50.0 }],
        "waits": 1,
        "parked": [{ "reason": "plan", "why": wakeline::ParkReason::Plan.to_string(), "waits": 1, "waking_us": 20.0 }],
        "untimed": 0,
        "dropped": 3,
    });
    assert_eq!(json["devices"], serde_json::json!([expected]));
}

#[test]
fn a_file_that_is_not_a_trace_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (path, header) =
        (folder.path().join("t"), r#"[{"name":"wakeline_trace","args":{"version":"#);
    for (bytes, cause) in [
        (Vec::new(), "not a wakeline trace"),
        (b"\x89PNG\r\n".into(), "not a wakeline trace"),
        (br#"{"traceEvents":[]}"#.into(), "not a wakeline trace"),
        (br#"[{"name":"x","ph":"X"}]"#.into(), "its first event is not wakeline's"),
        (format!("{header}2}}}}]").into(), "version 2"),
        (format!("{header}1}}}},\nnonsense]").into(), "damaged: expected ident at line 2"),
    ] {
        std::fs::write(&path, bytes).unwrap();
        let (code, text, error) = summarize(&path, &["--json"]);
        assert!(code == Some(1) && text.is_empty() && error.contains(cause), "{cause}: {error}");
    }
    assert!(summarize(&folder.path().join("none"), &[]).2.contains("os error"));
}

#[test]
fn a_path_that_another_trace_has_is_refused_and_left_alone() {
    let device = Device::open("cpu").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    let first = device.profile().save(&path).unwrap();
    let error = device.profile().save(&path).unwrap_err();
    assert!(error.to_string().contains("another is being written"), "{error}");
    block_on(first.finish()).unwrap();
    (0..100).for_each(|_| drop(device.profile().save(&path).unwrap()));
    assert_eq!(summarize(&path, &[]).1, "The trace has no work and no waits.\n");
}

/// The arguments of a program that keeps `cpu` busy.
const BUSY: [&str; 6] = ["bench", "--device", "cpu", "--only", "steady 200 us", "--rounds"];

#[test]
fn the_file_of_a_killed_process_opens() {
    let folder = tempfile::tempdir().unwrap();
    let (path, began) = (folder.path().join("trace.json"), Instant::now());
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    command.args(BUSY).arg("1000").env("WAKELINE_TRACE", &path);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let has_waits =
        || std::fs::read_to_string(&path).is_ok_and(|it| it.matches("resume").count() > 9);
    while !has_waits() && began.elapsed() < Duration::from_secs(60) {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    let json = json_summary(&path);
    assert!(json["devices"].as_array().unwrap().iter().any(|it| it["waits"] != 0), "{json}");
}

#[test]
#[cfg(unix)]
fn a_full_disk_is_one_warning_and_the_work_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.json");
    // To the process, a limit on its files' size is as a full disk.
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "trap '' XFSZ; ulimit -f 64; exec \"$@\"",
        "sh",
        env!("CARGO_BIN_EXE_wakeline"),
    ]);
    let output = command.args(BUSY).arg("1").env("WAKELINE_TRACE", &path).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() && !output.stdout.is_empty(), "{error}");
    assert_eq!(error.matches("warning: the trace").count(), 1, "{error}");
    assert_eq!(json_summary(&path)["cut_short"], false);
}

#[test]
#[cfg(unix)]
fn a_pipe_that_nobody_reads_does_not_hang_the_exit() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    // Opened for writing too, so that the open waits for nobody.
    let _pipe = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_wakeline"));
    command.args(BUSY).arg("1").env("WAKELINE_TRACE", &path).stdout(Stdio::null());
    let (mut child, began) = (command.spawn().unwrap(), Instant::now());
    while child.try_wait().unwrap().is_none() && began.elapsed() < Duration::from_secs(120) {
        std::thread::sleep(Duration::from_millis(20));
    }
    child.kill().unwrap();
    assert!(child.wait().unwrap().success());
}
