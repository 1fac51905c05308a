//! [`Inference`] by the built-in sampler, which runs an engine on each of the trainer's ranks.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, EngineSettings, EngineStats};
use arc_rollout::{Admission, Capacity, EpisodePool, Policy};
use arc_settings::{Config, Purpose};
use arc_trainer::ranks::EngineGroup;

use super::sampler::{Inference, Wait};
use super::slots::Slots;
use crate::hardware::Hardware;
use crate::job::Job;

/// The default number of draft tokens for speculative decoding. On a GPU the default is 0, as long as no
/// benchmark there has shown a gain.
const DRAFT_TOKENS_ON_CPU: usize = 8;

pub(crate) struct BuiltIn<'a> {
    job: &'a Job,
    engines: EngineGroup<'a>,
    /// `sampler.deterministic`: episodes are played in fixed waves, whose turns are batched in lockstep.
    lockstep: bool,
    has_warned_of_evictions: bool,
    /// The number of steps that the published adapter has taken.
    version: u64,
    /// The engines hold a published adapter, and have not slept since.
    is_awake: bool,
    /// The policy that [`Inference::continuous`] has last returned.
    continuous: Option<Arc<Slots<'a>>>,
}

/// The sampler draws tokens as `purpose` says, and has as much memory as `memory_of` gets.
fn engine_settings(
    job: &Job,
    decoder: &Decoder,
    purpose: Purpose,
    memory_of: Purpose,
) -> Result<EngineSettings> {
    let Config { sampler, eval, .. } = &job.config;
    let format = &job.model.format;
    let hardware = Hardware::of(job);
    let memory = hardware.sampler_memory(memory_of, job.free_gpu_bytes())?;
    let default_draft_tokens = if decoder.runtime().is_gpu() { 0 } else { DRAFT_TOKENS_ON_CPU };

    let mut settings =
        EngineSettings::new(sampler.max_episodes, hardware.budget.max_tokens, format.stop_id())
            .with_stop_ids(format.stop_ids());
    settings.cache_tokens = memory.cache_tokens;
    settings.copy_weights = memory.has_copy;
    settings.graphs = sampler.graphs;
    settings.lockstep = sampler.deterministic;
    settings.draft_tokens = sampler.draft_tokens.unwrap_or(default_draft_tokens);
    if purpose == Purpose::Eval {
        settings.temperature = eval.temperature;
        settings.truncation = eval.truncation();
    }
    Ok(settings)
}

impl<'a> BuiltIn<'a> {
    pub(crate) fn new(job: &'a Job, decoder: &Decoder, purpose: Purpose) -> Result<Self> {
        Self::start(job, decoder, engine_settings(job, decoder, purpose, purpose)?)
    }

    /// A sampler for evaluations that takes turns with a trainer, and so has only RL's memory.
    pub(crate) fn beside_trainer(job: &'a Job, decoder: &Decoder) -> Result<Self> {
        Self::start(job, decoder, engine_settings(job, decoder, Purpose::Eval, Purpose::Rl)?)
    }

    fn start(job: &'a Job, decoder: &Decoder, settings: EngineSettings) -> Result<Self> {
        let engines =
            EngineGroup::new(decoder, &job.host.followers, settings, job.host.progress.warner())?;
        Ok(Self {
            job,
            engines,
            lockstep: settings.lockstep,
            has_warned_of_evictions: false,
            version: 0,
            is_awake: false,
            continuous: None,
        })
    }

    /// A policy for up to this many episodes at once.
    fn slots(&self, episodes: usize) -> Slots<'a> {
        let Job { cancellation, model, .. } = self.job;
        let EngineSettings { cache_tokens, max_tokens, .. } = self.engines.settings();
        let slots_by_rank = self.engines.divide_slots(episodes.min(self.engines.slots()));

        let capacities =
            slots_by_rank.iter().map(|&slots| Capacity { slots, tokens: cache_tokens });
        let admission = (!self.lockstep).then(|| Admission::new(capacities, max_tokens));
        Slots::new(&slots_by_rank, admission, model.format.stop_ids(), cancellation)
    }

    /// Runs the engines, which answer the requests of `slots`, until `wait` returns.
    fn serve_slots(&mut self, slots: &Slots, wait: Wait) -> Result<()> {
        let version = self.version;
        self.engines.serve(slots.concurrency(), |samplers| slots.relay(samplers, version, wait))?;
        self.warn_of_evictions();
        Ok(())
    }

    /// A slot whose episode has ended stays empty until the wave ends. Which episodes share a batch, and
    /// so how their numbers are rounded, would otherwise depend on which episode ends first.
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
        let is_wasteful = 3 * evicted_tokens > prefilled_tokens + sampled_tokens;
        if is_wasteful && !self.has_warned_of_evictions {
            self.has_warned_of_evictions = true;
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

    fn sample_for(&mut self, purpose: Purpose, trainer_model: &Decoder) -> Result<()> {
        self.sleep()?;
        let restarted = Self::new(self.job, trainer_model, purpose)?;
        *self = Self { has_warned_of_evictions: self.has_warned_of_evictions, ..restarted };
        Ok(())
    }

    fn play(&mut self, pool: &EpisodePool) -> Result<()> {
        if self.lockstep {
            return self.play_in_waves(pool);
        }
        if pool.max_at_once() == 0 {
            return Ok(());
        }
        let slots = self.slots(pool.max_at_once());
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
