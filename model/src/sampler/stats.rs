//! The sampler's counters.

use serde::Serialize;

/// What an engine has done since its adapter was published.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct EngineStats {
    /// Forward passes.
    pub steps: usize,
    /// The steps that a CUDA graph replayed.
    pub replayed_steps: usize,
    /// The sum of the number of episodes in each step.
    pub episode_steps: usize,
    pub sampled_tokens: usize,
    /// The tokens of prompts and tool results that were computed, and not found in the cache.
    pub prefilled_tokens: usize,
    /// The tokens that unfinished episodes lost from a full cache.
    pub evicted_tokens: usize,
    /// The tokens that speculative decoding proposed.
    pub drafted_tokens: usize,
    /// The drafted tokens that were then sampled.
    pub accepted_tokens: usize,
    /// The most sequences in one step.
    pub peak_episodes: usize,
    /// The most tokens of the KV cache that were in use at once, counted in whole pages.
    pub peak_cache_tokens: usize,
    /// The tokens sampled in steps without any prefill.
    pub decode_tokens: usize,
    /// The time of the steps without any prefill.
    pub decode_seconds: f64,
}
