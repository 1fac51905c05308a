//! The episodes of one RL step, in groups that play the same task, and their advantages.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use arc_data::files::AtomicFile;
use arc_rewards::{advantages, differ};
use arc_rollout::{EpisodeRecord, Segment, Trajectory, Versions};
use arc_settings::RlSettings;
use arc_trainer::{Reinforcement, Sample};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde::Serialize;
use serde_json::{Value, json};

use crate::datasets::to_sample;

/// The finished groups that one step takes from the sampler, mixed or not.
pub(super) struct Groups {
    pub(super) all: Vec<Group>,
}

pub(super) struct Group {
    pub(super) task_id: String,
    /// The task as it was played, which may be an augmented copy.
    pub(super) task: Value,
    pub(super) seed: u64,
    /// The step during which the group started. With staleness, a later step may train on it.
    pub(super) start_step: u64,
    pub(super) episodes: Vec<Rewarded>,
    /// The share of a known solution that each episode was given. 0 without a hint.
    pub(super) hint_share: f64,
    /// Whether a teacher will score the episodes' tokens.
    pub(super) has_teacher: bool,
    /// The number of episodes that were lost to failures of the infrastructure.
    pub(super) failed: usize,
}

/// The samples of one update.
#[derive(Clone, Default)]
pub(super) struct Batch {
    pub(super) samples: Vec<Sample>,
    /// The episode that each sample is a segment of.
    pub(super) episodes: Vec<EpisodeIndex>,
}

/// Tells an episode from the others that a step trains on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct EpisodeIndex {
    /// The index of its group among those that the step trains on.
    pub(super) group: usize,
    /// Its position in the group.
    pub(super) position: usize,
}

/// A sample on its way into a [`Batch`].
struct SegmentSample {
    sample: Sample,
    episode: EpisodeIndex,
    /// The segment's number within its episode.
    segment: usize,
}

/// An episode with its reward.
pub(super) struct Rewarded {
    pub(super) episode: Trajectory,
    pub(super) reward: f64,
    /// What the user's shaping function adds to the reward.
    pub(super) shaping: f64,
    /// Whether the episode ran out of tokens or calls under `rl.unfinished = "mask"`. A masked episode
    /// is neither trained on nor part of its group's mean.
    pub(super) is_masked: bool,
    /// The advantage that comes from the reward. `None` until advantages are computed, and for a
    /// masked episode.
    pub(super) advantage: Option<f64>,
}

/// One line of a step's file of episodes.
#[derive(Serialize)]
struct RlEpisodeRecord<'a> {
    #[serde(flatten)]
    episode: EpisodeRecord,
    shaping: f64,
    advantage: Option<f64>,
    /// The number of tokens that its hint gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    hint_tokens: Option<usize>,
    /// Whether its tokens were part of an update.
    trained: bool,
    /// The index of its group among all the step's groups, mixed or not.
    group: usize,
    versions: &'a Versions,
}

impl Group {
    /// Whether the group's rewards differ. If they do not, all its advantages are 0.
    pub(super) fn is_mixed(&self) -> bool {
        differ(&self.shaped_rewards())
    }

    /// Whether the group is trained on.
    pub(super) fn teaches(&self) -> bool {
        if self.has_teacher { !self.shaped_rewards().is_empty() } else { self.is_mixed() }
    }

    pub(super) fn is_hinted(&self) -> bool {
        self.hint_share > 0.0
    }

    /// The reward plus the shaping of each episode that is not masked.
    fn shaped_rewards(&self) -> Vec<f64> {
        let unmasked = self.episodes.iter().filter(|episode| !episode.is_masked);
        unmasked.map(|episode| episode.reward + episode.shaping).collect()
    }

    /// A sample for each segment of each episode that has an advantage.
    fn samples(&self, group: usize, episodes_weigh_alike: bool) -> Vec<SegmentSample> {
        let mut samples = Vec::new();
        for (position, rewarded) in self.episodes.iter().enumerate() {
            let Some(advantage) = rewarded.advantage else { continue };
            let segments = &rewarded.episode.segments;
            let trained_tokens: usize =
                segments.iter().map(|segment| segment.sampler_logprobs.len()).sum();
            let token_weight = if episodes_weigh_alike { 1.0 / trained_tokens as f32 } else { 1.0 };

            for (number, segment) in segments.iter().enumerate() {
                samples.push(SegmentSample {
                    sample: to_rl_sample(segment, advantage, token_weight),
                    episode: EpisodeIndex { group, position },
                    segment: number,
                });
            }
        }

        // The episodes' first segments share a prompt. They must be adjacent for the trainer to
        // compute that prompt once for all of them.
        samples.sort_by_key(|sample| sample.segment);
        samples
    }
}

impl Groups {
    pub(super) fn mixed(&self) -> impl Iterator<Item = &Group> {
        self.all.iter().filter(|group| group.is_mixed())
    }

    pub(super) fn teaching(&self) -> impl Iterator<Item = &Group> {
        self.all.iter().filter(|group| group.teaches())
    }

    /// Computes the advantages that come from the rewards.
    pub(super) fn compute_advantages(&mut self, settings: &RlSettings) {
        let weight = if settings.distill.is_on() { settings.distill.reward_weight } else { 1.0 };
        for group in &mut self.all {
            let mut rewards = group.shaped_rewards();
            // A control experiment: with rewards dealt at random, the model should learn nothing.
            if settings.shuffle_rewards {
                rewards.shuffle(&mut ChaCha8Rng::seed_from_u64(group.seed));
            }

            let unmasked = group.episodes.iter_mut().filter(|episode| !episode.is_masked);
            for (episode, advantage) in unmasked.zip(advantages(&rewards, settings.scaling)) {
                episode.advantage = Some(weight * advantage);
            }
        }
    }

    /// Divides the groups that teach among at most `max_batches` batches, without splitting a group.
    ///
    /// If `episodes_weigh_alike`, the weights of each episode's tokens add up to 1. Otherwise every
    /// token has the weight 1.
    pub(super) fn batches(&self, max_batches: usize, episodes_weigh_alike: bool) -> Vec<Batch> {
        let mut batches = vec![Batch::default(); max_batches.min(self.teaching().count())];
        for (index, group) in self.teaching().enumerate() {
            let batch = &mut batches[index % max_batches];
            for SegmentSample { sample, episode, .. } in group.samples(index, episodes_weigh_alike)
            {
                batch.samples.push(sample);
                batch.episodes.push(episode);
            }
        }
        batches
    }

    /// Writes all episodes as JSON Lines, also those that are not trained on.
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let mut file = AtomicFile::create(path)?;
        for (index, group) in self.all.iter().enumerate() {
            for Rewarded { episode, shaping, advantage, .. } in &group.episodes {
                let record = json!(RlEpisodeRecord {
                    episode: EpisodeRecord::new(episode, Some(group.task.clone())),
                    shaping: *shaping,
                    advantage: *advantage,
                    hint_tokens: group.is_hinted().then(|| episode.segments[0].hint_tokens()),
                    trained: advantage.is_some() && group.teaches(),
                    group: index,
                    versions: &episode.versions,
                });
                writeln!(file, "{record}")
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
        }
        file.commit()
    }
}

fn to_rl_sample(segment: &Segment, advantage: f64, token_weight: f32) -> Sample {
    let mut sample = to_sample(&segment.tokens);
    for weight in &mut sample.weights {
        *weight *= token_weight;
    }
    sample.reinforcement = Some(Reinforcement {
        advantages: vec![advantage as f32; segment.sampler_logprobs.len()],
        sampler_logprobs: segment.sampler_logprobs.clone(),
        old_logprobs: None,
        reference_logprobs: None,
    });
    sample
}
