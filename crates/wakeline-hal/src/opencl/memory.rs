//! Buffers on the device, and mapped buffers as pinned host memory.

use std::any::Any;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use cl3::command_queue::{
    enqueue_map_buffer, enqueue_unmap_mem_object, enqueue_write_buffer, finish,
};
use cl3::error_codes::{CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, CL_OUT_OF_RESOURCES};
use cl3::event::{CL_EVENT_COMMAND_EXECUTION_STATUS, get_event_info, wait_for_events};
use cl3::memory::{
    CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_ASSOCIATED_MEMOBJECT, CL_MEM_CONTEXT,
    CL_MEM_OBJECT_BUFFER, CL_MEM_OFFSET, CL_MEM_READ_WRITE, CL_MEM_SIZE, CL_MEM_TYPE,
    create_buffer, get_mem_object_info, retain_mem_object,
};
use cl3::types::{CL_BLOCKING, CL_NON_BLOCKING};

use super::Context;
use super::handle::{Call, Owned};
use super::view::Views;
use crate::common::exit::Busy;
use crate::support::unique_id;
use crate::{DeviceKind, Error, ErrorKind, Memory, Place, RawBuffer, Result, SLICE_ALIGN};

pub(super) struct ClMemory {
    /// Before `buffer`, so that they are released first.
    pub views: Views,
    pub buffer: Owned,
    pub bytes: usize,
    /// If `buffer` is itself a sub-buffer, as another library's may be: its parent, and its offset in that.
    pub parent: Option<(*mut c_void, usize)>,
    /// Unlike its handle, this is never another buffer's.
    pub id: u64,
    /// Null for device memory. Host memory stays mapped, and is only ever used by its address.
    mapped: *mut c_void,
    pub context: Arc<Context>,
}

// SAFETY: the mapping is plain memory, and the runtime orders all access to it.
unsafe impl Send for ClMemory {}
// SAFETY: as above.
unsafe impl Sync for ClMemory {}

pub(super) fn create(context: &Context, flags: u64, bytes: usize) -> Result<Owned> {
    // SAFETY: the context is alive, and no host pointer is given.
    let buffer = unsafe {
        create_buffer(context.context.raw(), CL_MEM_READ_WRITE | flags, bytes, ptr::null_mut())
    };
    buffer.call("clCreateBuffer").map(Owned::memory)
}

/// A buffer that has its memory. Most drivers allocate only at a buffer's first use, when a failure
/// would be the stream's and the pool could no longer give way.
fn on_device(context: &Context, bytes: usize) -> Result<Owned> {
    match context.kind {
        DeviceKind::Gpu => {}
        // On a CPU device, host memory is device memory, and this flag has it allocated at once.
        DeviceKind::Cpu => return create(context, CL_MEM_ALLOC_HOST_PTR, bytes),
        // Oclgrind is such a device, and crashes if a worker runs a command beside a stream's.
        _ => return create(context, 0, bytes),
    }
    static BYTE: u8 = 0;
    let (buffer, byte) = (create(context, 0, bytes)?, (&raw const BYTE).cast());
    let mapper = context.mapper.lock();
    let queue = mapper.raw();
    // SAFETY: the buffer has a byte, and the source is there for good.
    let write = unsafe {
        enqueue_write_buffer(queue, buffer.raw(), CL_NON_BLOCKING, 0, 1, byte, 0, ptr::null())
    };
    let status = write.map(Owned::event).and_then(|event| {
        // The wait's own error would not tell why the write failed.
        let waited = wait_for_events(&[event.raw()]);
        match i32::from(get_event_info(event.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS)?) {
            code @ ..0 => Err(code),
            _ => waited,
        }
    });
    let used = status.call("clEnqueueWriteBuffer").map_err(|error| match status {
        // Some drivers report a lack of memory with the first code. The second follows when another
        // buffer's first use has failed.
        Err(CL_OUT_OF_RESOURCES | CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST) => {
            error.then_as(ErrorKind::OutOfMemory, "the buffer's first use failed")
        }
        _ => error,
    });
    used.map(|()| buffer)
}

impl ClMemory {
    fn of(context: Arc<Context>, buffer: Owned, bytes: usize) -> Self {
        let (id, views, mapped) = (unique_id(), Views::default(), ptr::null_mut());
        Self { views, buffer, bytes, parent: None, id, mapped, context }
    }

    /// # Safety
    /// The handle is a live `cl_mem`.
    pub unsafe fn imported(context: Arc<Context>, raw: RawBuffer) -> Result<Self> {
        let _busy = Busy::call()?;
        let info = |name| get_mem_object_info(raw.handle, name).call("clGetMemObjectInfo");
        let handle = |name| info(name).map(|it| isize::from(it) as *mut c_void);
        if handle(CL_MEM_CONTEXT)? != context.context.raw() {
            return Err(Error::invalid("the cl_mem is of another context"));
        }
        if u32::from(info(CL_MEM_TYPE)?) != CL_MEM_OBJECT_BUFFER {
            return Err(Error::invalid("the cl_mem is not a buffer"));
        }
        let bytes = usize::from(info(CL_MEM_SIZE)?);
        raw.check_within(bytes)?;
        let parent = (handle(CL_MEM_ASSOCIATED_MEMOBJECT)?, usize::from(info(CL_MEM_OFFSET)?));
        // SAFETY: by this function's terms, and the new reference gets an owner.
        unsafe { retain_mem_object(raw.handle) }.call("clRetainMemObject")?;
        let mut memory = Self::of(context, Owned::memory(raw.handle), bytes);
        memory.parent = (!parent.0.is_null()).then_some(parent);
        Ok(memory)
    }

    pub fn new(context: Arc<Context>, place: Place, bytes: usize) -> Result<Self> {
        let _busy = Busy::call()?;
        if place == Place::Device {
            let buffer = on_device(&context, bytes)?;
            return Ok(Self::of(context, buffer, bytes));
        }
        let mut mapped = ptr::null_mut();
        // A mapping is aligned only as far as the device's own types need.
        let bytes = bytes + SLICE_ALIGN;
        let buffer = create(&context, CL_MEM_ALLOC_HOST_PTR, bytes)?;
        let mapper = context.mapper.lock();
        let (queue, flags) = (mapper.raw(), CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the range is the whole of a live buffer.
        let map = unsafe {
            enqueue_map_buffer(
                queue,
                buffer.raw(),
                CL_BLOCKING,
                flags,
                0,
                bytes,
                &mut mapped,
                0,
                ptr::null(),
            )
        };
        Owned::event(map.call("clEnqueueMapBuffer")?);
        drop(mapper);
        let mut memory = Self::of(context, buffer, bytes);
        memory.mapped = mapped;
        Ok(memory)
    }
}

impl Memory for ClMemory {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn is_reusable(&self) -> bool {
        self.views.suit_another_owner(&self.context)
    }

    fn host(&self) -> *mut u8 {
        self.mapped.cast::<u8>().map_addr(|address| address.next_multiple_of(SLICE_ALIGN))
    }
}

impl Drop for ClMemory {
    fn drop(&mut self) {
        // Like a release, this must not meet a driver whose statics the exit has destroyed.
        if !self.mapped.is_null()
            && let Some(_busy) = Busy::try_enter()
        {
            let mapper = self.context.mapper.lock();
            let queue = mapper.raw();
            // SAFETY: this is the buffer's one mapping, and nothing uses it any more.
            let unmap = unsafe {
                enqueue_unmap_mem_object(queue, self.buffer.raw(), self.mapped, 0, ptr::null())
            };
            _ = unmap.map(Owned::event).and_then(|_| finish(queue));
        }
    }
}
