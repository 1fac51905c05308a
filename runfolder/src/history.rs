//! What a stage's metrics say of its steps so far. The training loops decide what to do about it.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::divergence::Divergence;
use crate::layout::COLLAPSES;
use crate::metrics::read_lines;
use crate::ratings::StepReward;
use crate::stage::Stage;

/// A fall in which RL has lost most of the reward that it had reached.
#[derive(Clone)]
pub struct Collapse {
    /// The last step before the fall.
    pub after_step: u64,
    /// The figures that show the fall, as a clause for a message.
    pub evidence: String,
}

/// One line of `rl/collapses.jsonl`.
#[derive(PartialEq, Serialize, Deserialize)]
pub struct CollapseRecord {
    pub after_step: u64,
    pub evidence: String,
    /// The config's `rl.learning_rate` at the time, before any halving.
    pub learning_rate: f64,
    /// The step that RL rolled back to. `None` if it stopped.
    pub back_to: Option<u64>,
}

impl Stage<'_> {
    /// The steps that have a checkpoint, in order.
    pub fn checkpoint_steps(&self) -> Vec<u64> {
        self.checkpoints.steps()
    }

    pub fn step_rewards(&self) -> &[StepReward] {
        &self.metrics.ratings.rewards
    }

    /// Whether a step with this mean reward had any episode above the lowest reward so far.
    pub fn is_success(&self, reward: Option<f64>) -> bool {
        reward.is_some_and(|reward| self.metrics.ratings.range.is_above_lowest(reward))
    }

    /// A rise of SFT's loss that lasts to the latest step.
    pub fn divergence(&self) -> Option<Divergence> {
        self.metrics.ratings.divergence()
    }

    /// A collapse of the reward that has lasted for `patience` held-out checks, or for `patience`
    /// steps if no task is held out.
    pub fn lasting_fall(&self, patience: usize) -> Option<Collapse> {
        let finding = self.metrics.diagnosis.collapse(patience)?;
        Some(Collapse { after_step: finding.since.saturating_sub(1), evidence: finding.evidence })
    }

    /// The best of `steps`: on the held-out tasks if there are any, and else in training. It is 0
    /// if the starting adapter was the best on the held-out tasks.
    pub fn best_of(&self, steps: &[u64]) -> Option<u64> {
        self.metrics.ratings.best(steps)
    }

    /// The best of `steps` on the held-out tasks, or else the last one whose training reward was at
    /// least halfway from the lowest to the best.
    pub fn healthy_of(&self, steps: &[u64]) -> Option<u64> {
        let ratings = &self.metrics.ratings;
        if let Some(best) = ratings.best_held_out(steps)
            && best > 0
        {
            return Some(best);
        }
        let [_, last_healthy] = ratings.best_and_healthy(steps)?;
        Some(last_healthy)
    }

    /// Makes the adapter of the checkpoint at `step` the stage's own.
    pub fn publish_step(&self, step: u64) -> Result<()> {
        self.checkpoints.publish(step)
    }

    pub fn recorded_collapses(&self) -> Result<Vec<CollapseRecord>> {
        let lines = read_lines(&self.checkpoints.stage_folder().join(COLLAPSES))?;
        Ok(lines.iter().filter_map(|line| CollapseRecord::deserialize(line).ok()).collect())
    }

    pub fn record_collapse(&self, record: &CollapseRecord) -> Result<()> {
        let path = self.checkpoints.stage_folder().join(COLLAPSES);
        self.run.open_log(&path)?.append(&serde_json::to_value(record)?)
    }
}
