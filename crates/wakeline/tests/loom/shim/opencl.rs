//! An OpenCL driver whose commands finish as soon as what they wait for has, and what the back
//! end's queue and gate use of the rest of it. A handle is a place in a list.

use std::ffi::c_void;
use std::ptr::without_provenance_mut;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use crate::backend::Command;
use crate::sync::Mutex;
use crate::{DeviceKind, Result};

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
        callback(std::ptr::null_mut(), 0, std::ptr::with_exposed_provenance_mut(data));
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

pub struct Context<Gate> {
    pub context: handle::Owned,
    pub device: Handle,
    pub kind: DeviceKind,
    pub has_clock: bool,
    pub gate: Mutex<Weak<Gate>>,
}

// SAFETY: the handle is only a number.
unsafe impl<Gate: Send + Sync> Send for Context<Gate> {}
// SAFETY: as above.
unsafe impl<Gate: Send + Sync> Sync for Context<Gate> {}

impl<Gate> Context<Gate> {
    /// Starts the driver afresh.
    pub fn new() -> Arc<Self> {
        OBJECTS.lock().clear();
        let (device, gate) = Default::default();
        Arc::new(Self {
            context: handle::Owned(0),
            device,
            kind: DeviceKind::Cpu,
            has_clock: true,
            gate,
        })
    }

    pub fn raw(&self) -> Handle {
        self.device
    }
}

pub unsafe fn device_of(_: Handle) -> Result<Handle> {
    Ok(Handle::default())
}

pub mod handle {
    use super::*;

    pub struct Owned(pub(super) usize);

    impl Owned {
        pub fn event(raw: Handle) -> Self {
            Self(raw.addr())
        }

        pub fn queue(raw: Handle) -> Self {
            Self(raw.addr())
        }

        pub fn share_event(&self) -> Result<Self> {
            Ok(Self(self.0))
        }

        pub fn raw(&self) -> Handle {
            without_provenance_mut(self.0)
        }
    }

    pub trait Call<T> {
        fn call(self, name: &str) -> Result<T>;
    }

    impl<T> Call<T> for Result<T, i32> {
        fn call(self, name: &str) -> Result<T> {
            self.map_err(|_| crate::Error::invalid(name))
        }
    }
}

pub mod command {
    use super::handle::{Call, Owned};
    use super::*;

    pub struct Encoder {
        queue: Handle,
        pub after: Option<Handle>,
        pub events: SmallVec<[Owned; 1]>,
        pub temporaries: Vec<Arc<Owned>>,
        pub copied: usize,
    }

    impl Encoder {
        pub fn new<Gate>(_: &Context<Gate>, queue: &Owned) -> Self {
            Self {
                queue: queue.raw(),
                after: None,
                events: SmallVec::new(),
                temporaries: vec![],
                copied: 0,
            }
        }

        pub unsafe fn encode(&mut self, _: &mut Command) -> Result<()> {
            self.events.push(Owned::event(enqueue(self.queue, self.after).call("a command")?));
            Ok(())
        }
    }
}

/// The modules of the crate of this name.
pub mod cl3 {
    pub mod error_codes {
        pub const CL_MEM_OBJECT_ALLOCATION_FAILURE: i32 = -4;
        pub const CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST: i32 = -14;

        pub fn error_text(_: i32) -> &'static str {
            "an error"
        }
    }

    pub mod command_queue {
        use super::super::*;

        pub const CL_QUEUE_PROFILING_ENABLE: u64 = 2;
        pub const CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE: u64 = 1;
        pub const CL_QUEUE_PROPERTIES: u32 = 0;

        pub unsafe fn create_command_queue(_: Handle, _: Handle, _: u64) -> Result<Handle, i32> {
            create()
        }

        pub fn get_command_queue_info(_: Handle, _: u32) -> Result<u32, i32> {
            Ok(0)
        }

        pub unsafe fn retain_command_queue(_: Handle) -> Result<(), i32> {
            Ok(())
        }

        pub fn flush(queue: Handle) -> Result<(), i32> {
            let flush = |object: &mut Object| object.flushed |= object.queue == Some(queue.addr());
            change(|objects| objects.iter_mut().for_each(flush))
        }

        pub unsafe fn enqueue_barrier_with_wait_list(
            queue: Handle,
            _: u32,
            event: &Handle,
        ) -> Result<Handle, i32> {
            enqueue(queue, Some(*event))
        }
    }

    pub mod event {
        use super::super::*;

        pub const CL_COMPLETE: i32 = 0;
        pub const CL_EVENT_COMMAND_EXECUTION_STATUS: u32 = 0;
        pub const CL_PROFILING_COMMAND_END: u32 = 0;
        pub const CL_PROFILING_COMMAND_QUEUED: u32 = 1;

        pub fn create_user_event(_: Handle) -> Result<Handle, i32> {
            create()
        }

        pub fn set_user_event_status(event: Handle, _: i32) -> Result<(), i32> {
            let again = change(|all| std::mem::replace(&mut all[event.addr()].finished, true))?;
            if again { Err(-59) } else { Ok(()) }
        }

        pub fn get_event_info(event: Handle, _: u32) -> Result<i16, i32> {
            change(|objects| (!objects[event.addr()].finished).into())
        }

        pub fn get_event_profiling_info(_: Handle, _: u32) -> Result<u32, i32> {
            Ok(0)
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
