//! GPT-2 by its definition, in `f64` and on the file's own layout. It shares nothing with the command.

use crate::tiny::{EPSILON, HEADS, Tiny, WIDTH};

impl Tiny {
    /// The `count` tokens that follow `prompt`.
    pub fn continuation(&self, prompt: &str, count: usize) -> Vec<usize> {
        let mut tokens = Vec::from_iter(prompt.bytes().map(usize::from));
        let mut seen = vec![Vec::new(); self.config["n_layer"].as_u64().unwrap() as usize];
        for position in 0..prompt.len() + count - 1 {
            let row = |table, row: usize| widen(&self.data(table)[row * WIDTH..][..WIDTH]);
            let mut x = add(&row("wte.weight", tokens[position]), &row("wpe.weight", position));
            for (layer, seen) in seen.iter_mut().enumerate() {
                let name = |part| format!("h.{layer}.{part}");
                seen.push(self.affine(&name("attn.c_attn"), &self.norm(&name("ln_1"), &x)));
                x = add(&x, &self.affine(&name("attn.c_proj"), &attention(seen)));
                let inner = self.affine(&name("mlp.c_fc"), &self.norm(&name("ln_2"), &x));
                let inner = Vec::from_iter(inner.into_iter().map(gelu));
                x = add(&x, &self.affine(&name("mlp.c_proj"), &inner));
            }
            if position + 1 == tokens.len() {
                let x = self.norm("ln_f", &x);
                let logits = self.data("wte.weight").chunks(WIDTH).map(|row| dot(&widen(row), &x));
                let mut ranked = Vec::from_iter(logits.enumerate());
                ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
                assert!(ranked[0].1 - ranked[1].1 > 1e-3, "too close for f32: change the prompt");
                tokens.push(ranked[0].0);
            }
        }
        tokens.split_off(prompt.len())
    }

    fn data(&self, name: &str) -> &[f32] {
        &self.tensors[name].1
    }

    fn affine(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let mut y = widen(self.data(&format!("{name}.bias")));
        for (x, row) in x.iter().zip(self.data(&format!("{name}.weight")).chunks(y.len())) {
            y.iter_mut().zip(row).for_each(|(y, weight)| *y += x * f64::from(*weight));
        }
        y
    }

    fn norm(&self, name: &str, x: &[f64]) -> Vec<f64> {
        let [gain, bias] = ["weight", "bias"].map(|it| widen(self.data(&format!("{name}.{it}"))));
        let mean = x.iter().sum::<f64>() / WIDTH as f64;
        let deviation = (dot(x, x) / WIDTH as f64 - mean * mean + EPSILON).sqrt();
        (0..WIDTH).map(|i| (x[i] - mean) / deviation * gain[i] + bias[i]).collect()
    }
}

/// For the last of `seen`, each of which is a query, a key and a value.
fn attention(seen: &[Vec<f64>]) -> Vec<f64> {
    let (size, mut y) = (WIDTH / HEADS, Vec::new());
    for start in (0..WIDTH).step_by(size) {
        let query = &seen.last().unwrap()[start..start + size];
        let weigh =
            |qkv: &Vec<f64>| (dot(query, &qkv[WIDTH + start..]) / (size as f64).sqrt()).exp();
        let weights = Vec::from_iter(seen.iter().map(weigh));
        let total: f64 = weights.iter().sum();
        for i in start..start + size {
            let values = Vec::from_iter(seen.iter().map(|qkv| qkv[2 * WIDTH + i]));
            y.push(dot(&weights, &values) / total);
        }
    }
    y
}

fn gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

fn widen(x: &[f32]) -> Vec<f64> {
    x.iter().copied().map(f64::from).collect()
}

fn add(a: &[f64], b: &[f64]) -> Vec<f64> {
    a.iter().zip(b).map(|(a, b)| a + b).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
