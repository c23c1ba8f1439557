//! The real files of a stream and of a buffer's tracking, under a few calls that validate nothing.

#[path = "../../../src/stream/backlog.rs"]
pub(crate) mod backlog;
#[path = "../../../src/stream/core.rs"]
mod core;
#[path = "../../../src/stream/feed.rs"]
mod feed;
#[path = "../../../src/stream/op.rs"]
mod op;
#[path = "../../../src/stream/quota.rs"]
mod quota;
#[path = "../../../src/stream/retire.rs"]
mod retire;
#[path = "../../../src/buffer/tracking.rs"]
mod tracking;

use std::sync::Arc;

pub(crate) use backlog::Limits;
use buffer::{Access, Span};
pub(crate) use op::Need;
use op::{Action, Op};
pub(crate) use quota::Quota;
use retire::Handle;
pub(crate) use retire::release_after;

pub(crate) use self::core::Core;
use crate::backend::{Command, Origin};
use crate::{Device, Event, Result};

pub(crate) mod buffer {
    pub(crate) use super::tracking::{Access, Allocation};

    pub(crate) struct Span<'a> {
        pub allocation: &'a Allocation,
        pub bytes: usize,
    }
}

/// A user's handle. A clone of the core inside is none, like those that the device has.
pub(crate) struct Stream(Handle);

impl Stream {
    pub fn new(device: &Device, origin: Origin) -> Self {
        Self(Handle(Core::new(device, Some(origin)).unwrap()))
    }
}

impl std::ops::Deref for Stream {
    type Target = Arc<Core>;

    fn deref(&self) -> &Arc<Core> {
        &self.0.0
    }
}

impl Core {
    pub fn queue(self: &Arc<Self>, command: Command, uses: &[(Span, Access)]) -> Result<u64> {
        self.submit(Op { needs: Vec::new(), action: Action::Driver(command) }, uses, 0, false)
    }

    pub fn call(self: &Arc<Self>, closure: impl FnOnce() + Send + 'static) {
        let op = Op { needs: Vec::new(), action: Action::Call(Box::new(closure)) };
        self.submit(op, &[], 0, false).unwrap();
    }

    pub fn mark_here(self: &Arc<Self>) {
        self.mark(Default::default());
    }

    pub fn wait(self: &Arc<Self>, event: &Event) {
        self.wait_for(event).unwrap();
    }

    pub fn wait_for_room(&self) -> Result<()> {
        while let Err((_, left)) = self.backlog.room(Limits { ops: 1, bytes: 0 }) {
            Event::at(self.room.at(left + 1)).wait()?;
        }
        Ok(())
    }
}
