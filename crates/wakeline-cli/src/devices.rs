//! `wakeline devices`

use std::io::Write;
use std::process::ExitCode;

use serde_json::{Value, json};
use wakeline::DeviceInfo;

#[derive(clap::Args)]
pub struct Options {
    /// Print one JSON object, with the lists `devices` and `absent`
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, out: &mut impl Write) -> crate::Result<ExitCode> {
    let (mut present, mut absent) = (Vec::new(), Vec::new());
    for backend in wakeline::backends() {
        match backend.devices {
            Ok(devices) => present.extend(devices),
            Err(why) => absent.push((backend.name, why.to_string())),
        }
    }
    if options.json {
        let devices: Vec<_> = present.iter().map(describe).collect();
        let absent: Vec<_> =
            absent.iter().map(|(name, why)| json!({ "backend": name, "reason": why })).collect();
        writeln!(out, "{:#}", json!({ "devices": devices, "absent": absent }))?;
        return Ok(ExitCode::SUCCESS);
    }
    for info in &present {
        let DeviceInfo { name, driver, kind, compute_units, .. } = info;
        let memory = info.memory as f64 / f64::from(1 << 30);
        writeln!(out, "{info:<9} {name}")?;
        writeln!(
            out,
            "{:<9} {kind}, {compute_units} compute units, {memory:.1} GiB, {driver}",
            ""
        )?;
        let binding = info.max_binding as f64 / f64::from(1 << 20);
        let align = info.slice_align;
        writeln!(out, "{:<9} arguments up to {binding:.0} MiB, slice alignment {align}", "")?;
        writeln!(out, "{:<9} {}", "", features(info))?;
    }
    for (name, why) in absent {
        writeln!(out, "{name:<9} absent: {why}")?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Such as `has double, 64-bit atomics; lacks half, subgroups`.
fn features(info: &DeviceInfo) -> String {
    let subgroups = info.subgroup_size.map_or("subgroups".into(), |n| format!("subgroups of {n}"));
    let all = [
        (info.float16, "half"),
        (info.float64, "double"),
        (info.int64_atomics, "64-bit atomics"),
        (info.subgroups, &subgroups),
    ];
    let list = |(verb, wanted)| {
        let names = Vec::from_iter(all.iter().filter(|it| it.0 == wanted).map(|it| it.1));
        (!names.is_empty()).then(|| format!("{verb} {}", names.join(", ")))
    };
    Vec::from_iter([("has", true), ("lacks", false)].into_iter().filter_map(list)).join("; ")
}

pub fn describe(info: &DeviceInfo) -> Value {
    json!({
        "device": info.to_string(),
        "backend": info.backend,
        "index": info.index,
        "name": info.name,
        "driver": info.driver,
        "architecture": info.architecture,
        "kind": info.kind.to_string(),
        "integrated": info.integrated,
        "compute_units": info.compute_units,
        "max_block_threads": info.max_block_threads,
        "max_shared_bytes": info.max_shared,
        "memory_bytes": info.memory,
        "max_buffer_bytes": info.max_buffer,
        "max_binding_bytes": info.max_binding,
        "slice_align_bytes": info.slice_align,
        "float16": info.float16,
        "float64": info.float64,
        "int64_atomics": info.int64_atomics,
        "subgroups": info.subgroups,
        "subgroup_size": info.subgroup_size,
    })
}
