//! The best one-shot timer that each system has.

#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos", windows)), path = "portable.rs")]
mod system;
#[cfg(all(target_os = "linux", feature = "io-uring"))]
mod uring;

// Tested wherever the tests run, though only other systems use it.
#[cfg(test)]
mod portable;

use std::io;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use system::System;

pub(crate) trait Alarm: Send + Sync {
    /// Replaces any earlier setting. Any thread may call this, and it does not wake the waiter.
    fn set(&self, after: Duration);

    /// Blocks until the alarm goes off, and may return early. Only one thread calls this.
    fn wait(&self);
}

pub(super) fn io_uring() -> io::Result<Arc<dyn Alarm>> {
    #[cfg(all(target_os = "linux", feature = "io-uring"))]
    return Ok(Arc::new(uring::Uring::new()?));
    #[cfg(not(all(target_os = "linux", feature = "io-uring")))]
    Err(io::Error::other("it needs Linux and wakeline's io-uring feature"))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Instant;

    use super::*;

    fn alarms() -> Vec<Arc<dyn Alarm>> {
        let mut all: Vec<Arc<dyn Alarm>> =
            vec![Arc::new(System::new().unwrap()), Arc::new(portable::System::new().unwrap())];
        all.extend(io_uring());
        all
    }

    #[test]
    fn an_alarm_does_not_go_off_early() {
        for alarm in alarms() {
            for _ in 0..3 {
                let started = Instant::now();
                alarm.set(Duration::from_millis(20));
                alarm.wait();
                assert!(started.elapsed() >= Duration::from_millis(15));
            }
        }
    }

    #[test]
    fn a_new_setting_reaches_a_thread_that_is_waiting() {
        for alarm in alarms() {
            let ((sender, woke), theirs) = (mpsc::channel(), alarm.clone());
            alarm.set(Duration::from_secs(3600));
            std::thread::spawn(move || {
                theirs.wait();
                sender.send(())
            });
            assert!(woke.recv_timeout(Duration::from_millis(20)).is_err());
            alarm.set(Duration::ZERO);
            woke.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }
}
