//! The forward pass: one text being continued, a token at a time, on a stream of its own.

use wakeline::{Buffer, Download, Result, SliceMut, Stream};

use crate::config::Config;
use crate::kernels::{blocks, per_element, per_row};
use crate::model::{Linear, Model, Norm};

/// The launches of one layer, for making room in the stream's backlog.
const LAYER_LAUNCHES: usize = 13;

pub struct Sequence<'a> {
    ops: Ops<'a>,
    /// How many tokens the caches hold.
    len: u32,
    caches: Vec<Cache>,
    /// The state that each layer adds to.
    x: Buffer<f32>,
    /// A layer's input, and then its output.
    branch: Buffer<f32>,
    qkv: Buffer<f32>,
    scores: Buffer<f32>,
    attended: Buffer<f32>,
    inner: Buffer<f32>,
    logits: Buffer<f32>,
    choice: Buffer<u32>,
}

/// One layer's keys and values, for all the tokens so far.
struct Cache {
    keys: Buffer<f32>,
    values: Buffer<f32>,
}

impl<'a> Sequence<'a> {
    /// Reads `past`, and leaves room for `steps` calls of [`step`](Self::step).
    pub async fn start(model: &'a Model, past: &[u32], steps: usize) -> Result<Self> {
        let (config, stream) = (model.config, model.device.stream()?);
        assert!(past.len() + steps <= config.context as usize, "the text must fit the context");
        let capacity = (past.len() + steps) as u32;
        let zeros = |len: u32| stream.zeros::<f32>(len as usize);
        let cache_len = capacity * config.width;
        let cache = |_| Ok(Cache { keys: zeros(cache_len)?, values: zeros(cache_len)? });
        let mut sequence = Self {
            len: 0,
            caches: model.layers.iter().map(cache).collect::<Result<_>>()?,
            x: zeros(config.width)?,
            branch: zeros(config.width)?,
            qkv: zeros(3 * config.width)?,
            scores: zeros(config.heads * capacity)?,
            attended: zeros(config.width)?,
            inner: zeros(config.inner())?,
            logits: zeros(config.vocabulary)?,
            choice: stream.zeros(1)?,
            ops: Ops { model, stream, capacity },
        };
        for token in past {
            // A long prompt is more launches than a backlog holds.
            sequence.stream().reserve(1 + LAYER_LAUNCHES * model.layers.len(), 0).await?;
            sequence.read(*token)?;
        }
        sequence.stream().synchronize().await?;
        Ok(sequence)
    }

    pub fn stream(&self) -> &Stream {
        &self.ops.stream
    }

    /// Queues all the work of reading `token` and choosing the next, which the download holds.
    pub fn step(&mut self, token: u32) -> Result<Download<u32>> {
        self.read(token)?;
        let (ops, mut done) = (&self.ops, 0);
        ops.layer_norm(&ops.model.last_norm, &self.x, &mut self.branch)?;
        for piece in &ops.model.tokens {
            ops.linear(piece, &self.branch, self.logits.slice_mut(done..done + piece.rows())?)?;
            done += piece.rows();
        }
        ops.argmax(&self.logits, &mut self.choice)?;
        Ok(ops.stream.download(&self.choice))
    }

    /// Takes `token` through the layers, which leaves it in the caches and its state in `x`.
    fn read(&mut self, token: u32) -> Result<()> {
        let Self { ops, len, caches, x, branch, qkv, scores, attended, inner, .. } = self;
        assert!(*len < ops.capacity, "the caches are full");
        ops.embed(token, *len, x)?;
        for (layer, cache) in ops.model.layers.iter().zip(caches) {
            ops.layer_norm(&layer.attention_norm, x, branch)?;
            ops.linear(&layer.qkv, branch, qkv.into())?;
            ops.attention(*len, qkv, cache, scores, attended)?;
            ops.linear(&layer.attention_out, attended, branch.into())?;
            ops.residual(branch, x)?;

            ops.layer_norm(&layer.mlp_norm, x, branch)?;
            ops.linear(&layer.mlp_in, branch, inner.into())?;
            ops.gelu(inner)?;
            ops.linear(&layer.mlp_out, inner, branch.into())?;
            ops.residual(branch, x)?;
        }
        *len += 1;
        Ok(())
    }
}

/// Launches the kernels. It is given only the buffers above, whose sizes come from the same
/// `Config` as the weights' do, and positions below `capacity`.
struct Ops<'a> {
    model: &'a Model,
    stream: Stream,
    /// How many tokens the caches have room for.
    capacity: u32,
}

impl Ops<'_> {
    fn embed(&self, token: u32, position: u32, x: &mut Buffer<f32>) -> Result<()> {
        let Model { config, kernels, tokens, positions, .. } = self.model;
        assert!(token < config.vocabulary, "token {token} is not in the vocabulary");
        let rows = tokens[0].rows() as u32;
        let piece = &tokens[(token / rows) as usize].weight;
        let args = (config.width, token % rows, position, piece, positions, x);
        // SAFETY: the types match, both tables have those rows, and `x` is as wide as a row.
        unsafe { self.stream.launch(&kernels.embed, per_element(config.width, 1), args) }
    }

    fn layer_norm(&self, norm: &Norm, x: &Buffer<f32>, y: &mut Buffer<f32>) -> Result<()> {
        let Config { width, epsilon, .. } = self.model.config;
        let args = (width, epsilon, &norm.gain, &norm.bias, x, y);
        // SAFETY: the types match, and all four buffers have `width` elements.
        unsafe { self.stream.launch(&self.model.kernels.layer_norm, blocks(1), args) }
    }

    fn linear(&self, linear: &Linear, x: &Buffer<f32>, y: SliceMut<'_, f32>) -> Result<()> {
        assert_eq!((linear.rows(), linear.weight.len()), (y.len(), y.len() * x.len()));
        let rows = y.len() as u32;
        let args = (rows, x.len() as u32, &linear.weight, &linear.bias, x, y);
        // SAFETY: the types match, and the sizes were just checked.
        unsafe { self.stream.launch(&self.model.kernels.linear, per_row(rows), args) }
    }

    fn attention(
        &self,
        position: u32,
        qkv: &Buffer<f32>,
        Cache { keys, values }: &mut Cache,
        scores: &mut Buffer<f32>,
        y: &mut Buffer<f32>,
    ) -> Result<()> {
        let (Model { config, kernels, .. }, stream) = (self.model, &self.stream);
        let (Config { width, heads, .. }, capacity) = (*config, self.capacity);
        let (head_size, len) = (width / heads, position + 1);
        // SAFETY: the types match. `len` is at most `capacity`, which the caches and the scores
        // were sized for. `qkv` has three times `width` elements, and `y` has `width`.
        unsafe {
            let args = (width, capacity, position, qkv, &mut *keys, &mut *values);
            stream.launch(&kernels.append, per_element(width, 1), args)?;
            let args = (width, head_size, len, qkv, &*keys, &mut *scores);
            stream.launch(&kernels.score, per_element(len, heads), args)?;
            stream.launch(&kernels.softmax, blocks(heads), (len, &mut *scores))?;
            let args = (width, head_size, len, capacity, &*scores, &*values, y);
            stream.launch(&kernels.attend, per_row(width), args)
        }
    }

    fn gelu(&self, x: &mut Buffer<f32>) -> Result<()> {
        let len = x.len() as u32;
        // SAFETY: the types match, and the kernel stays below `len`.
        unsafe { self.stream.launch(&self.model.kernels.gelu, per_element(len, 1), (len, x)) }
    }

    fn residual(&self, change: &Buffer<f32>, x: &mut Buffer<f32>) -> Result<()> {
        let (kernel, width) = (&self.model.kernels.residual, self.model.config.width);
        // SAFETY: the types match, and both buffers have `width` elements.
        unsafe { self.stream.launch(kernel, per_element(width, 1), (width, change, x)) }
    }

    fn argmax(&self, x: &Buffer<f32>, index: &mut Buffer<u32>) -> Result<()> {
        let args = (x.len() as u32, x, index);
        // SAFETY: the types match, and neither buffer is empty.
        unsafe { self.stream.launch(&self.model.kernels.argmax, blocks(1), args) }
    }
}
