//! A stream's new buffers, and its copies that pass through host memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use wakeline_hal::{Command, Region, Result};

use super::calls::{self, Sink};
use super::held::Held;
use super::op::{Action, Need, Op};
use super::tracking::Use;
use super::{
    Access, Allocation, DeviceRef, Limits, Placeholder, Span, StreamHandle, StreamState, variants,
};
use crate::reactor::Point;

/// Host memory for one copy, unless it is empty, and the point from which it is usable.
pub(crate) type Staged = Option<(Region, Option<Point>)>;

impl Sink for &Arc<StreamState> {
    const NAME: &'static str = "stream";

    #[inline]
    fn device(&self) -> &DeviceRef {
        &self.device
    }

    #[inline]
    fn accept(&mut self, command: Option<Command>, uses: &[Use<'_>]) -> Result<()> {
        self.check()?;
        let uses = if command.is_some() { uses } else { &[] };
        let op = command.map_or_else(|| Op::new(Action::Nothing), |it| self.op_for(it));
        self.submit(op, uses, 0, false)
    }

    fn accept_seed(&mut self, seed: &[u8], to: Span<'_>) -> Result<()> {
        self.write(seed, to)
    }
}

impl StreamState {
    /// The operation for a user's command. A launch may have to wait for a variant of its kernel.
    #[inline]
    fn op_for(&self, command: Command) -> Op {
        let compiled = match &command {
            Command::Launch(launch) => variants::needed_by(&self.device, launch, launch.blocks),
            _ => None,
        };
        let needs = compiled.map_or_else(Vec::new, |point| vec![Need::Outcome(point)]);
        Op::after(needs, Action::Driver(command))
    }

    /// Takes a launch or a closure, or empty work, which uses and may track these buffers.
    #[inline]
    pub fn accept_call(
        mut self: &Arc<Self>,
        command: Option<Command>,
        uses: &[Use<'_>],
        tracked: &[Use<'_>],
    ) -> Result<()> {
        match command {
            Some(command) if !tracked.is_empty() => {
                self.check()?;
                let blocks = tracked.iter().filter_map(|(span, _)| span.region());
                let mut op = self.op_for(command);
                op.tracked = Some(Box::new(Held(blocks.map(|it| it.block as _).collect())));
                self.submit(op, &[uses, tracked].concat(), 0, false)
            }
            command => self.accept(command, uses),
        }
    }

    /// Allocates device memory, with any contents. The stream has passed
    /// [`check`](Self::check).
    pub fn allocate(&self, bytes: usize) -> Result<Arc<Allocation>> {
        let taken = (bytes > 0).then(|| self.device.memory.take(bytes)).transpose();
        let (block, ready) = taken.inspect_err(|error| self.device.note(error))?.unzip();
        Ok(Allocation::new(&self.device, block.map(|block| block as _), bytes, ready.flatten()))
    }

    /// Staging memory of `bytes`, holding `data` if there is any.
    fn stage(&self, bytes: usize, data: Option<&[u8]>) -> Result<Staged> {
        self.check()?;
        if bytes == 0 {
            return Ok(None);
        }
        // Checks for room first, so that a full backlog does not waste a long copy.
        self.room_for(Limits { ops: 1, bytes }).map_err(|(load, _)| self.full(load))?;
        let pool = &self.device.staging;
        let taken = data.map_or_else(|| pool.take(bytes), |data| pool.stage(data));
        let (block, ready) = taken.inspect_err(|error| self.device.note(error))?;
        Ok(Some((Region { block, offset: 0, bytes }, ready)))
    }

    /// Queues a copy between the host and `span`: to the host if `access` is a read, and repeated if
    /// the host's side is shorter. `staged` is how much of it counts against the backlog.
    pub fn transfer(
        mut self: &Arc<Self>,
        host: Staged,
        (span, access): Use<'_>,
        staged: usize,
    ) -> Result<()> {
        let Some(((host, ready), device)) = host.zip(span.region()) else {
            return self.accept(None, &[]);
        };
        let command = match access {
            Access::Read => Command::Read { from: device, to: host },
            _ if host.bytes < device.bytes => Command::Repeat { from: host, to: device },
            _ => Command::Write { from: host, to: device },
        };
        let needs = ready.into_iter().map(Need::Data).collect();
        self.check()?;
        self.submit(Op::after(needs, Action::Driver(command)), &[(span, access)], staged, false)?;
        self.traffic.fetch_add(span.bytes, Relaxed);
        Ok(())
    }

    /// Queues a copy of `data` to `to`, repeated if it is shorter.
    pub fn write(self: &Arc<Self>, data: &[u8], to: Span<'_>) -> Result<()> {
        self.transfer(self.stage(data.len(), Some(data))?, (to, to.replaced()), data.len())
    }

    /// Queues a copy of `from` to new host memory, and gives that unless it is empty.
    pub fn read(self: &Arc<Self>, from: Span<'_>) -> Result<Option<Region>> {
        let host = self.stage(from.bytes, None)?;
        let kept = host.as_ref().map(|(host, _)| host.clone());
        self.transfer(host, (from, Access::Read), from.bytes).map(|()| kept)
    }

    /// Queues a copy from a span of any device to one of this device, of the same length.
    pub fn copy_peer(mut self: &Arc<Self>, source: Span<'_>, target: Span<'_>) -> Result<()> {
        let (ours, theirs) = (&self.device, &source.allocation.device);
        theirs.usable()?;
        if source.allocation.placeholder.is_some() {
            return Err(Placeholder::misplaced("the source of copy_peer"));
        }
        if ours == theirs || ours.usable()?.backend.reaches(theirs.backend.raw()) {
            return calls::copy(&mut self, source, target);
        }
        let staged = self.stage(target.bytes, None)?.map(|(host, ready)| {
            fetch(source, host.clone(), ready).map(|arrived| (host, Some(arrived)))
        });
        self.transfer(staged.transpose()?, (target, target.replaced()), target.bytes)
    }
}

/// Has the device of `source` bring it into `to`, which is another device's host memory and is
/// usable from `ready`. Gives the point at which it is there.
fn fetch(source: Span<'_>, to: Region, ready: Option<Point>) -> Result<Point> {
    let StreamHandle(courier) = &StreamHandle(StreamState::new(&source.allocation.device, None)?);
    let from = courier.read(source)?.expect("the span is not empty");
    let relay = move || {
        // SAFETY: these are two blocks of host memory of one length. The read into the first is
        // done, and the write from the second waits for this call.
        unsafe { to.host().copy_from_nonoverlapping(from.host(), from.bytes) };
        drop((from, to));
    };
    let needs = ready.into_iter().map(Need::Data).collect();
    courier.check()?;
    courier.submit(Op::after(needs, Action::Call(Box::new(relay))), &[], 0, true)?;
    Ok(courier.record().0)
}
