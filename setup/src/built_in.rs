//! The built-in samplers of all ranks, as [`Inference`].

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, EngineSettings, EngineStats, Request};
use arc_ranks::{EngineGroup, Samplers};
use arc_rollout::{
    Agent, CancellationToken, EpisodeStart, FatalError, Policy, Reply, Segment, episode_seed,
};
use arc_settings::{Config, Purpose};
use parking_lot::Mutex;

use crate::inference::{Inference, Work};
use crate::workers::Workers;

/// A GPU has none until a benchmark on one has shown their gain.
const DRAFT_TOKENS_ON_CPU: usize = 8;

pub(crate) struct BuiltIn<'a> {
    workers: Workers<'a>,
    engines: EngineGroup<'a>,
    lockstep: bool,
    has_warned: bool,
}

impl<'a> BuiltIn<'a> {
    pub(crate) fn new(workers: Workers<'a>, decoder: &Decoder, purpose: Purpose) -> Result<Self> {
        let Workers { hardware, followers, model, progress, .. } = workers;
        let Config { sampler, eval, .. } = hardware.config;
        let memory = hardware.sampler_memory(workers.free_gpu_bytes())?;
        let mut settings = EngineSettings::new(
            sampler.max_episodes,
            hardware.budget.max_tokens,
            model.format.stop_id(),
        )
        .with_stop_ids(model.format.stop_ids());
        (settings.cache_tokens, settings.copy_weights) = (memory.cache_tokens, memory.has_copy);
        (settings.graphs, settings.lockstep) = (sampler.graphs, sampler.deterministic);
        let usual = if decoder.runtime().is_gpu() { 0 } else { DRAFT_TOKENS_ON_CPU };
        settings.draft_tokens = sampler.draft_tokens.unwrap_or(usual);
        if purpose == Purpose::Eval {
            (settings.temperature, settings.truncation) = (eval.temperature, eval.truncation());
        }
        let engines = EngineGroup::new(decoder, followers, settings, progress.warner())?;
        Ok(Self { workers, engines, lockstep: settings.lockstep, has_warned: false })
    }

    fn warn_of_evictions(&mut self) {
        let EngineStats { evicted_tokens, prefilled_tokens, sampled_tokens, .. } =
            self.engines.stats();
        if !self.has_warned && 3 * evicted_tokens > prefilled_tokens + sampled_tokens {
            self.has_warned = true;
            self.workers.progress.warn(format!(
                "the KV cache is too small for these episodes: {evicted_tokens} tokens were computed \
                 again; raise `sampler.memory_gb`, or lower `sampler.max_episodes`"
            ));
        }
    }
}

impl<'a> Inference<'a> for BuiltIn<'a> {
    fn read_adapter(&self, folder: &Path) -> Result<Adapter> {
        Adapter::read(folder, &self.workers.model.shape, self.workers.runtime())
    }

    fn publish(&mut self, _: u64, adapter: Option<&Adapter>) -> Result<()> {
        self.engines.publish(adapter)
    }

    fn serve(&mut self, episodes: usize, work: Work) -> Result<()> {
        let (slots, lockstep) = (episodes.min(self.engines.slots()), self.lockstep);
        let cancellation = self.workers.cancellation;
        self.engines.serve(slots, |samplers| {
            let free = Mutex::new((0..slots).collect());
            work(&Slots { samplers, cancellation, slots, free, lockstep })
        })?;
        self.warn_of_evictions();
        Ok(())
    }

    /// Handing a freed slot to the next episode would depend on which one ends first.
    fn wave(&self) -> usize {
        if self.lockstep { self.engines.slots() } else { usize::MAX }
    }

    fn sleep(&mut self) -> Result<()> {
        self.engines.sleep()
    }

    fn stats(&self) -> Option<EngineStats> {
        Some(self.engines.stats())
    }
}

struct Slots<'a> {
    samplers: &'a Samplers<'a>,
    cancellation: &'a CancellationToken,
    slots: usize,
    free: Mutex<BTreeSet<usize>>,
    /// Each episode has the slot of its index, and not the first free one.
    lockstep: bool,
}

impl Policy for Slots<'_> {
    fn concurrency(&self) -> usize {
        self.slots
    }

    fn start<'a>(&'a self, episode: EpisodeStart<'a>) -> Result<Box<dyn Agent + 'a>> {
        let slot = if self.lockstep { Some(episode.index) } else { self.free.lock().pop_first() };
        let slot = slot.context("the sampler has no free slot")?;
        Ok(Box::new(Sampled { policy: self, slot, seed: episode.seed }))
    }
}

struct Sampled<'a> {
    policy: &'a Slots<'a>,
    slot: usize,
    seed: u64,
}

impl Agent for Sampled<'_> {
    fn reply(&mut self, segment: &Segment, max_tokens: usize) -> Result<Reply> {
        let (ids, (reply, replied)) = (segment.tokens.ids().to_vec(), channel());
        self.policy
            .samplers
            .submit(Request { slot: self.slot, seed: self.seed, ids, max_tokens }, reply)?;
        let completion = self.policy.cancellation.receive(&replied)?;
        let completion =
            completion.ok_or_else(|| FatalError("the sampler has stopped".to_owned()))?;
        Ok(Reply::Sampled { ids: completion.ids, logprobs: completion.logprobs })
    }

    fn next_segment(&mut self) {
        self.seed = episode_seed("segment", &[self.seed]);
    }
}

impl Drop for Sampled<'_> {
    fn drop(&mut self) {
        self.policy.samplers.close(self.slot);
        self.policy.free.lock().insert(self.slot);
    }
}
