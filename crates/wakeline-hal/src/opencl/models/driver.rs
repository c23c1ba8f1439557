//! An OpenCL driver whose commands finish as soon as what they wait for has. A handle is a place in a
//! list.

use std::ffi::c_void;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use super::super::Context;
use super::super::handle::Owned;
use crate::DeviceKind;
use crate::common::exit;
use crate::support::sync::Mutex;

type Handle = *mut c_void;
type Callback = extern "C" fn(Handle, i32, Handle);

#[derive(Default)]
struct Object {
    /// For a command, the events that it waits for. For a queue, its last command's.
    after: Vec<usize>,
    /// A command's queue. Nothing starts until that is flushed.
    queue: Option<usize>,
    flushed: bool,
    finished: bool,
    callbacks: Vec<(Callback, usize)>,
}

static OBJECTS: Mutex<Vec<Object>> = Mutex::new(Vec::new());

/// Makes a change, finishes what that lets finish, and then calls back.
fn change<R>(change: impl FnOnce(&mut Vec<Object>) -> R) -> Result<R, i32> {
    let (mut objects, mut due) = (OBJECTS.lock(), Vec::new());
    let result = change(&mut objects);
    for at in 0..objects.len() {
        let is_ready = objects[at].after.iter().all(|event| objects[*event].finished);
        let object = &mut objects[at];
        object.finished |= object.flushed && is_ready;
        due.extend(object.callbacks.extract_if(.., |_| object.finished));
    }
    drop(objects);
    for (callback, data) in due {
        callback(null_mut(), 0, std::ptr::with_exposed_provenance_mut(data));
    }
    Ok(result)
}

fn create() -> Result<Handle, i32> {
    change(|objects| without_provenance_mut((objects.len(), objects.push(Object::default())).0))
}

fn enqueue(queue: Handle, after: Option<Handle>) -> Result<Handle, i32> {
    change(|objects| {
        let event = objects.len();
        let mut waits = std::mem::replace(&mut objects[queue.addr()].after, vec![event]);
        waits.extend(after.map(Handle::addr));
        objects.push(Object { after: waits, queue: Some(queue.addr()), ..Object::default() });
        without_provenance_mut(event)
    })
}

/// Starts the driver afresh, with a real context on it.
pub(super) fn open() -> Arc<Context> {
    exit::models::leave_out();
    OBJECTS.lock().clear();
    Arc::new(Context {
        mapper: Mutex::new(Owned::queue(null_mut())),
        context: Owned::context(null_mut()),
        device: null_mut(),
        align: 1,
        releases_views: true,
        visits_views: false,
        copies_rects_of_views: true,
        language: "",
        has_clock: true,
        max_block: [1; 3],
        local_memory: 0,
        max_buffer: 1,
        kind: DeviceKind::Cpu,
        gate: Mutex::default(),
        _owner: None,
    })
}

/// The crate of this name, with this driver behind the functions that the models reach.
pub(crate) mod cl3 {
    pub(crate) use real_cl3::{
        device, error_codes, info_type, kernel, load_library, platform, program, types,
    };

    /// References are not counted, so these do nothing.
    macro_rules! uncounted {
        ($($name:ident),*) => {$(
            pub unsafe fn $name(_: super::super::Handle) -> Result<(), i32> {
                Ok(())
            }
        )*};
    }

    pub(crate) mod context {
        pub use real_cl3::context::*;

        uncounted!(release_context);
    }

    pub(crate) mod memory {
        pub use real_cl3::memory::*;

        use super::super::Handle;

        uncounted!(release_mem_object);

        pub unsafe fn create_buffer(_: Handle, _: u64, _: usize, _: Handle) -> Result<Handle, i32> {
            Ok(Handle::default())
        }
    }

    pub(crate) mod command_queue {
        pub use real_cl3::command_queue::*;

        use super::super::{Handle, Object, c_void, change, create, enqueue};

        uncounted!(release_command_queue);

        pub unsafe fn create_command_queue(_: Handle, _: Handle, _: u64) -> Result<Handle, i32> {
            create()
        }

        pub fn flush(queue: Handle) -> Result<(), i32> {
            let flush = |object: &mut Object| object.flushed |= object.queue == Some(queue.addr());
            change(|objects| objects.iter_mut().for_each(flush))
        }

        #[expect(clippy::too_many_arguments, reason = "the signature is OpenCL's")]
        pub unsafe fn enqueue_write_buffer(
            queue: Handle,
            _: Handle,
            _: u32,
            _: usize,
            _: usize,
            _: *const c_void,
            waits: u32,
            events: *const Handle,
        ) -> Result<Handle, i32> {
            // SAFETY: the terms are the same.
            unsafe { enqueue_barrier_with_wait_list(queue, waits, events) }
        }

        pub unsafe fn enqueue_barrier_with_wait_list(
            queue: Handle,
            waits: u32,
            events: *const Handle,
        ) -> Result<Handle, i32> {
            assert!(waits <= 1);
            // SAFETY: the list has so many events.
            enqueue(queue, (waits == 1).then(|| unsafe { *events }))
        }
    }

    pub(crate) mod event {
        pub use real_cl3::event::*;
        use real_cl3::info_type::InfoType;

        use super::super::{Callback, Handle, change, create};

        uncounted!(retain_event, release_event);

        pub fn create_user_event(_: Handle) -> Result<Handle, i32> {
            create()
        }

        pub fn set_user_event_status(event: Handle, _: i32) -> Result<(), i32> {
            let again = change(|all| std::mem::replace(&mut all[event.addr()].finished, true))?;
            if again { Err(-59) } else { Ok(()) }
        }

        pub fn get_event_info(event: Handle, _: u32) -> Result<InfoType, i32> {
            change(|objects| InfoType::Int((!objects[event.addr()].finished).into()))
        }

        pub fn wait_for_events(events: &[Handle]) -> Result<(), i32> {
            change(|objects| assert!(objects[events[0].addr()].finished, "a query would block"))
        }

        pub fn set_event_callback(
            event: Handle,
            _: i32,
            callback: Callback,
            data: Handle,
        ) -> Result<(), i32> {
            change(|all| all[event.addr()].callbacks.push((callback, data.expose_provenance())))
        }
    }
}
