//! Copies between devices.

use super::Stream;
use super::memory::check_lengths;
use super::op::{Action, Need, Op};
use crate::backend::Region;
use crate::buffer::{Access, Span};
use crate::reactor::Point;
use crate::{Element, Result, Slice, SliceMut};

impl Stream {
    /// Copies `from`, a buffer of any device, to `to`, a buffer of this one. The driver does it
    /// where both devices are CUDA's or both HIP's. Otherwise it passes through host memory.
    ///
    /// ```
    /// use wakeline::{Device, block_on};
    ///
    /// let (here, there) = (Device::open("cpu")?.stream()?, Device::open("cpu")?.stream()?);
    /// let mut copy = here.zeros(3)?;
    /// here.copy_peer(&there.upload(&[1, 2, 3])?, &mut copy)?;
    /// assert_eq!(block_on(here.download(&copy))?, [1, 2, 3]);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The lengths differ, or the other device has failed.
    pub fn copy_peer<'a, T: Element>(
        &self,
        from: impl Into<Slice<'a, T>>,
        to: impl Into<SliceMut<'a, T>>,
    ) -> Result<()> {
        let (from, to) = (from.into(), to.into().0);
        let (source, target) = (from.span, self.own("copy_peer", "target", &to)?);
        check_lengths("copy_peer", from.len(), to.len())?;
        let (ours, theirs) = (self.device(), &source.allocation.device);
        theirs.usable()?;
        if ours == theirs || ours.usable()?.backend.reaches(theirs.raw()) {
            return self.copy_span(source, target);
        }
        let staged = self.stage(target.bytes, None)?.map(|(host, ready)| {
            fetch(source, host.clone(), ready).map(|arrived| (host, Some(arrived)))
        });
        self.transfer(staged.transpose()?, target, target.replaced(), target.bytes)
    }
}

/// Has the device of `source` bring it into `to`, which is another device's host memory and is
/// usable from `ready`. Gives the point at which it is there.
fn fetch(source: Span<'_>, to: Region, ready: Option<Point>) -> Result<Point> {
    let courier = Stream::new(&source.allocation.device, None)?;
    let staged = courier.stage(source.bytes, None)?;
    let from = staged.as_ref().expect("the span is not empty").0.clone();
    courier.transfer(staged, source, Access::Read, source.bytes)?;
    let relay = move || {
        // SAFETY: these are two blocks of host memory of one length. The read into the first is
        // done, and the write from the second waits for this call.
        unsafe { to.host().copy_from_nonoverlapping(from.host(), from.bytes) };
        drop((from, to));
    };
    let needs = ready.into_iter().map(Need::Data).collect();
    let core = courier.usable()?;
    core.submit(Op { needs, action: Action::Call(Box::new(relay)) }, &[], 0, true)?;
    Ok(core.record().point)
}
