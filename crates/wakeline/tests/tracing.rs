//! Submissions, waits, faults and fallbacks are traced.

use std::fmt::{Debug, Write};
use std::sync::Mutex;

use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};
use wakeline::{Device, Host, Timeline};

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl Subscriber for Collector {
    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        LINES.lock().unwrap().push(line);
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn each_event_has_its_level_and_fields() {
    tracing::subscriber::set_global_default(Collector).unwrap();
    let stream = Device::builder("cpu").hosts([Host::Tokio]).open().unwrap().stream().unwrap();
    let _buffer = stream.zeros::<u8>(1).unwrap();
    stream.record().wait().unwrap();
    let gate = Timeline::new();
    gate.fail("no input");
    stream.wait_for(&gate.at(1)).unwrap();
    stream.record().wait().unwrap_err();

    let lines = LINES.lock().unwrap().clone();
    for (start, part) in [
        ("WARN message=host unavailable", "host=tokio why="),
        ("TRACE message=submit", "value=1"),
        ("TRACE message=wait", "value=1 report=Report"),
        ("WARN message=fault device=cpu:0", "no input"),
    ] {
        let found = lines.iter().any(|line| line.starts_with(start) && line.contains(part));
        assert!(found, "no {start:?} with {part:?} in {lines:#?}");
    }
}
