//! A model's `config.json`.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

/// The shapes of a GPT-2 model. [`Config::parse`] accepts only those that the kernels can run.
#[derive(Clone, Copy, Deserialize)]
#[serde(default)]
pub struct Config {
    #[serde(rename = "vocab_size")]
    pub vocabulary: u32,
    #[serde(rename = "n_positions")]
    pub context: u32,
    #[serde(rename = "n_embd")]
    pub width: u32,
    #[serde(rename = "n_layer")]
    pub layers: u32,
    #[serde(rename = "n_head")]
    pub heads: u32,
    n_inner: Option<u32>,
    #[serde(rename = "layer_norm_epsilon")]
    pub epsilon: f32,
    #[serde(rename = "eos_token_id")]
    pub end_of_text: Option<u32>,
}

/// What a file means by leaving a field out: the first GPT-2.
impl Default for Config {
    fn default() -> Self {
        Self {
            vocabulary: 50_257,
            context: 1_024,
            width: 768,
            layers: 12,
            heads: 12,
            n_inner: None,
            epsilon: 1e-5,
            end_of_text: Some(50_256),
        }
    }
}

impl Config {
    /// The shapes of distilgpt2, with no token that ends the text.
    pub fn seeded() -> Self {
        Self { layers: 6, end_of_text: None, ..Self::default() }
    }

    pub fn parse(text: &[u8]) -> Result<Self> {
        let file: Value = serde_json::from_slice(text)?;
        let kind = &file["model_type"];
        ensure!(kind == "gpt2", "its model_type is {kind}, and only \"gpt2\" is supported");
        for (name, supported) in [
            ("activation_function", json!("gelu_new")),
            ("scale_attn_weights", json!(true)),
            ("scale_attn_by_inverse_layer_idx", json!(false)),
            ("tie_word_embeddings", json!(true)),
        ] {
            let value = file.get(name).unwrap_or(&supported);
            ensure!(
                *value == supported,
                "its {name} is {value}, and only {supported} is supported"
            );
        }

        let config = Self::deserialize(file)?;
        let Self { vocabulary, context, width, heads, .. } = config;
        let inner = config.inner();
        let sides = [vocabulary, context, width.saturating_mul(3), inner];
        ensure!(
            sides
                .iter()
                .all(|side| (1..1 << 28).contains(side) && side.checked_mul(width).is_some()),
            "its sizes are 0, or too large for the kernels' 32-bit indices"
        );
        ensure!(
            width.is_multiple_of(heads.saturating_mul(4)) && inner.is_multiple_of(4),
            "n_embd / n_head and n_inner must be multiples of 4, not {width} / {heads} and {inner}"
        );
        Ok(config)
    }

    /// The width inside a layer's feed-forward part.
    pub fn inner(&self) -> u32 {
        self.n_inner.unwrap_or(self.width.saturating_mul(4))
    }
}
