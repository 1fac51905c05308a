//! Counts the steps in a row that gave nothing to learn, so that RL can stop and say why.

use arc_data::files::failure;
use arc_runfolder::{Stage, StepReward};

use super::metrics::GroupMetrics;

/// The latest run of idle steps. A step is idle if none of its groups teaches, and no hint has
/// changed. Once the adapter has learnt something, a step in which every episode succeeds does not
/// count as idle.
#[derive(Default)]
pub(super) struct EarlyStop {
    /// The number of idle steps in a row.
    pub(super) steps: u64,
    /// The number of episodes that this process has played since a group last taught.
    episodes: usize,
    /// Whether any of those episodes had a positive reward, or passed.
    has_successes: bool,
    has_hints: bool,
}

impl EarlyStop {
    /// Starts with the idle steps that the stage has recorded, so that a restart does not forget them.
    pub(super) fn resume(stage: &Stage, updates: u64) -> Self {
        let is_idle =
            |step: &&StepReward| step.is_idle && (updates == 0 || !stage.is_success(step.reward));
        let idle_steps = stage.step_rewards().iter().rev().take_while(is_idle);
        Self { steps: idle_steps.count() as u64, ..Self::default() }
    }

    pub(super) fn observe(&mut self, step: &GroupMetrics, succeeds_after_learning: bool) {
        if step.teaching_groups > 0 || succeeds_after_learning {
            *self = Self::default();
            return;
        }
        let has_changed_hints = step.hints.as_ref().is_some_and(|hints| hints.changed_hints > 0);
        self.steps = if has_changed_hints { 0 } else { self.steps + 1 };
        self.has_hints = step.hints.is_some();
        self.episodes += step.episodes;
        self.has_successes |= step.reward > Some(0.0) || step.pass_rate > Some(0.0);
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
        } else if self.has_hints {
            failure(
                format!(
                    "there is nothing to reinforce: none of the last {count} episodes passed \
                     without a hint, and no hint gave a mixed group"
                ),
                "read the hinted episodes in the report. A hint never holds the answer, so the model \
                 may need more `sft`, or a teacher under `rl.distill`",
            )
        } else {
            failure(
                format!("{subject} failed"),
                "give it a cold start, by running `sft` on a teacher's solutions of such tasks; or set \
                 `rl.distill.model` to a stronger model with the same tokenizer; or set \
                 `rl.hints.traces` to known solutions. If successes are only rare, raise \
                 `rl.group_size`, and set `rl.scaling = \"mean\"`",
            )
        }
    }
}
