//! The kernels: one for each operation, with the same arguments and grids on every back end.
//!
//! Numbers are `u32` unless marked, and a kernel writes its last buffer. Those that read four floats
//! at a time need `columns` and `head_size` to be multiples of 4.
//!
//! The three kernels of attention are *paged*: they take the whole KV `pool`, and a `table` of where each
//! page of the sequence starts in it. In a page, each layer has [`PAGE`] rows of keys and then as many
//! columns of values, so that both are read along rows. `offset` is where a kernel's share of a page starts.

mod cpu;

use wakeline::{Device, Grid, Kernel, Result, Source};

/// The threads in a block. Each source file has this number too, and the next two.
const BLOCK: usize = 128;
/// The threads that share the sum of one row, so that a small matrix still keeps a GPU busy.
const LANES: usize = 16;
/// The tokens in a page of the KV pool.
pub const PAGE: usize = 16;

pub struct Kernels {
    /// `(width, token, position, tokens, positions, x)` adds a row of each table.
    pub embed: Kernel,
    /// `(width, epsilon: f32, gain, bias, x, y)`, in one block.
    pub layer_norm: Kernel,
    /// `(rows, columns, weight, bias, x, y)` sets `y` to `weight · x + bias`.
    pub linear: Kernel,
    /// `(width, position, offset, table, qkv, pool)` writes a token's key and its value.
    pub append: Kernel,
    /// `(width, head_size, len, offset, table, query, pool, scores)` gives each head a row of `len` scores.
    pub score: Kernel,
    /// `(len, scores)`, with a block for each row.
    pub softmax: Kernel,
    /// `(width, head_size, len, offset, table, scores, pool, y)` weighs the values by their scores.
    pub attend: Kernel,
    /// `(len, x)`, in the form with `tanh`.
    pub gelu: Kernel,
    /// `(len, change, x)` adds `change` to `x`.
    pub residual: Kernel,
    /// `(len, x, index)` finds the first of the largest, in one block.
    pub argmax: Kernel,
}

impl Kernels {
    pub async fn build(device: &Device) -> Result<Self> {
        let source = Source::new()
            .cuda(include_str!("gpt2.cu"))
            .hip(include_str!("gpt2.cu"))
            .opencl(include_str!("gpt2.cl"))
            .wgsl(include_str!("gpt2.wgsl"));
        let program = device.build(cpu::add_to(source)).await?;
        Ok(Self {
            embed: program.kernel("embed")?,
            layer_norm: program.kernel("layer_norm")?,
            linear: program.kernel("linear")?,
            append: program.kernel("append")?,
            score: program.kernel("score")?,
            softmax: program.kernel("softmax")?,
            attend: program.kernel("attend")?,
            gelu: program.kernel("gelu")?,
            residual: program.kernel("residual")?,
            argmax: program.kernel("argmax")?,
        })
    }
}

pub fn blocks(count: u32) -> Grid {
    Grid::new(count, BLOCK)
}

/// A thread for each of `len` elements, in each of `rows` rows.
pub fn per_element(len: u32, rows: u32) -> Grid {
    Grid::new([len.div_ceil(BLOCK as u32), rows], BLOCK)
}

/// [`LANES`] threads for each row, for `linear` and `attend`.
pub fn per_row(rows: u32) -> Grid {
    blocks(rows.div_ceil((BLOCK / LANES) as u32))
}
