//! What each stage has to work on: its tasks, SFT's traces, and the episodes that are assumed.

use anyhow::Result;
use arc_envs::EnvTask;
use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;

use super::episodes::EpisodeModel;
use crate::curation::Spread;
use crate::datasets::{Datasets, SftData};
use crate::environments::Environments;
use crate::hardware::largest_pass::SampleSize;
use crate::job::Job;

/// At most this many of SFT's samples, drawn at random, stand for all.
const MAX_TRACES_MEASURED: usize = 1024;

/// The tasks of one stage.
#[derive(Clone, Debug, Serialize)]
pub struct TaskPlan {
    /// `distill`, `rl` or `eval`.
    pub stage: &'static str,
    pub tasks: usize,
    /// The number of tasks whose prompt leaves room for an answer.
    pub playable: usize,
    pub prompt_tokens: Spread,
}

pub(super) struct StageTasks {
    pub(super) plan: TaskPlan,
    pub(super) episodes: EpisodeModel,
}

pub(super) struct PlannedWork {
    pub(super) distill: StageTasks,
    pub(super) rl: StageTasks,
    pub(super) eval: StageTasks,
    /// How many of RL's tasks are held out.
    pub(super) held_out_tasks: usize,
    /// The number of SFT's samples in an epoch. 0 while there are no traces.
    pub(super) sample_count: usize,
    /// The sizes of some of those samples, in a random order.
    pub(super) traces: Vec<SampleSize>,
}

impl PlannedWork {
    /// An episode is taken to write as much as the mean trace of `data`, if there are traces.
    /// `spread` is as in [`EpisodeModel::new`].
    pub(super) fn load(job: &Job, data: Option<&SftData>, spread: f64) -> Result<Self> {
        let samples = data.map_or(&[][..], |data| &data.training);
        let measured = samples.sample(&mut ChaCha8Rng::seed_from_u64(0), MAX_TRACES_MEASURED);
        let traces: Vec<SampleSize> = measured.map(SampleSize::of).collect();
        let total_targets: usize = traces.iter().map(|trace| trace.targets).sum();
        let mean_written = total_targets.checked_div(traces.len());

        let load_stage = |stage| StageTasks::load(job, stage, mean_written, spread);
        let distill = load_stage("distill")?;
        let rl = load_stage("rl")?;
        Ok(Self {
            held_out_tasks: Datasets::of(job).held_out_count(rl.plan.playable),
            distill,
            rl,
            eval: load_stage("eval")?,
            sample_count: data.map_or(0, SftData::epoch_length),
            traces,
        })
    }
}

impl StageTasks {
    fn load(
        job: &Job,
        stage: &'static str,
        mean_written: Option<usize>,
        spread: f64,
    ) -> Result<Self> {
        let datasets = Datasets::of(job);
        let tasks: Vec<EnvTask> = match stage {
            _ if job.config.tasks_of(stage).is_empty() => Vec::new(),
            "eval" => datasets.eval_tasks()?,
            _ => datasets.training_tasks(stage)?.into_iter().map(|(_, task)| task).collect(),
        };
        let mut lengths =
            Environments::load(job, &tasks)?.prompt_lengths(tasks.iter().collect())?;

        let mut prompt_tokens = Spread::default();
        lengths.iter().for_each(|&length| prompt_tokens.add(length));
        lengths.retain(|&length| job.budget.admits(length));
        let plan = TaskPlan { stage, tasks: tasks.len(), playable: lengths.len(), prompt_tokens };

        Ok(Self {
            plan,
            episodes: EpisodeModel::new(lengths, job.budget.max_tokens, mean_written, spread),
        })
    }
}
