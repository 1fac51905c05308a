//! Turns the traces of `sft.data` into samples: filters them, tokenises them, and splits them into a
//! training set and a validation set.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, Place, bad_input};
use arc_data::puzzles::original_id;
use arc_data::traces::{Conversation, Message, ReadOptions, Rejection};
use arc_envs::{EnvTask, TrainedTasks};
use arc_masking::Tokens;
use arc_rollout::Ending;
use arc_settings::{DataSource, SftSettings};
use arc_trainer::Sample;
use serde_json::json;

use super::batches::DatasetShare;
use super::leaks::LeakCheck;
use super::sft_data::SftData;
use super::tasks::Datasets;
use crate::curation::{Audit, Complaints, Curated, Curator, Filters, earlier_tokens};

/// A sample, with what is needed to weight it and to split the data.
struct TaggedSample {
    sample: Sample,
    /// The index of its dataset in `sft.data`.
    dataset: usize,
    /// From [`Datasets::split_key`].
    split_key: u64,
}

impl Datasets<'_> {
    /// Reads and tokenises `sft.data`, without the traces of the tasks that are `reserved` for RL's
    /// validation.
    pub(crate) fn sft_data(&self, reserved: &[EnvTask]) -> Result<SftData> {
        let sources = self.config.sft_data();
        let mut samples = Vec::new();
        let (audit, tasks) = self.curate(reserved, |place, kept| {
            let dataset = dataset_of(&place.path, &sources);
            let split_key = self.split_key(&kept.conversation);
            // Each segment of a trace that spans several contexts is a sample of its own.
            let earlier_segments = earlier_tokens(&kept.conversation, self.format)?;
            for tokens in earlier_segments.iter().chain([&kept.tokens]) {
                samples.push(TaggedSample { sample: to_sample(tokens), dataset, split_key });
            }
            Ok(())
        })?;
        audit.require_some()?;

        // `distill` writes traces in the order in which they finish, which must not affect training.
        samples.sort_by(|a, b| (a.dataset, &a.sample.ids).cmp(&(b.dataset, &b.sample.ids)));

        let first_training_key = self.first_training_key(&samples)?;
        let (validation, training): (Vec<_>, Vec<_>) =
            samples.into_iter().partition(|tagged| tagged.split_key < first_training_key);
        let shares = shares_of(&training, &sources);
        Ok(SftData {
            training: training.into_iter().map(|tagged| tagged.sample).collect(),
            shares,
            validation: validation.into_iter().map(|tagged| tagged.sample).collect(),
            audit,
            tasks,
        })
    }

    /// Reads `sft.data`, hands each usable trace to `keep`, and warns of the others. Returns the
    /// audit, and the tasks of the traces as far as they are known.
    fn curate(
        &self,
        reserved: &[EnvTask],
        mut keep: impl FnMut(&Place, Curated) -> Result<()>,
    ) -> Result<(Audit, TrainedTasks)> {
        let settings = &self.config.sft;
        let distilled = self.config.distill_out();
        if settings.data.is_empty() && !distilled.exists() {
            let message = format!("there are no traces at {}", distilled.display());
            return Err(bad_input(message, "run `arc-train distill` first, or set `sft.data`"));
        }

        let leak_check = LeakCheck::new(*self, reserved)?;
        let screen = |trace: &Conversation| {
            screen_outcome(trace, settings)?;
            leak_check.screen(trace)
        };
        let curator = Curator {
            reading: self.read_options()?,
            filters: self.filters(),
            format: Some(self.format),
            verifier: None,
            screen: Some(&screen),
        };

        let paths: Vec<_> = self.config.sft_data().into_iter().map(|data| data.source).collect();
        let mut complaints = Complaints::default();
        let audit = curator.run(&paths, |place, verdict| match verdict {
            Ok(kept) => keep(place, kept),
            Err(rejection) => {
                if let Some(complaint) = complaints.about(place, &rejection) {
                    self.progress.warn(complaint);
                }
                Ok(())
            }
        })?;

        for warning in audit.warnings_under(Some(&self.config.harness_record())) {
            self.progress.warn(warning);
        }
        Ok((audit, leak_check.finish()?))
    }

    /// Loads the user's converter, if `sft.convert` names one.
    pub(super) fn read_options(&self) -> Result<ReadOptions> {
        let SftSettings { messages_field, rename_tools, harmless_fields, convert, .. } =
            self.config.sft.clone();
        let convert = convert.as_deref().map(self.plugins.converter).transpose()?;
        Ok(ReadOptions { messages_field, rename_tools, harmless_fields, convert })
    }

    fn filters(&self) -> Filters {
        let SftSettings { max_tokens, too_long, dedupe, max_per_task, strict, .. } =
            self.config.sft;
        let max_tokens = Some(max_tokens.unwrap_or(self.budget.max_tokens));
        Filters { max_tokens, too_long, dedupe, max_per_task, strict }
    }

    /// A random number that all traces of a task and of its augmented copies share, so that they all
    /// fall on one side of the split. A trace without a task id is identified by its prompt.
    fn split_key(&self, trace: &Conversation) -> u64 {
        let task = match trace.task_id() {
            Some(id) => original_id(&id).to_owned(),
            None => first_user_message(trace).unwrap_or_default().to_owned(),
        };
        Fingerprint::default().add(self.config.run.seed.to_le_bytes()).add(task).number()
    }

    /// The lowest split key that is trained on. The tasks with lower keys make up `sft.validation`.
    fn first_training_key(&self, samples: &[TaggedSample]) -> Result<u64> {
        let keys: BTreeSet<u64> = samples.iter().map(|tagged| tagged.split_key).collect();
        let task_count = keys.len();
        let validation_count = (self.config.sft.validation * task_count as f64).ceil() as usize;
        keys.into_iter().nth(validation_count).ok_or_else(|| {
            let message =
                format!("`sft.validation` leaves none of the {task_count} tasks to train on");
            bad_input(message, "lower it")
        })
    }
}

/// A sample whose loss weights are 1 for the tokens that the assistant wrote, and 0 for the rest.
pub(crate) fn to_sample(tokens: &Tokens) -> Sample {
    let weights = tokens.trained().map(f32::from).collect();
    Sample { ids: tokens.ids().to_vec(), weights, reinforcement: None }
}

/// Drops a trace whose metadata says that its episode failed or was cut off.
fn screen_outcome(trace: &Conversation, settings: &SftSettings) -> Result<(), Rejection> {
    if trace.has_failed() && !settings.keep_failed {
        let reward = &trace.metadata["reward"];
        let detail = format!("its reward is {reward}; `sft.keep_failed` trains it");
        return Err(Rejection::new("failed episode", detail));
    }
    screen_ending(trace)
}

/// Drops a trace whose metadata says that its episode was cut off.
pub(super) fn screen_ending(trace: &Conversation) -> Result<(), Rejection> {
    if trace.metadata.get("ending") == Some(&json!(Ending::OutOfTokens)) {
        return Err(Rejection::cut_off("the episode ran out of tokens"));
    }
    Ok(())
}

fn first_user_message(trace: &Conversation) -> Option<&str> {
    trace.messages.iter().find_map(|message| match message {
        Message::User(text) => Some(text.as_str()),
        _ => None,
    })
}

/// The index of the dataset that `file` belongs to. The longest matching path wins, so a file that is
/// listed beside its folder has a weight of its own.
fn dataset_of(file: &Path, sources: &[DataSource]) -> usize {
    let matching = sources.iter().enumerate().filter(|(_, data)| file.starts_with(&data.source));
    let most_specific = matching.max_by_key(|(_, data)| data.source.as_os_str().len());
    most_specific.map_or(0, |(index, _)| index)
}

/// Each dataset's part of `training`, which must be sorted by dataset.
fn shares_of(training: &[TaggedSample], sources: &[DataSource]) -> Vec<DatasetShare> {
    let mut shares = Vec::new();
    let mut start = 0;
    for samples in training.chunk_by(|a, b| a.dataset == b.dataset) {
        let weight = sources[samples[0].dataset].weight;
        let per_epoch = ((weight * samples.len() as f64).round() as usize).max(1);
        shares.push(DatasetShare { samples: start..start + samples.len(), per_epoch });
        start += samples.len();
    }
    shares
}
