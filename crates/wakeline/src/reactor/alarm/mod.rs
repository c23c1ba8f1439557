//! The best one-shot timer that each system has.
//!
//! Any thread may `set` an alarm, which replaces its earlier setting. One thread `wait`s for it,
//! and may return early.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "linux")]
pub(crate) use linux::Alarm;

#[cfg(not(target_os = "linux"))]
mod portable;
#[cfg(not(target_os = "linux"))]
pub(crate) use portable::Alarm;
