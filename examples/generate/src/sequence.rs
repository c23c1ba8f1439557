//! One text being continued, a token at a time, on a stream and pages of its own.

use wakeline::{Args, Buffer, Download, Result, Stream};

use crate::forward::{Activations, Inputs, Target};
use crate::kernels::{PAGE, per_element};
use crate::model::Model;
use crate::pool::{Lease, Pool, pages_for};

pub struct Sequence<'a> {
    model: &'a Model,
    pub stream: Stream,
    /// How many tokens the pages hold.
    len: u32,
    lease: Lease,
    /// Where each of the pages starts in the pool.
    table: Buffer<u32>,
    choice: Buffer<u32>,
    /// Set only for plain launches, which have no scratch to keep them in.
    activations: Option<Activations>,
}

impl<'a> Sequence<'a> {
    /// An empty sequence. The pages are of a pool of the model's size.
    pub async fn new(model: &'a Model, stream: Stream, lease: Lease) -> Result<Self> {
        let mut starts = Vec::from_iter(lease.pages.iter().map(|page| page.start));
        starts.resize(pages_for(model.network.capacity as usize), 0);
        let (table, choice) = (stream.upload(&starts)?, stream.zeros(1)?);
        // Kernels take their indices from the table, so none may be in the driver if its upload fails.
        stream.synchronize().await?;
        Ok(Self { model, stream, len: 0, lease, table, choice, activations: None })
    }

    /// A sequence that has a whole pool to itself, and has read `past`.
    pub async fn alone(model: &'a Model, past: &[u32]) -> Result<Self> {
        let pool = Pool::new(&model.device, model.pool_size).await?;
        let lease = pool.lend(model.pool_size.pages).await;
        let mut sequence = Self::new(model, model.device.stream()?, lease).await?;
        for token in past {
            sequence.read(*token).await?;
        }
        sequence.stream.synchronize().await?;
        Ok(sequence)
    }

    /// Makes the later steps launch their kernels one by one, to compare that with a replay.
    pub fn use_plain_launches(&mut self) -> Result<()> {
        assert!(self.lease.pages.len() == self.model.pool_size.pages, "they track no pages");
        self.activations = Some(self.model.network.activations(|len| self.stream.zeros(len))?);
        Ok(())
    }

    /// Queues the work of reading a token of the prompt, and does not wait for it.
    pub async fn read(&mut self, token: u32) -> Result<()> {
        // A very long prompt is more operations than a backlog holds.
        self.stream.reserve(2, 0).await?;
        self.pass(token, false)
    }

    /// Queues all the work of reading `token` and choosing the next, which the download holds.
    pub fn step(&mut self, token: u32) -> Result<Download<u32>> {
        self.pass(token, true)?;
        Ok(self.stream.download(&self.choice))
    }

    fn pass(&mut self, token: u32, chooses: bool) -> Result<()> {
        let Model { network, read, step, .. } = self.model;
        assert!(token < network.config.vocabulary, "token {token} is not in the vocabulary");
        assert!(self.len < network.capacity, "the sequence is full");
        let (full, rest) = self.lease.pages.split_at_mut(self.len as usize / PAGE);
        let page = &mut rest[0];
        if (self.len as usize).is_multiple_of(PAGE) && std::mem::replace(&mut page.is_used, true) {
            // An overwrite heals the page, and waits for all its last borrower's work that still runs.
            self.stream.fill(&mut page.memory, 0.0)?;
        }
        let (rows, len) = (network.tokens[0].rows() as u32, self.len + 1);
        let inputs = Inputs {
            piece: &network.tokens[(token / rows) as usize].weight,
            row: token % rows,
            position: self.len,
            len,
            per_score: per_element(len, network.config.heads),
            pool: &self.lease.pool.whole,
            table: &self.table,
            choice: chooses.then_some(&mut self.choice),
        };
        if let Some(own) = &mut self.activations {
            // SAFETY: the buffers are this network's, and the token and its position were just checked.
            // Nobody else has a page of the pool.
            unsafe { network.forward(Target::Stream(&self.stream), inputs, own) }?;
        } else {
            let mut args = inputs.into_list();
            full.iter().for_each(|page| _ = args.track(&page.memory));
            args.track(&mut page.memory);
            // SAFETY: as above, except that of the pool it uses only the pages that it tracks.
            unsafe { self.stream.replay(if chooses { step } else { read }, args) }?;
        }
        self.len = len;
        Ok(())
    }
}
