//! Chooses the task and the seeds of each group, and gives a group's played episodes their rewards.
//! It does not depend on what samples the episodes.

use std::sync::Arc;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_masking::Tokens;
use arc_rollout::{
    EnvBuilder, EpisodeLoop, EpisodeRecord, EpisodeSpec, Hint, Trajectory, episode_seed,
};
use arc_runfolder::Progress;
use arc_settings::{RlSettings, Unfinished};
use serde_json::json;

use super::curriculum::Curriculum;
use super::group_queue::GroupId;
use super::groups::{Group, Rewarded};
use super::mixture::Mixture;
use crate::datasets::Solutions;
use arc_envs::Shaper;

/// Stands in for the step in the ids of held-out groups, so that every validation has the same seeds.
const HELD_OUT_STEP: u64 = 0;

#[derive(Clone, Copy)]
pub(super) struct GroupSampler<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) episodes: EpisodeLoop<'a>,
    pub(super) tasks: &'a [Arc<dyn EnvBuilder + 'a>],
    pub(super) held_out: &'a [Arc<dyn EnvBuilder + 'a>],
    pub(super) mixture: Option<&'a Mixture>,
    pub(super) solutions: &'a Solutions,
    /// The prompt with which servers are probed.
    pub(super) probe_prompt: &'a Tokens,
    pub(super) progress: &'a Progress,
    /// The run's seed.
    pub(super) seed: u64,
    pub(super) shaper: Option<&'a Shaper>,
}

/// A task that a step may draw.
#[derive(Clone, Copy)]
pub(super) struct Assignment {
    /// An index into [`GroupSampler::tasks`].
    pub(super) task: usize,
    /// The share of the task's solution that its episodes are given. 0 for no hint.
    pub(super) hint_share: f64,
}

/// A group that is to be played.
pub(super) struct Draw<'a> {
    pub(super) id: GroupId,
    /// The number of its episodes.
    pub(super) size: usize,
    task: &'a dyn EnvBuilder,
    /// The augmented copy that is played in place of `task`, if there is one.
    augmented: Option<Arc<dyn EnvBuilder + 'a>>,
    hint: Hint<'a>,
    hint_share: f64,
    run_seed: u64,
}

impl Draw<'_> {
    pub(super) fn is_held_out(&self) -> bool {
        self.id.step == HELD_OUT_STEP
    }

    /// The task and the seeds of the episode at `position` in the group.
    pub(super) fn spec(&self, position: usize) -> EpisodeSpec<'_> {
        let GroupId { step, number } = self.id;
        let task = self.augmented.as_deref().unwrap_or(self.task);
        let mut spec = EpisodeSpec::new(task, &[self.run_seed, step, number, position as u64]);
        spec.start.step = step.saturating_sub(1);
        spec.hint = self.hint;
        spec
    }
}

impl<'a> GroupSampler<'a> {
    /// The tasks that `step` draws in turn, given that it starts at most `max_draws` groups.
    pub(super) fn order(
        &self,
        step: u64,
        curriculum: &Curriculum,
        max_draws: usize,
    ) -> Vec<Assignment> {
        let task_ids = self.tasks.iter().map(|task| task.id());
        let seed = [self.seed, step];
        let prefer_mixed = self.settings.prefer_mixed && !self.settings.distill.is_on();
        let mut order = curriculum.order(task_ids, prefer_mixed, seed);
        if let Some(mixture) = self.mixture {
            order = mixture.draw(&order, max_draws, seed);
        }

        let assign = |task: usize| Assignment {
            task,
            hint_share: curriculum.hints.share(self.tasks[task].id()),
        };
        order.into_iter().map(assign).collect()
    }

    /// A training group. All its episodes have the same hint, or with `rl.augment` the same augmented
    /// copy of the task. They cannot have both, as a solution is about the original task.
    pub(super) fn draw(&self, assignment: Assignment, id: GroupId) -> Result<Draw<'a>> {
        let task = &*self.tasks[assignment.task];
        let solution = self.solutions.get(task.id());
        let hint =
            solution.map(|solution| solution.hint(assignment.hint_share)).unwrap_or_default();
        let hint_share = if hint.is_empty() { 0.0 } else { assignment.hint_share };

        let group_seed = episode_seed(task.id(), &[self.seed, id.step, id.number]);
        let is_augmented = self.settings.augment && hint.is_empty();
        let augmented = if is_augmented { task.augmented(group_seed)? } else { None };
        let size = self.settings.group_size;
        Ok(Draw { id, size, task, augmented, hint, hint_share, run_seed: self.seed })
    }

    /// A group for each held-out task.
    pub(super) fn held_out_draws(&self) -> Vec<Draw<'a>> {
        let mut draws = Vec::new();
        for (number, task) in (0..).zip(self.held_out) {
            draws.push(Draw {
                id: GroupId { step: HELD_OUT_STEP, number },
                size: self.settings.validation_samples,
                task: &**task,
                augmented: None,
                hint: Hint::default(),
                hint_share: 0.0,
                run_seed: self.seed,
            });
        }
        draws
    }

    /// Makes a group of the `played` episodes of `draw`, and adds reward shaping. An episode that was
    /// lost to a failure of the infrastructure is not among `played`, and takes no part in its group.
    pub(super) fn reward(&self, draw: &Draw, played: Vec<Trajectory>) -> Result<Group> {
        let EpisodeSpec { task, start, .. } = draw.spec(0);
        let task_id = task.id().to_owned();
        let stored = task.to_json();

        let mut episodes = Vec::new();
        for episode in played {
            let Some(reward) = episode.outcome.reward else {
                self.progress.warn(format!(
                    "an episode of {task_id} is left out: with what `reset` adds, its prompt leaves \
                     no room for an answer"
                ));
                continue;
            };
            let shaper = self.shaper.filter(|_| !draw.is_held_out());
            let value = shaper.map_or(Ok(0.0), |shaper| {
                shaper.value(&json!(EpisodeRecord::new(&episode, Some(stored.clone()))))
            })?;
            if !(0.0..=1.0).contains(&value) {
                let message = format!("`rl.shaping.function` returned {value} for {task_id}");
                return Err(bad_input(message, "it must return a number from 0 to 1"));
            }
            let shaping = value * self.settings.shaping.weight / task.answers() as f64;
            let is_masked =
                self.settings.unfinished == Unfinished::Mask && episode.ending.is_unfinished();
            episodes.push(Rewarded { episode, reward, shaping, is_masked, advantage: None });
        }

        Ok(Group {
            task_id,
            task: stored,
            seed: start.group_seed,
            start_step: draw.id.step,
            hint_share: draw.hint_share,
            has_teacher: self.settings.distill.is_on(),
            failed: draw.size - episodes.len(),
            episodes,
        })
    }
}
