//! The futures of copies between the device and the host.

use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use wakeline_hal::Region;
use wakeline_hal::support::try_to_vec;

use super::event::taken;
use crate::engine::release_after;
use crate::{Device, Element, Error, Event, HostBuffer, Report, Result, WaitPlan};
use wakeline_hal::support::fork::Local;

/// The event of a copy that holds host memory, which is released even if nobody waits.
struct Copied(Event);

impl Copied {
    /// Changes how the event is waited for.
    fn adjust(&mut self, change: impl FnOnce(Event) -> Event) {
        self.0 = change(self.0.clone());
    }
}

impl Drop for Copied {
    fn drop(&mut self) {
        if self.0.point.counter.process.is_current() {
            release_after(&self.0.point);
        }
    }
}

/// The future of [`Stream::download`](crate::Stream::download). Dropping it is always safe.
///
/// ```
/// let stream = wakeline::Device::open("cpu")?.stream()?;
/// let mut buffer = stream.upload(&[1, 2])?;
/// let before = stream.download(&buffer);
/// stream.fill(&mut buffer, 0)?;
/// assert_eq!(wakeline::block_on(before)?, [1, 2]);
/// # Ok::<(), wakeline::Error>(())
/// ```
#[must_use = "the data arrives only when this is awaited"]
pub struct Download<T> {
    done: Copied,
    /// `None` once the data has been given; the region is `None` if there is no data.
    staged: Local<Option<(Option<Region>, Device)>>,
    element: PhantomData<fn() -> T>,
}

impl<T> Download<T> {
    pub(super) fn new(done: Event, staged: Option<Region>, device: &Device) -> Self {
        Self {
            done: Copied(done),
            staged: Local::new(Some((staged, device.clone()))),
            element: PhantomData,
        }
    }

    /// See [`Event::key`].
    pub fn key(mut self, key: impl Hash) -> Self {
        self.done.adjust(|event| event.key(key));
        self
    }

    /// See [`Event::rows`].
    pub fn rows(mut self, rows: usize) -> Self {
        self.done.adjust(|event| event.rows(rows));
        self
    }

    /// See [`Event::plan`].
    pub fn plan(mut self, plan: WaitPlan) -> Self {
        self.done.adjust(|event| event.plan(plan));
        self
    }
}

impl<T: Element> Download<T> {
    /// Awaits the data, and says how the wait went.
    ///
    /// ```
    /// let stream = wakeline::Device::open("cpu")?.stream()?;
    /// let (data, report) = wakeline::block_on(stream.download(&stream.upload(&[7])?).report())?;
    /// println!("{data:?} came after {:?} of spinning", report.spun);
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// As for awaiting it.
    pub async fn report(mut self) -> Result<(Vec<T>, Report)> {
        let report = poll_fn(|cx| self.done.0.poll_report(cx)).await?;
        Ok((self.await?, report))
    }
}

impl<T: Element> Future for Download<T> {
    type Output = Result<Vec<T>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        ready!(Pin::new(&mut self.done.0).poll(cx))?;
        let staged = self.staged.take().ok_or_else(taken)?;
        let Some(region) = &staged.0 else { return Poll::Ready(Ok(Vec::new())) };
        // SAFETY: the copy has succeeded, so the region holds whole, aligned elements, and the
        // device is done with it.
        Poll::Ready(try_to_vec(unsafe {
            std::slice::from_raw_parts(region.host().cast::<T>(), region.bytes / size_of::<T>())
        }))
    }
}

/// The future of a copy to or from a [`HostBuffer`], which it hands back. If it is dropped or the
/// work fails, the memory returns to the pool once the device is done with it.
///
/// ```
/// # wakeline::block_on(async {
/// let device = wakeline::Device::open("cpu")?;
/// let (stream, host) = (device.stream()?, device.pinned::<u8>(3).await?);
/// let (mut short, mut right) = (stream.zeros(2)?, stream.zeros(3)?);
///
/// let (_why, host) = stream.write_from(&mut short, host).accepted().unwrap_err();
/// let host = stream.write_from(&mut right, host).await?;
/// # Ok::<(), wakeline::Error>(()) }).unwrap();
/// ```
#[must_use = "the host buffer comes back only when this is awaited"]
pub struct Transfer<T> {
    /// `Err` if the call was refused.
    done: Result<Copied>,
    host: Option<HostBuffer<T>>,
}

// Nothing in it is ever pinned.
impl<T> Unpin for Transfer<T> {}

impl<T> Transfer<T> {
    pub(super) fn new(done: Result<Event>, host: HostBuffer<T>) -> Self {
        Self { done: done.map(Copied), host: Some(host) }
    }

    /// See [`Event::plan`].
    pub fn plan(mut self, plan: WaitPlan) -> Self {
        if let Ok(done) = &mut self.done {
            done.adjust(|event| event.plan(plan));
        }
        self
    }

    /// Awaits the host buffer, and says how the wait went. [`Download::report`] has an example.
    ///
    /// # Errors
    /// As for awaiting it.
    pub async fn report(mut self) -> Result<(HostBuffer<T>, Report)> {
        let done = self.done.as_mut().map_err(|error| error.clone())?;
        let report = poll_fn(|cx| done.0.poll_report(cx)).await?;
        Ok((self.await?, report))
    }

    /// Tells at once whether the copy was queued.
    ///
    /// # Errors
    /// The call was refused. The host buffer comes back untouched, with the reason.
    pub fn accepted(self) -> Result<Self, (Error, HostBuffer<T>)> {
        match self {
            Self { done: Err(error), host: Some(host) } => Err((error, host)),
            queued => Ok(queued),
        }
    }
}

impl<T> Future for Transfer<T> {
    type Output = Result<HostBuffer<T>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let done = self.done.as_mut().map_err(|error| error.clone())?;
        ready!(Pin::new(&mut done.0).poll(cx))?;
        Poll::Ready(self.host.take().ok_or_else(taken))
    }
}

impl<T> fmt::Debug for Download<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Download").field(&self.done.0).finish()
    }
}

impl<T> fmt::Debug for Transfer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transfer").field(&self.host).finish()
    }
}
