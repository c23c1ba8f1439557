//! What a wait needs from a queue.

use alloc::sync::Arc;
use core::fmt;

use crate::Line;

/// A queue of work, seen as a counter that only rises.
///
/// Only [`query`](Self::query) is required. A [`word`](Self::word) makes spinning cheap, and
/// [`notify`](Self::notify) makes a long wait free; without it the queue is queried on a timer.
/// No method may block on the queue's work.
///
/// ```
/// use core::sync::atomic::{AtomicU64, Ordering};
/// use wakeline_core::{Port, Progress};
///
/// struct JobsDone(AtomicU64);
///
/// impl Port for JobsDone {
///     type Error = core::convert::Infallible;
///
///     fn query(&self) -> Progress<Self::Error> {
///         Progress::at(self.0.load(Ordering::Acquire))
///     }
/// }
/// ```
pub trait Port {
    /// Why work failed.
    type Error;

    /// How far the queue has got. This is the authority: once it reports a value, the results of
    /// the work up to that value are visible to the caller. A fault is reported by every later
    /// query too.
    fn query(&self) -> Progress<Self::Error>;

    /// A word in host memory that follows the counter. It is a hint, which a query confirms.
    fn word(&self) -> Option<&Line> {
        None
    }

    /// Asks for `bell` to be rung with `value` or more, once a query would report `value` or a
    /// fault before it. If that is so already, it rings at once. Several requests may be open.
    /// A fault that rings nothing is still found, by a query ten times a second.
    ///
    /// Returns `false` if the request cannot be made.
    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let _ = (value, bell);
        false
    }
}

impl<P: Port + ?Sized> Port for Arc<P> {
    type Error = P::Error;

    fn query(&self) -> Progress<P::Error> {
        P::query(self)
    }

    fn word(&self) -> Option<&Line> {
        P::word(self)
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        P::notify(self, value, bell)
    }
}

/// A port's answer to a query.
///
/// ```
/// let progress = wakeline_core::Progress::at(9).failed_from(8, "out of range");
/// assert_eq!((progress.reached, progress.fault), (9, Some((8, "out of range"))));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress<E> {
    /// The queue has finished with all work up to this value, whether or not it succeeded.
    pub reached: u64,
    /// The first value that failed, and why. All later values fail with it.
    pub fault: Option<(u64, E)>,
}

impl<E> Progress<E> {
    /// The queue has reached `value`.
    pub const fn at(value: u64) -> Self {
        Self { reached: value, fault: None }
    }

    /// Adds that `value` and all later values have failed.
    #[must_use]
    pub fn failed_from(self, value: u64, error: E) -> Self {
        Self { reached: self.reached, fault: Some((value, error)) }
    }
}

/// What a [`Port`] rings to say that a query is worth making.
///
/// ```
/// use std::sync::Mutex;
/// use wakeline_core::Bell;
///
/// fn on_finish(value: u64, requests: &Mutex<Vec<(u64, Bell)>>) {
///     let due: Vec<_> = requests.lock().unwrap().extract_if(.., |(at, _)| *at <= value).collect();
///     due.iter().for_each(|(_, bell)| bell.ring(value));
/// }
/// ```
#[derive(Clone)]
pub struct Bell(Arc<dyn Fn(u64) + Send + Sync>);

impl Bell {
    /// A bell that calls `ring`.
    pub fn new(ring: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self(Arc::new(ring))
    }

    /// Wakes those who wait for `value` or less. Wakers may run in this call, so hold no lock.
    pub fn ring(&self, value: u64) {
        (self.0)(value);
    }
}

impl fmt::Debug for Bell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Bell")
    }
}
