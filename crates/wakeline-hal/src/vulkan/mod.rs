//! Vulkan 1.2 and later, loaded at run time.
//!
//! A stream is a timeline semaphore and a series of batches on one of the device's queues.

mod atomics;
mod batch;
mod clock;
mod command;
mod driver_queue;
mod features;
mod flight;
mod gpu;
mod handle;
mod hazards;
mod instance;
mod kept;
mod kernel;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod pipeline;
mod queue;
mod recorder;
mod specialise;
mod spirv;
mod split;
mod timeline;
mod undecorate;
mod waiter;

use std::sync::Arc;

use ash::vk::{self, Handle};
use batch::Batch;
use command::Constants;
use driver_queue::DriverQueue;
use gpu::Gpu;
use kept::KeptList;
use waiter::WaitThread;

use crate::common::exit;
use crate::support::sync::Mutex;
use crate::{
    AnyPort, Backend, Built, Code, Command, Found, Hole, Keep, Keeper, Kept, Language, Memory,
    Origin, Place, Queue, RawBuffer, RawDevice, RawStream, Region, Result, VulkanHandles,
    foreign_stream,
};

/// The most batches that a device keeps for streams to come.
const MOST_SPARE: usize = 64;

/// What the streams of one device share.
struct Context {
    driver_queues: Vec<Arc<DriverQueue>>,
    #[expect(clippy::vec_box, reason = "a batch is large, and moves from list to list")]
    spare: Mutex<Vec<Box<Batch>>>,
    constants: Constants,
    waiter: Arc<WaitThread>,
    gpu: Arc<Gpu>,
}

impl Context {
    /// How many unfinished batches a stream may have. On a GPU each holds some of its memory.
    fn most_batches(&self) -> usize {
        if self.gpu.is_software() { 1024 } else { 128 }
    }

    fn recycle(&self, mut batch: Box<Batch>) {
        batch.release();
        let mut spare = self.spare.lock();
        if spare.len() < MOST_SPARE {
            spare.push(batch);
        }
    }
}

pub(crate) struct Vulkan(Arc<Context>);

pub(super) fn find() -> Result<Vec<Found>> {
    let _busy = exit::Busy::enter()?;
    let found = |adapter: instance::Adapter| Found {
        compiles: &[Language::Wgsl],
        info: adapter.info.clone(),
        open: Box::new(move |_| {
            let _busy = exit::Busy::enter()?;
            Gpu::create(adapter).and_then(|(gpu, queues)| open(gpu, &queues))
        }),
    };
    Ok(instance::list(instance::shared()?)?.into_iter().map(found).collect())
}

/// # Safety
/// The handles are valid while `owner` lives.
pub(super) unsafe fn adopt(handles: VulkanHandles, owner: Keep) -> Result<Found> {
    let _busy = exit::Busy::enter()?;
    // SAFETY: by this function's terms.
    let gpu = unsafe { Gpu::adopt(handles, owner) }?;
    let info = gpu.adapter.info.clone();
    Ok(Found {
        info,
        compiles: &[Language::Wgsl],
        open: Box::new(move |_| open(gpu, &[gpu::handle(handles.queue)])),
    })
}

fn open(gpu: Arc<Gpu>, queues: &[vk::Queue]) -> Result<Arc<dyn Backend>> {
    exit::watch();
    Ok(Arc::new(Vulkan(Arc::new(Context {
        driver_queues: queues.iter().map(|queue| DriverQueue::new(&gpu, *queue)).collect(),
        spare: Mutex::default(),
        constants: Constants::new(&gpu)?,
        waiter: Arc::new(WaitThread::start(&gpu, queues[0])?),
        gpu,
    }))))
}

impl Backend for Vulkan {
    fn raw(&self) -> RawDevice {
        RawDevice::vulkan(self.0.gpu.handles)
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        let ours = &self.0.gpu.handles;
        let (driver_queue, owner) = match origin {
            Origin::New(_) => {
                let least_used = self
                    .0
                    .driver_queues
                    .iter()
                    .min_by_key(|driver_queue| Arc::strong_count(driver_queue));
                (least_used.expect("a device has a queue").clone(), None)
            }
            // Buffers belong to one family.
            Origin::Adopted(RawStream::Vulkan { handles, .. }, owner)
                if (handles.device, handles.queue_family) == (ours.device, ours.queue_family)
                    && !handles.queue.is_null() =>
            {
                let queue = gpu::handle(handles.queue);
                let known = self
                    .0
                    .driver_queues
                    .iter()
                    .find(|driver_queue| driver_queue.queue == queue)
                    .cloned();
                (known.unwrap_or_else(|| DriverQueue::new(&self.0.gpu, queue)), Some(owner.clone()))
            }
            Origin::Adopted(raw, _) => return Err(foreign_stream(*raw, self.raw())),
        };
        Ok(Box::new(queue::VkQueue(queue::Batcher::new(self.0.clone(), driver_queue, owner)?)))
    }

    fn depth(&self) -> usize {
        // A command buffer takes any number. The queue says when it has too many batches.
        16_384
    }

    fn alloc(&self, place: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::VkBuffer::new(&self.0.gpu, place, bytes)?))
    }

    fn alloc_blocks(&self, _: Place, _: usize) -> bool {
        // A new block takes the operating system milliseconds to clear or pin.
        true
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        Ok((Box::new(memory::VkBuffer::imported(raw.handle)), raw.offset))
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        Ok(memory::export(region))
    }

    fn fills(&self, pattern: &[u8]) -> bool {
        4usize.is_multiple_of(pattern.len())
    }

    fn build(&self, source: &Code) -> Result<Built> {
        let built = kernel::build(&self.0.gpu, source);
        exit::watch();
        built
    }

    fn keeper(&self) -> Option<&dyn Keeper> {
        Some(self)
    }
}

impl Keeper for Vulkan {
    fn keep(&self, commands: &[Command], holes: &[Hole]) -> Result<Option<Box<dyn Kept>>> {
        Ok(KeptList::new(&self.0, commands, holes)?.map(|kept| Box::new(kept) as _))
    }

    fn longest(&self) -> usize {
        // 1,024 small launches are 64 batches, which a stream can always park once its driver's queue has
        // room.
        if self.0.gpu.is_software() { usize::MAX } else { 1024 }
    }
}

impl Vulkan {
    /// # Safety
    /// As for [`adopt_semaphore`](crate::extensions::adopt_semaphore).
    pub unsafe fn adopt_semaphore(&self, raw: u64, owner: Keep) -> Result<AnyPort> {
        let (Context { gpu, waiter, .. }, raw) = (&*self.0, vk::Semaphore::from_raw(raw));
        if raw.is_null() {
            return Err(crate::Error::invalid("cannot adopt a null semaphore"));
        }
        // SAFETY: by this function's terms.
        Ok(Box::new(unsafe { timeline::Adopted::new(gpu, waiter.clone(), raw, owner) }))
    }
}
