//! What `WAKELINE_SIM` and `wakeline_sim_set` can change. `docs/simulator.md` lists the settings.

use std::str::FromStr;
use std::time::Duration;

use crate::vendor::Code;
use crate::{abi, rules};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    Work,
    /// The attribute says so, and the call is refused.
    Absent,
    /// The attribute promises them, and the call is refused.
    Refused,
    /// The call succeeds, and nothing is written.
    Lost,
}

/// What becomes of a call that was planted to go wrong.
#[derive(Clone, Copy)]
pub enum Mishap {
    Fail(Code),
    Hang,
    Crash,
}

/// A failure that is yet to come.
pub struct Planted<T> {
    /// The function, or `None` for any.
    pub function: Option<&'static str>,
    /// How many calls or kernels succeed first.
    pub skip: u64,
    pub outcome: T,
}

impl<T> Planted<T> {
    /// Counts one call or kernel, and tells whether it is the one to fail.
    pub fn is_due(&mut self) -> bool {
        self.skip.checked_sub(1).map(|left| self.skip = left).is_none()
    }
}

pub struct Settings {
    /// As `cuDriverGetVersion` gives it.
    pub cuda: i32,
    pub rocm: i32,
    pub depth: u64,
    /// How many hardware queues a context has, if not the API's usual number.
    pub queues: Option<usize>,
    pub writes: Writes,
    pub pools: bool,
    pub pool_delay: Duration,
    /// Device memory gets the address of the last freed allocation of its length.
    pub reuse: bool,
    pub spin: bool,
    pub blocking: bool,
    pub pageable: bool,
    pub silent: bool,
    pub exiting: bool,
    /// A graph capture begins on the next stream that is given work.
    pub capture: bool,
    pub failures: Vec<Planted<Mishap>>,
    pub fault: Option<Planted<Code>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cuda: 12090,
            rocm: 7,
            depth: 1000,
            queues: None,
            writes: Writes::Work,
            pools: true,
            pool_delay: Duration::ZERO,
            reuse: false,
            spin: false,
            blocking: false,
            pageable: false,
            silent: false,
            exiting: false,
            capture: false,
            failures: Vec::new(),
            fault: None,
        }
    }
}

impl Settings {
    /// Applies `key=value` words, separated by spaces or commas.
    pub fn apply(&mut self, text: &str) -> Result<(), String> {
        let text = text.to_lowercase().replace(',', " ");
        let text = text.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        text.split_whitespace().try_for_each(|word| {
            let set = word.split_once('=').and_then(|(key, value)| self.set(key, value));
            set.ok_or_else(|| format!("{word:?} is no setting: docs/simulator.md lists them"))
        })
    }

    fn set(&mut self, key: &str, value: &str) -> Option<()> {
        match (key, &value.split(':').collect::<Vec<_>>()[..]) {
            ("cuda", _) => {
                let (major, minor) = value.split_once('.').unwrap_or((value, "0"));
                let [major, minor] = [major, minor].map(|part| number::<u8>(part).map(i32::from));
                self.cuda = major? * 1000 + minor? * 10;
            }
            ("rocm", _) => self.rocm = number(value).filter(|major| (5..=7).contains(major))?,
            ("depth", _) => self.depth = number(value).filter(|depth| *depth > 0)?,
            ("queues", _) => self.queues = Some(number(value).filter(|queues| *queues > 0)?),
            ("capture", _) => self.capture = switch(value)?,
            ("writes", ["on"]) => self.writes = Writes::Work,
            ("writes", ["off"]) => self.writes = Writes::Absent,
            ("writes", ["refused"]) => self.writes = Writes::Refused,
            ("writes", ["lost"]) => self.writes = Writes::Lost,
            ("pools", _) => self.pools = switch(value)?,
            ("pool_delay_ms", _) => self.pool_delay = Duration::from_millis(number(value)?),
            ("reuse", _) => self.reuse = switch(value)?,
            ("spin", _) => self.spin = switch(value)?,
            ("blocking", _) => self.blocking = switch(value)?,
            ("pageable", _) => self.pageable = switch(value)?,
            ("foreign", _) => rules::FOREIGN.set(switch(value)?),
            ("silent", _) => self.silent = switch(value)?,
            ("exiting", _) => self.exiting = switch(value)?,
            ("fail", ["off"]) => self.failures.clear(),
            ("fail", [function, nth, code]) => {
                self.failures.push(planted(function, nth, Mishap::Fail(error(code)?))?);
            }
            ("hang" | "crash", _) => {
                let (function, nth) = value.split_once('@').unwrap_or((value, "1"));
                let mishap = if key == "hang" { Mishap::Hang } else { Mishap::Crash };
                self.failures.push(planted(function, nth, mishap)?);
            }
            ("fault", [nth, code]) => self.fault = Some(planted("*", nth, error(code)?)?),
            _ => return None,
        }
        Some(())
    }
}

fn planted<T>(function: &str, nth: &str, outcome: T) -> Option<Planted<T>> {
    let function = if function == "*" { None } else { Some(abi::exported(function)?) };
    Some(Planted { function, skip: number::<u64>(nth)?.checked_sub(1)?, outcome })
}

fn error(code: &str) -> Option<Code> {
    number(code).filter(|code| *code != 0)
}

fn number<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

fn switch(text: &str) -> Option<bool> {
    ["off", "on"].iter().position(|word| *word == text).map(|index| index == 1)
}
