//! `--serve`: completions over HTTP on loopback.
//!
//! `http` has the connections and the routes, `openai` the format, and `engine` all that touches the
//! device. One thread runs them all, as they only ever queue work and await it.

mod engine;
mod http;
mod openai;

use std::net::Ipv4Addr;

use anyhow::{Result, anyhow, ensure};
use engine::Engine;
use tokio::net::TcpListener;
use wakeline::Device;

use crate::kernels::PAGE;
use crate::model::Model;
use crate::network::Network;
use crate::origin::Origin;
use crate::pool::{PoolSize, pages_for};

#[derive(Clone, Copy, Default, PartialEq, clap::Args)]
pub struct Flags {
    /// With --serve, the port on 127.0.0.1, where 0 takes any that is free [default: 8000]
    #[arg(long, value_name = "P")]
    port: Option<u16>,
    /// With --serve, the KV pool's pages, of 16 tokens each [default: four contexts, as far as they fit]
    #[arg(long, value_name = "N")]
    pages: Option<usize>,
    /// With --serve, how many requests may wait for pages before one gets 429 [default: 32]
    #[arg(long, value_name = "N")]
    queue: Option<u16>,
}

/// Serves the model called `name` until the process is ended.
pub fn run(name: &str, device: &str, flags: Flags) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    // Only the tokenizer uses the blocking threads.
    runtime.max_blocking_threads(4).enable_all().build()?.block_on(serve(name, device, flags))
}

async fn serve(name: &str, device: &str, flags: Flags) -> Result<()> {
    // Whatever can be refused is refused before the weights, which are the long download.
    ensure!(flags.pages != Some(0), "--pages must be at least 1");
    let (port, queue) = (flags.port.unwrap_or(8000), flags.queue.unwrap_or(32).into());
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.map_err(|why| {
        anyhow!("cannot listen on port {port}: {why}; give another --port, or 0 for any")
    })?;
    let (device, origin) = (Device::open(device)?, Origin::find(name)?);
    let config = origin.config()?;
    let vocabulary = origin.vocabulary(&config)?;
    let most = PoolSize::largest(&config, device.info()).pages.max(1);
    let pages = flags.pages.unwrap_or(most.min(4 * pages_for(config.context as usize)));
    let pool_size = PoolSize::new(&config, device.info(), pages)?;

    let network = Network::load(&device, config, origin.weights()?, config.context).await?;
    let model = Model::new(device.clone(), network, pool_size).await?;
    let engine = Engine::start(name, model, vocabulary, queue).await?;
    let (address, info) = (listener.local_addr()?, device.info());
    crate::print(format_args!(
        "listening on http://{address}\n\
         model {name} on {info} ({}), with {pages} pages of {PAGE} tokens and a queue of {queue}\n",
        info.name
    ))?;
    // Every task borrows the engine, for as long as the process lives.
    http::serve(listener, Box::leak(Box::new(engine))).await
}
