//! Serves the edge filter over HTTP, on loopback.

mod body;
mod engine;
mod service;

use std::io::{self, Write};
use std::net::Ipv4Addr;

use anyhow::anyhow;
use axum::serve::ListenerExt;
use clap::Parser;
pub use service::{Limits, routes};
use tokio::net::TcpListener;
use wakeline::{Device, WaitPlan};

/// POST a PNG or JPEG to /edges for its edges as a PNG. GET /stats for how the waits have gone.
#[derive(Parser)]
#[command(name = "serve")]
pub struct Options {
    /// The port on 127.0.0.1, where 0 takes any that is free
    #[arg(long, value_name = "N", default_value = "3000")]
    port: u16,
    /// auto, or a back end such as cpu or opencl, with an optional :index
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// auto, spin, block or a tuned plan [default: WAKELINE_WAIT, or else auto]
    #[arg(long, value_name = "PLAN")]
    wait: Option<WaitPlan>,
    /// What the service refuses.
    #[command(flatten)]
    pub limits: Limits,
}

/// Serves until the process is ended.
pub fn run(Options { port, device, wait, limits }: Options) -> anyhow::Result<()> {
    let device = wait.into_iter().fold(Device::builder(device), |it, plan| it.wait(plan)).open()?;
    runtime()?.block_on(async {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.map_err(|why| anyhow!("cannot listen on port {port}: {why}"))?;
        let routes = routes(&device, limits).await?;
        let (address, info, plan) = (listener.local_addr()?, device.info(), device.wait_plan());
        // It serves on if nobody reads this.
        _ = writeln!(io::stdout(), "listening on http://{address}");
        _ = writeln!(io::stdout(), "device {info} ({}), plan {plan}", info.name);
        Ok(axum::serve(listener.tap_io(|socket| _ = socket.set_nodelay(true)), routes).await?)
    })
}

/// The runtime that serves. Only the codecs use its blocking threads, and more of those than cores
/// would only take memory.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    let cores = std::thread::available_parallelism()?.get();
    tokio::runtime::Builder::new_multi_thread().max_blocking_threads(cores).enable_all().build()
}
