//! A layer under the OpenCL back end, with the worst habit of each real driver:
//!
//! | Habit | As in |
//! |---|---|
//! | It is a GPU of [`CARD`] bytes, which allocates a buffer at its first use. | Most GPUs |
//! | A sub-buffer starts at a multiple of 512 bytes. | NVIDIA |
//! | It crashes if sub-buffers of one buffer are made and released by turns. | PoCL 7.1 |
//! | One thread runs all callbacks, and blocks on each event in turn. | Intel's GPUs |
//! | It compiles OpenCL C 1.2 unless told otherwise. | Intel, rusticl |
//! | No command fails because an earlier one has. | Intel's CPU runtime, rusticl |
//! | It has no timer. | rusticl |
//! | A barrier holds up the fills before it in the same flush. The shim crashes instead. | rusticl |
//! | Each call uses a thread-local that has a destructor. The shim crashes if that has run. | Oclgrind |
//!
//! The loader calls a driver through a table of functions, and the shim takes some of its entries
//! for the rest of the case's process.
#![allow(non_snake_case, reason = "the functions have the names of their entries")]

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{self, with_exposed_provenance_mut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, mpsc};

use cl3::layer::cl_icd::cl_icd_dispatch;
use cl3::layer::{
    CL_COMPLETE, CL_DEVICE_HOST_UNIFIED_MEMORY, CL_DEVICE_MEM_BASE_ADDR_ALIGN,
    CL_DEVICE_PROFILING_TIMER_RESOLUTION, CL_DEVICE_TYPE, CL_DEVICE_TYPE_CPU, CL_DEVICE_TYPE_GPU,
    CL_DEVICE_VERSION, CL_DRIVER_VERSION, CL_EVENT_COMMAND_EXECUTION_STATUS,
    CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, CL_MEM_ALLOC_HOST_PTR,
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_RESOURCES, CL_SUCCESS,
};
use wakeline::{Device, DeviceKind, RawDevice, Stream, WaitPlan};

use crate::context::{Context, Outcome, skip};

type Handle = *mut c_void;
type Callback = unsafe extern "C" fn(Handle, i32, Handle);

/// The memory that is free. The device claims more, as when other processes use some.
pub const CARD: usize = 16 << 20;
/// Makes a command that finds no memory end in that error. Otherwise its call is refused.
/// A barrier that waits for such a command then fails too.
pub static FAILS_LATE: AtomicBool = AtomicBool::new(false);
/// Lifts the limit of [`CARD`].
pub static IS_BOUNDLESS: AtomicBool = AtomicBool::new(false);
pub static REFUSE_NEXT_FLUSH: AtomicBool = AtomicBool::new(false);
/// Makes the device claim to run on the CPU.
static ON_CPU: AtomicBool = AtomicBool::new(false);
/// How many times the compiler has been called.
pub static BUILDS: AtomicUsize = AtomicUsize::new(0);

thread_local!(static SCRATCH: Vec<u8> = const { Vec::new() });

/// Objects go by their addresses.
#[derive(Default)]
struct State {
    /// The device's buffers, with their sizes and whether they have their memory.
    buffers: BTreeMap<usize, (usize, bool)>,
    /// The parent of each sub-buffer.
    parents: BTreeMap<usize, usize>,
    /// The buffers of which a sub-buffer has been released.
    bereaved: BTreeSet<usize>,
    /// How many writes, copies and fills have named a buffer that has sub-buffers.
    uses_of_parents: usize,
    /// The status of events that the real driver sees as complete.
    failed: BTreeMap<usize, i32>,
    /// The queues that have had a fill since their last flush.
    unflushed: BTreeSet<usize>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap()
}

/// How many buffers are alive, with or without their memory, but for those in host memory.
pub fn buffers() -> usize {
    state().buffers.len()
}

/// How many sub-buffers are alive.
pub fn sub_buffers() -> usize {
    state().parents.len()
}

/// How many writes, copies and fills have named a buffer that had sub-buffers.
pub fn uses_of_parents() -> usize {
    state().uses_of_parents
}

/// Makes `event` end in `status`. It is kept for good, so that no other event gets its address.
fn fail(event: Handle, status: i32) {
    // SAFETY: the caller holds a reference.
    unsafe { cl3::event::retain_event(event) }.expect("a reference");
    state().failed.insert(event.addr(), status);
}

/// Calls `enqueue`, which makes `event`, once `buffer` has its memory.
///
/// # Safety
/// `event` is not null, and is set by a call that succeeds.
unsafe fn with_memory(buffer: Handle, event: *mut Handle, enqueue: impl FnOnce() -> i32) -> i32 {
    let mut all = state();
    all.uses_of_parents += usize::from(all.parents.values().any(|it| *it == buffer.addr()));
    let used: usize = all.buffers.values().filter_map(|(size, has)| has.then_some(size)).sum();
    let fits = all.buffers.get_mut(&buffer.addr()).is_none_or(|(size, has)| {
        *has |= used + *size <= CARD || IS_BOUNDLESS.load(SeqCst);
        *has
    });
    drop(all);
    if !fits && !FAILS_LATE.load(SeqCst) {
        return CL_MEM_OBJECT_ALLOCATION_FAILURE;
    }
    let code = enqueue();
    if !fits && code == CL_SUCCESS {
        // SAFETY: by this function's terms.
        fail(unsafe { *event }, CL_MEM_OBJECT_ALLOCATION_FAILURE);
    }
    code
}

/// Has the one thread run `callback` once it has run all before it, and `event` has ended.
fn call_back(event: Handle, callback: Callback, data: Handle) {
    static THREAD: LazyLock<mpsc::Sender<(usize, Callback, usize)>> = LazyLock::new(|| {
        let (sender, requests) = mpsc::channel::<(usize, Callback, usize)>();
        // With no name of its own, it would have that of one of the runtime's threads.
        let thread = std::thread::Builder::new().name("shim-callbacks".into());
        let run = move || {
            for (event, callback, data) in requests {
                let event = with_exposed_provenance_mut(event);
                _ = cl3::event::wait_for_events(&[event]);
                // SAFETY: the reference is this thread's, and the data is the callback's.
                unsafe {
                    _ = cl3::event::release_event(event);
                    callback(ptr::null_mut(), CL_COMPLETE, with_exposed_provenance_mut(data));
                }
            }
        };
        thread.spawn(run).expect("a thread");
        sender
    });
    // SAFETY: the caller holds a reference.
    unsafe { cl3::event::retain_event(event) }.expect("a reference");
    _ = THREAD.send((event.expose_provenance(), callback, data.expose_provenance()));
}

/// Defines the shim's functions, and `take`, which puts them in a driver's table. In each body,
/// `real::NAME` is the driver's own function.
macro_rules! entries {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) -> $result:ty $body:block)*) => {
        struct Real {
            $($name: unsafe extern "C" fn($($ty),*) -> $result,)*
        }

        static REAL: OnceLock<Real> = OnceLock::new();

        mod real {
            use super::*;

            $(#[allow(clippy::too_many_arguments, reason = "they are OpenCL's")]
            pub unsafe fn $name($($arg: $ty),*) -> $result {
                // SAFETY: the caller's terms are passed on.
                unsafe { (REAL.wait().$name)($($arg),*) }
            })*
        }

        $(unsafe extern "C" fn $name($($arg: $ty),*) -> $result {
            SCRATCH.with(|_| ());
            // SAFETY: each keeps to the terms of the function that it stands for, and passes them on.
            unsafe { $body }
        })*

        /// # Safety
        /// `table` is that of a driver with OpenCL 1.2, can be written, and is not in use.
        unsafe fn take(table: *mut cl_icd_dispatch) {
            // SAFETY: by this function's terms.
            REAL.get_or_init(|| unsafe {
                Real { $($name: (*table).$name.replace($name).expect("OpenCL 1.2 has it"),)* }
            });
        }
    };
}

entries! {
    fn clGetDeviceInfo(device: Handle, what: u32, room: usize, to: Handle, size: *mut usize) -> i32 {
        let claim = match what {
            CL_DEVICE_TYPE if ON_CPU.load(SeqCst) => CL_DEVICE_TYPE_CPU.to_ne_bytes().to_vec(),
            CL_DEVICE_TYPE => CL_DEVICE_TYPE_GPU.to_ne_bytes().to_vec(),
            CL_DEVICE_HOST_UNIFIED_MEMORY => 0u32.to_ne_bytes().to_vec(),
            CL_DEVICE_MEM_BASE_ADDR_ALIGN => (512u32 * 8).to_ne_bytes().to_vec(),
            CL_DEVICE_PROFILING_TIMER_RESOLUTION => 0usize.to_ne_bytes().to_vec(),
            CL_DRIVER_VERSION => b"7.1\0".to_vec(),
            CL_DEVICE_VERSION => {
                let mut version = [0u8; 1024];
                real::clGetDeviceInfo(device, what, 1024, version.as_mut_ptr().cast(), size);
                [&version[.."OpenCL 1.2".len()], b" PoCL\0"].concat()
            }
            _ => return real::clGetDeviceInfo(device, what, room, to, size),
        };
        if !size.is_null() {
            *size = claim.len();
        }
        if !to.is_null() {
            to.copy_from(claim.as_ptr().cast(), claim.len().min(room));
        }
        CL_SUCCESS
    }

    fn clCreateBuffer(context: Handle, flags: u64, size: usize, host: Handle, code: *mut i32) -> Handle {
        let buffer = real::clCreateBuffer(context, flags, size, host, code);
        if !buffer.is_null() && flags & CL_MEM_ALLOC_HOST_PTR == 0 {
            state().buffers.insert(buffer.addr(), (size, false));
        }
        buffer
    }

    fn clCreateSubBuffer(of: Handle, flags: u64, kind: u32, range: *const c_void, code: *mut i32) -> Handle {
        assert!(!state().bereaved.contains(&of.addr()), "sub-buffers are made and released by turns");
        let part = real::clCreateSubBuffer(of, flags, kind, range, code);
        state().parents.insert(part.addr(), of.addr());
        part
    }

    fn clReleaseMemObject(buffer: Handle) -> i32 {
        let mut all = state();
        let parent = all.parents.remove(&buffer.addr());
        all.bereaved.extend(parent);
        all.bereaved.remove(&buffer.addr());
        all.buffers.remove(&buffer.addr());
        drop(all);
        real::clReleaseMemObject(buffer)
    }

    fn clEnqueueWriteBuffer(
        queue: Handle, to: Handle, blocks: u32, at: usize, size: usize, from: *const c_void,
        waits: u32, list: *const Handle, event: *mut Handle
    ) -> i32 {
        with_memory(to, event, || {
            real::clEnqueueWriteBuffer(queue, to, blocks, at, size, from, waits, list, event)
        })
    }

    fn clEnqueueCopyBuffer(
        queue: Handle, from: Handle, to: Handle, from_at: usize, to_at: usize, size: usize,
        waits: u32, list: *const Handle, event: *mut Handle
    ) -> i32 {
        with_memory(from, event, || with_memory(to, event, || {
            real::clEnqueueCopyBuffer(queue, from, to, from_at, to_at, size, waits, list, event)
        }))
    }

    fn clEnqueueCopyBufferRect(
        queue: Handle, from: Handle, to: Handle, from_at: *const usize, to_at: *const usize,
        size: *const usize, from_row: usize, from_slice: usize, to_row: usize, to_slice: usize,
        waits: u32, list: *const Handle, event: *mut Handle
    ) -> i32 {
        assert!(from != to || from_row == to_row, "two rectangles of one buffer differ in pitch");
        // The real driver may be PoCL 3.1, which crashes on a sub-buffer here.
        let outermost = |buffer: Handle, at: *const usize, row: usize| {
            let parent = state().parents.get(&buffer.addr()).map_or(buffer, |it| buffer.with_addr(*it));
            let start = cl3::memory::get_mem_object_info(buffer, cl3::memory::CL_MEM_OFFSET);
            let offset = usize::from(start.expect("an offset")) + *at + *at.add(1) * row;
            (parent, [offset % row, offset / row, 0])
        };
        let ((from, from_at), (to, to_at)) = (outermost(from, from_at, from_row), outermost(to, to_at, to_row));
        real::clEnqueueCopyBufferRect(
            queue, from, to, from_at.as_ptr(), to_at.as_ptr(), size, from_row, from_slice, to_row, to_slice,
            waits, list, event,
        )
    }

    fn clEnqueueFillBuffer(
        queue: Handle, to: Handle, pattern: *const c_void, width: usize, at: usize, size: usize,
        waits: u32, list: *const Handle, event: *mut Handle
    ) -> i32 {
        state().unflushed.insert(queue.addr());
        with_memory(to, event, || {
            real::clEnqueueFillBuffer(queue, to, pattern, width, at, size, waits, list, event)
        })
    }

    fn clEnqueueBarrierWithWaitList(queue: Handle, waits: u32, list: *const Handle, event: *mut Handle) -> i32 {
        assert!(!state().unflushed.contains(&queue.addr()), "a barrier holds up an earlier fill");
        let code = real::clEnqueueBarrierWithWaitList(queue, waits, list, event);
        if FAILS_LATE.load(SeqCst) && waits > 0 && state().failed.contains_key(&(*list).addr()) {
            fail(*event, CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST);
        }
        code
    }

    fn clFlush(queue: Handle) -> i32 {
        if REFUSE_NEXT_FLUSH.swap(false, SeqCst) {
            return CL_OUT_OF_RESOURCES;
        }
        state().unflushed.remove(&queue.addr());
        real::clFlush(queue)
    }

    fn clSetUserEventStatus(event: Handle, status: i32) -> i32 {
        if status < 0 {
            fail(event, status);
        }
        real::clSetUserEventStatus(event, CL_COMPLETE)
    }

    fn clGetEventInfo(event: Handle, what: u32, room: usize, to: Handle, size: *mut usize) -> i32 {
        let (code, status) = (real::clGetEventInfo(event, what, room, to, size), to.cast::<i32>());
        if what == CL_EVENT_COMMAND_EXECUTION_STATUS && !to.is_null() && *status == CL_COMPLETE {
            *status = state().failed.get(&event.addr()).copied().unwrap_or(CL_COMPLETE);
        }
        code
    }

    fn clSetEventCallback(event: Handle, when: i32, callback: Option<Callback>, data: Handle) -> i32 {
        match callback {
            Some(callback) if when == CL_COMPLETE => call_back(event, callback, data),
            _ => return real::clSetEventCallback(event, when, callback, data),
        }
        CL_SUCCESS
    }

    fn clBuildProgram(
        program: Handle, count: u32, devices: *const Handle, options: *const c_char,
        notify: Option<unsafe extern "C" fn(Handle, Handle)>, data: Handle
    ) -> i32 {
        BUILDS.fetch_add(1, SeqCst);
        let given = CStr::from_ptr(options).to_string_lossy();
        let default = if given.contains("-cl-std") { "" } else { " -cl-std=CL1.2" };
        let options = CString::new(format!("{given}{default}")).expect("it has no NUL");
        real::clBuildProgram(program, count, devices, options.as_ptr(), notify, data)
    }
}

#[cfg(target_os = "linux")]
fn make_writable(table: *mut cl_icd_dispatch) -> bool {
    // The entries of OpenCL 1.2, after which a driver's table may end.
    let bytes = std::mem::offset_of!(cl_icd_dispatch, clCreateFromGLTexture);
    // SAFETY: the pages hold the driver's data, and only gain a permission.
    unsafe {
        let before = table.addr() % libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let both = libc::PROT_READ | libc::PROT_WRITE;
        libc::mprotect(table.wrapping_byte_sub(before).cast(), before + bytes, both) == 0
    }
}

#[cfg(not(target_os = "linux"))]
fn make_writable(_: *mut cl_icd_dispatch) -> bool {
    false
}

/// A device over the shim, as is every later one. Its waits park, so that they need the callbacks.
pub fn open(cx: &Context) -> Outcome<(Device, Stream)> {
    let plain = cx.builder().open()?;
    let RawDevice::OpenCl { device, .. } = plain.raw() else { unreachable!("it is OpenCL") };
    let extensions = cl3::device::get_device_info(device, cl3::device::CL_DEVICE_PLATFORM)
        .map(|platform| with_exposed_provenance_mut(isize::from(platform) as usize))
        .and_then(|it| cl3::platform::get_platform_info(it, cl3::platform::CL_PLATFORM_EXTENSIONS));
    if !extensions.is_ok_and(|all| String::from(all).contains("cl_khr_icd")) {
        return skip("the shim needs a driver with cl_khr_icd");
    }
    // SAFETY: by that extension, each of the driver's objects begins with the address of its table.
    let table = unsafe { *device.cast::<*mut cl_icd_dispatch>() };
    if !make_writable(table) {
        return skip("the shim changes a driver's table of functions, which it can only on Linux");
    }
    // SAFETY: the table changes only the first time, when the one device that is open has no work.
    unsafe { take(table) };
    let (device, stream) = cx.open_with(|builder| builder.wait(WaitPlan::block()))?;
    if device.info().kind != DeviceKind::Gpu || !device.info().driver.contains("PoCL") {
        return skip("the loader does not call the driver through its table of functions");
    }
    Ok((device, stream))
}

/// Like [`open`], but from now on the device claims to run on the CPU.
pub fn open_on_cpu(cx: &Context) -> Outcome<(Device, Stream)> {
    open(cx)?;
    ON_CPU.store(true, SeqCst);
    Ok(cx.open()?)
}
