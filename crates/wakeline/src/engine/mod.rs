//! The runtime, with no types of elements: it validates work, orders it, hands it to a back end, and
//! lets go of what the device has finished with.
//!
//! | File | Job |
//! |---|---|
//! | `device` | What the handles of one device share: its back end, pools and threads. |
//! | `calls`, `arguments`, `bindings`, `grid` | Validate a user's call, and turn it into a command. |
//! | `program`, `nesting` | Build kernels. |
//! | `pool`, `shelves`, `staging` | Memory, and copies that pass through the host's. |
//! | `tracking` | A buffer's last write and reads, from which an operation learns what it must wait for. |
//! | `stream`, `op`, `backlog`, `quota` | Give each operation its value, and queue it. |
//! | `feed` | Hands operations to the driver. |
//! | `retire`, `held` | Follow the driver's progress, and release what it has finished with. |

mod arguments;
mod backlog;
mod bindings;
pub(crate) mod calls;
mod device;
mod feed;
mod grid;
mod held;
mod nesting;
mod op;
mod pool;
pub(crate) mod program;
mod quota;
mod retire;
mod shelves;
mod staging;
mod stream;
mod tracking;

pub(crate) use arguments::Arguments;
pub(crate) use backlog::Limits;
pub(crate) use device::{DeviceRef, DeviceState, Settings};
pub use grid::{Dims, Grid};
pub(crate) use pool::Block;
pub(crate) use retire::{StreamHandle, release_after};
pub(crate) use stream::{Recorded, StreamState};
pub(crate) use tracking::{Access, Allocation, Span};
