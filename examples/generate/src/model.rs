//! A network with its forward pass as graphs. Any number of sequences can share it: each gives a
//! replay its own pages, and each stream has its own scratch for the activations.

use wakeline::{ArgList, Args, Device, Graph, Result};

use crate::forward::{Inputs, Target};
use crate::network::Network;
use crate::pool::{PoolSize, pages_for};

pub struct Model {
    pub device: Device,
    pub network: Network,
    /// The size of every pool that the graphs are given.
    pub pool_size: PoolSize,
    /// Reads a token of the prompt. A replay is given [`Inputs`] without a `choice`.
    pub read: Graph,
    /// Reads a token, and chooses the next. A replay is given [`Inputs`] with a `choice`.
    pub step: Graph,
}

impl Model {
    pub async fn new(device: Device, network: Network, pool_size: PoolSize) -> Result<Self> {
        let read = build(&device, &network, pool_size, false).await?;
        let step = build(&device, &network, pool_size, true).await?;
        Ok(Self { device, network, pool_size, read, step })
    }
}

async fn build(device: &Device, network: &Network, size: PoolSize, chooses: bool) -> Result<Graph> {
    let mut graph = device.graph();
    let inputs = Inputs {
        piece: &graph.slot(network.tokens[0].weight.len()),
        row: graph.param::<u32>(),
        position: graph.param(),
        len: graph.param(),
        per_score: graph.grid(),
        pool: &graph.slot(size.floats()).untracked(),
        table: &graph.slot(pages_for(network.capacity as usize)),
        choice: if chooses { Some(&mut graph.slot(1)) } else { None },
    };
    let mut activations = network.activations(|len| Ok(graph.scratch(len)))?;
    // SAFETY: the pool and the activations are the network's, and each replay answers for its inputs.
    unsafe { network.forward(Target::Graph(&mut graph), inputs, &mut activations) }?;
    graph.build().await
}

/// A replay's arguments, in the order in which `build` makes their placeholders.
impl<'a> Args<'a> for Inputs<'a, u32> {
    fn into_list(self) -> ArgList<'a> {
        let mut list = (self.piece, self.row, self.position, self.len, self.per_score).into_list();
        list.push(self.pool).push(self.table);
        if let Some(choice) = self.choice {
            list.push(choice);
        }
        list
    }
}
