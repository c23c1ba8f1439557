//! What the `wakeline` command and the `generate` example measure the host with. It is a tool, and has no
//! stable API. Only Linux tells these things: elsewhere nothing is pinned, and readings are `None`.

mod steal;
mod stuck;
mod threads;

pub use steal::Steal;
pub use stuck::threads_of;
pub use threads::{
    HostCpu, Pinning, one_thread_per_driver, open_as_device, set_device_on_cpu, spawn_as_device,
};
