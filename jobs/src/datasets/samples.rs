//! From `sft.data` to the samples that are trained on.

use arc_envs::TrainedTasks;
use std::collections::BTreeSet;

use anyhow::Result;
use arc_data::files::{Fingerprint, Place, bad_input};
use arc_data::puzzles::original_id;
use arc_data::traces::{Conversation, Message, ReadOptions, Rejection};
use arc_envs::EnvTask;
use arc_masking::Tokens;
use arc_rollout::Ending;
use arc_settings::SftSettings;
use arc_trainer::Sample;
use serde_json::{Value, json};

use crate::curation::{Audit, Complaints, Curated, Curator, Filters, earlier_tokens};
use crate::datasets::Datasets;
use crate::datasets::batches::{Batches, Share};
use crate::datasets::leaks::TraceCheck;

impl Datasets<'_> {
    /// Reads `sft.data`, reports what is not used, and hands on what is. Returns the audit, and
    /// the traces' tasks as far as they are known.
    fn curate(
        &self,
        held_out: &[EnvTask],
        mut keep: impl FnMut(&Place, Curated) -> Result<()>,
    ) -> Result<(Audit, TrainedTasks)> {
        let settings = &self.config.sft;
        if settings.data.is_empty() && !self.config.distill_out().exists() {
            let message = format!("there are no traces at {}", self.config.distill_out().display());
            return Err(bad_input(message, "run `arc-train distill` first, or set `sft.data`"));
        }
        let check = TraceCheck::new(*self, held_out)?;
        let screen = |trace: &_| screen_outcome(trace, settings).and_then(|()| check.screen(trace));
        let SftSettings { too_long, dedupe, max_per_task, strict, .. } = *settings;
        let max_tokens = settings.max_tokens.or(Some(self.budget.max_tokens));
        let filters = Filters { max_tokens, too_long, dedupe, max_per_task, strict };
        let SftSettings { messages_field, rename_tools, harmless_fields, convert, .. } =
            settings.clone();
        let convert = convert.as_deref().map(self.plugins.converter).transpose()?;
        let reading = ReadOptions { messages_field, rename_tools, harmless_fields, convert };
        let format = Some(self.format);
        let curator = Curator { reading, filters, format, verifier: None, screen: Some(&screen) };
        let warn = |text: String| self.progress.warn(text);
        let mut complaints = Complaints::default();
        let paths: Vec<_> = self.config.sft_data().into_iter().map(|data| data.source).collect();
        let audit = curator.run(&paths, |place, verdict| {
            match verdict {
                Ok(kept) => keep(place, kept)?,
                Err(rejection) => complaints.about(place, &rejection).into_iter().for_each(warn),
            }
            Ok(())
        })?;
        audit.warnings_under(Some(&self.config.harness_record())).into_iter().for_each(warn);
        Ok((audit, check.finish()?))
    }

    /// Reads and tokenises `sft.data`, without the traces of the tasks that RL holds out.
    pub(crate) fn sft_data(&self, reserved: &[EnvTask]) -> Result<SftData> {
        let (sources, mut samples) = (self.config.sft_data(), Vec::new());
        let (audit, tasks) = self.curate(reserved, |place, kept| {
            // A file that is named beside its folder has a weight of its own.
            let holders =
                sources.iter().enumerate().filter(|(_, data)| place.path.starts_with(&data.source));
            let source = holders
                .max_by_key(|(_, data)| data.source.as_os_str().len())
                .map_or(0, |(at, _)| at);
            let (earlier, split_key) = (
                earlier_tokens(&kept.conversation, self.format)?,
                self.split_key(&kept.conversation),
            );
            samples.extend(
                earlier
                    .iter()
                    .chain([&kept.tokens])
                    .map(|tokens| (source, split_key, to_sample(tokens))),
            );
            Ok(())
        })?;
        audit.require_some()?;
        // `distill` writes traces as they finish, and that order must not change the training.
        samples.sort_by(|a, b| (a.0, &a.2.ids).cmp(&(b.0, &b.2.ids)));

        let split_keys: BTreeSet<u64> =
            samples.iter().map(|(_, split_key, _)| *split_key).collect();
        let held_out = (self.config.sft.validation * split_keys.len() as f64).ceil() as usize;
        let Some(&first_trained) = split_keys.iter().nth(held_out) else {
            let tasks = split_keys.len();
            let message = format!("`sft.validation` leaves none of the {tasks} tasks to train on");
            return Err(bad_input(message, "lower it"));
        };
        let (validation, training): (Vec<_>, Vec<_>) =
            samples.into_iter().partition(|(_, split_key, _)| *split_key < first_trained);
        let mut shares: Vec<Share> = Vec::new();
        for own in training.chunk_by(|a, b| a.0 == b.0) {
            let start = shares.last().map_or(0, |share| share.samples.end);
            let per_epoch = ((sources[own[0].0].weight * own.len() as f64).round() as usize).max(1);
            shares.push(Share { samples: start..start + own.len(), per_epoch });
        }
        let [training, validation] =
            [training, validation].map(|all| all.into_iter().map(|(.., sample)| sample).collect());
        Ok(SftData { training, shares, validation, audit, tasks })
    }

    /// A random number that all traces of one task and its copies share. Without an id, the prompt is the task.
    fn split_key(&self, trace: &Conversation) -> u64 {
        let prompt = trace.messages.iter().find_map(|message| match message {
            Message::User(text) => Some(text.clone()),
            _ => None,
        });
        let task =
            trace.task_id().map(|id| original_id(&id).to_owned()).or(prompt).unwrap_or_default();
        Fingerprint::default().add(self.config.run.seed.to_le_bytes()).add(task).number()
    }
}

fn screen_outcome(trace: &Conversation, settings: &SftSettings) -> Result<(), Rejection> {
    if trace.has_failed() && !settings.keep_failed {
        let detail =
            format!("its reward is {}; `sft.keep_failed` trains it", trace.metadata["reward"]);
        return Err(Rejection::new("failed episode", detail));
    }
    match trace.metadata.get("ending").is_some_and(|ending| *ending == json!(Ending::OutOfTokens)) {
        true => Err(Rejection::cut_off("the episode ran out of tokens")),
        false => Ok(()),
    }
}

pub(crate) struct SftData {
    pub(crate) training: Vec<Sample>,
    /// Which of them each dataset has.
    pub(crate) shares: Vec<Share>,
    pub validation: Vec<Sample>,
    pub audit: Audit,
    pub tasks: TrainedTasks,
}

impl SftData {
    pub(crate) fn epoch_length(&self) -> usize {
        self.shares.iter().map(|share| share.per_epoch).sum()
    }

    pub(crate) fn batches(&self, batch_size: usize, seed: u64) -> Batches<'_> {
        Batches::new(&self.training, &self.shares, batch_size, seed)
    }

    /// What must be the same for a resumed stage to have the same data.
    pub(crate) fn inputs(&self) -> Value {
        let bytes = |sample: &Sample| -> Vec<u8> {
            let tokens = sample.ids.iter().zip(&sample.weights);
            let pairs = tokens.flat_map(|(id, weight)| [id.to_le_bytes(), weight.to_le_bytes()]);
            pairs.flatten().collect()
        };
        let per_epoch: Vec<_> = self.shares.iter().map(|share| share.per_epoch).collect();
        json!({"data": Fingerprint::of(self.training.iter().map(bytes)), "samples per epoch": per_epoch})
    }

    pub(crate) fn summary(&self) -> String {
        let audit = &self.audit;
        let mut report = format!("{} traces, {} trained tokens", audit.kept, audit.trained_tokens);
        report.extend(audit.dropped.iter().map(|(reason, n)| format!("; {n} dropped ({reason})")));
        report.extend(audit.notes.iter().map(|(note, n)| format!("; {n} {note}")));
        let others = [(audit.cut, "cut"), (self.validation.len(), "held out for validation")];
        report
            .extend(others.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("; {n} {what}")));
        if self.shares.iter().any(|share| share.per_epoch != share.samples.len()) {
            let counts: Vec<String> =
                self.shares.iter().map(|share| share.per_epoch.to_string()).collect();
            report += &format!("; an epoch takes {} from the datasets", counts.join(" + "));
        }
        report
    }
}

/// Trains the tokens that the assistant wrote.
pub(crate) fn to_sample(tokens: &Tokens) -> Sample {
    let weights = tokens.trained().map(f32::from).collect();
    Sample { ids: tokens.ids().to_vec(), weights, reinforcement: None }
}
