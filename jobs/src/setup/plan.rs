//! Checks a config and its data, and says what they amount to. It needs no weights.

use anyhow::Result;
use arc_envs::EnvTask;
use arc_masking::ChatFamily;
use arc_model::Footprint;
use serde::Serialize;

use crate::curation::{Audit, Spread};
use crate::setup::environments::Environments;
use crate::setup::hours::{TaskPlan, TimePlan};
use crate::setup::memory::Peak;
use crate::setup::parts::Setup;
use crate::setup::samples::SftData;
use crate::setup::servers::Servers;

#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    pub parameters: u64,
    /// `native` or `transformers`.
    pub backend: &'static str,
    pub backend_reason: String,
    pub chat_format: ChatFamily,
    /// The number type and the device.
    pub runtime: String,
    pub weights_bytes: u64,
    /// The longest context.
    pub episode_tokens: usize,
    /// How many episodes of that length the built-in sampler's cache holds at once.
    pub episodes_at_once: usize,
    pub cache_bytes: u64,
    pub cache_tokens: usize,
    /// How many it plays at once while they are short enough.
    pub max_episodes: usize,
    /// The memory of one device.
    pub device_bytes: u64,
    /// The most that each kind of work will take of it.
    pub peaks: Vec<Peak>,
    pub time: TimePlan,
    pub tasks: Vec<TaskPlan>,
    /// `None` while `distill` has still to write the traces.
    pub sft: Option<SftPlan>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SftPlan {
    /// The longest trace that is kept whole.
    pub max_tokens: usize,
    /// The share of all records that fit whole and end in an answer.
    pub fits_and_answers: f64,
    pub steps: u64,
    pub held_out: usize,
    pub audit: Audit,
}

impl Setup {
    /// Reads all that the config names, and trains and writes nothing.
    pub fn plan(&self) -> Result<Plan> {
        let (config, hardware) = (&self.config, self.hardware());
        self.shaper()?;
        Servers::of(self.workers()).check_plan()?;
        let tasks = ["distill", "rl", "eval"].map(|stage| self.plan_tasks(stage));
        let awaits_distill =
            config.sft_data() == [config.distill_out().into()] && !config.distill_out().exists();
        let tasks: Vec<TaskPlan> = tasks.into_iter().collect::<Result<_>>()?;
        let read_data = || self.datasets().sft_data(&self.datasets().reserved_tasks()?);
        let data = (!awaits_distill).then(read_data).transpose()?;
        let footprint = Footprint { config: hardware.shape, runtime: hardware.runtime() };
        let purpose = hardware.planned_sampling();
        let cache_tokens = hardware.sampler_memory(purpose, None)?.cache_tokens;
        Ok(Plan {
            parameters: hardware.shape.parameters(),
            backend: self.model.backend(),
            backend_reason: self.model.backend_reason.clone(),
            chat_format: self.model.format.family(),
            runtime: hardware.runtime().to_string(),
            weights_bytes: footprint.weights(),
            episode_tokens: self.budget.max_tokens,
            episodes_at_once: hardware.episodes_at_once(purpose, self.budget.max_tokens),
            cache_bytes: footprint.cache(cache_tokens),
            cache_tokens,
            max_episodes: config.sampler.max_episodes,
            device_bytes: self.device.memory_bytes,
            peaks: hardware.peaks(data.as_ref()),
            time: hardware.plan_time(&tasks, data.as_ref().map_or(&[], |data| &data.training)),
            tasks,
            sft: data.map(|data| self.plan_sft(data)),
        })
    }

    fn plan_tasks(&self, stage: &'static str) -> Result<TaskPlan> {
        let datasets = self.datasets();
        let tasks: Vec<EnvTask> = match stage {
            _ if self.config.tasks_of(stage).is_empty() => Vec::new(),
            "eval" => datasets.eval_tasks()?,
            _ => datasets.training_tasks(stage)?.into_iter().map(|(_, task)| task).collect(),
        };
        let mut plan =
            TaskPlan { stage, tasks: tasks.len(), playable: 0, prompt_tokens: Spread::default() };
        for length in
            Environments::load(self.puzzles(), &tasks)?.prompt_lengths(tasks.iter().collect())?
        {
            plan.playable += usize::from(self.budget.admits(length));
            plan.prompt_tokens.add(length);
        }
        Ok(plan)
    }

    fn plan_sft(&self, data: SftData) -> SftPlan {
        let steps = self.config.sft.schedule(data.epoch_length()).steps;
        let SftData { validation, audit, .. } = data;
        SftPlan {
            max_tokens: self.hardware().sft_max_tokens(),
            fits_and_answers: audit.answered as f64 / audit.records() as f64,
            steps,
            held_out: validation.len(),
            audit,
        }
    }
}
