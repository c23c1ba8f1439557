//! As much of the contract between the runtime and a back end as a queue and a stream need.

#[path = "../../../src/backend/command.rs"]
mod command;

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

pub(crate) use command::{Argument, Command, Foreign, Held, Launch, Region, Stamp};
pub use wakeline::backend::{Fence, Keep, Memory};

use crate::{Error, Port, Priority, Result};
pub(crate) use crate::{burst, exit, fault, shim::bells};

pub mod memory {
    use super::*;

    pub type Pool = ();

    /// Sets its flag, if it has one, as it is released.
    #[derive(Default)]
    pub struct Block(pub Option<std::sync::Arc<crate::sync::AtomicBool>>);

    impl Drop for Block {
        fn drop(&mut self) {
            self.0.iter().for_each(|flag| flag.store(true, std::sync::atomic::Ordering::Relaxed));
        }
    }

    impl Block {
        pub fn memory(&self) -> Result<&dyn Memory> {
            Ok(self)
        }
    }

    impl Memory for Block {
        fn as_any(&self) -> &dyn Any {
            self
        }

        fn host(&self) -> *mut u8 {
            std::ptr::null_mut()
        }
    }
}

pub mod kernel {
    pub struct Entry {
        pub id: u64,
        pub native: std::sync::Arc<Box<dyn std::any::Any + Send + Sync>>,
    }
}

impl Default for Region {
    fn default() -> Self {
        Self { block: Arc::new(memory::Block(None)), offset: 0, bytes: 0 }
    }
}

pub struct Raw;

impl Raw {
    pub fn new(_: RawStream, _: &[Argument], _: impl Fn(&Region) -> *mut c_void) -> Self {
        Self
    }
}

#[derive(Clone, Copy)]
pub enum RawStream {
    Cpu,
    OpenCl { queue: *mut c_void },
}

// SAFETY: a handle is only a number.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

pub enum Origin {
    New(Priority),
    Adopted(RawStream, Keep),
}

pub fn foreign_stream(_: RawStream, _: *mut c_void) -> Error {
    Error::invalid("no model adopts a stream")
}

pub trait Backend: Send + Sync {
    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>>;
    fn depth(&self) -> usize;

    fn notifies_anywhere(&self) -> bool {
        false
    }
}

impl dyn Backend {
    pub fn bound<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }
}

pub trait Queue: Port<Error = Error> + Send + Sync {
    unsafe fn submit(&self, value: u64, command: &mut Command) -> Result<()>;
    fn record(&self, value: u64) -> Result<()>;
    fn flush(&self) -> Result<()>;
    fn fence(&self, value: u64) -> Result<Fence>;
    fn wait(&self, fence: Fence) -> Result<()>;

    fn is_full(&self) -> bool {
        false
    }
}
