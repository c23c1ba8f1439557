//! One text being continued, a token at a time, on a stream of its own.

use wakeline::{Buffer, Download, Result, Stream};

use crate::forward::{Activations, Cache, Inputs, Target};
use crate::kernels::per_element;
use crate::model::Model;

pub struct Sequence<'a> {
    model: &'a Model,
    pub stream: Stream,
    /// How many tokens the caches hold.
    len: u32,
    caches: Vec<Cache>,
    choice: Buffer<u32>,
    /// Set only for plain launches, which have no scratch to keep them in.
    activations: Option<Activations>,
}

impl<'a> Sequence<'a> {
    /// Reads `past`.
    pub async fn start(model: &'a Model, past: &[u32]) -> Result<Self> {
        let stream = model.device.stream()?;
        let (caches, choice) = (model.network.caches(|len| stream.zeros(len))?, stream.zeros(1)?);
        let mut sequence = Self { model, stream, len: 0, caches, choice, activations: None };
        for token in past {
            // A very long prompt is more replays than a backlog holds.
            sequence.stream.reserve(1, 0).await?;
            sequence.pass(*token, false)?;
        }
        sequence.stream.synchronize().await?;
        Ok(sequence)
    }

    /// Makes the later steps launch their kernels one by one, to compare that with a replay.
    pub fn use_plain_launches(&mut self) -> Result<()> {
        self.activations = Some(self.model.network.activations(|len| self.stream.zeros(len))?);
        Ok(())
    }

    /// Queues all the work of reading `token` and choosing the next, which the download holds.
    pub fn step(&mut self, token: u32) -> Result<Download<u32>> {
        self.pass(token, true)?;
        Ok(self.stream.download(&self.choice))
    }

    fn pass(&mut self, token: u32, chooses: bool) -> Result<()> {
        let Model { network, read, step, .. } = self.model;
        assert!(token < network.config.vocabulary, "token {token} is not in the vocabulary");
        assert!(self.len < network.capacity, "the caches are full");
        let (rows, len) = (network.tokens[0].rows() as u32, self.len + 1);
        let inputs = Inputs {
            piece: &network.tokens[(token / rows) as usize].weight,
            row: token % rows,
            position: self.len,
            len,
            per_score: per_element(len, network.config.heads),
            caches: &mut self.caches,
            choice: chooses.then_some(&mut self.choice),
        };
        // SAFETY: the buffers are this network's, and the token and its position were just checked.
        unsafe {
            match &mut self.activations {
                None => self.stream.replay(if chooses { step } else { read }, inputs),
                Some(own) => network.forward(Target::Stream(&self.stream), inputs, own),
            }
        }?;
        self.len = len;
        Ok(())
    }
}
