//! The episodes of one RL step, in groups that play the same task.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use arc_files::AtomicFile;
use arc_puzzles::Task;
use arc_rewards::{Scaling, advantages};
use arc_rollout::{Ending, Episode};
use arc_traces::Message;
use arc_trainer::{Reinforcement, Sample};
use serde::Serialize;

use crate::samples::to_sample;

struct Rewarded {
    episode: Episode,
    reward: f64,
}

#[derive(Default)]
pub(crate) struct Groups {
    groups: Vec<Vec<Rewarded>>,
    failed: usize,
}

/// Over all of a step's episodes, those of skipped groups too.
#[derive(Serialize)]
pub(crate) struct GroupMetrics {
    pub(crate) reward: f64,
    pub(crate) groups: usize,
    pub(crate) mixed_groups: usize,
    episodes: usize,
    failed_episodes: usize,
    episode_tokens: f64,
    tool_calls: f64,
    tool_errors: f64,
    out_of_tokens: f64,
}

impl Groups {
    /// An episode that we failed to play has no reward, so it takes no part in its group's mean.
    pub(crate) fn push(&mut self, task: &Task, group: impl Iterator<Item = Option<Episode>>) {
        let reward =
            |episode: Episode| Rewarded { reward: episode.attempt.reward(&task.answers), episode };
        let played = group.inspect(|episode| self.failed += usize::from(episode.is_none()));
        let played = played.flatten().map(reward).collect();
        self.groups.push(played);
    }

    pub(crate) fn mixed_count(&self) -> usize {
        self.mixed().count()
    }

    /// The groups whose rewards differ. The others have no advantage to learn from.
    fn mixed(&self) -> impl Iterator<Item = &Vec<Rewarded>> {
        let differ = |pair: &[Rewarded]| pair[0].reward != pair[1].reward;
        self.groups.iter().filter(move |group| group.windows(2).any(differ))
    }

    /// The mixed groups' samples, dealt whole into at most `batches` batches.
    pub(crate) fn batches(&self, batches: usize, scaling: Scaling) -> Vec<Vec<Sample>> {
        let mut dealt = vec![Vec::new(); batches.min(self.mixed().count())];
        for (index, group) in self.mixed().enumerate() {
            let rewards: Vec<f64> = group.iter().map(|each| each.reward).collect();
            let sample = |(Rewarded { episode, .. }, advantage): (&Rewarded, f64)| Sample {
                reinforcement: Some(Reinforcement {
                    advantage: advantage as f32,
                    sampler_logprobs: episode.sampler_logprobs.clone(),
                    old_logprobs: None,
                }),
                ..to_sample(&episode.transcript.tokens)
            };
            dealt[index % batches]
                .extend(group.iter().zip(advantages(&rewards, scaling)).map(sample));
        }
        dealt
    }

    pub(crate) fn metrics(&self) -> GroupMetrics {
        let episodes = self.groups.iter().flatten().count();
        let mean = |of: &dyn Fn(&Episode) -> f64| {
            self.groups.iter().flatten().map(|each| of(&each.episode)).sum::<f64>()
                / episodes.max(1) as f64
        };
        let results = |episode: &Episode, only_errors: bool| {
            let counts = |message: &&Message| match message {
                Message::Tool(result) => result.is_error || !only_errors,
                _ => false,
            };
            episode.conversation().messages.iter().filter(counts).count() as f64
        };
        GroupMetrics {
            reward: self.groups.iter().flatten().map(|each| each.reward).sum::<f64>()
                / episodes.max(1) as f64,
            groups: self.groups.len(),
            mixed_groups: self.mixed().count(),
            episodes,
            failed_episodes: self.failed,
            episode_tokens: mean(&|episode| episode.transcript.tokens.len() as f64),
            tool_calls: mean(&|episode| results(episode, false)),
            tool_errors: mean(&|episode| results(episode, true)),
            out_of_tokens: mean(&|episode| f64::from(episode.ending == Ending::OutOfTokens)),
        }
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        let mut file = AtomicFile::create(path)?;
        for (index, group) in self.groups.iter().enumerate() {
            for Rewarded { episode, reward } in group {
                let mut record = episode.to_record(Some(*reward));
                record["group"] = index.into();
                writeln!(file, "{record}")?;
            }
        }
        file.commit()
    }
}
