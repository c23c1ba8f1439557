//! Keeps a panic in the user's code from harming anyone else.

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::{Error, ErrorKind, Result};

/// Runs `work`, and turns a panic into an error that names `what` panicked.
#[inline]
pub fn catch<R>(what: impl Display, work: impl FnOnce() -> R) -> Result<R> {
    // The model checker reports by panicking.
    if cfg!(loom) {
        return Ok(work());
    }
    catch_unwind(AssertUnwindSafe(work)).map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str);
        let text = text.or(payload.downcast_ref::<&str>().copied()).unwrap_or("no message");
        let error = Error::new(ErrorKind::Panic, format_args!("{what} panicked: {text}"));
        // The payload's destructor is the user's code too.
        std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
        error
    })
}

/// Runs a waker or a destructor, whose panic has nobody to go to but the panic hook.
#[inline]
pub fn contain(work: impl FnOnce()) {
    _ = catch("a waker or destructor", work);
}
