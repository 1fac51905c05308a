//! What an [`crate::Engine`] asks of a backend, and the drawing of tokens, which both backends
//! share.

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::Tensor;

use super::handle::{Completion, Request};
use super::settings::EngineSettings;
use super::stats::EngineStats;
use crate::adapter::Adapter;
use crate::head::Head;

pub(crate) const UNPUBLISHED: &str = "no adapter has been published to the sampler";

/// A sampled token's id and its log-probability.
pub(super) type DrawnToken = (u32, f32);

/// What an engine lends its generator.
pub(crate) struct EngineState<'a> {
    /// A generator that has to fall back changes these settings, and tells `warn`.
    pub(crate) settings: EngineSettings,
    pub(crate) stats: EngineStats,
    pub(crate) warn: &'a dyn Fn(String),
}

/// A backend's part of the sampler. It batches the turns, holds the KV cache and runs the model.
pub(crate) trait Generator {
    /// See [`crate::Engine::publish`].
    fn publish(&mut self, adapter: Option<&Adapter>, state: &EngineState);

    /// See [`crate::Engine::sleep`].
    fn sleep(&mut self);

    /// Called before the first request of each [`crate::Engine::serve`].
    fn start(&mut self, state: &mut EngineState) -> Result<()>;

    /// Starts a turn.
    fn submit(&mut self, request: Request);

    /// Notes that the episode in `slot` is over.
    fn close(&mut self, slot: usize);

    /// Whether no turn is running or waiting.
    fn is_idle(&self) -> bool;

    /// Runs one step, and returns the completions of the turns that it ended. The generator must
    /// not be idle.
    fn step(&mut self, state: &mut EngineState) -> Result<Vec<Completion>>;

    /// Ends the unfinished turns, and returns what each has sampled so far.
    fn interrupt(&mut self) -> Vec<Completion>;

    /// Called at the end of each [`crate::Engine::serve`], to drop any unfinished turns. After a
    /// failure, the KV cache cannot be trusted either.
    fn stop(&mut self, has_failed: bool);
}

/// A completion that is being sampled. The generator holds its token ids, after those of the
/// context.
pub(super) struct Turn {
    context_tokens: usize,
    max_tokens: usize,
    /// Word `n` of this stream draws token `n`, whichever step that token falls in. So neither
    /// batching nor drafts change the random numbers.
    random: ChaCha8Rng,
    /// One for each token that has been sampled.
    pub(super) logprobs: Vec<f32>,
}

impl Turn {
    pub(super) fn new(request: &Request) -> Self {
        let context_tokens = request.ids.len();
        let mut random = ChaCha8Rng::seed_from_u64(request.seed);
        random.set_stream(context_tokens as u64);
        Self { context_tokens, max_tokens: request.max_tokens, random, logprobs: Vec::new() }
    }

    /// How many more tokens the turn may sample.
    pub(super) fn remaining_tokens(&self) -> usize {
        self.max_tokens - self.logprobs.len()
    }

    /// The uniform random numbers that draw the turn's next tokens.
    pub(super) fn uniforms(&mut self) -> impl Iterator<Item = f32> {
        self.random.set_word_pos(self.logprobs.len() as u128);
        std::iter::repeat_with(|| self.random.random())
    }

    /// Whether the sequence `ids` ends with a stop token, or the turn has reached its token limit.
    pub(super) fn has_ended(&self, ids: &[u32], stop_ids: &[u32]) -> bool {
        let has_stopped = ids.last().is_some_and(|id| stop_ids.contains(id));
        has_stopped || self.remaining_tokens() == 0
    }

    /// `ids` is the whole sequence, with the context.
    pub(super) fn into_completion(self, slot: usize, ids: &[u32]) -> Completion {
        Completion { slot, ids: ids[self.context_tokens..].to_vec(), logprobs: self.logprobs }
    }
}

/// Draws a token from each of the final `states`, `[N, hidden]`. Each row brings its own uniform
/// random number, so that a sequence's draws do not depend on the rest of the batch.
pub(super) fn draw(
    head: &Head,
    states: &Tensor,
    uniforms: &[f32],
    settings: &EngineSettings,
) -> Result<Vec<DrawnToken>> {
    if uniforms.is_empty() {
        return Ok(Vec::new());
    }

    let mut logits = head.logits(states); // [N, vocabulary]
    if settings.temperature > 0.0 {
        settings.truncation.apply(&mut logits, settings.temperature);
    }
    let drawn = head.runtime.ops().sample(&logits, settings.temperature, uniforms);

    let has_nan = drawn.iter().any(|(_, logprob)| logprob.is_nan());
    ensure!(!has_nan, "the model's output is not a number");
    Ok(drawn)
}
