//! How often to look at a counter that wakes nobody.

use core::time::Duration;

/// The pauses between looks at a counter that cannot notify.
///
/// ```
/// use core::time::Duration;
/// use wakeline_core::Backoff;
///
/// assert_eq!(Backoff::after(Duration::ZERO), Backoff::SHORTEST);
/// assert_eq!(Backoff::after(Duration::from_micros(6400)), Duration::from_micros(100));
/// assert_eq!(Backoff::after(Duration::MAX), Backoff::LONGEST);
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct Backoff;

impl Backoff {
    /// The first pause.
    pub const SHORTEST: Duration = Duration::from_micros(50);
    /// The pause in a long wait.
    pub const LONGEST: Duration = Duration::from_millis(1);

    /// The pause once a wait has lasted `waited`. Its share of that is far below `auto`'s
    /// budget, so such a wait measures its work well enough for the next to spin.
    #[inline]
    pub fn after(waited: Duration) -> Duration {
        (waited / 64).clamp(Self::SHORTEST, Self::LONGEST)
    }
}
