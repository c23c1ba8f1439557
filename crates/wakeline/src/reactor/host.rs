//! Chooses what fires a device's timers, and starts it.

use std::sync::Arc;
use std::{fmt, io};

use super::alarm::{self, Alarm};
use super::timers::Timers;
use wakeline_hal::support::sync::thread;
use wakeline_hal::support::threads::refused;
use wakeline_hal::{Error, ErrorKind, Result};

/// What fires a device's timers. Events can be awaited on any executor with any host.
///
/// ```
/// use wakeline::{Device, Host};
///
/// // Outside a tokio runtime, the first choice is unavailable.
/// let device = Device::builder("cpu").hosts([Host::Tokio, Host::Std]).open()?;
/// assert_eq!(device.host(), Host::Std);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Host {
    /// A thread of ours, on the system's most exact timer. It is always available.
    #[default]
    Std,
    /// A task on the tokio runtime that opens the device ends the predicted sleeps, which saves a
    /// hop through our thread. It needs Linux, the `tokio` feature and a runtime with I/O enabled.
    /// If the runtime shuts down, our thread takes over.
    Tokio,
    /// A thread of ours, on io_uring timeouts. It needs Linux 5.17 and the `io-uring` feature.
    IoUring,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Std => "std",
            Self::Tokio => "tokio",
            Self::IoUring => "io_uring",
        })
    }
}

#[derive(Default)]
pub(crate) struct Hosts {
    pub order: Vec<Host>,
    pub strict: bool,
}

/// Owns the reactor's thread and task, which end when this is dropped.
pub(crate) struct Reactor {
    pub host: Host,
    pub(super) timers: Arc<Timers>,
    pub(super) sleeps: Option<Arc<Timers>>,
}

impl Reactor {
    pub fn start(hosts: &Hosts) -> Result<Self> {
        for &host in &hosts.order {
            match Self::start_on(host) {
                Ok(reactor) => return Ok(reactor),
                Err(why) if hosts.strict => {
                    let message = format_args!("the {host} host is unavailable: {why}");
                    return Err(Error::new(ErrorKind::InvalidInput, message));
                }
                Err(why) => tracing::warn!(%host, %why, "host unavailable, falling back"),
            }
        }
        Self::start_on(Host::Std).map_err(|error| refused("a timer or its thread", error))
    }

    fn start_on(host: Host) -> io::Result<Self> {
        let alarm: Arc<dyn Alarm> = match host {
            Host::IoUring => alarm::io_uring()?,
            Host::Std | Host::Tokio => Arc::new(alarm::System::new()?),
        };
        let sleeps = (host == Host::Tokio).then(on_tokio).transpose()?;
        let timers = Timers::new(alarm.clone());
        let reactor = Self { host, timers: timers.clone(), sleeps };
        thread::Builder::new().name("wakeline-react".into()).spawn(move || {
            while timers.fire() {
                alarm.wait();
            }
        })?;
        Ok(reactor)
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.sleeps.iter().chain([&self.timers]).for_each(|timers| timers.close());
    }
}

/// Timers that a task of the current runtime fires, from a timerfd in the runtime's own epoll set.
#[cfg(all(target_os = "linux", feature = "tokio"))]
fn on_tokio() -> io::Result<Arc<Timers>> {
    use tokio::io::{Interest, unix::AsyncFd};

    /// Closes the timers when the runtime drops the task, so that later sleeps go elsewhere.
    struct Closing(Arc<Timers>);
    impl Drop for Closing {
        fn drop(&mut self) {
            self.0.close();
        }
    }

    let runtime = tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    let alarm = Arc::new(alarm::System::new()?);
    let timers = Timers::new(alarm.clone());
    // SAFETY: the alarm owns its descriptor, and always gives that one.
    let register = || unsafe { AsyncFd::register_with_interest(alarm, Interest::READABLE) };
    // A panic is the only way in which tokio says that I/O is disabled.
    let alarm =
        wakeline_hal::support::unwind::catch("tokio", register).map_err(io::Error::other)??;
    let closing = Closing(timers.clone());
    runtime.spawn(async move {
        while closing.0.fire() {
            let Ok(mut ready) = alarm.readable().await else { break };
            // No read is needed: setting the timer resets it, and its expiry is a new edge.
            ready.clear_ready();
        }
    });
    Ok(timers)
}

#[cfg(not(all(target_os = "linux", feature = "tokio")))]
fn on_tokio() -> io::Result<Arc<Timers>> {
    Err(io::Error::other("it needs Linux and wakeline's tokio feature"))
}
