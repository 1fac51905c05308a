//! Counts the steps in a row that gave nothing to learn, so that RL can stop and say why.

use arc_data::files::failure;
use arc_runfolder::{Stage, StepReward};

use super::metrics::GroupMetrics;

/// The latest run of idle steps, which are steps without a mixed group. Once the adapter has learnt
/// something, a step in which every episode succeeds does not count as idle.
#[derive(Default)]
pub(super) struct EarlyStop {
    /// The number of idle steps in a row.
    pub(super) steps: u64,
    /// The number of episodes that this process has played in those steps.
    episodes: usize,
    /// Whether any of those episodes had a positive reward, or passed.
    has_successes: bool,
}

impl EarlyStop {
    /// Starts with the idle steps that the stage has recorded, so that a restart does not forget them.
    pub(super) fn resume(stage: &Stage, updates: u64) -> Self {
        let is_idle = |step: &StepReward| {
            !step.has_mixed_group && (updates == 0 || !stage.is_success(step.reward))
        };
        let idle_steps = stage.step_rewards().into_iter().rev().take_while(is_idle);
        Self { steps: idle_steps.count() as u64, ..Self::default() }
    }

    pub(super) fn observe(&mut self, step: &GroupMetrics, succeeds_after_learning: bool) {
        if step.mixed_groups > 0 || succeeds_after_learning {
            *self = Self::default();
            return;
        }
        self.steps += 1;
        self.episodes += step.episodes;
        self.has_successes |= step.reward > 0.0 || step.pass_rate > Some(0.0);
    }

    /// The error with which RL stops after these idle steps.
    pub(super) fn reason(&self) -> anyhow::Error {
        let count = self.episodes;
        let subject = format!("there is nothing to reinforce: each of the last {count} episodes");
        if self.has_successes {
            failure(
                format!("{subject} had the same reward as the rest of its group"),
                "use tasks that the model sometimes fails",
            )
        } else {
            failure(
                format!("{subject} failed"),
                "a cold start is the remedy: run `sft` on a teacher's solutions of such tasks",
            )
        }
    }
}
