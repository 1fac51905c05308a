//! The episodes of one RL step, in groups that play the same task.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use arc_files::AtomicFile;
use arc_puzzles::Task;
use arc_rewards::advantages;
use arc_rollout::{Ending, Episode};
use arc_traces::Message;
use arc_trainer::{Reinforcement, Sample};
use serde::Serialize;

use crate::config::{RlSettings, Unfinished};
use crate::samples::to_sample;

struct Rewarded {
    episode: Episode,
    reward: f64,
    /// A masked episode is neither trained on nor part of its group's mean.
    is_masked: bool,
}

struct Group {
    task_id: String,
    episodes: Vec<Rewarded>,
}

pub(super) struct Groups {
    groups: Vec<Group>,
    unfinished: Unfinished,
    failed: usize,
}

/// Over all of a step's episodes, those of skipped groups too.
#[derive(Serialize)]
pub(super) struct GroupMetrics {
    pub(super) reward: f64,
    pub(super) groups: usize,
    pub(super) mixed_groups: usize,
    pub(super) episodes: usize,
    failed_episodes: usize,
    episode_tokens: f64,
    sampled_tokens: usize,
    /// The mean surprise of a sampled token, whose expectation is the policy's entropy.
    entropy: f64,
    tool_calls: f64,
    tool_errors: f64,
    out_of_tokens: f64,
    out_of_calls: f64,
}

impl GroupMetrics {
    pub(super) fn summary(&self) -> String {
        format!(
            "pass rate {:.2}, {} of {} groups mixed",
            self.reward, self.mixed_groups, self.groups
        )
    }
}

impl Group {
    fn counted(&self) -> impl Iterator<Item = &Rewarded> {
        self.episodes.iter().filter(|each| !each.is_masked)
    }

    /// Whether its rewards differ. If not, it has no advantage to learn from.
    fn is_mixed(&self) -> bool {
        self.counted().zip(self.counted().skip(1)).any(|(a, b)| a.reward != b.reward)
    }
}

impl Groups {
    pub(super) fn new(unfinished: Unfinished) -> Self {
        Self { groups: Vec::new(), unfinished, failed: 0 }
    }

    /// An episode that we failed to play has no reward, so it takes no part in its group's mean.
    pub(super) fn push(&mut self, task: &Task, group: impl Iterator<Item = Option<Episode>>) {
        let reward = |episode: Episode| Rewarded {
            reward: episode.attempt.reward(&task.answers),
            is_masked: self.unfinished == Unfinished::Mask && episode.ending.is_unfinished(),
            episode,
        };
        let played = group.inspect(|episode| self.failed += usize::from(episode.is_none()));
        let episodes = played.flatten().map(reward).collect();
        self.groups.push(Group { task_id: task.id.clone(), episodes });
    }

    pub(super) fn mixed_count(&self) -> usize {
        self.groups.iter().filter(|group| group.is_mixed()).count()
    }

    /// Each group's task, its rewards, and whether it is mixed.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = (&str, Vec<f64>, bool)> {
        self.groups.iter().map(|group| {
            (
                &group.task_id[..],
                group.episodes.iter().map(|each| each.reward).collect(),
                group.is_mixed(),
            )
        })
    }

    /// The mixed groups' samples, dealt whole into at most `rl.updates` batches.
    pub(super) fn batches(&self, settings: &RlSettings) -> Vec<Vec<Sample>> {
        let mut dealt = vec![Vec::new(); settings.updates.min(self.mixed_count())];
        for (index, group) in self.groups.iter().filter(|group| group.is_mixed()).enumerate() {
            let rewards: Vec<f64> = group.counted().map(|each| each.reward).collect();
            let sample = |(Rewarded { episode, .. }, advantage): (&Rewarded, f64)| Sample {
                reinforcement: Some(Reinforcement {
                    advantage: advantage as f32,
                    sampler_logprobs: episode.transcript.sampler_logprobs.clone(),
                    old_logprobs: None,
                    reference_logprobs: None,
                }),
                ..to_sample(&episode.transcript.tokens)
            };
            let samples = group.counted().zip(advantages(&rewards, settings.scaling)).map(sample);
            dealt[index % settings.updates].extend(samples);
        }
        dealt
    }

    pub(super) fn metrics(&self) -> GroupMetrics {
        let all = || self.groups.iter().flat_map(|group| &group.episodes);
        let episodes = all().count();
        let mean = |of: &dyn Fn(&Episode) -> usize| {
            all().map(|each| of(&each.episode)).sum::<usize>() as f64 / episodes.max(1) as f64
        };
        let results = |episode: &Episode, only_errors: bool| {
            let counts = |message: &&Message| match message {
                Message::Tool(result) => result.is_error || !only_errors,
                _ => false,
            };
            episode.conversation().messages.iter().filter(counts).count()
        };
        let logprobs = || all().flat_map(|each| &each.episode.transcript.sampler_logprobs);
        let sampled_tokens = logprobs().count();
        GroupMetrics {
            reward: all().map(|each| each.reward).sum::<f64>() / episodes.max(1) as f64,
            groups: self.groups.len(),
            mixed_groups: self.mixed_count(),
            episodes,
            failed_episodes: self.failed,
            episode_tokens: mean(&|episode| episode.transcript.tokens.len()),
            sampled_tokens,
            entropy: logprobs().map(|x| -f64::from(*x)).sum::<f64>() / sampled_tokens.max(1) as f64,
            tool_calls: mean(&|episode| results(episode, false)),
            tool_errors: mean(&|episode| results(episode, true)),
            out_of_tokens: mean(&|episode| usize::from(episode.ending == Ending::OutOfTokens)),
            out_of_calls: mean(&|episode| usize::from(episode.ending == Ending::OutOfCalls)),
        }
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let mut file = AtomicFile::create(path)?;
        for (index, group) in self.groups.iter().enumerate() {
            for Rewarded { episode, reward, .. } in &group.episodes {
                let mut record = episode.to_record(Some(*reward));
                record["group"] = index.into();
                writeln!(file, "{record}")
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        file.commit()
    }
}
