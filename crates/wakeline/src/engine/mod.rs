//! The runtime, with no types of elements: it validates work, orders it, hands it to a back end, and
//! lets go of what the device has finished with.
//!
//! | File | Job |
//! |---|---|
//! | `device` | What the handles of one device share: its back end, pools and threads. |
//! | `calls`, `arguments`, `bindings`, `grid`, `shared` | Validate a user's call, and turn it into a command. |
//! | `program`, `includes/`, `nesting`, `lacking`, `variants` | Build kernels with their macros and headers, and explain a build that fails. |
//! | `pool`, `shelves`, `staging` | Memory, and copies that pass through the host's. |
//! | `parts` | Buffers made of memory that is already there: parts, untracked buffers and imports. |
//! | `tracking` | A buffer's last write and reads, from which an operation learns what it must wait for. |
//! | `stream`, `op`, `backlog`, `quota` | Give each operation its value, and queue it. |
//! | `needs`, `run_ahead`, `feed`, `burst` | Wait until an operation may run, and hand it to the driver in a list. |
//! | `draft`, `placeholder`, `graph`, `replay` | Collect a graph's commands, check what a replay is given, and submit it. |
//! | `relay` | Gives another library's event a stream that waits for it. |
//! | `retire`, `held` | Follow the driver's progress, and release what it has finished with. |
//! | `traced` | Tells the tracer of calls, commands and holds. |

mod arguments;
mod backlog;
mod bindings;
mod burst;
pub(crate) mod calls;
mod device;
mod draft;
mod feed;
mod graph;
mod grid;
mod held;
pub(crate) mod includes;
mod lacking;
#[cfg(all(test, loom))]
mod models;
mod needs;
mod nesting;
mod op;
mod parts;
mod placeholder;
mod pool;
pub(crate) mod program;
mod quota;
mod relay;
mod replay;
mod retire;
mod run_ahead;
mod shared;
mod shelves;
mod staging;
mod stream;
mod traced;
mod tracking;
mod variants;

pub(crate) use arguments::{Arguments, ForGraph};
pub(crate) use backlog::Limits;
pub(crate) use burst::Burst;
pub(crate) use device::{DeviceRef, DeviceState, Settings};
pub(crate) use draft::Draft;
pub use graph::GraphForm;
pub(crate) use graph::GraphState;
pub use grid::{Dims, Grid};
pub(crate) use placeholder::Placeholder;
pub(crate) use pool::Block;
pub(crate) use relay::RelayState;
pub(crate) use retire::{StreamHandle, release_after};
pub(crate) use stream::{Recorded, StreamState};
pub(crate) use tracking::{Access, Allocation, Span};
