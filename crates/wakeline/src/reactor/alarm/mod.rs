//! The best one-shot timer that each system has.

#[cfg(not(loom))]
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_os = "macos", path = "macos.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_os = "macos", windows)), path = "portable.rs")]
mod system;
#[cfg(loom)]
#[path = "loom.rs"]
mod system;
#[cfg(all(target_os = "linux", feature = "io-uring"))]
mod uring;

// Tested wherever the tests run, though only other systems use it.
#[cfg(all(test, not(loom)))]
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::mpsc;
    use std::time::Instant;

    use super::*;

    type Make = fn() -> Arc<dyn Alarm>;

    const ALARMS: [Make; 2] =
        [|| Arc::new(System::new().unwrap()), || Arc::new(portable::System::new().unwrap())];

    fn is_never_early(make: Make) {
        let alarm = make();
        for _ in 0..3 {
            let started = Instant::now();
            alarm.set(Duration::from_millis(20));
            alarm.wait();
            assert!(started.elapsed() >= Duration::from_millis(15));
        }
    }

    fn is_set_under_a_waiter(make: Make) {
        let (alarm, (sender, woke)) = (make(), mpsc::channel());
        let theirs = alarm.clone();
        alarm.set(Duration::from_secs(3600));
        std::thread::spawn(move || {
            theirs.wait();
            sender.send(())
        });
        assert!(woke.recv_timeout(Duration::from_millis(20)).is_err());
        alarm.set(Duration::ZERO);
        woke.recv_timeout(Duration::from_secs(60)).unwrap();
    }

    #[test]
    fn an_alarm_does_not_go_off_early() {
        ALARMS.into_iter().for_each(is_never_early);
    }

    #[test]
    fn a_new_setting_reaches_a_thread_that_is_waiting() {
        ALARMS.into_iter().for_each(is_set_under_a_waiter);
    }

    #[test]
    #[ignore = "needs the io-uring feature, and a system that allows it, which most containers do not"]
    fn the_io_uring_alarm_does_both() {
        is_never_early(|| io_uring().unwrap());
        is_set_under_a_waiter(|| io_uring().unwrap());
    }
}
