//! Wait plans: their values and their text.

mod parse;

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::time::Duration;

use crate::estimate::HISTORY;

/// The longest time that a field may hold.
const MAX_TIME: Duration = Duration::from_secs(60);
const MAX_BANDS: usize = 16;

/// How to wait for a device.
///
/// | Text | Meaning |
/// |---|---|
/// | `auto` | Sleep until just before the likely finish, spin across it, then park. The default. |
/// | `auto:cpu=0.05` | See [`auto_within`](Self::auto_within). |
/// | `spin`, `poll` | Query without pause, yielding to other tasks between slices. |
/// | `block` | Park until the driver notifies. The executor is not blocked. |
/// | `flag:park_us=100,backstop_us=1000` | See [`flag`](Self::flag). |
/// | `spin+predict:…`, `flag:…+predict:…` | Sleep first; see [`Predict`]. |
/// | `<plan>;rows>=32:<plan>` | See [`band`](Self::band). |
///
/// Letter case and white space around any token are ignored. A field left out takes its default.
///
/// ```
/// use wakeline_core::WaitPlan;
///
/// let plan: WaitPlan = " Spin ; ROWS >= 32 : block".parse()?;
/// assert_eq!(plan, WaitPlan::spin().band(32, WaitPlan::block())?);
/// assert_eq!(plan.to_string(), "spin;rows>=32:block");
/// # Ok::<(), wakeline_core::PlanError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WaitPlan {
    base: Strategy,
    /// In rising order of rows.
    bands: Vec<(u64, Strategy)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Strategy {
    /// With the share of the time waited that it may spend.
    Auto(Share),
    Block,
    /// Never parks. Without a flag this is `spin`.
    Watch {
        flag: Option<Flag>,
        predict: Option<Predict>,
    },
}

impl Default for Strategy {
    fn default() -> Self {
        Self::Auto(Share::DEFAULT)
    }
}

/// A number from 0 to 1, in millionths so that its text is exact.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Share(u32);

impl Share {
    const DEFAULT: Self = Self(100_000);

    pub fn get(self) -> f32 {
        self.0 as f32 / 1e6
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flag {
    pub park: Duration,
    pub backstop: Duration,
}

/// A hand-tuned sleep before a `spin` or `flag` wait.
///
/// The sleep ends `margin` before the least of the last `window` durations of the same work. A
/// wait that sleeps past the finish lowers the estimate. Times count in whole microseconds.
///
/// ```
/// use wakeline_core::{Predict, WaitPlan};
///
/// let mut settings = Predict::default();
/// settings.window = 4;
/// assert_eq!(WaitPlan::spin().predict(settings)?, "spin+predict:window=4".parse()?);
/// # Ok::<(), wakeline_core::PlanError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Predict {
    /// How long before the estimated finish to wake (`margin_us`, 100 by default).
    pub margin: Duration,
    /// A shorter sleep is skipped (`min_sleep_us`, 50 by default).
    pub min_sleep: Duration,
    /// A longer sleep is cut to this (`max_sleep_us`, 1,000,000 by default).
    pub max_sleep: Duration,
    /// How many durations count, from 1 to 64 (`window`, 8 by default).
    pub window: usize,
}

impl Default for Predict {
    fn default() -> Self {
        Self {
            margin: Duration::from_micros(100),
            min_sleep: Duration::from_micros(50),
            max_sleep: Duration::from_secs(1),
            window: 8,
        }
    }
}

/// Why a wait plan was refused.
///
/// ```
/// let error = "nap".parse::<wakeline_core::WaitPlan>().unwrap_err();
/// assert!(error.to_string().contains("nap"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("bad wait plan: {0}")]
pub struct PlanError(String);

/// Checks a field's range, and drops what its text could not hold.
fn whole_micros(field: &str, time: Duration, least: u128) -> Result<Duration, PlanError> {
    let (micros, most) = (time.as_micros(), MAX_TIME.as_micros());
    if !(least..=most).contains(&micros) {
        return Err(PlanError(format!("{field} is {micros}, but must be from {least} to {most}")));
    }
    Ok(Duration::from_micros(micros as u64))
}

impl WaitPlan {
    const fn of(base: Strategy) -> Self {
        Self { base, bands: Vec::new() }
    }

    /// Sleeps until just before the likely finish, spins across it, then parks. It spends up to a
    /// tenth of the time waited on that.
    pub const fn auto() -> Self {
        Self::of(Strategy::Auto(Share::DEFAULT))
    }

    /// Like [`auto`](Self::auto), but spends up to `cpu` of the time waited on timers, marks and
    /// spinning. However small that is, a wait may spin for as long as a wake-up would cost.
    ///
    /// ```
    /// use wakeline_core::WaitPlan;
    ///
    /// assert_eq!(WaitPlan::auto_within(0.05)?, "auto:cpu=0.05".parse()?);
    /// # Ok::<(), wakeline_core::PlanError>(())
    /// ```
    ///
    /// # Errors
    /// `cpu` is not from 0 to 1.
    pub fn auto_within(cpu: f64) -> Result<Self, PlanError> {
        if !(0.0..=1.0).contains(&cpu) {
            return Err(PlanError(format!(
                "cpu is {cpu:?}, but must be a share from 0 to 1, such as 0.05"
            )));
        }
        Ok(Self::of(Strategy::Auto(Share((cpu * 1e6 + 0.5) as u32))))
    }

    /// Queries without pause, at the cost of a core.
    pub const fn spin() -> Self {
        Self::of(Strategy::Watch { flag: None, predict: None })
    }

    /// Parks until the driver notifies, at the cost of a slow wake-up.
    pub const fn block() -> Self {
        Self::of(Strategy::Block)
    }

    /// Watches the completion word for at most `park` at a time, yielding in between, and queries
    /// the driver every `backstop`. A queue with no word is queried instead of watched.
    ///
    /// # Errors
    /// Either time is under a microsecond or over a minute.
    pub fn flag(park: Duration, backstop: Duration) -> Result<Self, PlanError> {
        let flag = Flag {
            park: whole_micros("park_us", park, 1)?,
            backstop: whole_micros("backstop_us", backstop, 1)?,
        };
        Ok(Self::of(Strategy::Watch { flag: Some(flag), predict: None }))
    }

    /// Adds a predicted sleep to a `spin` or `flag` plan. Its bands stay as they are.
    ///
    /// # Errors
    /// The plan is of another kind, or a field is out of range.
    pub fn predict(mut self, settings: Predict) -> Result<Self, PlanError> {
        let Strategy::Watch { predict, .. } = &mut self.base else {
            return Err(PlanError(format!("predict follows spin or flag, not {}", self.base)));
        };
        let window = settings.window;
        if !(1..=HISTORY).contains(&window) {
            return Err(PlanError(format!("window is {window}, but must be from 1 to {HISTORY}")));
        }
        let margin = whole_micros("margin_us", settings.margin, 0)?;
        let min_sleep = whole_micros("min_sleep_us", settings.min_sleep, 0)?;
        let max_sleep = whole_micros("max_sleep_us", settings.max_sleep, 0)?;
        if min_sleep > max_sleep {
            let (min, max) = (min_sleep.as_micros(), max_sleep.as_micros());
            return Err(PlanError(format!("min_sleep_us is {min}, above max_sleep_us of {max}")));
        }
        *predict = Some(Predict { margin, min_sleep, max_sleep, window });
        Ok(self)
    }

    /// Uses `plan` for waits on at least `rows` rows. The highest band that a wait reaches wins.
    ///
    /// # Errors
    /// `rows` is 0 or has a band already, `plan` has bands itself, or there are over 16 bands.
    pub fn band(self, rows: usize, plan: Self) -> Result<Self, PlanError> {
        self.band_from(rows as u64, plan)
    }

    /// Text means the same on every target, so its rows need not fit a `usize`.
    fn band_from(mut self, rows: u64, plan: Self) -> Result<Self, PlanError> {
        let refuse = |why| Err(PlanError(format!("the band rows>={rows} {why}")));
        match self.bands.binary_search_by_key(&rows, |band| band.0) {
            _ if rows == 0 => refuse("would hide the first plan; rows must be 1 or more"),
            _ if !plan.bands.is_empty() => refuse("has bands of its own"),
            Ok(_) => refuse("is given twice"),
            Err(_) if self.bands.len() == MAX_BANDS => refuse("is past the limit of 16 bands"),
            Err(place) => {
                self.bands.insert(place, (rows, plan.base));
                Ok(self)
            }
        }
    }

    /// Whether a wait on so many rows is left to `auto`.
    #[doc(hidden)]
    pub fn is_auto(&self, rows: u64) -> bool {
        matches!(self.strategy(rows), Strategy::Auto(_))
    }

    pub(crate) fn strategy(&self, rows: u64) -> Strategy {
        self.bands.iter().rfind(|band| rows >= band.0).map_or(self.base, |band| band.1)
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (flag, predict) = match self {
            Self::Auto(Share::DEFAULT) => return f.write_str("auto"),
            Self::Auto(share) => return write!(f, "auto:cpu={}", f64::from(share.0) / 1e6),
            Self::Block => return f.write_str("block"),
            Self::Watch { flag, predict } => (flag, predict),
        };
        match flag {
            None => f.write_str("spin")?,
            Some(Flag { park, backstop }) => {
                write!(f, "flag:park_us={},backstop_us={}", park.as_micros(), backstop.as_micros())?
            }
        }
        predict.map_or(Ok(()), |p| {
            let [margin, min, max] = [p.margin, p.min_sleep, p.max_sleep].map(|t| t.as_micros());
            let window = p.window;
            write!(
                f,
                "+predict:margin_us={margin},min_sleep_us={min},max_sleep_us={max},window={window}"
            )
        })
    }
}

impl fmt::Display for WaitPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.base)?;
        self.bands.iter().try_for_each(|(rows, plan)| write!(f, ";rows>={rows}:{plan}"))
    }
}
