//! The loom models of this crate's own atomics. The executor's need a host, and are in `wakeline`.

mod lease;
mod line;
