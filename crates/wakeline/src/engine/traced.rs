//! Tells the tracer what a stream does.

use std::borrow::Cow;
use std::sync::Arc;

use wakeline_core::Time;
use wakeline_hal::support::now;
use wakeline_hal::{Command, List, Queue, Stopwatches, Taken};

use super::StreamState;
use super::op::Need;
use crate::reactor::Owner;
use crate::trace::{Note, Submitted};

/// A command's name in a trace, and how much it does.
fn describe(command: &Command) -> (Cow<'static, str>, Option<(&'static str, u64)>) {
    let (name, bytes) = match command {
        Command::Launch(launch) => {
            let sides = launch.blocks.iter().chain(&launch.block);
            let threads = sides.fold(1u64, |all, side| all.saturating_mul(*side as u64));
            return (launch.kernel.info.name.clone().into(), Some(("threads", threads)));
        }
        Command::Write { to, .. } => ("(upload)", Some(to.bytes)),
        Command::Read { to, .. } => ("(download)", Some(to.bytes)),
        Command::Copy { to, .. } => ("(copy)", Some(to.bytes)),
        Command::Copy2d { width, rows, .. } => ("(copy_2d)", Some(width * rows)),
        Command::Fill { to, .. } | Command::Repeat { to, .. } => ("(fill)", Some(to.bytes)),
        Command::Foreign { closure: Some(_), .. } => ("(enqueue)", None),
        Command::Foreign { closure: None, .. } => ("(another library's work)", None),
        Command::Stamp(_) | Command::Record => unreachable!("only work is traced"),
    };
    (name.into(), bytes.map(|bytes| ("bytes", bytes as u64)))
}

impl StreamState {
    /// Offers `list` to `queue`, which is this stream's.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`].
    #[inline]
    pub(super) unsafe fn offer(&self, queue: &dyn Queue, list: List<'_>, in_replay: bool) -> Taken {
        // SAFETY: by this function's terms.
        unsafe {
            match self.device.tracer.is_on() && list.kept.is_none() {
                true => self.offer_timed(queue, list, in_replay),
                false => queue.submit(list),
            }
        }
    }

    /// # Safety
    /// As for [`offer`](Self::offer).
    #[cold]
    unsafe fn offer_timed(&self, queue: &dyn Queue, list: List<'_>, in_replay: bool) -> Taken {
        // Described first, as the queue takes a closure out of its command.
        let (mut value, mut commands, time) = (list.first - 1, Vec::new(), now());
        for (place, command) in list.commands.iter().enumerate() {
            value += u64::from(!matches!(command, Command::Record));
            if command.is_work() {
                let (stream, counter, (name, size)) =
                    (self.id, self.counter.clone(), describe(command));
                let is_unseen = matches!(command, Command::Foreign { closure: None, .. });
                let stopwatch = None;
                commands.push((
                    place,
                    Submitted {
                        stream,
                        counter,
                        value,
                        name,
                        size,
                        in_replay,
                        is_unseen,
                        time,
                        stopwatch,
                    },
                ));
            }
        }
        let stopwatches = Stopwatches::default();
        // SAFETY: by this function's terms.
        let taken = unsafe { queue.submit(List { stopwatches: Some(&stopwatches), ..list }) };
        let mut stopwatches = stopwatches.into_inner().into_iter().peekable();
        for (_, mut command) in commands.into_iter().take_while(|(place, _)| *place < taken.count) {
            let own = stopwatches.next_if(|(value, _)| *value == command.value);
            command.stopwatch = own.map(|(_, stopwatch)| stopwatch);
            self.device.tracer.note(Note::Submitted(command));
        }
        taken
    }

    /// Notes that the operation that begins at `value` was called for at `time`.
    #[inline]
    pub(super) fn trace_call(&self, value: u64, time: Time) {
        if self.device.tracer.is_on() {
            let counter = Arc::downgrade(&self.counter);
            self.device.tracer.note(Note::Called { stream: self.id, counter, value, time });
        }
    }

    /// Notes that the backlog waits for `need`, or with none that it has stopped.
    pub(super) fn trace_hold(&self, need: Option<&Need>) {
        if self.device.tracer.is_on() {
            let (stream, time) = (self.id, now());
            self.device.tracer.note(match need {
                Some(need) => Note::HoldBegan { stream, time, cause: self.cause(need) },
                None => Note::HoldEnded { stream, time, value: self.flight.lock().submitted + 1 },
            });
        }
    }

    fn cause(&self, need: &Need) -> String {
        match (&need.point().counter.owner, need) {
            (Owner::Stream { stream, .. }, Need::Order(_)) if *stream == self.id => {
                "room in the driver".into()
            }
            (Owner::Stream { stream, .. }, _) if *stream == self.id => {
                "this stream's earlier work".into()
            }
            (Owner::Stream { stream, device }, _) => {
                let whose = if *device == self.device.id { "" } else { " of another device" };
                let what =
                    if let Need::Order(_) = need { "a buffer's use by" } else { "the work of" };
                format!("{what} stream {stream}{whose}")
            }
            (Owner::Allocation, _) => "an allocation".into(),
            (_, Need::Data(_)) => "a host call".into(),
            _ => "a timeline, or another event of no stream".into(),
        }
    }
}
