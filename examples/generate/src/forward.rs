//! The forward pass of one token. It is written once, and goes either into a graph or straight to a stream.

use wakeline::{
    Arg, Args, Buffer, GraphBuilder, Grid, Kernel, Result, SliceMut, Stream, Untracked,
};

use crate::config::Config;
use crate::kernels::{PAGE, blocks, per_element, per_row};
use crate::network::{Linear, Network, Norm};

/// Where the launches go.
pub enum Target<'a> {
    Graph(&'a mut GraphBuilder),
    Stream(&'a Stream),
}

/// All that differs from one pass to the next. For a stream or a replay, `N` is `u32`. For a graph's
/// builder it is `Param<u32>`, and the grid and the buffers are placeholders too.
pub struct Inputs<'a, N> {
    /// The piece of the token table that has the token, and its row there.
    pub piece: &'a Buffer<f32>,
    pub row: N,
    /// How many tokens come before this one, and one more than that.
    pub position: N,
    pub len: N,
    /// For each head, a thread for each of those `len` tokens.
    pub per_score: Grid,
    /// The whole KV pool, and where each page of the sequence starts in it.
    pub pool: &'a Untracked<f32>,
    pub table: &'a Buffer<u32>,
    /// Where the next token goes. A token of the prompt needs none, and its pass ends after the layers.
    pub choice: Option<&'a mut Buffer<u32>>,
}

/// What the kernels hand to each other. A pass writes each element before it reads it, so these may
/// start with any bytes, as a graph's scratch does.
pub struct Activations {
    /// The state that each layer adds to.
    x: Buffer<f32>,
    /// A layer's input, and then its output.
    branch: Buffer<f32>,
    qkv: Buffer<f32>,
    scores: Buffer<f32>,
    attended: Buffer<f32>,
    inner: Buffer<f32>,
    logits: Buffer<f32>,
}

impl Network {
    /// The activations, in buffers that `make` gives for their lengths.
    pub fn activations(
        &self,
        mut make: impl FnMut(usize) -> Result<Buffer<f32>>,
    ) -> Result<Activations> {
        let (config, mut make) = (self.config, |len: u32| make(len as usize));
        Ok(Activations {
            x: make(config.width)?,
            branch: make(config.width)?,
            qkv: make(3 * config.width)?,
            scores: make(config.heads * self.capacity)?,
            attended: make(config.width)?,
            inner: make(config.inner())?,
            logits: make(config.vocabulary)?,
        })
    }

    /// Takes a token through the layers, which leaves it in its page, and chooses the next.
    ///
    /// # Safety
    /// The pool and the activations are this network's. Whenever the launches run, the inputs are what
    /// [`Inputs`] says, `position` is below the capacity, and no other work uses the pages up to it.
    pub unsafe fn forward<N: for<'a> Arg<'a> + Copy>(
        &self,
        target: Target<'_>,
        inputs: Inputs<'_, N>,
        Activations { x, branch, qkv, scores, attended, inner, logits }: &mut Activations,
    ) -> Result<()> {
        let Inputs { piece, row, position, len, per_score, pool, table, choice } = inputs;
        let mut ops = Ops { network: self, target, position, len, per_score, pool, table };
        ops.embed(piece, row, x)?;
        for (index, layer) in (0..).zip(&self.layers) {
            ops.layer_norm(&layer.attention_norm, x, branch)?;
            ops.linear(&layer.qkv, branch, qkv.into())?;
            ops.attention(index, qkv, scores, attended)?;
            ops.linear(&layer.attention_out, attended, branch.into())?;
            ops.residual(branch, x)?;

            ops.layer_norm(&layer.mlp_norm, x, branch)?;
            ops.linear(&layer.mlp_in, branch, inner.into())?;
            ops.gelu(inner)?;
            ops.linear(&layer.mlp_out, inner, branch.into())?;
            ops.residual(branch, x)?;
        }
        let Some(choice) = choice else { return Ok(()) };
        ops.layer_norm(&self.last_norm, x, branch)?;
        let mut done = 0;
        for piece in &self.tokens {
            ops.linear(piece, branch, logits.slice_mut(done..done + piece.rows())?)?;
            done += piece.rows();
        }
        ops.argmax(logits, choice)
    }
}

/// Launches the kernels, on the terms of [`Network::forward`]: its buffers' sizes come from the same
/// `Config` as the weights' do.
struct Ops<'a, 'b, N> {
    network: &'a Network,
    target: Target<'b>,
    position: N,
    len: N,
    per_score: Grid,
    pool: &'a Untracked<f32>,
    table: &'a Buffer<u32>,
}

impl<N: for<'a> Arg<'a> + Copy> Ops<'_, '_, N> {
    /// # Safety
    /// As for [`Stream::launch`].
    unsafe fn launch<'a>(
        &mut self,
        kernel: &Kernel,
        grid: Grid,
        args: impl Args<'a>,
    ) -> Result<()> {
        // SAFETY: by this function's terms.
        unsafe {
            match &mut self.target {
                Target::Graph(graph) => graph.launch(kernel, grid, args),
                Target::Stream(stream) => stream.launch(kernel, grid, args),
            }
        }
    }

    fn embed(&mut self, piece: &Buffer<f32>, row: N, x: &mut Buffer<f32>) -> Result<()> {
        let Network { config, kernels, positions, .. } = self.network;
        let args = (config.width, row, self.position, piece, positions, x);
        // SAFETY: the types match, both tables have those rows, and `x` is as wide as a row.
        unsafe { self.launch(&kernels.embed, per_element(config.width, 1), args) }
    }

    fn layer_norm(&mut self, norm: &Norm, x: &Buffer<f32>, y: &mut Buffer<f32>) -> Result<()> {
        let Config { width, epsilon, .. } = self.network.config;
        let args = (width, epsilon, &norm.gain, &norm.bias, x, y);
        // SAFETY: the types match, and all four buffers have `width` elements.
        unsafe { self.launch(&self.network.kernels.layer_norm, blocks(1), args) }
    }

    fn linear(&mut self, linear: &Linear, x: &Buffer<f32>, y: SliceMut<'_, f32>) -> Result<()> {
        assert!(linear.rows() == y.len() && linear.weight.len() >= y.len() * x.len());
        let rows = y.len() as u32;
        let args = (rows, x.len() as u32, &linear.weight, &linear.bias, x, y);
        // SAFETY: the types match, and the sizes were just checked.
        unsafe { self.launch(&self.network.kernels.linear, per_row(rows), args) }
    }

    fn attention(
        &mut self,
        layer: u32,
        qkv: &Buffer<f32>,
        scores: &mut Buffer<f32>,
        y: &mut Buffer<f32>,
    ) -> Result<()> {
        let Network { config: Config { width, heads, .. }, ref kernels, .. } = *self.network;
        let Self { position, len, pool, table, .. } = *self;
        let head_size = width / heads;
        let [keys, values] = [0, 1].map(|half| (2 * layer + half) * PAGE as u32 * width);
        // SAFETY: the types match. The table has pages for `len` tokens, which is at most the capacity
        // that the scores were sized for. `qkv` has three times `width` elements, and `y` has `width`.
        unsafe {
            let args = (width, position, keys, table, qkv, pool);
            self.launch(&kernels.append, per_element(width, 1), args)?;
            let args = (width, head_size, len, keys, table, qkv, pool, &mut *scores);
            self.launch(&kernels.score, self.per_score, args)?;
            self.launch(&kernels.softmax, blocks(heads), (len, &mut *scores))?;
            let args = (width, head_size, len, values, table, &*scores, pool, y);
            self.launch(&kernels.attend, per_row(width), args)
        }
    }

    fn gelu(&mut self, x: &mut Buffer<f32>) -> Result<()> {
        let len = x.len() as u32;
        // SAFETY: the types match, and the kernel stays below `len`.
        unsafe { self.launch(&self.network.kernels.gelu, per_element(len, 1), (len, x)) }
    }

    fn residual(&mut self, change: &Buffer<f32>, x: &mut Buffer<f32>) -> Result<()> {
        let (kernel, width) = (&self.network.kernels.residual, self.network.config.width);
        // SAFETY: the types match, and both buffers have `width` elements.
        unsafe { self.launch(kernel, per_element(width, 1), (width, change, x)) }
    }

    fn argmax(&mut self, x: &Buffer<f32>, index: &mut Buffer<u32>) -> Result<()> {
        let args = (x.len() as u32, x, index);
        // SAFETY: the types match, and neither buffer is empty.
        unsafe { self.launch(&self.network.kernels.argmax, blocks(1), args) }
    }
}
