use arc_data::files::failure;
use arc_runfolder::{Stage, StepReward};

use super::metrics::GroupMetrics;

/// The latest steps in a row that gave nothing to learn. Once the adapter has learnt something,
/// success in every episode is no reason to stop.
#[derive(Default)]
pub(super) struct EarlyStop {
    pub(super) steps: u64,
    episodes: usize,
    has_successes: bool,
}

impl EarlyStop {
    /// With the steps that the stage has recorded, so that a restart does not forget them.
    pub(super) fn resume(stage: &Stage, updates: u64) -> Self {
        let is_idle = |step: &StepReward| {
            !step.has_mixed_group && (updates == 0 || !stage.is_success(step.reward))
        };
        let idle = stage.step_rewards().into_iter().rev().take_while(is_idle);
        Self { steps: idle.count() as u64, ..Self::default() }
    }

    pub(super) fn observe(&mut self, played: &GroupMetrics, succeeds_after_learning: bool) {
        if played.mixed_groups > 0 || succeeds_after_learning {
            *self = Self::default();
        } else {
            self.steps += 1;
            self.episodes += played.episodes;
            self.has_successes |= played.reward > 0.0 || played.pass_rate > Some(0.0);
        }
    }

    pub(super) fn reason(&self) -> anyhow::Error {
        let (finding, remedy) = if self.has_successes {
            (
                "had the same reward as the rest of its group",
                "use tasks that the model sometimes fails",
            )
        } else {
            (
                "failed",
                "a cold start is the remedy: run `sft` on a teacher's solutions of such tasks",
            )
        };
        let count = self.episodes;
        let message =
            format!("there is nothing to reinforce: each of the last {count} episodes {finding}");
        failure(message, remedy)
    }
}
