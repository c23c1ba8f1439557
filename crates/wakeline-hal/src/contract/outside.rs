//! Work that another library has queued on a stream of its own.

use std::ffi::c_void;

use crate::{Error, ErrorKind, RawStream, Result};

/// Another library's event, as its driver knows it. `Relay::follow` takes one, and has an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RawEvent {
    /// An OpenCL event.
    #[non_exhaustive]
    OpenCl {
        /// A `cl_event`.
        event: *mut c_void,
    },
    /// A CUDA event.
    #[non_exhaustive]
    Cuda {
        /// A `CUevent`, which is also a `cudaEvent_t`.
        event: *mut c_void,
    },
    /// A HIP event.
    #[non_exhaustive]
    Hip {
        /// A `hipEvent_t`.
        event: *mut c_void,
    },
}

impl RawEvent {
    /// A `CUevent` or a `cudaEvent_t`.
    pub const fn cuda(event: *mut c_void) -> Self {
        Self::Cuda { event }
    }

    /// A `hipEvent_t`.
    pub const fn hip(event: *mut c_void) -> Self {
        Self::Hip { event }
    }

    /// A `cl_event`, of a command on any queue or of the user's.
    pub const fn opencl(event: *mut c_void) -> Self {
        Self::OpenCl { event }
    }
}

// SAFETY: it only carries an address, and the drivers' objects may be used from any thread.
unsafe impl Send for RawEvent {}
// SAFETY: as above.
unsafe impl Sync for RawEvent {}

/// What a queue is to [follow](crate::Queue::follow).
pub enum Outside<'a> {
    /// The work that an event stands for now.
    Event(RawEvent),
    /// The work that this closure makes the queue wait for. It is called with the context current.
    Ordered(&'a mut dyn FnMut(RawStream) -> Result<()>),
}

impl Outside<'_> {
    /// The error of a queue that cannot follow this, as it is null or of another back end.
    pub(crate) fn refused(&self) -> Error {
        use RawEvent::*;
        match self {
            Self::Event(OpenCl { event } | Cuda { event } | Hip { event }) if event.is_null() => {
                Error::invalid("cannot follow a null event")
            }
            Self::Event(event) => Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "cannot follow {event:?} on a device of another back end; only CUDA, HIP and \
                     OpenCL devices follow events, each its own kind"
                ),
            ),
            Self::Ordered(_) => {
                Error::new(ErrorKind::Unsupported, "only CUDA and HIP lend a relay's stream")
            }
        }
    }
}
