//! Counters that have one value, for the end of a job on one of our threads.

use std::sync::Arc;

use wakeline_hal::{Error, Result};

use super::{Counter, Owner, Point, Until};

/// Ends a counter that has one value.
pub(crate) struct Completer(Arc<Counter>);

impl Completer {
    pub fn new(owner: Owner) -> (Self, Point) {
        let counter = Counter::new(owner, None);
        (Self(counter.clone()), counter.at(1))
    }

    pub fn complete(self, result: Result<()>) {
        if let Err(error) = result {
            self.0.fail(1, &error, Until::Resolved);
        }
        self.0.advance(1);
    }
}

impl Point {
    /// A point that has failed with `error`.
    pub fn failed(error: &Error) -> Self {
        let counter = Counter::new(Owner::Other, None);
        counter.fail(1, error, Until::Retired);
        counter.at(1)
    }
}
