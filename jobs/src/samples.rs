//! From `sft.data` to the samples that are trained on.

use anyhow::Result;
use arc_datasets::{Audit, Complaints, Curated, Curator, Filters, TooLong};
use arc_files::bad_input;
use arc_masking::Tokens;
use arc_puzzles::Challenge;
use arc_traces::ReadOptions;
use arc_trainer::Sample;

use crate::job::Job;
use crate::leaks::TraceCheck;

impl Job {
    /// Reads `sft.data`, reports what is not used, and hands on what is. Returns the audit, and
    /// the traces' tasks as far as they are known.
    pub(crate) fn curate(&self, mut keep: impl FnMut(Curated)) -> Result<(Audit, Vec<Challenge>)> {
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

    pub(crate) fn load_samples(&self) -> Result<(Vec<Sample>, Audit, Vec<Challenge>)> {
        let mut samples = Vec::new();
        let (audit, tasks) = self.curate(|kept| samples.push(to_sample(&kept.tokens)))?;
        audit.require_some()?;
        // `distill` writes traces as they finish, and that order must not change the training.
        samples.sort_by(|a, b| a.ids.cmp(&b.ids));

        let mut report = format!("{} traces, {} trained tokens", audit.kept, audit.trained_tokens);
        report.extend(audit.dropped.iter().map(|(reason, n)| format!("; {n} dropped ({reason})")));
        report.extend(audit.notes.iter().map(|(note, n)| format!("; {n} {note}")));
        if self.config.sft.too_long == TooLong::Cut {
            report += &format!("; {} cut", audit.cut);
        }
        self.progress.note(report);
        Ok((samples, audit, tasks))
    }
}

pub(crate) fn to_sample(tokens: &Tokens) -> Sample {
    let weights = tokens.trained().map(f32::from).collect();
    Sample { ids: tokens.ids().to_vec(), weights, reinforcement: None }
}
