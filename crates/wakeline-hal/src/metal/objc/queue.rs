//! A command queue, with at most one open command buffer and one open pass in that.
//!
//! Metal starts a queue's passes in order, but lets them overlap. So each waits for a fence that
//! the one before it has updated.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use block2::RcBlock;
use objc2::runtime::ProtocolObject;
use objc2_foundation::NSRange;
use objc2_metal::{
    MTLBlitCommandEncoder, MTLCommandBuffer, MTLCommandBufferStatus, MTLCommandEncoder,
    MTLCommandQueue, MTLComputeCommandEncoder, MTLDevice, MTLEvent, MTLFence, MTLSize,
};

use super::{Buffer, Device, Made, Object, failure, pooled};
use crate::metal::command::{Bind, Dispatch};
use crate::metal::error::Failure;
use crate::support::sync::Mutex;

pub struct Queue {
    pass: Option<Pass>,
    open: Option<Object<dyn MTLCommandBuffer>>,
    fence: Object<dyn MTLFence>,
    /// Whether any pass has updated the fence.
    fenced: bool,
    /// Nothing waits for it, but its signal waits for all earlier work.
    event: Object<dyn MTLEvent>,
    signals: u64,
    queue: Object<dyn MTLCommandQueue>,
}

enum Pass {
    Blit(Object<dyn MTLBlitCommandEncoder>),
    /// Its dispatches run one after another.
    Compute(Object<dyn MTLComputeCommandEncoder>),
}

impl Device {
    /// A queue that blocks at `capacity` unfinished command buffers.
    pub fn queue(&self, capacity: usize) -> Made<Queue> {
        let queue = pooled(|| self.0.newCommandQueueWithMaxCommandBufferCount(capacity));
        self.wrap(queue.map(Object::new))
    }

    /// # Safety
    /// `queue` is a live `MTLCommandQueue` of this device.
    pub unsafe fn adopt_queue(&self, queue: *mut c_void) -> Made<Queue> {
        // SAFETY: by this function's terms.
        self.wrap(unsafe { Object::retain(queue) })
    }

    fn wrap(&self, queue: Option<Object<dyn MTLCommandQueue>>) -> Made<Queue> {
        pooled(|| {
            Ok(Queue {
                queue: queue.ok_or("newCommandQueue")?,
                pass: None,
                open: None,
                fence: Object::new(self.0.newFence().ok_or("newFence")?),
                fenced: false,
                event: Object::new(self.0.newEvent().ok_or("newEvent")?),
                signals: 0,
            })
        })
    }
}

fn size([width, height, depth]: [usize; 3]) -> MTLSize {
    MTLSize { width, height, depth }
}

impl Queue {
    /// The queue and the open command buffer.
    pub fn raw(&self) -> (*mut c_void, *mut c_void) {
        (self.queue.raw(), self.open.as_ref().map_or(ptr::null_mut(), Object::raw))
    }

    /// Opens a command buffer, which keeps what it uses alive. It blocks if the queue is full.
    pub fn begin(&mut self) -> Made<()> {
        self.open =
            Some(Object::new(pooled(|| self.queue.commandBuffer()).ok_or("commandBuffer")?));
        Ok(())
    }

    fn commands(&self) -> &ProtocolObject<dyn MTLCommandBuffer> {
        self.open.as_ref().expect("a command buffer is open")
    }

    fn end_pass(&mut self) {
        match self.pass.take() {
            Some(Pass::Blit(pass)) => {
                pass.updateFence(&self.fence);
                pass.endEncoding();
            }
            Some(Pass::Compute(pass)) => {
                pass.updateFence(&self.fence);
                pass.endEncoding();
            }
            None => return,
        }
        self.fenced = true;
    }

    fn blit(
        &mut self,
        encode: impl FnOnce(&ProtocolObject<dyn MTLBlitCommandEncoder>),
    ) -> Made<()> {
        pooled(|| {
            if let Some(Pass::Blit(pass)) = &self.pass {
                encode(pass);
                return Ok(());
            }
            self.end_pass();
            let pass = self.commands().blitCommandEncoder().ok_or("blitCommandEncoder")?;
            if self.fenced {
                pass.waitForFence(&self.fence);
            }
            encode(&pass);
            self.pass = Some(Pass::Blit(Object::new(pass)));
            Ok(())
        })
    }

    fn compute(
        &mut self,
        encode: impl FnOnce(&ProtocolObject<dyn MTLComputeCommandEncoder>),
    ) -> Made<()> {
        pooled(|| {
            if let Some(Pass::Compute(pass)) = &self.pass {
                encode(pass);
                return Ok(());
            }
            self.end_pass();
            let pass = self.commands().computeCommandEncoder().ok_or("computeCommandEncoder")?;
            if self.fenced {
                pass.waitForFence(&self.fence);
            }
            encode(&pass);
            self.pass = Some(Pass::Compute(Object::new(pass)));
            Ok(())
        })
    }

    /// Each side comes with its offset.
    ///
    /// # Safety
    /// The ranges are whole words within their buffers, do not overlap, and are free for this use.
    pub unsafe fn copy(
        &mut self,
        from: (&Buffer, usize),
        to: (&Buffer, usize),
        bytes: usize,
    ) -> Made<()> {
        // SAFETY: by this function's terms.
        self.blit(|pass| unsafe {
            pass.copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(
                &from.0.0, from.1, &to.0.0, to.1, bytes,
            );
        })
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    pub unsafe fn fill(&mut self, to: &Buffer, at: usize, bytes: usize, value: u8) -> Made<()> {
        self.blit(|pass| pass.fillBuffer_range_value(&to.0, NSRange::new(at, bytes), value))
    }

    /// # Safety
    /// It has all that its kernel takes, is within the limits, and is sound to run.
    pub(in crate::metal) unsafe fn dispatch(&mut self, work: &Dispatch<'_>) -> Made<()> {
        self.compute(|pass| {
            pass.setComputePipelineState(&work.pipeline.0);
            for &(index, bind) in work.binds {
                match bind {
                    // SAFETY: by this function's terms.
                    Bind::Buffer(buffer, offset) => unsafe {
                        pass.setBuffer_offset_atIndex(Some(&buffer.0), offset, index);
                    },
                    // SAFETY: as above, and Metal copies the bytes before it returns.
                    Bind::Bytes(bytes) => unsafe {
                        pass.setBytes_length_atIndex(
                            NonNull::from(bytes).cast(),
                            bytes.len(),
                            index,
                        );
                    },
                }
            }
            let share = |index, bytes| {
                // SAFETY: by this function's terms.
                unsafe { pass.setThreadgroupMemoryLength_atIndex(bytes, index) };
            };
            work.shared.iter().for_each(|&(index, bytes)| share(index, bytes));
            pass.dispatchThreadgroups_threadsPerThreadgroup(size(work.blocks), size(work.block));
            // A length stays set, and would count against the next kernel's memory.
            work.shared.iter().for_each(|&(index, _)| share(index, 0));
        })
    }

    /// Keeps the open command buffer from ending before all earlier work on the queue has, even
    /// work that knows nothing of our fence.
    pub fn follow_all(&mut self) {
        pooled(|| {
            self.end_pass();
            self.signals += 1;
            self.commands().encodeSignalEvent_value(&self.event, self.signals);
        });
    }

    /// Commits the open command buffer. Metal calls `ended` on a thread of its own, with the time
    /// in seconds at which the GPU finished, or with why it did not.
    pub(in crate::metal) fn commit(
        &mut self,
        ended: impl FnOnce(Result<f64, Failure>) + Send + 'static,
    ) {
        let ended = Mutex::new(Some(ended));
        let handler =
            RcBlock::new(move |commands: NonNull<ProtocolObject<dyn MTLCommandBuffer>>| {
                // SAFETY: Metal keeps the command buffer alive during its handlers.
                let commands = unsafe { commands.as_ref() };
                let outcome = pooled(|| outcome(commands));
                let ended = ended.lock().take();
                if let Some(ended) = ended {
                    pooled(|| ended(outcome));
                }
            });
        pooled(|| {
            self.end_pass();
            // SAFETY: the block is valid, Metal takes a reference of its own, and what it holds may
            // go to any thread. The command buffer has not been committed.
            unsafe { self.commands().addCompletedHandler(RcBlock::as_ptr(&handler)) };
            self.commands().commit();
        });
        self.open = None;
    }
}

/// How a command buffer that has ended did.
fn outcome(commands: &ProtocolObject<dyn MTLCommandBuffer>) -> Result<f64, Failure> {
    let status = commands.status();
    let unexplained = || Failure { code: 0, text: format!("status {}, and no error", status.0) };
    match commands.error() {
        Some(error) => Err(failure(&error)),
        None if status == MTLCommandBufferStatus::Error => Err(unexplained()),
        None => Ok(commands.GPUEndTime()),
    }
}
