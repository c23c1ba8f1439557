//! Runs requests side by side, each as a task with its own stream and its own pages of one pool.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, mpsc};
use tokio::task::{JoinHandle, spawn_blocking, yield_now};
use wakeline::Stream;

use super::openai::{Finish, Piece, Refusal};
use crate::kernels::PAGE;
use crate::model::Model;
use crate::pool::{Lease, Pool, pages_for};
use crate::sequence::Sequence;
use crate::text::{Decoder, Vocabulary};

/// The operations of a request that the driver has at once, which a cancel cannot stop. With two, the
/// device has the next step while the host learns of the last.
const RUN_AHEAD: usize = 2;
/// OpenAI's default for `max_tokens`.
const DEFAULT_TOKENS: usize = 16;

pub struct Engine {
    pub name: String,
    model: Model,
    vocabulary: Vocabulary,
    pool: Arc<Pool>,
    /// How many requests may wait for pages, and a permit for each of those places that is free.
    queue: usize,
    places: Semaphore,
    steps_queued: AtomicU64,
    ops_skipped: AtomicU64,
    most_ops_left: AtomicU64,
}

/// A request that waits or runs. Dropping it, as a hang-up does, cancels its work and frees its pages.
pub struct Job {
    /// It never fills, so a client that does not read holds no pages. It has at most a piece for each token.
    pieces: mpsc::UnboundedReceiver<Result<Piece, Refusal>>,
    task: JoinHandle<()>,
}

impl Job {
    /// The next piece. There is none after an error, or after one that has a `finish`.
    pub fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Refusal>> {
        let piece = self.pieces.poll_recv(cx);
        piece.map(|piece| piece.unwrap_or_else(|| Err(Refusal::fault("its task panicked"))))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Engine {
    pub async fn start(
        name: &str,
        model: Model,
        vocabulary: Vocabulary,
        queue: usize,
    ) -> Result<Self> {
        let pool = Pool::new(&model.device, model.pool_size).await?;
        // Some drivers compile a kernel at its first launch, which no client should have to wait for.
        Sequence::new(&model, model.device.stream()?, pool.lend(1).await).await?.step(0)?.await?;
        Ok(Self {
            name: name.into(),
            model,
            vocabulary,
            pool,
            queue,
            places: Semaphore::new(queue),
            steps_queued: 0.into(),
            ops_skipped: 0.into(),
            most_ops_left: 0.into(),
        })
    }

    pub fn submit(&'static self, prompt: String, max_tokens: Option<usize>) -> Job {
        let (sender, pieces) = mpsc::unbounded_channel();
        let task = tokio::spawn(async move {
            let finish = async {
                let (prompt, count) = self.check(prompt, max_tokens).await?;
                let lease = self.admit(pages_for(prompt.len() + count)).await?;
                let show = |text| _ = sender.send(Ok(Piece { text, finish: None }));
                self.complete(lease, &prompt, count, show).await.map_err(Refusal::fault)
            };
            _ = sender.send(finish.await);
        });
        Job { pieces, task }
    }

    /// The prompt's tokens and how many to add, if the model can do that.
    async fn check(
        &'static self,
        prompt: String,
        max_tokens: Option<usize>,
    ) -> Result<(Vec<u32>, usize), Refusal> {
        // A long text would hold up every other request's next step.
        let encoded = spawn_blocking(move || self.vocabulary.encode(&prompt)).await;
        let prompt = encoded.map_err(Refusal::fault)?.map_err(|why| {
            Refusal::invalid("prompt", format!("cannot split the prompt into tokens: {why}"))
        })?;
        let (config, len) = (&self.model.network.config, prompt.len());
        if len == 0 {
            return Err(Refusal::invalid(
                "prompt",
                "the prompt is empty: give some text to continue",
            ));
        }
        if let Some(token) = prompt.iter().find(|token| **token >= config.vocabulary) {
            let why = format!("the prompt has token {token}, which the model lacks");
            return Err(Refusal::invalid("prompt", why));
        }
        let (context, pooled) = (config.context as usize, self.model.pool_size.pages * PAGE);
        let (most, limit) = match context <= pooled {
            true => (context, format!("the model's context of {context} tokens")),
            false => (pooled, format!("the KV pool, which holds {pooled} tokens")),
        };
        let room = most.saturating_sub(len);
        let (field, why) = match max_tokens.unwrap_or(room.min(DEFAULT_TOKENS)) {
            _ if room == 0 => ("prompt", format!("leave no room in {limit}")),
            count if count > room => {
                let advice = format!("give a max_tokens of {room} or fewer");
                ("max_tokens", format!("and {count} more do not fit {limit}: {advice}"))
            }
            count => return Ok((prompt, count)),
        };
        let why = format!("the prompt's {len} tokens {why}");
        Err(Refusal::invalid(field, why).code("context_length_exceeded"))
    }

    /// Takes all of a request's pages at once, so that one that has begun can always finish.
    async fn admit(&self, pages: usize) -> Result<Lease, Refusal> {
        if let Some(lease) = self.pool.try_lend(pages) {
            return Ok(lease);
        }
        let _place = self.places.try_acquire().map_err(|_| {
            let why = format!("the KV pool is full, and so is the queue of {}", self.queue);
            Refusal::new(429, why + ": try again later").code("rate_limit_exceeded")
        })?;
        Ok(self.pool.lend(pages).await)
    }

    /// Gives `show` the text as it comes, and returns the last piece.
    async fn complete(
        &self,
        lease: Lease,
        prompt: &[u32],
        count: usize,
        show: impl Fn(String),
    ) -> Result<Piece> {
        let stream = self.model.device.stream()?;
        stream.run_ahead(RUN_AHEAD);
        let _cancel = CancelOnDrop { stream: stream.clone(), engine: self };
        let mut sequence = Sequence::new(&self.model, stream, lease).await?;

        // The whole prompt is queued ahead, so the device need not wait for this thread between tokens.
        let (&(mut token), past) = prompt.split_last().expect("it was checked");
        for token in past {
            self.before_step().await;
            sequence.read(*token).await?;
        }
        let mut decoder = Decoder::new(&self.vocabulary);
        let mut finish = Finish { ended: false, prompt_tokens: prompt.len(), completion_tokens: 0 };
        while !finish.ended && finish.completion_tokens < count {
            self.before_step().await;
            token = sequence.step(token)?.await?[0];
            finish.completion_tokens += 1;
            finish.ended = Some(token) == self.model.network.config.end_of_text;
            let text = if finish.ended { String::new() } else { decoder.push(token)? };
            if !text.is_empty() {
                show(text);
            }
        }
        Ok(Piece { text: decoder.finish()?, finish: Some(finish) })
    }

    /// Lets the sockets be looked at. Where no await has to wait, a hang-up would otherwise go unseen.
    async fn before_step(&self) {
        yield_now().await;
        self.steps_queued.fetch_add(1, Relaxed);
    }

    pub fn stats(&self) -> Value {
        let memory = self.model.device.memory();
        json!({
            "pages": self.model.pool_size.pages,
            "pages_free": self.pool.free_pages(),
            "waiting": self.queue - self.places.available_permits(),
            "steps_queued": self.steps_queued,
            "ops_skipped": self.ops_skipped,
            "most_ops_left": self.most_ops_left,
            "bytes_in_use": memory.in_use + memory.staging_in_use,
            "bytes_pooled": memory.pooled + memory.staging_pooled,
        })
    }
}

/// Cancels what a request has queued, however its task ends. A stream that is only dropped runs on.
struct CancelOnDrop<'a> {
    stream: Stream,
    engine: &'a Engine,
}

impl Drop for CancelOnDrop<'_> {
    fn drop(&mut self) {
        let queued = self.stream.pending_ops();
        self.stream.cancel();
        let left = self.stream.pending_ops();
        self.engine.ops_skipped.fetch_add(queued.saturating_sub(left), Relaxed);
        self.engine.most_ops_left.fetch_max(left, Relaxed);
    }
}
