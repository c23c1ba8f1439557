//! A non-blocking pipeline on the raw OpenCL calls, which allocates and copies nothing on the host.

use std::ptr::{null, null_mut};

use anyhow::ensure;
use ocl::ffi::*;
use ocl::{Buffer, Context, Event, Kernel, ProQue, Queue};

use crate::job::{BLOCK, Job, Run};

/// `depth` chunks are in flight over `queues`, and each `batch` of them shares a queue, a flush and
/// a wait.
#[derive(Clone, Copy)]
pub struct Shape {
    pub queues: usize,
    pub depth: usize,
    pub batch: usize,
    /// A batch is queued behind a user event, so that the driver's threads are woken only once.
    pub gated: bool,
}

struct Batch {
    queue: Queue,
    /// Set if it is gated.
    context: Option<Context>,
    slots: Vec<Slot>,
    /// The event of its last download, and the numbers of its chunks.
    in_flight: Option<(cl_event, std::ops::Range<u32>)>,
}

struct Slot {
    buffer: Buffer<u32>,
    /// Its buffer argument is set once.
    kernel: Kernel,
    /// Its own, as each of our lanes has and as real chunks are. A shared one would stay in the cache.
    input: Vec<u32>,
    output: Vec<u32>,
}

pub fn new(pro_que: &ProQue, job: Job, shape: Shape) -> anyhow::Result<Run> {
    let queue = |_| Queue::new(pro_que.context(), pro_que.device(), None);
    let queues = (0..shape.queues).map(queue).collect::<Result<Vec<_>, _>>()?;
    let slot = |_| {
        let buffer = pro_que.buffer_builder().len(job.words()).build()?;
        let kernel = pro_que.kernel_builder("scramble").arg(0u32).arg(&buffer).build()?;
        ocl::Result::Ok(Slot {
            buffer,
            kernel,
            input: job.input.to_vec(),
            output: vec![0; job.words()],
        })
    };
    let batch = |queue: &Queue| {
        let slots = (0..shape.batch).map(slot).collect::<Result<_, _>>()?;
        ocl::Result::Ok(Batch {
            queue: queue.clone(),
            context: shape.gated.then(|| pro_que.context().clone()),
            slots,
            in_flight: None,
        })
    };
    let batches = queues.iter().cycle().take(shape.depth / shape.batch);
    // Leaked, so that the driver never writes to freed memory, even after an error.
    let batches = batches.map(batch).collect::<Result<Vec<_>, _>>()?.leak();
    let job = &*Box::leak(Box::new(job));
    Ok(Box::new(move |count| {
        let mut turn = 0;
        for first in (0..count).step_by(shape.batch) {
            batches[turn].finish(job)?;
            batches[turn].submit(job, first..count.min(first + shape.batch as u32))?;
            turn = (turn + 1) % batches.len();
        }
        (turn..batches.len()).chain(0..turn).try_for_each(|turn| batches[turn].finish(job))
    }))
}

impl Batch {
    fn submit(&mut self, job: &'static Job, numbers: std::ops::Range<u32>) -> anyhow::Result<()> {
        let queue = self.queue.as_ptr();
        let (words, bytes, mut done) = (job.words(), 4 * job.words(), null_mut());
        let gate = self.context.as_ref().map(Event::user).transpose()?;
        // SAFETY: the handle is used only while `gate` lives.
        let mut after = gate.as_ref().map(|gate| unsafe { gate.as_core().as_ptr_ref() });
        for (number, slot) in numbers.clone().zip(&mut self.slots) {
            let (buffer, kernel) = (slot.buffer.as_core().as_ptr(), slot.kernel.as_core().as_ptr());
            let (input, output) = (slot.input.as_ptr().cast(), slot.output.as_mut_ptr().cast());
            let (waits, list) = after.take().map_or((0, null()), |gate| (1, gate));
            let event = if number + 1 == numbers.end { &raw mut done } else { null_mut() };
            // SAFETY: all three arrays have `bytes` and are never freed, and the output is not
            // looked at before `done`.
            let codes = unsafe {
                [
                    clEnqueueWriteBuffer(
                        queue,
                        buffer,
                        0,
                        0,
                        bytes,
                        input,
                        waits,
                        list,
                        null_mut(),
                    ),
                    clSetKernelArg(kernel, 0, 4, (&raw const number).cast()),
                    clEnqueueNDRangeKernel(
                        queue,
                        kernel,
                        1,
                        null(),
                        &words,
                        &BLOCK,
                        0,
                        null(),
                        null_mut(),
                    ),
                    clEnqueueReadBuffer(queue, buffer, 0, 0, bytes, output, 0, null(), event),
                ]
            };
            ensure!(codes == [CL_SUCCESS; 4], "OpenCL gave {codes:?}");
        }
        gate.as_ref().map(|gate| gate.set_complete()).transpose()?;
        self.in_flight = Some((done, numbers));
        Ok(self.queue.flush()?)
    }

    fn finish(&mut self, job: &Job) -> anyhow::Result<()> {
        let Some((done, numbers)) = self.in_flight.take() else { return Ok(()) };
        // SAFETY: the event is ours, and is released once.
        let codes = unsafe { [clWaitForEvents(1, &done), clReleaseEvent(done)] };
        ensure!(codes == [CL_SUCCESS; 2], "OpenCL gave {codes:?}");
        numbers.zip(&self.slots).try_for_each(|(number, slot)| job.check(number, &slot.output))
    }
}
