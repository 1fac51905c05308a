//! The built-in samplers of all ranks, as [`Inference`].

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, EngineSettings, EngineStats};
use arc_rollout::{EpisodePool, Policy};
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::EngineGroup;

use crate::hardware::Hardware;
use crate::inference::slots::Slots;
use crate::inference::{Inference, Wait};
use crate::job::Job;

/// A GPU has none until a benchmark on one has shown their gain.
const DRAFT_TOKENS_ON_CPU: usize = 8;

pub(crate) struct BuiltIn<'a> {
    job: &'a Job,
    engines: EngineGroup<'a>,
    lockstep: bool,
    has_warned: bool,
    version: u64,
    /// It holds a published adapter, and has not slept since.
    is_awake: bool,
    continuous: Option<Arc<Slots<'a>>>,
}

impl<'a> BuiltIn<'a> {
    pub(crate) fn new(job: &'a Job, decoder: &Decoder, purpose: Purpose) -> Result<Self> {
        let Config { sampler, eval, .. } = &job.config;
        let hardware = Hardware::of(job);
        let model = &job.model;
        let memory = hardware.sampler_memory(purpose, job.free_gpu_bytes())?;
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
        let engines =
            EngineGroup::new(decoder, &job.host.followers, settings, job.host.progress.warner())?;
        let lockstep = settings.lockstep;
        Ok(Self {
            job,
            engines,
            lockstep,
            has_warned: false,
            version: 0,
            is_awake: false,
            continuous: None,
        })
    }

    fn slots(&self, episodes: usize) -> Slots<'a> {
        let Job { cancellation, model, .. } = self.job;
        let count = episodes.min(self.engines.slots());
        Slots::new(count, self.lockstep, model.format.stop_ids(), cancellation)
    }

    fn serve_slots(&mut self, slots: &Slots, wait: Wait) -> Result<()> {
        let version = self.version;
        self.engines.serve(slots.concurrency(), |samplers| slots.relay(samplers, version, wait))?;
        self.warn_of_evictions();
        Ok(())
    }

    /// A slot that has become free stays so until its wave ends. Which episodes share a batch, and so
    /// how their numbers are rounded, would otherwise depend on which episode ends first.
    fn play_in_waves(&mut self, pool: &EpisodePool) -> Result<()> {
        loop {
            let mut wave = pool.next_wave(self.engines.slots())?;
            if wave.is_empty() {
                return Ok(());
            }
            let slots = self.slots(wave.len());
            self.serve_slots(&slots, &mut || pool.play_wave(std::mem::take(&mut wave), &slots))?;
        }
    }

    fn warn_of_evictions(&mut self) {
        let EngineStats { evicted_tokens, prefilled_tokens, sampled_tokens, .. } =
            self.engines.stats();
        if !self.has_warned && 3 * evicted_tokens > prefilled_tokens + sampled_tokens {
            self.has_warned = true;
            self.job.host.progress.warn(format!(
                "the KV cache is too small for these episodes: {evicted_tokens} tokens were computed \
                 again; raise `sampler.memory_gb`, or lower `sampler.max_episodes`"
            ));
        }
    }
}

impl<'a> Inference<'a> for BuiltIn<'a> {
    fn read_adapter(&self, folder: &Path) -> Result<Adapter> {
        Adapter::read(folder, &self.job.model.shape, Hardware::of(self.job).runtime())
    }

    fn publish(&mut self, version: u64, adapter: Option<&Adapter>) -> Result<()> {
        self.version = version;
        self.is_awake = true;
        self.engines.publish(adapter)
    }

    fn is_ready(&self) -> bool {
        self.is_awake
    }

    fn sample_for(&mut self, purpose: Purpose, trainers: &Decoder) -> Result<()> {
        self.sleep()?;
        *self = Self { has_warned: self.has_warned, ..Self::new(self.job, trainers, purpose)? };
        Ok(())
    }

    fn play(&mut self, pool: &EpisodePool) -> Result<()> {
        if self.lockstep {
            return self.play_in_waves(pool);
        }
        if pool.max_at_once() == 0 {
            return Ok(());
        }
        let mut slots = self.slots(pool.max_at_once());
        // A queue of unknown size may fill only a few slots, which should not all be on one rank.
        if !pool.has_known_size() {
            slots = slots.spread_over(self.job.host.followers.ranks());
        }
        self.serve_slots(&slots, &mut || pool.play_all(&slots))
    }

    fn continuous(&mut self, episodes: usize) -> Arc<dyn Policy + Send + 'a> {
        let slots = Arc::new(self.slots(episodes));
        self.continuous.insert(slots).clone()
    }

    fn resume(&mut self, wait: Wait) -> Result<()> {
        let slots = self.continuous.clone().context("there is no policy to resume")?;
        self.serve_slots(&slots, wait)
    }

    fn sleep(&mut self) -> Result<()> {
        self.is_awake = false;
        self.engines.sleep()
    }

    fn stats(&self) -> Option<EngineStats> {
        Some(self.engines.stats())
    }
}
