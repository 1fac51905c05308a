//! Simulates RL without a model, to find its hours and how busy each GPU is.
//!
//! Every decision is made by the code that makes it in a real run: which groups start and which a
//! step takes, which sampler admits an episode, what each step of a sampler runs and evicts, and
//! which rank trains on which episode. The work that results is counted, and `costs.rs` turns it into
//! time. One thread drives it all by a simulated clock, in place of the episodes' threads.

mod sampler;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result};
use arc_model::PAGE_TOKENS;
use arc_rollout::{Admission, Capacity, GroupHint};
use arc_trainer::{Sample, balance_by_flops};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use self::sampler::{SimulatedEpisode, SimulatedSampler};
use super::episodes::GroupLengths;
use super::rl_setup::RlSetup;
use crate::rl::group_queue::{GroupId, GroupQueue, StepQuota};

/// Stands in for the step in the ids of held-out groups.
const HELD_OUT_STEP: u64 = 0;

/// What a simulation of RL has found. The field names are the keys of its JSON output.
#[derive(Clone, Debug, Serialize)]
pub struct SimulatedRl {
    /// With the checks on held-out tasks, and without evaluations.
    pub hours: f64,
    /// For each GPU, the share of the time in which it has work. The trainers come first.
    pub busy_shares: Vec<f64>,
    /// The mean share of the KV cache that a sampler's step reads.
    pub cache_fill: f64,
    /// The mean number of episodes that a sampler's step runs.
    pub episodes_at_once: f64,
    /// The tokens that are prefilled for each that is sampled: prompts, and contexts read again.
    pub prefilled_per_sampled: f64,
    pub episodes_per_step: f64,
    pub trained_groups_per_step: f64,
    /// The mean of the tokens that the steps' episodes have written.
    pub written_tokens: f64,
    /// The most steps between a group's start and its update.
    pub staleness: u64,
}

struct Simulation<'a> {
    setup: &'a RlSetup<'a>,
    /// The number of real tokens that each simulated token stands for.
    stride: usize,
    /// The simulated time, in seconds.
    now: f64,
    queue: GroupQueue<SimulatedGroup>,
    admission: Arc<Admission>,
    /// See [`GroupHint::job_episodes`].
    job_episodes: usize,
    samplers: Vec<SimulatedSampler<'a>>,
    playing: HashMap<GroupId, SimulatedGroup>,
    /// The episodes that wait for admission, each with its position in its group.
    waiting: VecDeque<(GroupId, usize)>,
    groups_drawn: u32,
    /// By rank.
    training_seconds: Vec<f64>,
}

struct SimulatedGroup {
    id: GroupId,
    /// The token that the group's prompt consists of. No other group has it.
    prompt_token: u32,
    lengths: GroupLengths,
    is_mixed: bool,
    unfinished: usize,
}

/// Takes all of `rl.steps`, with `held_out_tasks` to play at each checkpoint. A simulated token
/// stands for `stride` real ones, which must divide a page of the KV cache.
pub(super) fn simulate(
    setup: &RlSetup,
    held_out_tasks: usize,
    stride: usize,
) -> Result<SimulatedRl> {
    let mut simulation = Simulation::new(setup, stride);
    let mut taken = Vec::new();
    let mut staleness = 0;

    simulation.play_held_out(held_out_tasks)?;
    for step in 1..=setup.config.rl.steps {
        simulation.queue.begin(step);
        let groups = simulation.sample_until(|simulation| simulation.queue.take())?;
        simulation.update(&groups);
        if held_out_tasks > 0 && setup.checks_after(step) {
            simulation.play_held_out(held_out_tasks)?;
            simulation.pause_for(0.0);
        }

        staleness = groups.iter().map(|group| step - group.id.step).fold(staleness, u64::max);
        taken.extend(groups);
    }
    Ok(simulation.summarise(&taken, staleness))
}

impl<'a> Simulation<'a> {
    fn new(setup: &'a RlSetup<'a>, stride: usize) -> Self {
        let config = setup.config;
        let quota = StepQuota::of(config, config.rl.steps);
        let Capacity { slots, tokens } = setup.sampling.capacity;
        let job_episodes = quota.most_in_play() * config.rl.group_size;

        // The lengths are rounded to whole simulated tokens, so the longest context needs a spare page.
        let max_tokens = setup.max_tokens.next_multiple_of(PAGE_TOKENS) + 2 * PAGE_TOKENS;
        let slots = if setup.has_servers {
            slots
        } else {
            slots.min(job_episodes.div_ceil(setup.samplers))
        };
        let capacity =
            Capacity { slots, tokens: tokens.clamp(max_tokens, slots * max_tokens) / stride };
        let new_sampler = |_| SimulatedSampler::new(&setup.sampling, capacity, stride);

        Self {
            setup,
            stride,
            now: 0.0,
            queue: GroupQueue::new(quota),
            admission: Admission::new(vec![capacity; setup.samplers], setup.max_tokens / stride),
            job_episodes,
            samplers: (0..setup.samplers).map(new_sampler).collect(),
            playing: HashMap::new(),
            waiting: VecDeque::new(),
            groups_drawn: 0,
            training_seconds: vec![0.0; setup.trainers],
        }
    }

    fn play_held_out(&mut self, tasks: usize) -> Result<()> {
        for number in 0..tasks as u64 {
            let id = GroupId { step: HELD_OUT_STEP, number };
            self.enqueue(id, self.setup.config.rl.validation_samples);
        }
        self.sample_until(|simulation| {
            simulation.playing.keys().all(|id| id.step != HELD_OUT_STEP).then_some(())
        })
    }

    /// Samples until `ready` returns something. It is asked after each turn that ends.
    fn sample_until<T>(&mut self, ready: impl Fn(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            self.admit_episodes();
            if let Some(result) = ready(self) {
                return Ok(result);
            }
            self.sample_a_turn(f64::INFINITY)
                .context("the simulated samplers have nothing to do")?;
        }
    }

    /// Steps the samplers, always the one whose clock is earliest, until a turn ends. Returns `None`
    /// if they fall idle or reach the `deadline` first.
    fn sample_a_turn(&mut self, deadline: f64) -> Option<()> {
        loop {
            let busy = self.samplers.iter_mut().filter(|sampler| !sampler.is_idle());
            let sampler = busy.min_by(|a, b| a.clock.total_cmp(&b.clock))?;
            if sampler.clock >= deadline {
                return None;
            }
            if let Some(groups_of_ended) = sampler.step() {
                self.now = self.now.max(sampler.clock);
                groups_of_ended.into_iter().for_each(|id| self.finish_episode(id));
                return Some(());
            }
        }
    }

    /// As in the episode pool, a group is taken from the queue only when no episode is waiting.
    fn admit_episodes(&mut self) {
        loop {
            if self.waiting.is_empty()
                && self.has_free_slot()
                && let Some(id) = self.queue.admit()
            {
                self.enqueue(id, self.setup.config.rl.group_size);
            }
            let Some(&(id, position)) = self.waiting.front() else { return };

            let SimulatedGroup { prompt_token, ref lengths, .. } = self.playing[&id];
            let size = lengths.written.len();
            let hint =
                GroupHint { key: (id.step, id.number), size, job_episodes: self.job_episodes };
            let Some(seat) = self.admission.try_admit(Some(hint)) else { return };

            let simulated = |tokens: usize| ((tokens + self.stride / 2) / self.stride).max(1);
            let context = vec![prompt_token; simulated(lengths.prompt)];
            let unwritten = simulated(lengths.written[position]);
            let sampler = &mut self.samplers[seat.sampler];
            sampler.start(SimulatedEpisode { group: id, seat, context, unwritten }, self.now);
            self.waiting.pop_front();
        }
    }

    /// The episode pool has a thread for each slot. Call this only while no episode is waiting.
    fn has_free_slot(&self) -> bool {
        let running: usize = self.playing.values().map(|group| group.unfinished).sum();
        running < self.admission.slots()
    }

    /// Draws a group. The n-th training group is the same in every simulation with this seed that has
    /// no held-out tasks.
    fn enqueue(&mut self, id: GroupId, size: usize) {
        self.groups_drawn += 1;
        let mut random = ChaCha8Rng::seed_from_u64(self.setup.config.run.seed);
        random.set_stream(self.groups_drawn.into());

        let group = SimulatedGroup {
            id,
            prompt_token: self.groups_drawn,
            lengths: self.setup.episodes.draw_group(size, &mut random),
            is_mixed: random.random_bool(self.setup.trained_share()),
            unfinished: size,
        };
        self.playing.insert(id, group);
        self.waiting.extend((0..size).map(|position| (id, position)));
    }

    fn finish_episode(&mut self, id: GroupId) {
        let Some(mut group) = self.playing.remove(&id) else { return };
        group.unfinished -= 1;
        if group.unfinished > 0 {
            self.playing.insert(id, group);
        } else if id.step != HELD_OUT_STEP {
            let is_mixed = group.is_mixed;
            self.queue.finish(id, group, is_mixed);
        }
    }

    /// Trains on the mixed ones of `groups`. The update lasts as long as the busiest rank needs.
    fn update(&mut self, groups: &[SimulatedGroup]) {
        let mixed: Vec<_> = groups.iter().filter(|group| group.is_mixed).collect();
        let mut update_seconds: f64 = 0.0;
        for (rank, seconds) in self.seconds_by_rank(&mixed).into_iter().enumerate() {
            self.training_seconds[rank] += seconds;
            update_seconds = update_seconds.max(seconds);
        }
        self.pause_for(update_seconds);
    }

    /// Lets the trainers work for `seconds`. Servers sample meanwhile, and the built-in sampler sleeps.
    fn pause_for(&mut self, seconds: f64) {
        let end = self.now + seconds;
        if self.setup.has_servers {
            self.admit_episodes();
            while self.sample_a_turn(end).is_some() {
                self.admit_episodes();
            }
            let has_updated = seconds > 0.0;
            self.samplers.iter_mut().for_each(|server| server.version += u32::from(has_updated));
        } else {
            self.samplers.iter_mut().for_each(|sampler| sampler.sleep_until(end));
        }
        self.now = end;
    }

    fn seconds_by_rank(&self, groups: &[&SimulatedGroup]) -> Vec<f64> {
        let mut samples = Vec::new();
        let mut origins = Vec::new();
        for group in groups {
            let prompt = group.lengths.prompt;
            for &written in &group.lengths.written {
                let mut weights = vec![1.0; prompt + written];
                weights[..prompt].fill(0.0);
                let ids = vec![group.prompt_token; prompt + written];
                samples.push(Sample { ids, weights, reinforcement: None });
                origins.push((group, written));
            }
        }

        let training = &self.setup.training;
        let seconds_of = |share: Vec<usize>| {
            let parts = share.chunk_by(|&a, &b| origins[a].0.id == origins[b].0.id);
            let seconds_of_part = |part: &[usize]| {
                let written: Vec<usize> = part.iter().map(|&index| origins[index].1).collect();
                training.group_seconds(origins[part[0]].0.lengths.prompt, &written)
            };
            parts.map(seconds_of_part).sum()
        };
        let shares = balance_by_flops(&samples, self.setup.trainers, training.flops);
        shares.into_iter().map(seconds_of).collect()
    }

    fn summarise(&self, taken: &[SimulatedGroup], staleness: u64) -> SimulatedRl {
        let setup = self.setup;
        let mut busy_seconds = self.training_seconds.clone();
        for (rank, sampler) in self.samplers.iter().enumerate() {
            if setup.has_servers {
                busy_seconds.extend(vec![sampler.totals.busy_seconds; setup.gpus_each()]);
            } else {
                busy_seconds[rank] += sampler.totals.busy_seconds;
            }
        }
        busy_seconds.resize(setup.all_gpus, 0.0);

        let total = |of: fn(&SimulatedSampler) -> f64| self.samplers.iter().map(of).sum::<f64>();
        let sampling_seconds = total(|sampler| sampler.totals.busy_seconds);
        let written: Vec<usize> =
            taken.iter().flat_map(|group| group.lengths.written.clone()).collect();
        let steps = setup.config.rl.steps as f64;
        SimulatedRl {
            hours: self.now / 3600.0,
            busy_shares: busy_seconds.iter().map(|seconds| seconds / self.now).collect(),
            cache_fill: total(|sampler| sampler.totals.full_seconds) / sampling_seconds,
            episodes_at_once: total(|sampler| sampler.totals.episode_seconds) / sampling_seconds,
            prefilled_per_sampled: total(|sampler| sampler.prefilled_tokens() as f64)
                / total(|sampler| sampler.sampled_tokens() as f64),
            episodes_per_step: written.len() as f64 / steps,
            trained_groups_per_step: taken.iter().filter(|group| group.is_mixed).count() as f64
                / steps,
            written_tokens: written.iter().sum::<usize>() as f64 / written.len() as f64,
            staleness,
        }
    }
}
