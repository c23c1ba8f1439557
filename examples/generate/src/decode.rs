//! The decode loop. It tells wakeline nothing about its work, and so gets the default wait.

use std::fmt;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;

use crate::Request;
use crate::model::Model;
use crate::sequence::Sequence;
use crate::text::Decoder;
use crate::waits::Waits;

#[derive(Serialize)]
pub struct Outcome {
    device: String,
    device_name: String,
    tokens: Vec<u32>,
    text: String,
    tokens_per_second: f64,
    waits: Waits,
}

/// Continues the prompt, and gives `show` the text as it comes, for as long as that returns true.
pub async fn run(
    model: &Model,
    request: &Request,
    mut show: impl FnMut(&str) -> Result<bool>,
) -> Result<Outcome> {
    let mut sequence = Sequence::alone(model, &request.past).await?;
    let mut decoder = Decoder::new(&request.vocabulary);
    let (mut token, mut tokens) = (request.last, Vec::new());

    let (before, started) = (model.device.stats(), Instant::now());
    while tokens.len() < request.tokens {
        token = sequence.step(token)?.await?[0];
        tokens.push(token);
        if Some(token) == model.network.config.end_of_text || !show(&decoder.push(token)?)? {
            break;
        }
    }
    let (elapsed, after) = (started.elapsed(), model.device.stats());
    show(&decoder.finish()?)?;

    let ended = usize::from(Some(token) == model.network.config.end_of_text);
    Ok(Outcome {
        device: model.device.info().to_string(),
        device_name: model.device.info().name.clone(),
        text: request.vocabulary.decode(&tokens[..tokens.len() - ended])?,
        tokens_per_second: tokens.len() as f64 / elapsed.as_secs_f64(),
        tokens,
        waits: Waits::between(&before, &after),
    })
}

/// The summary that follows the text.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "device  {} ({})", self.device, self.device_name)?;
        writeln!(f, "tokens  {}, at {:.1} a second", self.tokens.len(), self.tokens_per_second)?;
        write!(f, "waits   {}", self.waits)
    }
}
