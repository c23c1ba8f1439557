//! Continues a prompt with a GPT-2 model, on any device.
//!
//! `decode` has the loop. For each token it replays a graph, which `model` builds from the pass in `forward`.
//! `serve` runs many such loops side by side, on the pages of one `pool`.

mod compare;
mod config;
mod decode;
mod forward;
mod hub;
mod kernels;
mod model;
mod network;
mod origin;
mod pool;
mod sequence;
mod serve;
#[cfg(test)]
mod tests;
mod text;
mod waits;
mod weights;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use config::Config;
use model::Model;
use network::Network;
use origin::Origin;
use pool::{PoolSize, pages_for};
use text::Vocabulary;
use wakeline::Device;

/// Continues a prompt with a GPT-2 model, always taking the likeliest token.
#[derive(Parser)]
#[command(name = "generate")]
struct Options {
    /// The text to continue
    #[arg(required_unless_present = "serve")]
    prompt: Option<String>,
    /// A model on Hugging Face, a folder, or `seeded` for made-up weights that need no download
    #[arg(long, value_name = "NAME_OR_FOLDER", default_value = "distilbert/distilgpt2")]
    model: String,
    /// How many tokens to add [default: 50, or 300 with --compare, as far as they fit]
    #[arg(long, value_name = "N")]
    tokens: Option<usize>,
    /// auto, or a back end such as cpu or opencl, with an optional :index
    #[arg(long, value_name = "D", default_value = "auto")]
    device: String,
    /// Print one JSON object instead of text
    #[arg(long)]
    json: bool,
    /// Measure the wait plans auto, block and spin, and plain launches, on the same tokens
    #[arg(long)]
    compare: bool,
    /// With --compare, let a device that runs on the CPU use every core
    #[arg(long, requires = "compare")]
    unpinned: bool,
    /// Serve completions over HTTP on loopback, in OpenAI's format
    #[arg(long, conflicts_with_all = ["prompt", "tokens", "json", "compare", "unpinned"])]
    serve: bool,
    #[command(flatten)]
    serving: serve::Flags,
}

/// A prompt that has been checked against a model.
struct Request {
    vocabulary: Vocabulary,
    /// All of the prompt but its last token.
    past: Vec<u32>,
    last: u32,
    /// How many tokens to add.
    tokens: usize,
}

impl Request {
    fn new(
        prompt: &str,
        options: &Options,
        config: &Config,
        vocabulary: Vocabulary,
    ) -> Result<Self> {
        let mut past = vocabulary.encode(prompt)?;
        let (len, context) = (past.len(), config.context as usize);
        ensure!(
            past.iter().all(|token| *token < config.vocabulary),
            "the tokenizer does not fit the model, which has only {} tokens",
            config.vocabulary
        );
        ensure!(
            len < context,
            "the prompt has {len} tokens, which leaves no room in the model's context of {context}"
        );
        let room = context - len;
        let tokens = options.tokens.unwrap_or(room.min(if options.compare { 300 } else { 50 }));
        ensure!(
            tokens <= room,
            "the prompt's {len} tokens and {tokens} more do not fit the model's context of \
             {context}: give --tokens {room} or fewer"
        );
        let last = past.pop().ok_or_else(|| anyhow::anyhow!("the prompt has no tokens"))?;
        Ok(Self { vocabulary, past, last, tokens })
    }
}

fn main() -> ExitCode {
    let options = Options::parse();
    if options.compare && !options.unpinned {
        // SAFETY: no other thread has been started.
        unsafe { wakeline_meter::one_thread_per_driver() };
    }
    let outcome = match &options.prompt {
        Some(prompt) => wakeline::block_on(run(prompt, &options)),
        None => serve::run(&options.model, &options.device, options.serving),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(io::stderr(), "generate: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(prompt: &str, options: &Options) -> Result<()> {
    // Whatever can be refused is refused before the weights, which are the long download.
    ensure!(
        options.serving == serve::Flags::default(),
        "--port, --pages and --queue go with --serve, which takes no prompt"
    );
    ensure!(!prompt.is_empty(), "the prompt is empty: give some text to continue");
    ensure!(options.tokens != Some(0), "--tokens must be at least 1");
    let (device, pinning) = match options.compare {
        true => compare::open(&options.device, options.unpinned)?,
        false => (Device::open(&options.device)?, None),
    };
    let origin = Origin::find(&options.model)?;
    let config = origin.config()?;
    let request = Request::new(prompt, options, &config, origin.vocabulary(&config)?)?;
    let capacity = request.past.len() + request.tokens;
    let pool_size = PoolSize::new(&config, device.info(), pages_for(capacity))?;
    let network = Network::load(&device, config, origin.weights()?, capacity as u32).await?;
    let model = Model::new(device, network, pool_size).await?;

    if options.compare {
        let comparison = compare::run(&model, &request, pinning.as_ref()).await?;
        return if options.json { print_json(&comparison) } else { print(comparison) }.map(drop);
    }
    if options.json {
        return print_json(&decode::run(&model, &request, |_| Ok(true)).await?).map(drop);
    }
    if print(prompt)? {
        let outcome = decode::run(&model, &request, |text| print(text)).await?;
        if print("\n")? {
            _ = writeln!(io::stderr(), "\n{outcome}");
        }
    }
    Ok(())
}

/// Prints at once, and tells whether anyone still reads: `head` stops early, which is no error.
fn print(text: impl std::fmt::Display) -> Result<bool> {
    let mut out = io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => anyhow::bail!("cannot write the output: {error}"),
    }
}

fn print_json(value: &impl serde::Serialize) -> Result<bool> {
    print(serde_json::to_string(value)? + "\n")
}
