//! From a group's episodes to their rewards and advantages.

use anyhow::Result;
use arc_files::bad_input;
use arc_puzzles::{Problem, Task};
use arc_rewards::advantages;
use arc_rollout::Episode;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

use arc_settings::{RlSettings, Unfinished};
use crate::host::Shaper;
use crate::job::Job;

pub(super) struct Rewarded {
    pub(super) episode: Episode,
    /// The exact match.
    pub(super) reward: f64,
    /// What the user's function adds to it.
    pub(super) shaping: f64,
    /// `None` for a masked episode, which is neither trained on nor part of its group's mean.
    pub(super) advantage: Option<f64>,
}

pub(super) struct Group {
    pub(super) task: Task,
    pub(super) episodes: Vec<Rewarded>,
}

/// Turns a group's episodes into advantages.
#[derive(Clone, Copy)]
pub(super) struct Judge<'a> {
    pub(super) settings: &'a RlSettings,
    pub(super) shaper: Option<&'a Shaper>,
}

impl Group {
    /// Whether its rewards differ. If not, it has no advantage to learn from.
    pub(super) fn is_mixed(&self) -> bool {
        self.episodes.iter().any(|each| each.advantage.is_some_and(|advantage| advantage != 0.0))
    }
}

impl Judge<'_> {
    pub(super) fn group(&self, task: &Task, played: Vec<Episode>, seed: u64) -> Result<Group> {
        let mut episodes = Vec::new();
        for episode in played {
            let reward = episode.attempt.reward(&task.answers);
            let shaping = self.shaping(task, &episode, reward)?;
            episodes.push(Rewarded { episode, reward, shaping, advantage: None });
        }
        let masks = self.settings.unfinished == Unfinished::Mask;
        let counts = |each: &&mut Rewarded| !(masks && each.episode.ending.is_unfinished());
        let counted: Vec<&mut Rewarded> = episodes.iter_mut().filter(counts).collect();
        let mut rewards: Vec<f64> = counted.iter().map(|each| each.reward + each.shaping).collect();
        if self.settings.shuffle_rewards {
            rewards.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        }
        for (each, advantage) in
            counted.into_iter().zip(advantages(&rewards, self.settings.scaling))
        {
            each.advantage = Some(advantage);
        }
        Ok(Group { task: task.clone(), episodes })
    }

    fn shaping(&self, task: &Task, episode: &Episode, reward: f64) -> Result<f64> {
        let Some(shaper) = self.shaper else { return Ok(0.0) };
        let value = shaper(&record_of(task, episode, reward))?;
        if !(0.0..=1.0).contains(&value) {
            let message = format!("`rl.shaping.function` returned {value} for {}", task.id);
            return Err(bad_input(message, "it must return a number from 0 to 1"));
        }
        Ok(value * self.settings.shaping.weight / task.answers.len() as f64)
    }
}

/// With the task as it was played, which may be a variation of the stored one.
pub(super) fn record_of(task: &Task, episode: &Episode, reward: f64) -> Value {
    let mut record = episode.to_record(Some(reward));
    record["task"] = Problem::from(task).to_json();
    record
}

impl Job {
    pub(crate) fn load_shaper(&self) -> Result<Option<Shaper>> {
        self.config.rl.shaping.function.as_deref().map(self.plugins.shaper).transpose()
    }
}
