//! Reads a wait plan from text.

use alloc::format;
use core::str::FromStr;
use core::time::Duration;

use super::{PlanError, Predict, WaitPlan};

const MAX_TEXT: usize = 8192;

impl FromStr for WaitPlan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        if text.len() > MAX_TEXT {
            let len = text.len();
            return Err(PlanError(format!("it is {len} bytes long, and the limit is {MAX_TEXT}")));
        }
        let text = text.to_ascii_lowercase();
        let mut parts = text.split(';');
        let base = strategy(parts.next().unwrap_or_default())?;
        parts.filter(|part| !part.trim().is_empty()).try_fold(base, |plan, part| {
            let (condition, rest) = cut(part, ":");
            match (cut(condition, ">="), rest) {
                (("rows", Some(rows)), Some(rest)) => {
                    plan.band_from(number("rows", rows)?, strategy(rest)?)
                }
                _ => Err(PlanError(format!("{:?} is not rows>=N:<plan>", part.trim()))),
            }
        })
    }
}

/// Splits at the first `separator`, and trims both sides.
fn cut<'a>(text: &'a str, separator: &str) -> (&'a str, Option<&'a str>) {
    match text.split_once(separator) {
        Some((head, tail)) => (head.trim(), Some(tail.trim())),
        None => (text.trim(), None),
    }
}

fn number(field: &str, text: &str) -> Result<u64, PlanError> {
    text.parse().map_err(|_| PlanError(format!("{field} is {text:?}, but must be a whole number")))
}

fn fraction(field: &str, text: &str) -> Result<f64, PlanError> {
    let refused = |_| PlanError(format!("{field} is {text:?}, but must be a number such as 0.05"));
    text.parse().map_err(refused)
}

/// Reads `name=value,…`, giving the values in the order of `names`.
fn fields<T: Copy, const N: usize>(
    form: &str,
    text: Option<&str>,
    names: [&str; N],
    read: fn(&str, &str) -> Result<T, PlanError>,
) -> Result<[Option<T>; N], PlanError> {
    let mut values = [None; N];
    for field in text.unwrap_or_default().split(',').filter(|field| !field.trim().is_empty()) {
        let (name, value) = cut(field, "=");
        let Some(index) = names.iter().position(|known| *known == name) else {
            let known = if N == 0 { "none".into() } else { names.join(", ") };
            return Err(PlanError(format!("{form} has no field {name:?}; it has {known}")));
        };
        if values[index].replace(read(name, value.unwrap_or_default())?).is_some() {
            return Err(PlanError(format!("{name} is given twice")));
        }
    }
    Ok(values)
}

fn strategy(text: &str) -> Result<WaitPlan, PlanError> {
    let micros = Duration::from_micros;
    let (first, second) = cut(text, "+");
    let (name, settings) = cut(first, ":");
    let plain = |plan| fields(name, settings, [], number).map(|[]| plan);
    let plan = match name {
        "auto" => match fields(name, settings, ["cpu"], fraction)? {
            [Some(cpu)] => WaitPlan::auto_within(cpu)?,
            [None] => WaitPlan::auto(),
        },
        "block" => plain(WaitPlan::block())?,
        "spin" | "poll" => plain(WaitPlan::spin())?,
        "flag" => {
            let [park, backstop] = fields(name, settings, ["park_us", "backstop_us"], number)?;
            WaitPlan::flag(micros(park.unwrap_or(100)), micros(backstop.unwrap_or(1000)))?
        }
        _ => return Err(PlanError(format!("{name:?} is not auto, spin, poll, block or flag"))),
    };
    match second.map(|second| cut(second, ":")) {
        None => Ok(plan),
        Some(("predict", settings)) => {
            let names = ["margin_us", "min_sleep_us", "max_sleep_us", "window"];
            let [margin, min_sleep, max_sleep, window] =
                fields("predict", settings, names, number)?;
            let default = Predict::default();
            // A bound that is left out gives way to the one that is given.
            let (min_sleep, max_sleep) = (min_sleep.map(micros), max_sleep.map(micros));
            let max_sleep =
                max_sleep.unwrap_or(default.max_sleep.max(min_sleep.unwrap_or_default()));
            plan.predict(Predict {
                margin: margin.map_or(default.margin, micros),
                min_sleep: min_sleep.unwrap_or(default.min_sleep.min(max_sleep)),
                max_sleep,
                window: window.map_or(default.window, |n| n.try_into().unwrap_or(usize::MAX)),
            })
        }
        Some((other, _)) => Err(PlanError(format!("only predict may follow +, not {other:?}"))),
    }
}
