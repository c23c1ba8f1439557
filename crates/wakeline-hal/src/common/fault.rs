//! The fault that a queue reports to every query.

use wakeline_core::Progress;

use crate::{Error, ErrorKind};

/// The first value that has failed, if any has, and why.
#[derive(Default)]
pub(crate) struct Fault(Option<(u64, Error)>);

impl Fault {
    /// Fails `value` and all later ones. The cause is the first that is fatal, or else that of the
    /// lowest value.
    pub fn note(&mut self, value: u64, error: Error) {
        let is_lower = self.0.as_ref().is_some_and(|(from, _)| value < *from);
        let replaces = !self.is_fatal() && (is_lower || error.kind() == ErrorKind::DeviceLost);
        self.0 = Some(match self.0.take() {
            Some((from, first)) => (from.min(value), if replaces { error } else { first }),
            None => (value, error),
        });
    }

    pub fn is_fatal(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, error)| error.kind() == ErrorKind::DeviceLost)
    }

    #[inline]
    pub fn progress(&self, reached: u64) -> Progress<Error> {
        let mut progress = Progress::at(reached);
        progress.fault.clone_from(&self.0);
        progress
    }
}
