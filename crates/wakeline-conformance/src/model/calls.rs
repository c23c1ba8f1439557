//! Makes the call that a piece of work stands for.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use futures::{FutureExt, TryFutureExt};
use wakeline::{
    Buffer, Error, ErrorKind, Event, Raw, Rect, Result, Slice, SliceMut, Stream, Timeline,
};

use super::oracle::{Cause, count_from};
use super::pending::Pending;
use super::program::{Part, VALUES, Work};
use super::world::Rigged;
use crate::rig::Plot;

/// The future of an event or a transfer, with the data that it brings.
pub type Answer = Pending<Result<Vec<u32>>>;

pub fn answer(event: Event) -> Answer {
    Pending::new(event.map_ok(|()| Vec::new()))
}

/// What is known of a stream, even after it has been dropped.
#[derive(Default)]
pub struct Log {
    /// The host calls that have run.
    pub calls: AtomicU64,
    /// The host calls that are to run.
    pub due: AtomicU64,
    /// Whether the program has been told that the stream has failed.
    pub has_failed: AtomicBool,
}

pub struct Lane {
    pub stream: Stream,
    pub plot: Arc<Plot>,
    /// How many commands its queue is offered, if the stream stays well.
    pub commands: u64,
    pub log: Arc<Log>,
}

/// What a program holds.
pub struct Handles {
    pub lanes: Vec<Lane>,
    pub buffers: Vec<Buffer<u32>>,
    pub events: Vec<Event>,
    /// Each with the events of its values, which outlive it.
    pub timelines: Vec<(Option<Timeline>, [Event; VALUES])>,
}

impl Handles {
    fn slice_mut(&mut self, part: &Part) -> Result<SliceMut<'_, u32>> {
        self.buffers[part.0].slice_mut(part.1.clone())
    }

    fn slices(&mut self, from: &Part, to: &Part) -> Result<(Slice<'_, u32>, SliceMut<'_, u32>)> {
        let [source, target] = self.buffers.get_disjoint_mut([from.0, to.0]).expect("two buffers");
        Ok((source.slice(from.1.clone())?, target.slice_mut(to.1.clone())?))
    }

    /// A call that has a future gives its refusal there.
    pub fn call(&mut self, on: &Rigged, stream: usize, work: &Work) -> Result<Option<Answer>> {
        let (log, stream) = (self.lanes[stream].log.clone(), &self.lanes[stream].stream.clone());
        let pinned = |len| Pending::new(on.device.pinned::<u32>(len)).wait();
        match *work {
            Work::Upload { buffer, first } => {
                let data = count_from(first, self.buffers[buffer].len());
                self.buffers[buffer] = stream.upload(&data)?;
            }
            Work::Zeros { buffer } => {
                self.buffers[buffer] = stream.zeros(self.buffers[buffer].len())?;
            }
            Work::Write { ref to, first, pinned: false } => {
                stream.write(self.slice_mut(to)?, &count_from(first, to.1.len()))?;
            }
            Work::Write { ref to, first, pinned: true } => {
                let mut host = pinned(to.1.len())?;
                host.copy_from_slice(&count_from(first, to.1.len()));
                let written = stream.write_from(self.slice_mut(to)?, host);
                return Ok(Some(Pending::new(written.map_ok(|_| Vec::new()))));
            }
            Work::Fill { ref to, value } => stream.fill(self.slice_mut(to)?, value)?,
            Work::Copy { ref from, ref to } => {
                let is_here = *self.buffers[from.0].device() == on.device;
                let (from, to) = self.slices(from, to)?;
                if is_here { stream.copy(from, to) } else { stream.copy_peer(from, to) }?;
            }
            Work::Rows { ref from, ref to, width, pitch } => {
                let rect = Rect::new(width, to.1.len().div_ceil(pitch));
                let (from, to) = self.slices(from, to)?;
                stream.copy_2d(from, to, rect.source(0, 0, pitch).target(0, 0, pitch))?;
            }
            Work::Add { ref from, ref to, amount } => {
                let (from, to) = self.slices(from, to)?;
                on.kernels.add(stream, amount, from, to)?;
            }
            Work::Bump { ref to } => on.kernels.bump(stream, self.slice_mut(to)?)?,
            Work::Foreign { ref to, fails } => {
                let foreign = move |_: &Raw| match fails {
                    true => Err(Error::new(ErrorKind::Other, Cause::Foreign.text())),
                    false => Ok(()),
                };
                // SAFETY: the closure queues nothing.
                unsafe { stream.enqueue((self.slice_mut(to)?,), foreign) }?;
            }
            Work::Download { ref from, pinned: is_pinned } => {
                let from = self.buffers[from.0].slice(from.1.clone())?;
                let data = match is_pinned {
                    true => {
                        let host = pinned(from.len())?;
                        stream.download_into(from, host).map_ok(|host| host.to_vec()).boxed()
                    }
                    false => stream.download(from).boxed(),
                };
                return Ok(Some(Pending::new(data)));
            }
            Work::Call { panics } => {
                let turn = log.due.load(SeqCst);
                stream.call(move || {
                    assert_eq!(log.calls.fetch_add(1, SeqCst), turn, "a host call is out of turn");
                    if panics {
                        // Unlike `panic!`, this prints nothing.
                        resume_unwind(Box::new(Cause::Panic.text()));
                    }
                })?;
            }
            Work::Hold(hold) => stream.wait_for(&self.timelines[hold / VALUES].1[hold % VALUES])?,
            Work::WaitFor { event } => stream.wait_for(&self.events[event])?,
        }
        Ok(None)
    }
}
