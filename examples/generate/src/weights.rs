//! A model's tensors on the host: from a safetensors file, or made up from a seed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::{bf16, f16};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensors};

pub enum Weights {
    File { path: PathBuf, bytes: Vec<u8>, data_start: usize, index: Metadata },
    Seeded,
}

impl Weights {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {path:?}"))?;
        let (_, index) = SafeTensors::read_metadata(&bytes).map_err(|why| {
            anyhow!("{path:?} is cut off or damaged ({why}): delete it, and fetch it again")
        })?;
        Ok(Self::File {
            path: path.into(),
            data_start: bytes.len() - index.data_len(),
            bytes,
            index,
        })
    }

    /// The tensor of this name, which must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let Self::File { path, bytes, data_start, index } = self else {
            return Ok(seeded(name, shape));
        };
        // A model that was saved with its output layer has this prefix.
        let found = index.info(name).or_else(|| index.info(&format!("transformer.{name}")));
        let info = found.with_context(|| format!("{path:?} has no tensor {name:?}"))?;
        ensure!(
            info.shape == shape,
            "tensor {name:?} of {path:?} has the shape {:?}, but config.json says {shape:?}",
            info.shape
        );
        let data = &bytes[*data_start..][info.data_offsets.0..info.data_offsets.1];
        Ok(match info.dtype {
            Dtype::F32 => convert(data, f32::from_le_bytes),
            Dtype::F16 => convert(data, |bits| f16::from_le_bytes(bits).to_f32()),
            Dtype::BF16 => convert(data, |bits| bf16::from_le_bytes(bits).to_f32()),
            other => bail!("tensor {name:?} of {path:?} holds {other:?}, not F32, F16 or BF16"),
        })
    }
}

fn convert<const N: usize>(data: &[u8], number: impl Fn([u8; N]) -> f32) -> Vec<f32> {
    data.as_chunks().0.iter().copied().map(number).collect()
}

/// Noise that depends only on the name, at sizes that keep each layer's output near 1.
fn seeded(name: &str, shape: &[usize]) -> Vec<f32> {
    let seed =
        name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
    let (centre, spread) = match shape {
        [_] if name.ends_with("weight") => (1.0, 0.1),
        [inputs, _] if name.starts_with("h.") => (0.0, (3.0 / *inputs as f32).sqrt()),
        _ if name.ends_with("bias") => (0.0, 0.02),
        _ => (0.0, 0.5),
    };
    let mut random = fastrand::Rng::with_seed(seed);
    (0..shape.iter().product()).map(|_| centre + spread * (2.0 * random.f32() - 1.0)).collect()
}
