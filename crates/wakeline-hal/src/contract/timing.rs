//! How a queue tells when it has done something.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use wakeline_core::Time;

use crate::{Command, Result};

/// Where a queue puts the device's time on reaching a timed record.
#[derive(Clone, Default)]
pub struct Stamp(Arc<Readings>);

#[derive(Default)]
struct Readings {
    reached: OnceLock<Duration>,
    /// One moment, on the host's clock and on the device's.
    clocks: OnceLock<(Time, Duration)>,
}

impl Stamp {
    /// Notes the device's time on reaching the record.
    pub fn set(&self, time: Duration) {
        _ = self.0.reached.set(time);
    }

    /// The device's time on reaching the record, once the queue has got there.
    pub fn get(&self) -> Option<Duration> {
        self.0.reached.get().copied()
    }

    /// Notes that the device's clock read `device` just after the host's read `host`. In that order,
    /// a delay between the two never puts the record later than it was. Each stamp has a pair of its
    /// own, because the clocks drift apart.
    pub fn relate(&self, host: Time, device: Duration) {
        _ = self.0.clocks.set((host, device));
    }

    /// The host's time on reaching the record, if the back end has related the clocks.
    pub fn on_host(&self) -> Option<Time> {
        let (reached, (host, device)) = (self.get()?, *self.0.clocks.get()?);
        Some(host + reached.saturating_sub(device) - device.saturating_sub(reached))
    }
}

/// Tells when one command ran, for a trace.
pub trait Stopwatch: Send {
    /// It is called on any thread that may call the driver, once a query has passed the command. `None`
    /// says that the driver has no usable time.
    fn read(&self) -> Option<Reading>;
}

/// When a command ran.
pub struct Reading {
    /// Its start and its end, on the device's clock.
    pub ran: Range<Duration>,
    /// A time on the host's clock, and what the device's read just after it, if the driver tells.
    pub clocks: Option<(Time, Duration)>,
}

/// The stamps before and after a command.
impl Stopwatch for [Stamp; 2] {
    fn read(&self) -> Option<Reading> {
        let [start, end] = self;
        Some(Reading { ran: start.get()?..end.get()?, clocks: end.0.clocks.get().copied() })
    }
}

/// Where a queue puts a [`Stopwatch`] for each command of a [timed](crate::List::stopwatches) list.
#[derive(Default)]
pub struct Stopwatches(RefCell<Vec<(u64, Box<dyn Stopwatch>)>>);

impl Stopwatches {
    /// Adds that of the command with `value`, which is above those so far.
    pub fn add(&self, value: u64, stopwatch: impl Stopwatch + 'static) {
        self.0.borrow_mut().push((value, Box::new(stopwatch)));
    }

    /// All that have been added, with their values.
    pub fn into_inner(self) -> Vec<(u64, Box<dyn Stopwatch>)> {
        self.0.into_inner()
    }

    /// Has `queue` take `command`, between two stamps if it is to be timed. It is for a queue whose counter
    /// moves only at stamps and records.
    #[inline]
    pub fn between_stamps(
        timed: Option<&Self>,
        value: u64,
        command: &mut Command,
        mut queue: impl FnMut(u64, &mut Command) -> Result<()>,
    ) -> Result<()> {
        let Some(timed) = timed.filter(|_| command.is_work()) else { return queue(value, command) };
        let stamps = [Stamp::default(), Stamp::default()];
        // A stamp that is refused only leaves the command without a time.
        _ = queue(value - 1, &mut Command::Stamp(stamps[0].clone()));
        queue(value, command)?;
        _ = queue(value, &mut Command::Stamp(stamps[1].clone()))
            .or_else(|_| queue(value, &mut Command::Record));
        timed.add(value, stamps);
        Ok(())
    }
}
