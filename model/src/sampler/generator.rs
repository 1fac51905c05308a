//! What an [`crate::Engine`] asks of a back end, and the draws that both back ends share.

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

/// What an engine lends its generator.
pub(crate) struct EngineState<'a> {
    /// A generator lowers them where it has to fall back, and tells `warn`.
    pub(crate) settings: EngineSettings,
    pub(crate) stats: EngineStats,
    pub(crate) warn: &'a dyn Fn(String),
}

pub(crate) trait Generator {
    fn publish(&mut self, adapter: Option<&Adapter>, state: &EngineState);

    fn sleep(&mut self);

    /// Comes before the first request of each [`crate::Engine::serve`].
    fn start(&mut self, state: &mut EngineState) -> Result<()>;

    fn submit(&mut self, request: Request);

    fn close(&mut self, slot: usize);

    fn is_idle(&self) -> bool;

    /// Returns the turns that have ended. It must not be idle.
    fn step(&mut self, state: &mut EngineState) -> Result<Vec<Completion>>;

    /// Ends the unfinished turns, and returns what each has so far.
    fn interrupt(&mut self) -> Vec<Completion>;

    /// Drops the turns that are unfinished. After a failure, the cache cannot be trusted either.
    fn stop(&mut self, has_failed: bool);
}

/// A completion that is being sampled.
pub(super) struct Turn {
    pub(super) context_tokens: usize,
    pub(super) max_tokens: usize,
    /// Word `n` of this stream draws token `n`, whichever step that is in.
    random: ChaCha8Rng,
    pub(super) logprobs: Vec<f32>,
}

impl Turn {
    pub(super) fn new(request: &Request) -> Self {
        let (context_tokens, max_tokens) = (request.ids.len(), request.max_tokens);
        let mut random = ChaCha8Rng::seed_from_u64(request.seed);
        random.set_stream(context_tokens as u64);
        Self { context_tokens, max_tokens, random, logprobs: Vec::new() }
    }

    /// The uniform numbers that draw the next tokens.
    pub(super) fn uniform(&mut self) -> impl Iterator<Item = f32> {
        self.random.set_word_pos(self.logprobs.len() as u128);
        std::iter::repeat_with(|| self.random.random())
    }

    /// The completion, if the last of `ids` has ended it.
    pub(super) fn end(&mut self, slot: usize, ids: &[u32], stops: &[u32]) -> Option<Completion> {
        let has_stopped = ids.last().is_some_and(|id| stops.contains(id));
        (has_stopped || self.logprobs.len() == self.max_tokens).then(|| self.take(slot, ids))
    }

    pub(super) fn take(&mut self, slot: usize, ids: &[u32]) -> Completion {
        let logprobs = std::mem::take(&mut self.logprobs);
        Completion { slot, ids: ids[self.context_tokens..].to_vec(), logprobs }
    }
}

/// A token for each row, and its log-probability. The uniform numbers come from Rust, so each
/// sequence has its own randomness.
pub(super) fn draw(
    head: &Head,
    normed: &Tensor,
    uniform: &[f32],
    &EngineSettings { temperature, truncation, .. }: &EngineSettings,
) -> Result<Vec<(u32, f32)>> {
    if uniform.is_empty() {
        return Ok(Vec::new());
    }
    let mut logits = head.logits(normed);
    if temperature > 0.0 {
        truncation.apply(&mut logits, temperature);
    }
    let drawn = head.runtime.ops().sample(&logits, temperature, uniform);
    ensure!(
        drawn.iter().all(|(_, logprob)| !logprob.is_nan()),
        "the model's output is not a number"
    );
    Ok(drawn)
}
