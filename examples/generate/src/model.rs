//! A network with its forward pass as graphs. Any number of sequences can share it: each gives a
//! replay its own caches, and each stream has its own scratch for the activations.

use wakeline::{ArgList, Args, Device, Graph, Result};

use crate::forward::{Cache, Inputs, Target};
use crate::network::Network;

pub struct Model {
    pub device: Device,
    pub network: Network,
    /// Reads a token of the prompt. A replay is given [`Inputs`] without a `choice`.
    pub read: Graph,
    /// Reads a token, and chooses the next. A replay is given [`Inputs`] with a `choice`.
    pub step: Graph,
}

impl Model {
    pub async fn new(device: Device, network: Network) -> Result<Self> {
        let read = build(&device, &network, false).await?;
        let step = build(&device, &network, true).await?;
        Ok(Self { device, network, read, step })
    }
}

async fn build(device: &Device, network: &Network, chooses: bool) -> Result<Graph> {
    let mut graph = device.graph();
    let inputs = Inputs {
        piece: &graph.slot(network.tokens[0].weight.len()),
        row: graph.param::<u32>(),
        position: graph.param(),
        len: graph.param(),
        per_score: graph.grid(),
        caches: &mut network.caches(|len| Ok(graph.slot(len)))?,
        choice: if chooses { Some(&mut graph.slot(1)) } else { None },
    };
    let mut activations = network.activations(|len| Ok(graph.scratch(len)))?;
    // SAFETY: the caches and the activations are the network's, and each replay answers for its inputs.
    unsafe { network.forward(Target::Graph(&mut graph), inputs, &mut activations) }?;
    graph.build().await
}

/// A replay's arguments, in the order in which `build` makes their placeholders.
impl<'a> Args<'a> for Inputs<'a, u32> {
    fn into_list(self) -> ArgList<'a> {
        let mut list = (self.piece, self.row, self.position, self.len, self.per_score).into_list();
        for Cache { keys, values } in self.caches {
            list.push(keys).push(values);
        }
        if let Some(choice) = self.choice {
            list.push(choice);
        }
        list
    }
}
