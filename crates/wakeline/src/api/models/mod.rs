//! The loom models that go through the API. Those of streams and graphs run a real device over the
//! back end in `driver`.

mod driver;
mod events;
mod executor;
mod graph;
mod reactor;
mod rig;
mod stream;
