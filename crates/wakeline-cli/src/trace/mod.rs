//! `wakeline trace`: the summary of a trace file.

mod read;

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::{Value, json};
use wakeline::Summary;

use crate::Result;

#[derive(clap::Args)]
pub struct Options {
    /// A trace that WAKELINE_TRACE or a profile has written
    file: PathBuf,
    /// Print one JSON object, with times in microseconds
    #[arg(long)]
    json: bool,
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

fn to_json(summary: &Summary) -> Value {
    let idle = summary.idle.map(|idle| {
        json!({
            "queueing_us": micros(idle.queueing),
            "waking_us": micros(idle.waking),
            "held_us": micros(idle.held),
            "user_us": micros(idle.user),
        })
    });
    let kernels = summary.kernels.iter().map(|row| {
        json!({ "name": row.name, "count": row.count, "total_us": micros(row.total), "longest_us": micros(row.longest) })
    });
    let parked = summary.parked.iter().map(|row| {
        json!({ "reason": row.reason.name(), "why": row.reason.to_string(), "waits": row.waits, "waking_us": micros(row.waking) })
    });
    json!({
        "device": summary.device,
        "span_us": micros(summary.span),
        "busy_us": micros(summary.busy),
        "idle": idle,
        "kernels": Value::from_iter(kernels),
        "waits": summary.waits,
        "parked": Value::from_iter(parked),
        "untimed": summary.untimed,
        "dropped": summary.dropped,
    })
}

pub fn run(Options { file, json }: &Options, out: &mut impl Write) -> Result<ExitCode> {
    let contents = File::open(file).map(BufReader::new).and_then(read::read);
    let contents = contents.map_err(|why| format!("cannot read {file:?}: {why}"))?;
    if *json {
        let devices = Value::from_iter(contents.summaries.iter().map(to_json));
        writeln!(out, "{}", json!({ "devices": devices, "cut_short": contents.is_cut_short }))?;
        return Ok(ExitCode::SUCCESS);
    }
    let mut parts = Vec::from_iter(contents.summaries.iter().map(Summary::to_string));
    if parts.is_empty() {
        parts.push("The trace has no work and no waits.\n".into());
    }
    if contents.is_cut_short {
        parts
            .push("The file is cut short, as when its process was killed while it wrote.\n".into());
    }
    write!(out, "{}", parts.join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
