//! The episodes of one RL step, in groups that play the same task.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use arc_files::AtomicFile;
use arc_puzzles::Task;
use arc_rollout::{Ending, Episode};
use arc_traces::Message;
use arc_trainer::{Reinforcement, Sample};
use serde::Serialize;

use super::judge::{Group, Judge, Rewarded, record_of};
use arc_settings::RlSettings;
use crate::samples::to_sample;

#[derive(Default)]
pub(super) struct Groups {
    groups: Vec<Group>,
    failed: usize,
}

/// Over all of a step's episodes, those of skipped groups too.
#[derive(Serialize)]
pub(super) struct GroupMetrics {
    pub(super) reward: f64,
    shaping: f64,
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

impl Groups {
    /// An episode that we failed to play has no reward, so it takes no part in its group's mean.
    pub(super) fn push(
        &mut self,
        judge: Judge,
        task: &Task,
        group: &mut [Option<Episode>],
        seed: u64,
    ) -> Result<()> {
        let played: Vec<Episode> = group.iter_mut().filter_map(Option::take).collect();
        self.failed += group.len() - played.len();
        self.groups.push(judge.group(task, played, seed)?);
        Ok(())
    }

    pub(super) fn mixed_count(&self) -> usize {
        self.groups.iter().filter(|group| group.is_mixed()).count()
    }

    /// Each group's task, its rewards, and whether it is mixed.
    pub(super) fn outcomes(&self) -> impl Iterator<Item = (&str, Vec<f64>, bool)> {
        self.groups.iter().map(|group| {
            (
                &group.task.id[..],
                group.episodes.iter().map(|each| each.reward).collect(),
                group.is_mixed(),
            )
        })
    }

    /// The mixed groups' samples, dealt whole into at most `rl.updates` batches.
    pub(super) fn batches(&self, settings: &RlSettings) -> Vec<Vec<Sample>> {
        let mut dealt = vec![Vec::new(); settings.updates.min(self.mixed_count())];
        for (index, group) in self.groups.iter().filter(|group| group.is_mixed()).enumerate() {
            let sample = |Rewarded { episode, advantage, .. }: &Rewarded| {
                let reinforcement = Some(Reinforcement {
                    advantage: (*advantage)? as f32,
                    sampler_logprobs: episode.transcript.sampler_logprobs.clone(),
                    old_logprobs: None,
                    reference_logprobs: None,
                });
                Some(Sample { reinforcement, ..to_sample(&episode.transcript.tokens) })
            };
            dealt[index % settings.updates].extend(group.episodes.iter().filter_map(sample));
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
            shaping: all().map(|each| each.shaping).sum::<f64>() / episodes.max(1) as f64,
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
            for Rewarded { episode, reward, shaping, advantage } in &group.episodes {
                let mut record = record_of(&group.task, episode, *reward);
                record["shaping"] = (*shaping).into();
                record["advantage"] = (*advantage).into();
                record["group"] = index.into();
                writeln!(file, "{record}")
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        file.commit()
    }
}
