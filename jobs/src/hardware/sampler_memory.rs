//! How the built-in sampler divides a device's memory, and so how large its KV cache is.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_model::{Footprint, PAGE_TOKENS};
use arc_settings::Purpose;

use super::device::Hardware;
use super::memory::{Knobs, MemoryParts};
use super::units::BYTES_PER_GIB;

/// The number of fp32 buffers of the adapter's size that a sampler is counted with, without a trainer.
const BUFFERS_WITHOUT_TRAINER: u64 = 2;

/// The memory of one rank's built-in sampler.
pub(crate) struct SamplerMemory {
    /// The capacity of the KV cache.
    pub(crate) cache_tokens: usize,
    /// Whether the sampler keeps a copy of the weights of its own.
    pub(crate) has_copy: bool,
    /// All that is on the device while the sampler plays.
    pub(super) parts: MemoryParts,
}

impl Hardware<'_> {
    /// Fails if `sampler.memory_gb` is too small for the KV cache of a single episode.
    pub(crate) fn sampler_memory(
        &self,
        purpose: Purpose,
        free_gpu_bytes: Option<u64>,
    ) -> Result<SamplerMemory> {
        let knobs = self.knobs();
        let episode_bytes = self.footprint().cache(knobs.max_tokens);
        if knobs.sampler_bytes > 0 && (knobs.sampler_bytes as u64) < episode_bytes {
            let gib = episode_bytes as f64 / BYTES_PER_GIB;
            let message =
                format!("one episode's cache takes {gib:.3} GiB, more than `sampler.memory_gb`");
            return Err(bad_input(message, "raise it, or lower `episode.max_tokens`"));
        }
        Ok(self.divide_for_sampling(knobs, purpose, free_gpu_bytes))
    }

    /// The size of one rank's KV cache, on a GPU that no other program uses.
    pub(crate) fn cache_tokens(&self, purpose: Purpose) -> usize {
        self.divide_for_sampling(self.knobs(), purpose, None).cache_tokens
    }

    /// How many episodes of `episode_tokens` tokens one rank's sampler holds at once.
    pub(crate) fn episodes_at_once(&self, purpose: Purpose, episode_tokens: usize) -> usize {
        let cache_tokens = self.cache_tokens(purpose);
        let paged_tokens = episode_tokens.max(1).next_multiple_of(PAGE_TOKENS);
        (cache_tokens / paged_tokens).clamp(1, self.config.sampler.max_episodes)
    }

    /// The use of the built-in sampler that `plan` shows. It is RL's, which has less room than
    /// evaluation's, unless RL samples on servers.
    pub(crate) fn planned_sampling(&self) -> Purpose {
        if self.config.samples_on_servers(Purpose::Rl) { Purpose::Eval } else { Purpose::Rl }
    }

    /// The hardware as a command has it whose sampler has this purpose.
    pub(crate) fn for_sampling(self, purpose: Purpose) -> Self {
        if purpose == Purpose::Rl { self } else { self.without_teacher() }
    }

    pub(super) fn divide_for_sampling(
        &self,
        knobs: Knobs,
        purpose: Purpose,
        free_gpu_bytes: Option<u64>,
    ) -> SamplerMemory {
        let shape = self.shape_under(knobs);
        let footprint = Footprint { config: &shape, runtime: self.runtime() };
        let slots = self.config.sampler.max_episodes;
        let episode_tokens = knobs.max_tokens.next_multiple_of(PAGE_TOKENS);

        // A trainer's optimiser state stays on the device while the built-in sampler plays.
        let has_trainer = purpose == Purpose::Rl || self.config.trains_at_test_time();
        let buffers = if has_trainer { self.rl_buffers() + 1 } else { BUFFERS_WITHOUT_TRAINER };
        let mut parts = self.fixed_parts(knobs, footprint, buffers);
        if has_trainer && footprint.runtime.is_gpu() {
            parts.insert("slack", footprint.sampling_gaps(slots));
        }

        // The memory for the KV cache and for a copy of the weights.
        let taken = parts.values().sum::<u64>() + footprint.sampling(slots, knobs.max_tokens, 0);
        let sampler_bytes = match knobs.sampler_bytes as u64 {
            0 => self.usable_bytes(free_gpu_bytes).saturating_sub(taken),
            configured => configured,
        };

        // The copy may take at most half, and must leave room for one episode.
        let beside_one_episode = sampler_bytes.saturating_sub(footprint.cache(episode_tokens));
        let bytes_for_copy = (sampler_bytes / 2).min(beside_one_episode);
        let has_copy = footprint.has_room_for_copy(bytes_for_copy);
        let copy_bytes = if has_copy { footprint.weights() } else { 0 };

        // The cache holds at least one whole episode, and no more than all slots can fill.
        let pages = (sampler_bytes - copy_bytes) / footprint.cache(PAGE_TOKENS);
        let cache_tokens =
            (pages as usize * PAGE_TOKENS).clamp(episode_tokens, slots * episode_tokens);

        parts.insert("cache", footprint.cache(cache_tokens));
        parts.insert("working", footprint.sampling(slots, knobs.max_tokens, bytes_for_copy));
        SamplerMemory { cache_tokens, has_copy, parts }
    }
}
