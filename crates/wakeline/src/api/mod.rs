//! The typed API: what users hold and call. It checks what depends on the type of an element, and
//! leaves the rest to the engine.

mod adopt;
mod args;
mod backends;
mod block_on;
mod buffer;
mod builder;
mod copies;
#[cfg(feature = "cudarc")]
mod cudarc;
mod device;
mod event;
pub mod executor;
mod graph;
mod host_buffer;
mod import;
mod kernel;
mod lent;
#[cfg(all(test, loom))]
mod models;
mod parts;
mod profile;
mod rect;
mod relay;
mod selector;
mod semaphore;
mod slice;
mod source;
mod stream;
mod task;
mod timeline;
mod transfer;
mod untracked;
mod watch;

pub use args::{Arg, ArgList, Args, Out, Shared, Uniform, Value};
pub use backends::{BackendInfo, backends, devices};
pub use block_on::block_on;
pub use buffer::{Buffer, Element};
pub use builder::{DeviceBuilder, Runner, Threading};
pub use device::{Device, MemoryUsage};
pub use event::Event;
pub use graph::{Graph, GraphBuilder, Param};
pub use host_buffer::HostBuffer;
pub use kernel::{Kernel, Program};
pub use parts::BufferError;
pub use profile::Profile;
pub use rect::Rect;
pub use relay::Relay;
pub use semaphore::Semaphore;
pub use slice::{Slice, SliceMut};
pub use source::Source;
pub use stream::Stream;
pub use timeline::Timeline;
pub use transfer::{Download, Transfer};
pub use untracked::Untracked;
pub use watch::Watch;
