//! Which episodes a group plays, whoever samples them, and their rewards.

use anyhow::Result;
use arc_data::files::bad_input;
use arc_masking::Tokens;
use arc_rollout::{EnvBuilder, EpisodeLoop, EpisodeRecord, EpisodeSpec, Trajectory, episode_seed};
use arc_runfolder::Progress;
use arc_settings::{RlSettings, Unfinished};
use serde_json::json;
use std::sync::Arc;

use super::curriculum::Curriculum;
use super::group_queue::GroupId;
use super::groups::{Group, Rewarded};
use super::mixture::Mixture;
use crate::host::Shaper;

/// In place of a step, in the ids and seeds of held-out groups. Every check has the same seeds.
const HELD_OUT: u64 = 0;

#[derive(Clone, Copy)]
pub(super) struct GroupSampler<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) episodes: EpisodeLoop<'a>,
    pub(super) tasks: &'a [Arc<dyn EnvBuilder + 'a>],
    pub(super) held_out: &'a [Arc<dyn EnvBuilder + 'a>],
    pub(super) mixture: Option<&'a Mixture>,
    pub(super) probe_prompt: &'a Tokens,
    pub(super) progress: &'a Progress,
    pub(super) seed: u64,
    pub(super) shaper: Option<&'a Shaper>,
}

/// A group that is to be played.
pub(super) struct Draw<'a> {
    pub(super) id: GroupId,
    pub(super) size: usize,
    task: &'a dyn EnvBuilder,
    augmented: Option<Arc<dyn EnvBuilder + 'a>>,
    /// The run's.
    seed: u64,
}

impl Draw<'_> {
    pub(super) fn is_held_out(&self) -> bool {
        self.id.0 == HELD_OUT
    }

    pub(super) fn spec(&self, index: usize) -> EpisodeSpec<'_> {
        let ((step, draw), task) = (self.id, self.augmented.as_deref().unwrap_or(self.task));
        let mut spec = EpisodeSpec::new(task, &[self.seed, step, draw, index as u64]);
        spec.start.step = step.saturating_sub(1);
        spec
    }
}

impl<'a> GroupSampler<'a> {
    /// The tasks that a step draws in turn, if it draws at most `most`.
    pub(super) fn order(&self, step: u64, curriculum: &Curriculum, most: usize) -> Vec<usize> {
        let (ids, seed) = (self.tasks.iter().map(|task| task.id()), [self.seed, step]);
        let order = curriculum.order(ids, self.settings.prefer_mixed, seed);
        self.mixture.map(|mixture| mixture.draw(&order, most, seed)).unwrap_or(order)
    }

    pub(super) fn draw(&self, task: usize, id: GroupId) -> Result<Draw<'a>> {
        let (task, seed) = (&*self.tasks[task], self.seed);
        let group_seed = episode_seed(task.id(), &[seed, id.0, id.1]);
        let augmented = if self.settings.augment { task.augmented(group_seed)? } else { None };
        Ok(Draw { id, size: self.settings.group_size, task, augmented, seed })
    }

    pub(super) fn held_out_draws(&self) -> impl Iterator<Item = Draw<'a>> + use<'a> {
        let (size, seed) = (self.settings.validation_samples, self.seed);
        let tasks = (0..).zip(self.held_out.iter().map(Arc::as_ref));
        tasks.map(move |(number, task)| Draw {
            id: (HELD_OUT, number),
            size,
            task,
            augmented: None,
            seed,
        })
    }

    /// `played` lacks the episodes that we failed to play, which take no part in their group.
    pub(super) fn reward(&self, draw: &Draw, played: Vec<Trajectory>) -> Result<Group> {
        let EpisodeSpec { task, start, .. } = draw.spec(0);
        let (task_id, stored) = (task.id().to_owned(), task.to_json());
        let mut episodes = Vec::new();
        for episode in played {
            let Some(reward) = episode.outcome.reward else {
                self.progress.warn(format!("an episode of {task_id} is left out: with what `reset` adds, its prompt leaves no room for an answer"));
                continue;
            };
            let shaper = self.shaper.filter(|_| !draw.is_held_out());
            let value = shaper.map_or(Ok(0.0), |shaper| {
                shaper(&json!(EpisodeRecord::new(&episode, Some(stored.clone()))))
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
        let (failed, seed, since) = (draw.size - episodes.len(), start.group_seed, draw.id.0);
        Ok(Group { task_id, task: stored, seed, since, episodes, failed })
    }
}
