//! Checks a config and its data, and says what they amount to. It needs no weights.

use anyhow::Result;
use arc_datasets::{Audit, Spread};
use arc_puzzles::Challenge;
use serde::Serialize;

use crate::config::TaskSource;
use crate::job::Job;

/// What a config would do.
#[derive(Clone, Debug, Serialize)]
pub struct Plan {
    /// The model's frozen parameters.
    pub parameters: u64,
    /// The number type and the device.
    pub runtime: String,
    /// The size of the frozen weights. Training needs activations and the adapter's state on top.
    pub weights_bytes: u64,
    /// The episode budget.
    pub episode_tokens: usize,
    /// How many episodes the built-in sampler plays at once.
    pub episodes_at_once: usize,
    /// The size of its cache.
    pub cache_bytes: u64,
    /// The task lists.
    pub tasks: Vec<TaskPlan>,
    /// `None` while `distill` has still to write the traces.
    pub sft: Option<SftPlan>,
}

/// One stage's tasks.
#[derive(Clone, Debug, Serialize)]
pub struct TaskPlan {
    /// `distill`, `rl` or `eval`.
    pub stage: &'static str,
    /// How many there are.
    pub tasks: usize,
    /// How many leave room for an answer.
    pub playable: usize,
    /// The lengths of their prompts.
    pub prompt_tokens: Spread,
}

/// The SFT data.
#[derive(Clone, Debug, Serialize)]
pub struct SftPlan {
    /// The longest trace that is kept whole.
    pub max_tokens: usize,
    /// The share of all records that fit whole and end in an answer.
    pub fits_and_answers: f64,
    /// Optimiser steps.
    pub steps: u64,
    /// The traces.
    pub audit: Audit,
}

impl Job {
    /// Reads all that the config names, and trains and writes nothing.
    pub fn plan(&self) -> Result<Plan> {
        let config = &self.config;
        let lists = [
            ("distill", &config.distill.tasks),
            ("rl", &config.rl.tasks),
            ("eval", &config.eval.tasks),
        ];
        let tasks = lists.map(|(stage, sources)| self.plan_tasks(stage, sources));
        let awaits_distill =
            config.sft_data() == [config.distill_out()] && !config.distill_out().exists();
        let number = self.runtime().bytes_per_number();
        let episodes_at_once = self.episodes_at_once()?;
        let cached = episodes_at_once * self.budget.max_tokens * self.shape.cached_per_token();
        Ok(Plan {
            parameters: self.shape.parameters(),
            runtime: self.runtime().to_string(),
            weights_bytes: self.shape.parameters() * number as u64,
            episode_tokens: self.budget.max_tokens,
            episodes_at_once,
            cache_bytes: (cached * number) as u64,
            tasks: tasks.into_iter().collect::<Result<_>>()?,
            sft: (!awaits_distill).then(|| self.plan_sft()).transpose()?,
        })
    }

    fn plan_tasks(&self, stage: &'static str, sources: &[TaskSource]) -> Result<TaskPlan> {
        let tasks: Vec<Challenge> = match stage {
            "eval" => self.eval_tasks()?,
            _ => self
                .training_tasks(&format!("{stage}.tasks"), sources)?
                .iter()
                .map(Into::into)
                .collect(),
        };
        let mut plan =
            TaskPlan { stage, tasks: tasks.len(), playable: 0, prompt_tokens: Spread::default() };
        for length in self.prompt_lengths(tasks.iter().map(|task| &task.puzzle).collect())? {
            plan.playable += usize::from(self.budget.admits(length));
            plan.prompt_tokens.add(length);
        }
        Ok(plan)
    }

    fn plan_sft(&self) -> Result<SftPlan> {
        let (audit, _) = self.curate(drop)?;
        audit.require_some()?;
        Ok(SftPlan {
            max_tokens: self.sft_max_tokens(),
            fits_and_answers: audit.answered as f64 / audit.records() as f64,
            steps: self.sft_steps(audit.kept),
            audit,
        })
    }
}
