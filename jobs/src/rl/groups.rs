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

pub(super) struct Groups {
    pub(super) all: Vec<Group>,
}

pub(super) struct Group {
    pub(super) task_id: String,
    /// As it was played, which may be an augmented copy of the stored one.
    pub(super) task: Value,
    pub(super) seed: u64,
    /// The step whose adapter it started with.
    pub(super) since: u64,
    pub(super) episodes: Vec<Rewarded>,
    /// Episodes lost to a failure of ours.
    pub(super) failed: usize,
}

/// The samples of one update.
#[derive(Clone, Default)]
pub(super) struct Batch {
    pub(super) samples: Vec<Sample>,
    /// For each sample, the places of its group and its episode.
    pub(super) episodes: Vec<(usize, usize)>,
}

pub(super) struct Rewarded {
    pub(super) episode: Trajectory,
    pub(super) reward: f64,
    /// What the user's function adds to the reward.
    pub(super) shaping: f64,
    /// A masked episode is neither trained on nor part of its group's mean.
    pub(super) is_masked: bool,
    pub(super) advantage: Option<f64>,
}

/// One line of a step's file of episodes.
#[derive(Serialize)]
struct RlEpisodeRecord<'a> {
    #[serde(flatten)]
    episode: EpisodeRecord,
    shaping: f64,
    advantage: Option<f64>,
    /// Whether its tokens were part of an update.
    trained: bool,
    /// The position of its group in the step.
    group: usize,
    versions: &'a Versions,
}

impl Group {
    /// Whether its rewards differ. If not, all its advantages are 0.
    pub(super) fn is_mixed(&self) -> bool {
        differ(&self.totals())
    }

    fn totals(&self) -> Vec<f64> {
        let counted = self.episodes.iter().filter(|each| !each.is_masked);
        counted.map(|each| each.reward + each.shaping).collect()
    }
}

impl Groups {
    pub(super) fn mixed(&self) -> impl Iterator<Item = &Group> {
        self.all.iter().filter(|group| group.is_mixed())
    }

    pub(super) fn compute_advantages(&mut self, settings: &RlSettings) {
        for group in &mut self.all {
            let mut rewards = group.totals();
            if settings.shuffle_rewards {
                rewards.shuffle(&mut ChaCha8Rng::seed_from_u64(group.seed));
            }
            let counted = group.episodes.iter_mut().filter(|each| !each.is_masked);
            for (each, advantage) in counted.zip(advantages(&rewards, settings.scaling)) {
                each.advantage = Some(advantage);
            }
        }
    }

    /// A sample for each segment of the mixed groups. A group stays within one batch. If
    /// `episodes_weigh_alike`, the weights of each one's tokens add up to 1.
    pub(super) fn batches(&self, most: usize, episodes_weigh_alike: bool) -> Vec<Batch> {
        let mut batches = vec![Batch::default(); most.min(self.mixed().count())];
        for (index, group) in self.mixed().enumerate() {
            let mut samples = Vec::new();
            for (place, Rewarded { episode, advantage, .. }) in group.episodes.iter().enumerate() {
                let Some(advantage) = *advantage else { continue };
                let targets: usize =
                    episode.segments.iter().map(|each| each.sampler_logprobs.len()).sum();
                let weight = if episodes_weigh_alike { 1.0 / targets as f32 } else { 1.0 };
                let own = |each| (sample(each, advantage, weight), (index, place));
                samples.extend(episode.segments.iter().map(own).enumerate());
            }
            // Only neighbours share a prompt, and only first segments have the same one.
            samples.sort_by_key(|(segment, _)| *segment);
            let batch = &mut batches[index % most];
            for (_, (sample, episode)) in samples {
                batch.samples.push(sample);
                batch.episodes.push(episode);
            }
        }
        batches
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let mut file = AtomicFile::create(path)?;
        for (index, group) in self.all.iter().enumerate() {
            for Rewarded { episode, shaping, advantage, .. } in &group.episodes {
                let record = json!(RlEpisodeRecord {
                    episode: EpisodeRecord::new(episode, Some(group.task.clone())),
                    shaping: *shaping,
                    advantage: *advantage,
                    trained: advantage.is_some() && group.is_mixed(),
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

fn sample(segment: &Segment, advantage: f64, weight: f32) -> Sample {
    let reinforcement = Some(Reinforcement {
        advantage: advantage as f32,
        sampler_logprobs: segment.sampler_logprobs.clone(),
        old_logprobs: None,
        reference_logprobs: None,
    });
    let mut sample = Sample { reinforcement, ..to_sample(&segment.tokens) };
    sample.weights.iter_mut().for_each(|own| *own *= weight);
    sample
}
