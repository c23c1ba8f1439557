//! Limits how many streams a device has.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use wakeline_hal::{Error, ErrorKind, Result};

pub(crate) struct Quota {
    most: usize,
    taken: AtomicUsize,
}

/// One stream's place, given back on drop.
pub(super) struct Permit(Arc<Quota>);

impl Quota {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, taken: AtomicUsize::new(0) })
    }

    pub(super) fn take(self: &Arc<Self>) -> Result<Permit> {
        let permit = Permit(self.clone());
        if self.taken.fetch_add(1, Relaxed) < self.most {
            return Ok(permit);
        }
        let message = format_args!(
            "the device is at its limit of {} streams, with dropped ones whose work is unfinished; \
             reuse streams, or raise stream_limit()",
            self.most
        );
        Err(Error::new(ErrorKind::TooManyStreams, message))
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}
