//! The built-in samplers of all ranks, as [`Inference`].

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, EngineSettings, EngineStats};
use arc_rollout::Policy;
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::EngineGroup;

use crate::setup::inference::{Inference, Wait, Work};
use crate::setup::slots::Slots;
use crate::setup::workers::Workers;

/// A GPU has none until a benchmark on one has shown their gain.
const DRAFT_TOKENS_ON_CPU: usize = 8;

pub(crate) struct BuiltIn<'a> {
    workers: Workers<'a>,
    engines: EngineGroup<'a>,
    purpose: Purpose,
    lockstep: bool,
    has_warned: bool,
    version: u64,
    continuous: Option<Arc<Slots<'a>>>,
}

impl<'a> BuiltIn<'a> {
    pub(crate) fn new(workers: Workers<'a>, decoder: &Decoder, purpose: Purpose) -> Result<Self> {
        let Workers { hardware, followers, model, progress, .. } = workers;
        let Config { sampler, eval, .. } = hardware.config;
        let memory = hardware.sampler_memory(purpose, workers.free_gpu_bytes())?;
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
        let lockstep = settings.lockstep;
        Ok(Self {
            workers,
            engines,
            purpose,
            lockstep,
            has_warned: false,
            version: 0,
            continuous: None,
        })
    }

    fn slots(&self, episodes: usize) -> Slots<'a> {
        let Workers { cancellation, model, .. } = self.workers;
        let count = episodes.min(self.engines.slots());
        Slots::new(count, self.lockstep, model.format.stop_ids(), cancellation)
    }

    fn serve_slots(&mut self, slots: &Slots, wait: Wait) -> Result<()> {
        let version = self.version;
        self.engines.serve(slots.concurrency(), |samplers| slots.relay(samplers, version, wait))?;
        self.warn_of_evictions();
        Ok(())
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

    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()> {
        self.version = version;
        self.engines.publish(adapter)
    }

    fn sample_for(&mut self, purpose: Purpose, trainers: &Decoder) -> Result<()> {
        self.sleep()?;
        *self = Self { has_warned: self.has_warned, ..Self::new(self.workers, trainers, purpose)? };
        Ok(())
    }

    fn serve(&mut self, episodes: usize, work: Work) -> Result<()> {
        let slots = self.slots(episodes);
        self.serve_slots(&slots, &mut || work(&slots))
    }

    fn continuous(&mut self, episodes: usize) -> Arc<dyn Policy + Send + 'a> {
        // RL's groups stay together, to share their prompts.
        let ranks = if self.purpose == Purpose::Rl { 1 } else { self.workers.followers.ranks() };
        let slots = Arc::new(self.slots(episodes).spread_over(ranks));
        self.continuous.insert(slots).clone()
    }

    fn resume(&mut self, wait: Wait) -> Result<()> {
        let slots = self.continuous.clone().context("there is no policy to resume")?;
        self.serve_slots(&slots, wait)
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
