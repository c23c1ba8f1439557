//! Writes Markdown in which other people's text stays text.
//!
//! Such text always goes in a code span or block. Escapes would not do: a tracker still turns an
//! escaped `@name` or `#1` into a mention or a link.

use std::fmt::{self, Write};

use serde_json::{Map, Value};

/// The most characters in a span and in a block, so that the page fits a ticket. The JSON has all.
const SPAN: usize = 400;
const BLOCK: usize = 1_500;

/// One line that cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

/// Keeps both ends, as a cause may come first or last.
fn clipped(text: &str, most: usize) -> String {
    let chars: Vec<_> = text.chars().collect();
    if chars.len() <= most {
        return text.into();
    }
    String::from_iter(
        [&chars[..most / 2], &[' ', '…', ' '], &chars[chars.len() - most / 2..]].concat(),
    )
}

/// More backticks than `text` has in a row.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or_default();
    "`".repeat(least.max(longest + 1))
}

/// Text within a line, which may be a table's.
pub fn span(text: &str) -> String {
    // Readers differ on how a bar is escaped within a span within a table.
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "¦");
    let text = clipped(&printable(&text), SPAN);
    match fence(&text, 1) {
        _ if text.is_empty() => text,
        fence if fence.len() == 1 => format!("`{text}`"),
        fence => format!("{fence} {text} {fence}"),
    }
}

pub fn block(f: &mut impl Write, text: &str) -> fmt::Result {
    let lines: Vec<_> = text.lines().map(|line| printable(&line.replace('\t', "    "))).collect();
    let text = clipped(&lines.join("\n"), BLOCK);
    let fence = fence(&text, 3);
    writeln!(f, "{fence}text\n{text}\n{fence}\n")
}

/// The cells are Markdown already. A table with no rows is left out.
pub fn table(
    f: &mut impl Write,
    head: &[impl AsRef<str>],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> fmt::Result {
    let rows: Vec<_> =
        rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    if rows.is_empty() {
        return Ok(());
    }
    let head: Vec<_> = head.iter().map(AsRef::as_ref).collect();
    writeln!(f, "| {} |\n{}|\n{}", head.join(" | "), "|---".repeat(head.len()), rows.concat())
}

/// Three significant digits, or more before the point.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().take_while(|bound| value.abs() < **bound).count();
    format!("{value:.decimals$}")
}

pub fn cell(value: &Value) -> String {
    match value {
        Value::Null => "-".into(),
        Value::Bool(is) => if *is { "yes" } else { "no" }.into(),
        Value::Number(number) if number.is_f64() => figure(number.as_f64().unwrap_or_default()),
        Value::Number(number) => number.to_string(),
        Value::String(text) => span(text),
        other => span(&other.to_string()),
    }
}

/// One of our own names in the JSON, as words.
pub fn words(name: &str) -> String {
    if name.contains(char::is_uppercase) {
        return span(name);
    }
    let words = name.split('_').map(|word| if word == "us" { "µs" } else { word });
    words.collect::<Vec<_>>().join(" ")
}

/// Plain values as one table, and objects, which all have the same fields, as another.
pub fn findings(f: &mut impl Write, found: &Map<String, Value>) -> fmt::Result {
    let plain = found.iter().filter(|(_, value)| !value.is_object());
    table(f, &["What", "Value"], plain.map(|(name, value)| vec![words(name), cell(value)]))?;
    let objects = || found.iter().filter_map(|(name, value)| Some((name, value.as_object()?)));
    let fields = objects().take(1).flat_map(|(_, object)| object.keys());
    let head: Vec<_> = ["What".into()].into_iter().chain(fields.map(|it| words(it))).collect();
    let row = |(name, object): (&String, &Map<_, _>)| {
        [words(name)].into_iter().chain(object.values().map(cell)).collect()
    };
    table(f, &head, objects().map(row))
}
