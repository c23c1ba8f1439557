//! For builds that have no instruction to wait with.

use std::time::Duration;

use wakeline_core::Line;

/// There is none, so the compiler removes the branch that would use it.
pub(super) enum Monitor {}

impl Monitor {
    pub fn probe() -> Option<Self> {
        None
    }

    pub fn name(&self) -> &'static str {
        match *self {}
    }

    pub fn wait(&self, _: &Line, _: u64, _: Duration) {
        match *self {}
    }
}
