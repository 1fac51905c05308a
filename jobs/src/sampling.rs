//! The built-in sampler as a policy.

use std::collections::BTreeSet;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use arc_files::bad_input;
use arc_model::{Adapter, Footprint, Request, Sampling};
use arc_ranks::{Samplers, WorkerGroup};
use arc_rollout::{
    Agent, CancellationToken, Environment, Episode, FatalError, Game, Policy, Reply, Segment,
};
use parking_lot::Mutex;

use crate::faculty::Faculty;
use crate::job::Job;

/// A model that plays.
#[derive(Clone, Copy)]
pub(crate) struct Student<'a> {
    pub(crate) workers: WorkerGroup<'a>,
    pub(crate) adapter: Option<&'a Adapter>,
    pub(crate) temperature: f64,
    /// Whoever gives its forced answers, if the config has someone.
    pub(crate) faculty: Option<&'a Faculty<'a>>,
}

/// Gets each game's index and episode, which is `None` if it failed through a fault of ours.
pub(crate) type Take<'a> = &'a mut (dyn FnMut(usize, Option<Episode>) -> Result<()> + Send);

impl Job {
    /// How many episodes one rank's sampler has room for.
    pub(crate) fn episodes_at_once(&self) -> Result<usize> {
        let bytes_per_token = self.shape.cached_per_token() * self.runtime().bytes_per_number();
        let each_gb = (bytes_per_token * self.budget.max_tokens) as f64 / f64::from(1 << 30);
        let fitting = (self.config.sampler.memory_gb / each_gb) as usize;
        if fitting == 0 {
            let message = format!(
                "one episode's cache takes {each_gb:.3} GiB, more than `sampler.memory_gb`"
            );
            return Err(bad_input(message, "raise it, or lower `episode.max_tokens`"));
        }
        Ok(fitting.min(self.config.sampler.max_episodes))
    }

    /// What a cache of that size leaves of `sampler.memory_gb`.
    pub(crate) fn spare_bytes(&self, slots: usize, max_tokens: usize) -> u64 {
        let cache =
            Footprint { config: &self.shape, runtime: self.runtime() }.cache(slots * max_tokens);
        ((self.config.sampler.memory_gb * f64::from(1 << 30)) as u64).saturating_sub(cache)
    }

    /// Plays the games with the built-in samplers of all ranks.
    pub(crate) fn play(
        &self,
        environment: Environment,
        student: Student,
        games: &[Game],
        take: Take,
    ) -> Result<()> {
        let (room, lockstep) =
            (self.episodes_at_once()? * self.followers.ranks(), self.config.sampler.deterministic);
        // Handing a freed slot to the next game would depend on which episode ends first.
        let wave_size = if lockstep { room } else { games.len().max(1) };
        for (wave, games) in games.chunks(wave_size).enumerate() {
            let faculty = student.faculty;
            self.with_sampler(student, games, |policy| {
                let mut take = |index: usize, episode| take(wave * wave_size + index, episode);
                let mut play =
                    |policy: &dyn Policy| self.play_with(environment, policy, games, &mut take);
                match faculty {
                    Some(faculty) => faculty.with_policy(Some(policy), play),
                    None => play(policy),
                }
            })?;
        }
        Ok(())
    }

    /// Runs `work` with the student as a policy for those games.
    pub(crate) fn with_sampler<T: Send>(
        &self,
        student: Student,
        games: &[Game],
        work: impl FnOnce(&dyn Policy) -> Result<T> + Send,
    ) -> Result<T> {
        let (ranks, lockstep) = (self.followers.ranks(), self.config.sampler.deterministic);
        let slots = games.len().min(self.episodes_at_once()? * ranks);
        let (max_tokens, stop_id) = (self.budget.max_tokens, self.format.stop_id());
        let spare_bytes = self.spare_bytes(slots.div_ceil(ranks), max_tokens);
        let temperature = student.temperature;
        let sampling = Sampling { slots, max_tokens, temperature, stop_id, spare_bytes, lockstep };
        student.workers.serve(student.adapter, sampling, |samplers| {
            let (free, seated) =
                (Mutex::new((0..slots).collect()), if lockstep { games } else { &[] });
            work(&BuiltIn { samplers, halt: &self.cancellation, slots, free, seated })
        })
    }

    /// Plays the games, and reports those that fail.
    pub(crate) fn play_with(
        &self,
        environment: Environment,
        policy: &dyn Policy,
        games: &[Game],
        take: Take,
    ) -> Result<()> {
        environment.play_all(policy, games, |index, episode| {
            if let Err(error) = &episode {
                let id = games[index].task_id;
                self.progress.warn(format!("an episode of {id} is left out: {error:#}"));
            }
            self.heed_followers();
            take(index, episode.ok())
        })
    }
}

struct BuiltIn<'a> {
    samplers: &'a Samplers<'a>,
    cancellation: &'a CancellationToken,
    slots: usize,
    free: Mutex<BTreeSet<usize>>,
    /// Games that have the slot of their index. Others take the first free one.
    seated: &'a [Game<'a>],
}

impl Policy for BuiltIn<'_> {
    fn concurrency(&self) -> usize {
        self.slots
    }

    fn begin<'a>(&'a self, game: &Game<'a>) -> Result<Box<dyn Agent + 'a>> {
        let seat = self.seated.iter().position(|seated| std::ptr::eq(seated, game));
        let slot = seat
            .or_else(|| self.free.lock().pop_first())
            .context("the sampler has no free slot")?;
        Ok(Box::new(Sampled { policy: self, slot, seed: game.seed }))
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
