//! From `sft.data` to the samples that are trained on.

use std::collections::BTreeSet;

use anyhow::Result;
use arc_datasets::{Audit, Complaints, Curated, Curator, Filters};
use arc_files::{Fingerprint, bad_input};
use arc_masking::Tokens;
use arc_puzzles::Challenge;
use arc_traces::{Conversation, Message, ReadOptions};
use arc_trainer::Sample;

use crate::job::Job;
use crate::leaks::TraceCheck;

impl Job {
    /// Reads `sft.data`, reports what is not used, and hands on what is. Returns the audit, and
    /// the traces' tasks as far as they are known.
    fn curate(&self, mut keep: impl FnMut(Curated)) -> Result<(Audit, Vec<Challenge>)> {
        let settings = &self.config.sft;
        if settings.data.is_empty() && !self.config.distill_out().exists() {
            let message = format!("there are no traces at {}", self.config.distill_out().display());
            return Err(bad_input(message, "run `arc-train distill` first, or set `sft.data`"));
        }
        let check = TraceCheck::new(self)?;
        let screen = |trace: &_| check.screen(trace);
        let curator = Curator {
            reading: ReadOptions {
                messages_field: settings.messages_field.clone(),
                rename_tools: settings.rename_tools.clone(),
            },
            filters: Filters {
                max_tokens: Some(self.sft_max_tokens()),
                too_long: settings.too_long,
                dedupe: settings.dedupe,
                max_per_task: settings.max_per_task,
                strict: settings.strict,
            },
            format: Some(&self.format),
            verifier: None,
            screen: Some(&screen),
        };
        let warn = |text: String| self.progress.warn(text);
        let mut complaints = Complaints::default();
        let audit = curator.run(&self.config.sft_data(), |place, verdict| {
            match verdict {
                Ok(kept) => keep(kept),
                Err(rejection) => complaints.about(place, &rejection).into_iter().for_each(warn),
            }
            Ok(())
        })?;
        audit.warnings(Some(&self.config.harness)).into_iter().for_each(warn);
        Ok((audit, check.finish()?))
    }

    pub(crate) fn sft_max_tokens(&self) -> usize {
        self.config.sft.max_tokens.unwrap_or(self.budget.max_tokens)
    }

    pub(crate) fn load_samples(&self) -> Result<SftData> {
        let mut samples = Vec::new();
        let (audit, tasks) = self
            .curate(|kept| samples.push((self.lot(&kept.conversation), to_sample(&kept.tokens))))?;
        audit.require_some()?;
        // `distill` writes traces as they finish, and that order must not change the training.
        samples.sort_by(|(_, a), (_, b)| a.ids.cmp(&b.ids));

        let lots: BTreeSet<u64> = samples.iter().map(|(lot, _)| *lot).collect();
        let held_out = (self.config.sft.validation * lots.len() as f64).ceil() as usize;
        let Some(&first_trained) = lots.iter().nth(held_out) else {
            let message =
                format!("`sft.validation` leaves none of the {} tasks to train on", lots.len());
            return Err(bad_input(message, "lower it"));
        };
        let (mut training, mut validation) = (Vec::new(), Vec::new());
        for (lot, sample) in samples {
            if lot < first_trained { &mut validation } else { &mut training }.push(sample);
        }
        Ok(SftData { training, validation, audit, tasks })
    }

    /// A random number that all traces of one task share. Without an id, the prompt is the task.
    fn lot(&self, trace: &Conversation) -> u64 {
        let prompt = trace.messages.iter().find_map(|message| match message {
            Message::User(text) => Some(text.clone()),
            _ => None,
        });
        let task = trace.task_id().or(prompt).unwrap_or_default();
        Fingerprint::default().add(self.config.run.seed.to_le_bytes()).add(task).number()
    }
}

pub(crate) struct SftData {
    pub(crate) training: Vec<Sample>,
    pub(crate) validation: Vec<Sample>,
    pub(crate) audit: Audit,
    /// The traces' tasks, as far as they are known.
    pub(crate) tasks: Vec<Challenge>,
}

impl SftData {
    pub(crate) fn summary(&self) -> String {
        let audit = &self.audit;
        let mut report = format!("{} traces, {} trained tokens", audit.kept, audit.trained_tokens);
        report.extend(audit.dropped.iter().map(|(reason, n)| format!("; {n} dropped ({reason})")));
        report.extend(audit.notes.iter().map(|(note, n)| format!("; {n} {note}")));
        let others = [(audit.cut, "cut"), (self.validation.len(), "held out for validation")];
        report
            .extend(others.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("; {n} {what}")));
        report
    }
}

pub(crate) fn to_sample(tokens: &Tokens) -> Sample {
    let weights = tokens.trained().map(f32::from).collect();
    Sample { ids: tokens.ids().to_vec(), weights, reinforcement: None }
}
