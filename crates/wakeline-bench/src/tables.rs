//! Keeps the figures of several runs in one Markdown page, with a chapter for each run.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result};

use crate::Options;
use crate::report::{Report, Row, figure};
use crate::session::fold;
use crate::workload::Workload;

/// What a new page begins with.
const PREFACE: &str = "# Benchmark tables\n\n`wakeline bench --tables FILE` writes these.\n";
/// In a chapter's heading, this comes before the text of `--only`.
const ONLY: &str = ", only ";

/// The page as it is now, or a new one if there is no such file.
pub fn read(path: &Path) -> Result<String> {
    match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(PREFACE.into()),
        page => page.with_context(|| format!("cannot read {path:?}")),
    }
}

/// Gives `page` with this run's chapter in it.
pub fn update(page: &str, options: &Options, report: &Report) -> String {
    let mut heading = format!("## {}", report.device);
    if options.unpinned {
        heading += ", unpinned";
    }
    let only: Vec<_> = options.only.iter().flat_map(|text| text.split_whitespace()).collect();
    if !only.is_empty() {
        heading += &format!("{ONLY}\"{}\"", only.join(" "));
    }
    replace(page, &heading, &chapter(report))
}

/// Puts a chapter in place of the one with the same heading, or else at the end. A whole run also
/// removes the device's runs of only some sections, whose figures it has measured again.
fn replace(page: &str, heading: &str, body: &str) -> String {
    let (same, partial) = (fold(heading), fold(&format!("{heading}{ONLY}")));
    let mut new = Some(format!("{heading}\n\n{body}\n"));
    let (mut result, mut is_outdated) = (String::new(), false);
    for line in page.trim_start_matches('\u{feff}').lines() {
        if line.starts_with("## ") {
            is_outdated = fold(line) == same || fold(line).starts_with(&partial);
            result.extend(new.take_if(|_| is_outdated));
        }
        if !is_outdated {
            result.extend([line, "\n"]);
        }
    }
    if let Some(new) = new {
        result = format!("{}\n\n{new}", result.trim_end());
    }
    result.trim().to_owned() + "\n"
}

/// How the run was set up, its targets, and the sections that every waiter ran.
fn chapter(report: &Report) -> String {
    // The driver chooses this text, and it must not end its code span or its line.
    let device = format!("{}, {}", report.device_name, report.driver)
        .replace(|char: char| char == '`' || char.is_control(), " ");
    let pinned = if report.pinned { "pinned" } else { "unpinned" };
    let mut lines = vec![format!("`{}`, {pinned}. Rounds: {}.", device.trim(), report.rounds)];
    lines.extend(report.steal.map(|steal| format!("Steal: {} %.", figure(Some(steal * 100.0)))));
    if !report.shared_clock {
        lines.push("Latency is the round trip above the spin's.".into());
    }
    if !report.targets.is_empty() {
        lines.push("\n| Work | Figure | Goal | Measured |\n|---|---|---|--:|".into());
        lines.extend(report.targets.iter().map(|target| target.table_row()));
    }
    for rows in report.rows.chunk_by(|a, b| a.section == b.section) {
        let Row { section, samples, .. } = &rows[0];
        if Workload::ALL.iter().any(|work| work.is_main() && work.name() == section) {
            lines.push(format!("\n### {section} ({samples} samples)\n"));
            lines.push("| Waiter | p50 µs | p99 µs | a second | CPU % |".into());
            lines.push("|---|--:|--:|--:|--:|".into());
            lines.extend(rows.iter().map(waiter_row));
        }
    }
    lines.join("\n") + "\n"
}

fn waiter_row(row: &Row) -> String {
    let range = row.round_p50_us.map_or(String::new(), |rounds| {
        format!(" ({}–{})", figure(Some(rounds.least)), figure(Some(rounds.most)))
    });
    let (rate, cpu) = (row.per_second.map(|it| it.median), row.cpu.map(|it| it.median * 100.0));
    let [p50, p99, rate, cpu] = [row.p50_us, row.p99_us, rate, cpu].map(figure);
    format!("| {} | {p50}{range} | {p99} | {rate} | {cpu} |", row.waiter)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "Mine.\n\n## cpu:0, only \"2 ms\"\n\na\n\n### b\n\n## cpu:0, unpinned\n\nc\n\n\
        ## cpu:0, only \"launch\"\n\nd\n";

    #[test]
    fn a_run_replaces_its_own_chapter_and_keeps_the_rest() {
        for page in [PAGE.to_owned(), format!("\u{feff}{}", PAGE.replace('\n', "\r\n"))] {
            let updated = replace(&page, "## cpu:0, only \"2MS\"", "new\n");
            assert_eq!(updated, PAGE.replace("2 ms\"\n\na\n\n### b", "2MS\"\n\nnew"));
        }
        assert_eq!(replace(PAGE, "## hip:0", "new\n"), format!("{PAGE}\n## hip:0\n\nnew\n"));
    }

    #[test]
    fn a_whole_run_replaces_the_partial_runs_of_its_device() {
        let updated = replace(PAGE, "## cpu:0", "new\n");
        assert_eq!(updated, "Mine.\n\n## cpu:0\n\nnew\n\n## cpu:0, unpinned\n\nc\n");
    }
}
