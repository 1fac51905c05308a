//! Test-time training: a few steps of RL on one puzzle's own examples.
//!
//! Each example in turn becomes the test of a practice puzzle, whose answer is therefore known.

use std::path::Path;

use anyhow::Result;
use arc_data::puzzles::{Pair, Problem, Puzzle};
use arc_envs::EnvTask;
use arc_masking::Tokens;
use arc_model::Decoder;
use arc_rollout::{EpisodeList, EpisodePool, FailureShare};
use arc_settings::{Config, RlSettings};
use arc_trainer::Trainer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::entropy_floor::EntropyFloor;
use super::group_queue::GroupId;
use super::group_sampler::{Assignment, Draw, GroupSampler};
use super::groups::Groups;
use super::learner::Learner;
use crate::datasets::Solutions;
use crate::environments::Environments;
use crate::inference::Inference;
use crate::job::Job;
use crate::loading::worker_group;

pub(crate) struct TestTimeTraining<'a> {
    pub(crate) job: &'a Job,
    pub(crate) environments: &'a Environments<'a>,
    pub(crate) decoder: &'a Decoder,
    /// Where each step's episodes are written.
    pub(crate) folder: &'a Path,
}

/// What the test-time training on one task did, and what it cost.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tuning {
    /// The number of optimiser updates. A step without a mixed group makes no update.
    pub(crate) updates: u64,
    /// The mean reward of each step.
    rewards: Vec<f64>,
    pub(crate) episodes: usize,
    /// All tokens of the episodes, prompts and tool results included.
    pub(crate) tokens: usize,
    /// The tokens that the model wrote.
    pub(crate) written_tokens: usize,
    /// All tokens of the episodes that went through a backward pass.
    pub(crate) trained_tokens: usize,
}

/// The settings that decide which adapter test-time training gives for a checkpoint and a task.
pub(crate) fn tuning_facts(config: &Config) -> Value {
    let ttt = config.submit.ttt;
    let rl = &config.rl;
    let loss_settings =
        json!([rl.loss, rl.clip, rl.mask, rl.entropy, rl.scaling, rl.unfinished, rl.updates]);
    let learning_rate = learning_rate(config);
    json!([ttt.steps, ttt.groups, ttt.group_size, learning_rate, loss_settings, config.optimizer])
}

fn learning_rate(config: &Config) -> f64 {
    config.submit.ttt.learning_rate.unwrap_or(config.rl.learning_rate)
}

/// The `[rl]` section as test-time training uses it. There is no KL term, because the adapter is used
/// for one task only, and there is no teacher.
fn rl_settings(config: &Config) -> RlSettings {
    let mut settings = config.rl.clone();
    settings.group_size = config.submit.ttt.group_size;
    settings.augment = true;
    settings.kl = 0.0;
    settings.shuffle_rewards = false;
    settings.distill = Default::default();
    settings
}

impl TestTimeTraining<'_> {
    /// Trains the adapter of `trainer` on the examples of `task`. `student` must be set to sample as
    /// RL does.
    pub(crate) fn train(
        &self,
        task: &EnvTask,
        trainer: &mut Trainer,
        student: &mut dyn Inference,
    ) -> Result<Tuning> {
        let exercises = leave_one_out(task);
        if exercises.is_empty() {
            return Ok(Tuning::default());
        }

        let config = &self.job.config;
        let settings = &rl_settings(config);
        let learner = Learner {
            workers: worker_group(self.job, self.decoder),
            settings,
            reference: None,
            teacher: None,
            has_segments: config.has_segments(),
        };
        let sampler = GroupSampler {
            settings,
            episodes: self.environments.episodes(),
            tasks: &self.environments.builders(&exercises)?,
            held_out: &[],
            mixture: None,
            solutions: &Solutions::new(),
            probe_prompt: &Tokens::default(),
            progress: &self.job.host.progress,
            seed: config.run.seed,
            shaper: None,
        };

        let ttt = config.submit.ttt;
        let mut tuning = Tuning::default();
        let mut entropy_floor = EntropyFloor::default();
        let mut exercises_in_turn = (0..exercises.len()).cycle();
        for step in 1..=ttt.steps {
            let mut draws = Vec::new();
            for (number, exercise) in (0..ttt.groups as u64).zip(&mut exercises_in_turn) {
                let assignment = Assignment { task: exercise, hint_share: 0.0 };
                draws.push(sampler.draw(assignment, GroupId { step, number })?);
            }

            student.publish(step, Some(trainer.adapter()))?;
            let mut groups = play_groups(sampler, &draws, student)?;
            student.sleep()?;

            groups.compute_advantages(settings);
            groups.save(&self.folder.join(format!("step-{step:06}.jsonl")))?;
            tuning.add_step(&groups);

            let batches = learner.batches(&groups);
            learner.update(trainer, batches, learning_rate(config), &mut entropy_floor)?;
        }
        Ok(Tuning { updates: trainer.updates(), ..tuning })
    }
}

/// Plays every episode of `draws`, and gives each its reward.
fn play_groups(
    sampler: GroupSampler,
    draws: &[Draw],
    student: &mut dyn Inference,
) -> Result<Groups> {
    let mut specs = Vec::new();
    for draw in draws {
        specs.extend((0..draw.size).map(|position| draw.spec(position)));
    }

    // An episode that fails stays `None`.
    let mut played = vec![None; specs.len()];
    {
        let list = EpisodeList::new(&specs, |index, episode| {
            played[index] = episode;
            Ok(())
        });
        let failures = FailureShare::new(specs.len());
        let pool = EpisodePool::new(&list, sampler.episodes, failures, sampler.progress.warner());
        student.play(&pool)?;
    }

    let mut played = played.into_iter();
    let mut groups = Vec::new();
    for draw in draws {
        let episodes = played.by_ref().take(draw.size).flatten().collect();
        groups.push(sampler.reward(draw, episodes)?);
    }
    Ok(Groups { all: groups })
}

impl Tuning {
    fn add_step(&mut self, groups: &Groups) {
        let mut rewards = Vec::new();
        for group in &groups.all {
            for rewarded in &group.episodes {
                let is_trained = group.is_mixed() && !rewarded.is_masked;
                for segment in &rewarded.episode.segments {
                    self.tokens += segment.tokens.len();
                    self.written_tokens += segment.sampler_logprobs.len();
                    if is_trained {
                        self.trained_tokens += segment.tokens.len();
                    }
                }
                rewards.push(rewarded.reward);
            }
        }
        self.episodes += rewards.len();
        self.rewards.push(rewards.iter().sum::<f64>() / rewards.len().max(1) as f64);
    }
}

/// For each example of a puzzle, a practice puzzle that has this example as its test and the others as
/// its examples. There are none if the task is not a puzzle, or has only one example.
fn leave_one_out(task: &EnvTask) -> Vec<EnvTask> {
    let Some(problem) = task.puzzle() else { return Vec::new() };
    let examples = &problem.puzzle.train;
    if examples.len() < 2 {
        return Vec::new();
    }

    let mut exercises = Vec::new();
    for left_out in 0..examples.len() {
        let mut train = examples.clone();
        let Pair { input, output } = train.remove(left_out);
        let puzzle = Puzzle { train, test_inputs: vec![input] };
        let exercise = Problem { id: problem.id.clone(), puzzle, answers: Some(vec![output]) };
        exercises.push(EnvTask::new(task.env.clone(), exercise));
    }
    exercises
}
