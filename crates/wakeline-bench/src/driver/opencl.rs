//! OpenCL's own calls, on a queue and a buffer that wakeline lends. The few objects made here are
//! left for the end of the process.

use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::Mutex;

use anyhow::{Result, bail};
use cl3::command_queue::{enqueue_barrier_with_wait_list, flush};
use cl3::error_codes::ClError;
use cl3::event::*;
use cl3::kernel::{create_kernel, set_kernel_arg};
use cl3::program::{build_program, create_program_with_source};
use wakeline::RawStream;

use super::{Callback, Driver, Release, Ticket, borrow};
use crate::clock::Clock;
use crate::lab::Lab;
use crate::workload::{Job, KERNELS};

#[derive(Clone, Copy)]
struct Handle(*mut c_void);

// SAFETY: OpenCL's objects may be used from any thread. Kernels, the exception, have a lock.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

pub struct OpenCl {
    queue: Handle,
    stamps: Handle,
    kernels: Mutex<Vec<Handle>>,
    clock: Clock,
}

struct Event(Handle);

/// The lab's queue and buffer.
fn handles(lab: &Lab) -> Result<(Handle, Handle)> {
    let (RawStream::OpenCl { queue, .. }, stamps) = borrow(lab)? else { bail!("not OpenCL") };
    Ok((Handle(queue), Handle(stamps.handle)))
}

impl OpenCl {
    pub fn new(lab: &Lab, context: *mut c_void, device: *mut c_void) -> Result<Self> {
        let (queue, stamps) = handles(lab)?;
        let program = create_program_with_source(context, &[&crate::kernels::opencl(lab.clock)])
            .map_err(ClError)?;
        build_program(program, &[device], c"", None, ptr::null_mut()).map_err(ClError)?;
        let kernel = |n| {
            Ok(Handle(create_kernel(program, &CString::new(format!("busy{n}"))?).map_err(ClError)?))
        };
        let kernels = Mutex::new((0..KERNELS).map(kernel).collect::<Result<_>>()?);
        Ok(Self { queue, stamps, kernels, clock: lab.clock })
    }

    /// Queues `job`, and puts its event in `event` unless that is null.
    fn enqueue(&self, job: Job, event: *mut *mut c_void) -> Result<(), i32> {
        let (kernels, ticks, one) = (self.kernels.lock().unwrap(), self.clock.ticks(job), 1usize);
        let kernel = kernels[job.kernel].0;
        // SAFETY: the sizes and types are the kernel's, and the slot is within the buffer.
        unsafe {
            set_kernel_arg(kernel, 0, size_of_val(&ticks), (&raw const ticks).cast())?;
            set_kernel_arg(kernel, 1, size_of_val(&job.slot), (&raw const job.slot).cast())?;
            set_kernel_arg(kernel, 2, size_of::<Handle>(), (&raw const self.stamps.0).cast())?;
        }
        // The library's table, as its wrapper always asks for an event.
        let library = cl3::load_library().as_ref().expect("the device is open");
        match library.clEnqueueNDRangeKernel(
            self.queue.0,
            kernel,
            1,
            ptr::null(),
            &job.threads,
            &one,
            0,
            ptr::null(),
            event,
        ) {
            Some(0) => flush(self.queue.0),
            failed => Err(failed.unwrap_or(cl3::error_codes::DLOPEN_FUNCTION_NOT_AVAILABLE)),
        }
    }
}

extern "C" fn run_callback(_: *mut c_void, _: i32, callback: *mut c_void) {
    // SAFETY: this is the box that `launch` leaked, and a callback runs once.
    let callback = unsafe { Box::from_raw(callback.cast::<Callback>()) };
    callback();
}

impl Driver for OpenCl {
    fn launch(&self, job: Job, callback: Option<Callback>) -> Result<Box<dyn Ticket>> {
        let mut event = ptr::null_mut();
        self.enqueue(job, &mut event).map_err(ClError)?;
        if let Some(callback) = callback {
            set_event_callback(
                event,
                CL_COMPLETE,
                run_callback,
                Box::into_raw(Box::new(callback)).cast(),
            )
            .map_err(ClError)?;
        }
        Ok(Box::new(Event(Handle(event))))
    }

    fn launch_bare(&self, job: Job) -> Option<Result<()>> {
        Some(self.enqueue(job, ptr::null_mut()).map_err(|code| ClError(code).into()))
    }
}

impl Ticket for Event {
    fn is_done(&self) -> bool {
        let running = get_event_info(self.0.0, CL_EVENT_COMMAND_EXECUTION_STATUS)
            .is_ok_and(|status| i32::from(status) > 0);
        if !running {
            // Seeing the status does not make the results visible.
            self.block();
        }
        !running
    }

    fn block(&self) {
        // A failure shows when the slice's stamps are read.
        _ = wait_for_events(&[self.0.0]);
    }

    fn event(&self) -> Option<*mut c_void> {
        Some(self.0.0)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        _ = unsafe { release_event(self.0.0) };
    }
}

pub fn hold(lab: &Lab, context: *mut c_void) -> Result<Release> {
    let (queue, _) = handles(lab)?;
    let gate = Event(Handle(create_user_event(context).map_err(ClError)?));
    // SAFETY: the list is one live event of the queue's context.
    drop(Event(Handle(
        unsafe { enqueue_barrier_with_wait_list(queue.0, 1, &gate.0.0) }.map_err(ClError)?,
    )));
    Ok(Box::new(move || _ = set_user_event_status(gate.event().unwrap_or_default(), CL_COMPLETE)))
}
