//! Starts the commands of a [burst](crate::List::in_burst) together, behind a user event that the first
//! flush opens.
//!
//! A driver on the CPU wakes its threads for each command that is ready. They finish a small one
//! before the next has been queued, and go back to sleep, so waking them becomes most of the cost.

use std::ffi::c_void;
use std::sync::Arc;

use cl3::event::{CL_COMPLETE, create_user_event, set_user_event_status};

use super::Context;
use super::handle::{Call, Owned};
use crate::Result;
use crate::common::exit::Busy;
use crate::support::sync::OnceLock;

pub(super) struct Gate {
    event: Owned,
    opened: OnceLock<Result<()>>,
}

impl Gate {
    /// The device's gate if it is still shut, or else a new one. `None` if the driver cannot make a user
    /// event.
    pub fn current(context: &Context) -> Option<Arc<Self>> {
        let shut = context.gate.lock().upgrade();
        shut.filter(|gate| gate.is_shut()).or_else(|| {
            let event = Owned::event(create_user_event(context.context.raw()).ok()?);
            let gate = Arc::new(Self { event, opened: OnceLock::new() });
            *context.gate.lock() = Arc::downgrade(&gate);
            Some(gate)
        })
    }

    pub fn raw(&self) -> *mut c_void {
        self.event.raw()
    }

    pub fn is_shut(&self) -> bool {
        self.opened.get().is_none()
    }

    pub fn open(&self) -> Result<()> {
        let open = || {
            let _busy = Busy::call()?;
            set_user_event_status(self.raw(), CL_COMPLETE).call("clSetUserEventStatus")
        };
        self.opened.get_or_init(open).clone()
    }
}

impl Drop for Gate {
    /// Opens the gate, as a driver may never free an event that has not ended. A gate can still be shut
    /// here if its only command was refused.
    fn drop(&mut self) {
        _ = self.open();
    }
}
