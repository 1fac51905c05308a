//! The built-in sampler as a policy.

use std::collections::BTreeSet;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use arc_model::{Adapter, Decoder, Request, Sampling};
use arc_ranks::Samplers;
use arc_rollout::{
    Agent, CancellationToken, EpisodeLoop, EpisodeSpec, EpisodeStart, FatalError, Policy, Reply,
    Segment, Trajectory,
};
use parking_lot::Mutex;

use crate::teachers::TeacherClients;
use crate::workers::Workers;

/// The built-in samplers of all ranks, with one adapter.
#[derive(Clone, Copy)]
pub struct LocalSampler<'a> {
    workers: Workers<'a>,
    decoder: &'a Decoder,
    adapter: Option<&'a Adapter>,
    temperature: f64,
}

/// Gets each episode with its index, or `None` if it failed through a fault of ours.
pub type Take<'a> = &'a mut (dyn FnMut(usize, Option<Trajectory>) -> Result<()> + Send);

impl<'a> Workers<'a> {
    /// Refuses a `sampler.memory_gb` that holds no episode.
    pub fn check_sampler(&self) -> Result<()> {
        self.hardware.episodes_at_once().map(drop)
    }

    pub fn sampler(
        self,
        decoder: &'a Decoder,
        adapter: Option<&'a Adapter>,
        temperature: f64,
    ) -> LocalSampler<'a> {
        LocalSampler { workers: self, decoder, adapter, temperature }
    }

    /// Plays episodes with any policy, and reports those that fail.
    pub fn play(
        &self,
        episodes: EpisodeLoop,
        policy: &dyn Policy,
        specs: &[EpisodeSpec],
        take: Take,
    ) -> Result<()> {
        episodes.play_all(policy, specs, |index, episode| {
            if let Err(error) = &episode {
                let id = specs[index].task.id();
                self.progress.warn(format!("an episode of {id} is left out: {error:#}"));
            }
            self.forward_signals();
            take(index, episode.ok())
        })
    }
}

impl LocalSampler<'_> {
    /// As [`Workers::play`]. `escalation` gives the answers that the budget has to demand.
    pub fn play(
        &self,
        episodes: EpisodeLoop,
        specs: &[EpisodeSpec],
        escalation: Option<&TeacherClients>,
        take: Take,
    ) -> Result<()> {
        // Handing a freed slot to the next episode would depend on which one ends first.
        let workers = self.workers;
        let lockstep = workers.hardware.config.sampler.deterministic;
        let wave_size = if lockstep { self.capacity()? } else { specs.len().max(1) };
        for (wave, specs) in specs.chunks(wave_size).enumerate() {
            let mut take = |index: usize, episode| take(wave * wave_size + index, episode);
            let mut play = |policy: &dyn Policy| workers.play(episodes, policy, specs, &mut take);
            self.serve(specs.len(), |policy| match escalation {
                Some(teachers) => teachers.with_policy(Some(policy), play),
                None => play(policy),
            })?;
        }
        Ok(())
    }

    /// Runs `work` with this as a policy for so many episodes.
    pub fn serve<T: Send>(
        &self,
        episodes: usize,
        work: impl FnOnce(&dyn Policy) -> Result<T> + Send,
    ) -> Result<T> {
        let Workers { hardware, followers, model, cancellation, .. } = self.workers;
        let (slots, lockstep) =
            (episodes.min(self.capacity()?), hardware.config.sampler.deterministic);
        let (max_tokens, stop_id) = (hardware.budget.max_tokens, model.format.stop_id());
        let spare_bytes = hardware.spare_bytes(slots.div_ceil(followers.ranks()), max_tokens);
        let temperature = self.temperature;
        let sampling = Sampling { slots, max_tokens, temperature, stop_id, spare_bytes, lockstep };
        self.workers.group(self.decoder).serve(self.adapter, sampling, |samplers| {
            let free = Mutex::new((0..slots).collect());
            work(&BuiltIn { samplers, cancellation, slots, free, lockstep })
        })
    }

    fn capacity(&self) -> Result<usize> {
        Ok(self.workers.hardware.episodes_at_once()? * self.workers.followers.ranks())
    }
}

struct BuiltIn<'a> {
    samplers: &'a Samplers<'a>,
    cancellation: &'a CancellationToken,
    slots: usize,
    free: Mutex<BTreeSet<usize>>,
    /// Each episode has the slot of its index, and not the first free one.
    lockstep: bool,
}

impl Policy for BuiltIn<'_> {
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
    policy: &'a BuiltIn<'a>,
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
}

impl Drop for Sampled<'_> {
    fn drop(&mut self) {
        self.policy.samplers.close(self.slot);
        self.policy.free.lock().insert(self.slot);
    }
}
