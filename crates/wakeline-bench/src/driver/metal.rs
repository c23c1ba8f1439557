//! Metal's own calls: a command buffer for each launch, into a buffer that wakeline lends.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::{Mutex, mpsc};

use anyhow::{Context, Result, anyhow, bail};
use block2::RcBlock;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSString;
use objc2_metal::{
    MTLBuffer, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder, MTLCommandQueue,
    MTLComputeCommandEncoder, MTLComputePipelineState, MTLDevice, MTLLibrary, MTLSharedEvent,
    MTLSize,
};
use wakeline::{Raw, RawDevice, RawStream};

use super::{Callback, Driver, Release, Ticket, borrow};
use crate::clock::Clock;
use crate::lab::{Lab, SLOTS};
use crate::workload::{Job, KERNELS};

type Object<P> = Retained<ProtocolObject<P>>;

pub struct Metal {
    queue: Object<dyn MTLCommandQueue>,
    stamps: Object<dyn MTLBuffer>,
    kernels: Vec<Object<dyn MTLComputePipelineState>>,
    clock: Clock,
}

struct Committed(ManuallyDrop<Object<dyn MTLCommandBuffer>>);

// SAFETY: the buffer is only ever bound, and the other objects are thread-safe.
unsafe impl Send for Metal {}
// SAFETY: as above.
unsafe impl Sync for Metal {}
// SAFETY: a command buffer may pass from one thread to another.
unsafe impl Send for Committed {}

/// # Safety
/// `handle` is a live object of the protocol.
unsafe fn retain<P: ?Sized>(handle: *mut c_void) -> Object<P> {
    // SAFETY: by this function's terms.
    unsafe { Retained::retain(handle.cast()) }.expect("wakeline's handles are not nil")
}

fn device(lab: &Lab) -> Result<Object<dyn MTLDevice>> {
    let RawDevice::Metal { device, .. } = lab.stream.device().raw() else { bail!("not Metal") };
    // SAFETY: the handle is valid while the lab's device is.
    Ok(unsafe { retain(device) })
}

/// Moves the lab to a queue with room for a whole slice. The baselines have no backlog, and would
/// block on a held queue of the usual size.
pub fn with_room(lab: Lab) -> Result<Lab> {
    let device = device(&lab)?;
    let queue = autoreleasepool(|_| device.newCommandQueueWithMaxCommandBufferCount(SLOTS + 128));
    let queue = queue.context("Metal made no queue")?;
    let raw = RawStream::metal(Retained::as_ptr(&queue).cast_mut().cast(), 64);
    // SAFETY: the owner is a reference to the queue, which is of this device.
    Ok(Lab { stream: unsafe { lab.stream.device().adopt_stream(raw, queue) }?, ..lab })
}

impl Metal {
    pub fn new(lab: &Lab) -> Result<Self> {
        let (RawStream::Metal { queue, .. }, stamps) = borrow(lab)? else { bail!("not Metal") };
        let (device, failed) = (device(lab)?, |error| anyhow!("{error}"));
        let kernels = autoreleasepool(|_| {
            let text = NSString::from_str(&crate::kernels::msl());
            let library = device.newLibraryWithSource_options_error(&text, None).map_err(failed)?;
            let kernel = |n| {
                let function =
                    library.newFunctionWithName(&NSString::from_str(&format!("busy{n}")));
                let function = function.context("a kernel is missing")?;
                device.newComputePipelineStateWithFunction_error(&function).map_err(failed)
            };
            (0..KERNELS).map(kernel).collect::<Result<_>>()
        })?;
        // SAFETY: the lab keeps both alive.
        let (queue, stamps) = unsafe { (retain(queue), retain(stamps.handle)) };
        Ok(Self { queue, stamps, kernels, clock: lab.clock })
    }

    fn commit(&self, job: Job, callback: Option<Callback>) -> Result<Committed> {
        const ONE: MTLSize = MTLSize { width: 1, height: 1, depth: 1 };
        autoreleasepool(|_| {
            let commands = self.queue.commandBuffer().context("Metal made no command buffer")?;
            let pass = commands.computeCommandEncoder().context("Metal made no encoder")?;
            let ticks = self.clock.ticks(job);
            pass.setComputePipelineState(&self.kernels[job.kernel]);
            // SAFETY: the sizes and types are the kernel's, and the slot is within the buffer.
            unsafe {
                pass.setBytes_length_atIndex(NonNull::from(&ticks).cast(), size_of::<u64>(), 0);
                pass.setBytes_length_atIndex(NonNull::from(&job.slot).cast(), size_of::<u32>(), 1);
                pass.setBuffer_offset_atIndex(Some(&self.stamps), 0, 2);
            }
            pass.dispatchThreadgroups_threadsPerThreadgroup(
                MTLSize { width: job.threads, ..ONE },
                ONE,
            );
            pass.endEncoding();
            if callback.is_some() {
                let callback = Mutex::new(callback);
                let handler =
                    RcBlock::new(move |_: NonNull<ProtocolObject<dyn MTLCommandBuffer>>| {
                        callback.lock().unwrap().take().into_iter().for_each(|callback| callback());
                    });
                // SAFETY: Metal takes a reference of its own to the block, which may go to any thread.
                unsafe { commands.addCompletedHandler(RcBlock::as_ptr(&handler)) };
            }
            commands.commit();
            Ok(Committed(ManuallyDrop::new(commands)))
        })
    }
}

impl Driver for Metal {
    fn launch(&self, job: Job, callback: Option<Callback>) -> Result<Box<dyn Ticket>> {
        Ok(Box::new(self.commit(job, callback)?))
    }

    fn launch_bare(&self, job: Job) -> Option<Result<()>> {
        Some(self.commit(job, None).map(drop))
    }
}

impl Ticket for Committed {
    fn is_done(&self) -> bool {
        self.0.status() >= MTLCommandBufferStatus::Completed
    }

    fn block(&self) {
        autoreleasepool(|_| self.0.waitUntilCompleted());
    }
}

impl Drop for Committed {
    fn drop(&mut self) {
        // SAFETY: the reference is dropped nowhere else, and not used after this.
        autoreleasepool(|_| unsafe { ManuallyDrop::drop(&mut self.0) });
    }
}

pub fn hold(lab: &Lab) -> Result<Release> {
    let device = device(lab)?;
    let gate = autoreleasepool(|_| device.newSharedEvent()).context("Metal made no event")?;
    let (held, (sender, encoded)) = (gate.clone(), mpsc::channel());
    let wait = move |raw: &Raw| {
        if let RawStream::Metal { queue, .. } = raw.stream {
            // A command buffer of our own is in the queue by the time that `hold` returns.
            // SAFETY: the handle is valid in this closure.
            let commands = unsafe { retain::<dyn MTLCommandQueue>(queue) }.commandBuffer();
            _ = sender.send(commands.is_some_and(|commands| {
                commands.encodeWaitForEvent_value(ProtocolObject::from_ref(&*held), 1);
                commands.commit();
                true
            }));
        }
        Ok(())
    };
    // SAFETY: the closure commits one wait to the given queue.
    unsafe { lab.stream.enqueue((), wait) }?;
    anyhow::ensure!(encoded.recv()?, "Metal made no command buffer");
    Ok(Box::new(move || autoreleasepool(|_| gate.setSignaledValue(1))))
}
