//! GPT-2's weights and kernels on a device.

use anyhow::Result;
use wakeline::{Buffer, Device, SLICE_ALIGN, Stream};

use crate::config::Config;
use crate::kernels::Kernels;
use crate::weights::Weights;

/// The most bytes of one argument that every Vulkan driver allows. Lavapipe allows no more.
const VULKAN_BINDING: usize = 1 << 27;

pub struct Network {
    pub config: Config,
    /// The most tokens in a sequence, which sets the size of its scores and of its page table.
    pub capacity: u32,
    pub kernels: Kernels,
    /// A row for each token, which is both its embedding and its row of the output layer. The
    /// table is in one piece, except where a kernel could not be given that much. The pieces' weights
    /// are equally long, so that one slot of a graph takes any of them.
    pub tokens: Vec<Linear>,
    pub positions: Buffer<f32>,
    pub layers: Vec<Layer>,
    pub last_norm: Norm,
}

pub struct Layer {
    pub attention_norm: Norm,
    pub qkv: Linear,
    pub attention_out: Linear,
    pub mlp_norm: Norm,
    pub mlp_in: Linear,
    pub mlp_out: Linear,
}

pub struct Norm {
    pub gain: Buffer<f32>,
    pub bias: Buffer<f32>,
}

pub struct Linear {
    /// A row for each output. The token table's last piece may have spare rows after those.
    pub weight: Buffer<f32>,
    pub bias: Buffer<f32>,
}

impl Linear {
    pub fn rows(&self) -> usize {
        self.bias.len()
    }
}

impl Network {
    pub async fn load(
        device: &Device,
        config: Config,
        weights: Weights,
        capacity: u32,
    ) -> Result<Self> {
        assert!(capacity <= config.context, "a sequence must fit the context");
        let loader = Loader { stream: device.stream()?, weights };
        let (width, inner) = (config.width as usize, config.inner() as usize);
        let mut layers = Vec::new();
        for index in 0..config.layers {
            let name = |part: &str| format!("h.{index}.{part}");
            layers.push(Layer {
                attention_norm: loader.norm(&name("ln_1"), width)?,
                qkv: loader.linear(&name("attn.c_attn"), width, 3 * width)?,
                attention_out: loader.linear(&name("attn.c_proj"), width, width)?,
                mlp_norm: loader.norm(&name("ln_2"), width)?,
                mlp_in: loader.linear(&name("mlp.c_fc"), width, inner)?,
                mlp_out: loader.linear(&name("mlp.c_proj"), inner, width)?,
            });
            // An upload holds a copy of its data until it is done, and a stream's backlog has a limit.
            loader.stream.synchronize().await?;
        }
        let network = Self {
            config,
            capacity,
            tokens: loader.tokens(config.vocabulary as usize, width)?,
            positions: loader.upload("wpe.weight", &[config.context as usize, width])?,
            layers,
            last_norm: loader.norm("ln_f", width)?,
            kernels: Kernels::build(device).await?,
        };
        loader.stream.synchronize().await?;
        Ok(network)
    }
}

struct Loader {
    stream: Stream,
    weights: Weights,
}

impl Loader {
    fn upload(&self, name: &str, shape: &[usize]) -> Result<Buffer<f32>> {
        Ok(self.stream.upload(&self.weights.tensor(name, shape)?)?)
    }

    fn norm(&self, name: &str, width: usize) -> Result<Norm> {
        let part = |part| self.upload(&format!("{name}.{part}"), &[width]);
        Ok(Norm { gain: part("weight")?, bias: part("bias")? })
    }

    /// The file has a row for each input, so this transposes it.
    fn linear(&self, name: &str, inputs: usize, outputs: usize) -> Result<Linear> {
        let stored = self.weights.tensor(&format!("{name}.weight"), &[inputs, outputs])?;
        let mut weight = Vec::with_capacity(stored.len());
        (0..outputs).for_each(|output| weight.extend(stored[output..].iter().step_by(outputs)));
        let bias = self.upload(&format!("{name}.bias"), &[outputs])?;
        Ok(Linear { weight: self.stream.upload(&weight)?, bias })
    }

    fn tokens(&self, vocabulary: usize, width: usize) -> Result<Vec<Linear>> {
        let info = self.stream.device().info();
        let bytes = if info.backend == "vulkan" { VULKAN_BINDING } else { info.max_buffer };
        // Each piece's logits are a slice, which must start at a multiple of `SLICE_ALIGN` bytes.
        let grain = SLICE_ALIGN / size_of::<f32>();
        let pieces = vocabulary.div_ceil((bytes / size_of::<f32>() / width / grain).max(1) * grain);
        let rows = vocabulary.div_ceil(pieces).next_multiple_of(grain).min(vocabulary);
        let piece = |part: &[f32]| {
            let mut weight = self.stream.zeros(rows * width)?;
            self.stream.write(weight.slice_mut(..part.len())?, part)?;
            Ok(Linear { weight, bias: self.stream.zeros(part.len() / width)? })
        };
        let table = self.weights.tensor("wte.weight", &[vocabulary, width])?;
        table.chunks(rows * width).map(piece).collect()
    }
}
