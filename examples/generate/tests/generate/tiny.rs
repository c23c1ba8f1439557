//! Tiny models, written as real model folders. Tokens below 256 are the bytes of those values.

use std::collections::BTreeMap;
use std::fs;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

// Each is more than one block of threads, and no multiple of a block or of its rows.
pub const WIDTH: usize = 132;
pub const INNER: usize = 276;
pub const CONTEXT: usize = 139;
pub const VOCABULARY: usize = 301;
pub const HEADS: usize = 3;
/// Large, so that leaving it out changes the tokens.
pub const EPSILON: f64 = 0.3;
pub const END: usize = VOCABULARY - 1;

pub struct Tiny {
    pub config: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Tiny {
    pub fn new(layers: usize) -> Self {
        let (mut random, mut tensors) = (fastrand::Rng::with_seed(1), BTreeMap::new());
        let mut add = |name: String, shape: &[usize], centre: f32, spread: f32| {
            // Multiples of 1/128, which every type of weights holds exactly.
            let number = |_| centre + (spread * (random.f32() - 0.5) * 256.0).round() / 128.0;
            let data = (0..shape.iter().product()).map(number).collect();
            tensors.insert(name, (shape.to_vec(), data));
        };
        add("wte.weight".into(), &[VOCABULARY, WIDTH], 0.0, 0.5);
        add("wpe.weight".into(), &[CONTEXT, WIDTH], 0.0, 2.0);
        let norms = (0..layers).flat_map(|layer| [1, 2].map(|n| format!("h.{layer}.ln_{n}")));
        for name in norms.chain(["ln_f".into()]) {
            add(format!("{name}.weight"), &[WIDTH], 1.0, 0.3);
            add(format!("{name}.bias"), &[WIDTH], 0.0, 0.1);
        }
        for layer in 0..layers {
            for (name, inputs, outputs) in [
                ("attn.c_attn", WIDTH, 3 * WIDTH),
                ("attn.c_proj", WIDTH, WIDTH),
                ("mlp.c_fc", WIDTH, INNER),
                ("mlp.c_proj", INNER, WIDTH),
            ] {
                add(format!("h.{layer}.{name}.weight"), &[inputs, outputs], 0.0, 0.3);
                add(format!("h.{layer}.{name}.bias"), &[outputs], 0.0, 0.2);
            }
        }
        let config = json!({
            "model_type": "gpt2", "vocab_size": VOCABULARY, "n_positions": CONTEXT, "n_embd": WIDTH,
            "n_layer": layers, "n_head": HEADS, "n_inner": INNER, "layer_norm_epsilon": EPSILON,
            "eos_token_id": null,
        });
        Self { config, tensors }
    }

    /// A model that continues any prompt of one token with `script`: each position's embedding is
    /// a loud copy of the token that is to follow.
    pub fn saying(script: impl IntoIterator<Item = usize>) -> Self {
        let mut tiny = Self::new(0);
        tiny.config["eos_token_id"] = END.into();
        for (position, token) in script.into_iter().enumerate() {
            let loud = Vec::from_iter(tiny.row("wte.weight", token).iter().map(|x| 64.0 * x));
            tiny.row("wpe.weight", position).copy_from_slice(&loud);
        }
        tiny
    }

    pub fn row(&mut self, table: &str, row: usize) -> &mut [f32] {
        &mut self.tensors.get_mut(table).unwrap().1[row * WIDTH..][..WIDTH]
    }

    pub fn weights(&self, prefix: &str, dtype: Dtype) -> Vec<u8> {
        let encode = |x: &f32| match dtype {
            Dtype::F16 => half::f16::from_f32(*x).to_le_bytes().to_vec(),
            Dtype::BF16 => half::bf16::from_f32(*x).to_le_bytes().to_vec(),
            _ => x.to_le_bytes().to_vec(),
        };
        let bytes = |(_, data): &(_, Vec<f32>)| Vec::from_iter(data.iter().flat_map(encode));
        let bytes = Vec::from_iter(self.tensors.values().map(bytes));
        let views = self.tensors.iter().zip(&bytes).map(|((name, (shape, _)), bytes)| {
            (format!("{prefix}{name}"), TensorView::new(dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize(views, None).unwrap()
    }

    pub fn folder(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes).unwrap();
        write("config.json", self.config.to_string().into());
        write("tokenizer.json", tokenizer().to_string().into());
        write("model.safetensors", self.weights("", Dtype::F32));
        folder
    }
}

fn tokenizer() -> Value {
    // GPT-2 writes a byte that does not print as the next free character from 256 on.
    let mut spare = '\u{100}'..;
    let bytes = (0..=255u8).map(|byte| match byte {
        33..=126 | 161..=172 | 174.. => char::from(byte).to_string(),
        _ => spare.next().unwrap().to_string(),
    });
    let tokens = bytes.chain((256..END).map(|id| format!("<{id}>"))).chain(["<|end|>".into()]);
    let level = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true });
    json!({
        "added_tokens": [{
            "id": END, "content": "<|end|>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": level,
        "decoder": level,
        "model": { "type": "BPE", "vocab": BTreeMap::from_iter(tokens.zip(0..)), "merges": [] },
    })
}
