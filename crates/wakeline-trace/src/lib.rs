//! The trace of the `wakeline` runtime: its records, their file, and their summary.
//!
//! Users need none of this crate directly. `wakeline` exports the [`Summary`], and the rest may change in
//! any release.
//!
//! The runtime makes [`Record`]s. A [`TraceFile`] writes them in Chrome's JSON trace format, and a
//! [`Summarizer`] adds them up. The command `wakeline trace` reads them back from a file.

mod file;
mod idle;
mod record;
mod summary;
#[cfg(test)]
mod tests;

pub use file::TraceFile;
pub use record::{ENDINGS, Record, VERSION, WaitRecord, WorkRecord};
pub use summary::{IdleTime, KernelTime, ParkedWaits, Summarizer, Summary};
