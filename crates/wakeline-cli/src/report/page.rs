//! The report as one page of Markdown, short enough to paste into a ticket.

use std::collections::BTreeMap;
use std::fmt::{self, Formatter};

use serde_json::Value;

use super::markdown::{block, cell, figure, findings, span, table, words};
use super::record::{Kind, Part, Report, State, name};
use crate::check::Ending;

/// The most failed cases of one device whose reasons are shown, and the most names in any list.
const DETAILED: usize = 5;
const NAMED: usize = 12;

pub struct Page<'a>(pub &'a Report);

pub fn verdict(report: &Report) -> String {
    let count = |is: fn(State) -> bool| report.parts.iter().filter(|part| is(part.state)).count();
    let short = count(|state| matches!(state, State::CutShort | State::LeftOut));
    let (failed, all) = (count(State::is_failure), report.parts.len());
    format!("Of {all} parts, {failed} failed and {short} were cut short or left out.")
}

impl fmt::Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Report { finished, minutes, seconds, machine, parts } = self.0;
        writeln!(f, "# wakeline report\n")?;
        if !finished {
            writeln!(f, "**Unfinished:** the command was still running when it wrote this.\n")?;
        }
        writeln!(f, "{} It took {seconds:.0} s of {minutes} minutes.\n", verdict(self.0))?;
        let of = |kind| parts.iter().filter(move |part| part.part == kind);
        let whole = |part: &&Part| matches!(part.state, State::Done | State::Skipped);
        table(
            f,
            &["Of", "Part", "Result", "Why", "Left out"],
            parts.iter().filter(|it| !whole(it)).map(summary),
        )?;

        writeln!(f, "## Machine\n")?;
        findings(f, machine)?;
        table(f, &["Back end", "Devices"], of(Kind::List).filter(whole).map(backend))?;
        for part in of(Kind::List).filter(|part| !whole(part)) {
            section(f, part)?;
        }
        of(Kind::Machine).try_for_each(|part| section(f, part))?;
        for open in of(Kind::Open) {
            writeln!(f, "## {}\n", span(&open.subject))?;
            let is_its = |part: &&Part| part.subject == open.subject && part.part != Kind::List;
            parts.iter().filter(is_its).try_for_each(|part| section(f, part))?;
        }
        Ok(())
    }
}

fn summary(part: &Part) -> Vec<String> {
    let state = words(&name(part.state));
    vec![
        span(&part.subject),
        words(&name(part.part)),
        if part.state.is_failure() { format!("**{state}**") } else { state },
        span(part.reason.as_deref().unwrap_or_default()),
        match (part.left_out.len(), part.part) {
            (0, _) => String::new(),
            (count, Kind::Suite) => format!("{count} cases"),
            _ => some_of(&part.left_out),
        },
    ]
}

fn some_of(names: &[impl AsRef<str>]) -> String {
    let mut shown: Vec<_> = names.iter().take(NAMED).map(|name| span(name.as_ref())).collect();
    shown.extend((names.len() > NAMED).then(|| format!("and {} more", names.len() - NAMED)));
    shown.join(", ")
}

fn list<'a>(part: &'a Part, field: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    part.found.get(field).and_then(Value::as_array).into_iter().flatten()
}

fn backend(part: &Part) -> Vec<String> {
    let describe =
        |it: &Value| ["device", "name", "driver"].map(|field| cell(&it[field])).join(" ");
    let absent = part.reason.iter().map(|why| format!("absent: {}", span(why)));
    vec![
        span(&part.subject),
        Vec::from_iter(list(part, "devices").map(describe).chain(absent)).join("; "),
    ]
}

fn section(f: &mut Formatter<'_>, part: &Part) -> fmt::Result {
    if matches!(part.state, State::Pending | State::LeftOut) {
        return Ok(());
    }
    let title = match part.part {
        Kind::List => &format!("Loading {}", span(&part.subject)),
        Kind::Machine => "Clocks and timers",
        Kind::Open => "Capabilities",
        Kind::Bench => "Benchmark",
        Kind::QueueDepth => "Queue depth",
        Kind::BlockingCalls => "Calls that may block",
        Kind::Waits => "The driver's waits",
        Kind::Suite => "Conformance suite",
    };
    writeln!(f, "### {title}\n")?;
    if part.state != State::Done {
        let doing = part.doing.iter().filter(|step| !step.is_empty());
        let doing: String = doing.map(|step| format!(", while at {}", span(step))).collect();
        writeln!(f, "Result: **{}**{doing}.\n", words(&name(part.state)))?;
        part.reason.iter().try_for_each(|reason| block(f, reason))?;
    }
    match part.part {
        Kind::List => {}
        Kind::Bench => bench(f, part)?,
        Kind::Suite => suite(f, part)?,
        _ => findings(f, &part.found)?,
    }
    for (title, text) in [
        ("The runtime logged", &part.logged.join("\n")),
        ("Its output ended with", &part.output),
        ("Its threads were", &part.threads.join("\n")),
    ] {
        if !text.is_empty() {
            writeln!(f, "{title}:\n")?;
            block(f, text)?;
        }
    }
    Ok(())
}

fn bench(f: &mut Formatter<'_>, part: &Part) -> fmt::Result {
    let Some(is_shared) = part.found.get("shared_clock").and_then(Value::as_bool) else {
        return Ok(());
    };
    let percent = |share: &Value| share.as_f64().map_or("-".into(), |share| figure(share * 100.0));
    let latency = if is_shared {
        "from the kernel's last instruction"
    } else {
        "the round trip above the spin's"
    };
    let steal = percent(part.found.get("steal").unwrap_or_default());
    writeln!(f, "Latency is {latency}. The hypervisor stole {steal} % of the time.\n")?;
    if let Some(plot) = &part.plot {
        writeln!(f, "![Latency against CPU]({plot})\n")?;
    }
    let head = ["Section", "Waiter", "Samples", "p50 µs", "p99 µs", "A second", "CPU %"];
    let row = |row: &Value| {
        let cells =
            ["section", "waiter", "samples", "p50_us", "p99_us"].map(|field| cell(&row[field]));
        [&cells[..], &[cell(&row["per_second"]["median"]), percent(&row["cpu"]["median"])]].concat()
    };
    table(f, &head, list(part, "rows").map(row))?;
    let target = |it: &Value| {
        let (least, most) = (&it["goal"]["at_least"], &it["goal"]["at_most"]);
        let goal = if most.is_null() {
            format!("≥ {}", cell(least))
        } else {
            format!("≤ {}", cell(most))
        };
        vec![cell(&it["section"]), cell(&it["figure"]), goal, cell(&it["value"]), cell(&it["met"])]
    };
    table(
        f,
        &["Section", "Target of the default plan", "Goal", "Value", "Met"],
        list(part, "targets").map(target),
    )
}

fn suite(f: &mut Formatter<'_>, part: &Part) -> fmt::Result {
    let [passed, skipped, failed] =
        [Ending::Passed, Ending::Skipped, Ending::Failed].map(|it| part.cases_that(it).count());
    let left_out = part.left_out.len();
    writeln!(f, "{passed} passed, {skipped} skipped, {failed} failed, {left_out} left out.\n")?;
    for case in part.cases_that(Ending::Failed).take(DETAILED) {
        writeln!(f, "{} failed:\n", span(&case.case))?;
        block(f, case.reason.as_deref().unwrap_or_default())?;
    }
    let others: Vec<_> =
        part.cases_that(Ending::Failed).skip(DETAILED).map(|it| &it.case).collect();
    for (title, cases) in [("Also failed", others), ("Left out", part.left_out.iter().collect())] {
        if !cases.is_empty() {
            writeln!(f, "{title}: {}.\n", some_of(&cases))?;
        }
    }
    let mut skips = BTreeMap::<_, usize>::new();
    for case in part.cases_that(Ending::Skipped) {
        *skips.entry(case.reason.as_deref().unwrap_or_default()).or_default() += 1;
    }
    table(
        f,
        &["Skipped", "Because"],
        skips.into_iter().map(|(why, count)| vec![count.to_string(), span(why)]),
    )
}
