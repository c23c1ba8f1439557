//! A layer over any driver that makes its notifications late, as some GPU drivers' callbacks are.

use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use wakeline::{Bell, DeviceBuilder, Error, Line, Port, Progress, RawDevice, Result};
use wakeline_hal::{Backend, Built, Code, Fence, List, Memory, Origin, Place, Queue, Taken};
use wakeline_meter::spawn_as_device;

const DELAY: Duration = Duration::from_millis(1);

struct Late<T> {
    inner: T,
    /// To the thread that rings each bell, with its value, once it is due.
    delayed: mpsc::Sender<(Instant, Bell, u64)>,
}

pub fn notifying_late(builder: DeviceBuilder) -> std::io::Result<DeviceBuilder> {
    let (delayed, bells) = mpsc::channel::<(Instant, Bell, u64)>();
    spawn_as_device(|| {
        for (due, bell, value) in bells {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            bell.ring(value);
        }
    })?;
    // SAFETY: the layer passes every call on unchanged, and only delays bells.
    Ok(unsafe { builder.wrap(|inner| Arc::new(Late { inner, delayed })) })
}

impl Backend for Late<Arc<dyn Backend>> {
    fn raw(&self) -> RawDevice {
        self.inner.raw()
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Late { inner: self.inner.queue(origin)?, delayed: self.delayed.clone() }))
    }

    fn depth(&self) -> usize {
        self.inner.depth()
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        self.inner.alloc(place, bytes)
    }

    fn alloc_blocks(&self, place: Place, bytes: usize) -> bool {
        self.inner.alloc_blocks(place, bytes)
    }

    fn build(&self, source: &Code) -> Result<Built> {
        self.inner.build(source)
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        self.inner.fills(pattern)
    }

    fn bind(&self, work: &mut dyn FnMut()) {
        self.inner.bind(work);
    }
}

impl Port for Late<Box<dyn Queue>> {
    type Error = Error;

    fn query(&self) -> Progress<Error> {
        self.inner.query()
    }

    fn word(&self) -> Option<&Line> {
        self.inner.word()
    }

    fn notify(&self, value: u64, bell: &Bell) -> bool {
        let (delayed, bell) = (self.delayed.clone(), bell.clone());
        let delay = move |value| _ = delayed.send((Instant::now() + DELAY, bell.clone(), value));
        self.inner.notify(value, &Bell::new(delay))
    }
}

impl Queue for Late<Box<dyn Queue>> {
    unsafe fn submit(&self, list: List<'_>) -> Taken {
        // SAFETY: by this function's terms.
        unsafe { self.inner.submit(list) }
    }

    fn flush(&self) -> Result<()> {
        self.inner.flush()
    }

    fn fence(&self, value: u64) -> Result<Fence> {
        self.inner.fence(value)
    }

    fn wait(&self, fence: Fence) -> Result<()> {
        self.inner.wait(fence)
    }

    fn is_full(&self) -> bool {
        self.inner.is_full()
    }
}
