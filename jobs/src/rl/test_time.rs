//! Test-time training: a few steps of RL on one puzzle's own examples.

use crate::loading::worker_group;
use arc_rollout::{EpisodeList, EpisodePool, FailureShare};
use std::path::Path;

use anyhow::Result;
use arc_data::puzzles::{Pair, Problem, Puzzle};
use arc_envs::EnvTask;
use arc_masking::Tokens;
use arc_model::Decoder;
use arc_settings::{Config, RlSettings};
use arc_trainer::Trainer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entropy_floor::EntropyFloor;
use super::group_sampler::{Draw, GroupSampler};
use super::groups::Groups;
use super::learner::Learner;
use crate::environments::Environments;
use crate::inference::Inference;
use crate::job::Job;

pub(crate) struct TestTimeTraining<'a> {
    pub(crate) job: &'a Job,
    pub(crate) environments: &'a Environments<'a>,
    pub(crate) decoder: &'a Decoder,
    /// Gets each step's episodes.
    pub(crate) folder: &'a Path,
}

/// What the training on a task did, and what it cost.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tuning {
    /// A step whose rewards are all alike makes none.
    pub(crate) updates: u64,
    /// The mean of each step.
    rewards: Vec<f64>,
    pub(crate) episodes: usize,
    pub(crate) tokens: usize,
    pub(crate) written_tokens: usize,
    /// Those of the episodes that went through a backward pass.
    pub(crate) trained_tokens: usize,
}

/// What decides the adapter that it gives, beside the checkpoint and the task.
pub(crate) fn tuning_facts(Config { submit, rl, optimizer, .. }: &Config) -> Value {
    let (ttt, RlSettings { loss, clip, mask, entropy, scaling, unfinished, updates, .. }) =
        (submit.ttt, rl);
    let rate = ttt.learning_rate.unwrap_or(rl.learning_rate);
    let of_loss = json!([loss, clip, mask, entropy, scaling, unfinished, updates]);
    json!([ttt.steps, ttt.groups, ttt.group_size, rate, of_loss, optimizer])
}

impl TestTimeTraining<'_> {
    /// `student` must sample as RL does. There is no KL term: the adapter is used for one task.
    pub(crate) fn train(
        &self,
        task: &EnvTask,
        trainer: &mut Trainer,
        student: &mut dyn Inference,
    ) -> Result<Tuning> {
        let config = &self.job.config;
        let exercises = leave_one_out(task);
        let (ttt, mut tuning, mut floor) =
            (config.submit.ttt, Tuning::default(), EntropyFloor::default());
        if exercises.is_empty() {
            return Ok(tuning);
        }
        let mut settings = config.rl.clone();
        (settings.group_size, settings.augment) = (ttt.group_size, true);
        (settings.kl, settings.shuffle_rewards) = (0.0, false);
        let (settings, has_segments) = (&settings, config.has_segments());
        let learner = Learner {
            workers: worker_group(self.job, self.decoder),
            settings,
            reference: None,
            has_segments,
        };
        let sampler = GroupSampler {
            settings,
            episodes: self.environments.episodes(),
            tasks: &self.environments.builders(&exercises)?,
            held_out: &[],
            mixture: None,
            probe_prompt: &Tokens::default(),
            progress: &self.job.host.progress,
            seed: config.run.seed,
            shaper: None,
        };
        let mut turns = (0..exercises.len()).cycle();
        for step in 1..=ttt.steps {
            let draws = (0..ttt.groups as u64)
                .zip(&mut turns)
                .map(|(draw, task)| sampler.draw(task, (step, draw)));
            student.publish(step, Some(trainer.adapter()))?;
            let mut groups = self.sample(sampler, &draws.collect::<Result<Vec<_>>>()?, student)?;
            student.sleep()?;
            groups.compute_advantages(settings);
            groups.save(&self.folder.join(format!("step-{step:06}.jsonl")))?;
            tuning.count(&groups);
            let rate = ttt.learning_rate.unwrap_or(settings.learning_rate);
            learner.update(trainer, learner.batches(&groups), rate, &mut floor)?;
        }
        Ok(Tuning { updates: trainer.updates(), ..tuning })
    }

    fn sample(
        &self,
        sampler: GroupSampler,
        draws: &[Draw],
        student: &mut dyn Inference,
    ) -> Result<Groups> {
        let specs: Vec<_> =
            draws.iter().flat_map(|draw| (0..draw.size).map(|index| draw.spec(index))).collect();
        let mut played = vec![None; specs.len()];
        {
            let list = EpisodeList::new(&specs, |index, episode| {
                played[index] = episode;
                Ok(())
            });
            let failures = FailureShare::new(specs.len());
            student.play(&EpisodePool::new(
                &list,
                sampler.episodes,
                failures,
                sampler.progress.warner(),
            ))?;
        }
        let mut played = played.into_iter();
        let all = draws
            .iter()
            .map(|draw| sampler.reward(draw, played.by_ref().take(draw.size).flatten().collect()));
        Ok(Groups { all: all.collect::<Result<_>>()? })
    }
}

impl Tuning {
    fn count(&mut self, groups: &Groups) {
        let mut rewards = Vec::new();
        for group in &groups.all {
            for each in &group.episodes {
                let segments = &each.episode.segments;
                let tokens: usize = segments.iter().map(|segment| segment.tokens.len()).sum();
                self.tokens += tokens;
                self.written_tokens +=
                    segments.iter().map(|own| own.sampler_logprobs.len()).sum::<usize>();
                self.trained_tokens += if group.is_mixed() && !each.is_masked { tokens } else { 0 };
                rewards.push(each.reward);
            }
        }
        self.episodes += rewards.len();
        self.rewards.push(rewards.iter().sum::<f64>() / rewards.len().max(1) as f64);
    }
}

/// For each example, a puzzle that has it as its test and the others as its examples.
fn leave_one_out(task: &EnvTask) -> Vec<EnvTask> {
    let Some(Problem { id, puzzle, .. }) = task.puzzle().filter(|own| own.puzzle.train.len() > 1)
    else {
        return Vec::new();
    };
    let without = |place| {
        let mut train = puzzle.train.clone();
        let Pair { input, output } = train.remove(place);
        let puzzle = Puzzle { train, test_inputs: vec![input] };
        let problem = Problem { id: id.clone(), puzzle, answers: Some(vec![output]) };
        EnvTask::new(task.env.clone(), problem)
    };
    (0..puzzle.train.len()).map(without).collect()
}
