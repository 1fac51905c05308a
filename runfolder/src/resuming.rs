//! Checks that a stage can resume from a checkpoint, and records what an upgrade of arc-train has
//! changed for the stage.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, data_files};
use arc_settings::Config;
use arc_trainer::Loss;
use serde_json::{Map, Value, json};

use crate::checkpoints::Checkpoints;
use crate::configs::config_at_step;
use crate::identity::Identity;
use crate::inputs::{self, LOSS_VERSION_KEY};
use crate::layout::UPGRADES;
use crate::metrics::read_lines;
use crate::stage::StageSpec;
use crate::state::{CheckpointState, STATE};

/// The keys in a stage's section that name its files, or choose among their records.
const DATA_SELECTION_KEYS: [&str; 12] = [
    "data",
    "tasks",
    "validation",
    "max_tokens",
    "too_long",
    "dedupe",
    "keep_failed",
    "max_per_task",
    "messages_field",
    "rename_tools",
    "convert",
    "harmless_fields",
];

impl Checkpoints<'_> {
    /// Refuses to resume if the stage's inputs or harness have changed since the `stored`
    /// checkpoint, or if the config asks for fewer steps than have been taken.
    pub(crate) fn check_resumable(
        self,
        spec: &StageSpec,
        stored: &CheckpointState,
        present_inputs: &Map<String, Value>,
    ) -> Result<()> {
        let stage = spec.name;
        let step = stored.position.step;

        // An earlier release may have read the same files differently. That is no change by the
        // user, so the stage may resume.
        let reread_inputs = inputs::as_read_now(&stored.inputs, present_inputs)
            .filter(|_| self.has_same_files(step));
        let stored_inputs = reread_inputs.as_ref().unwrap_or(&stored.inputs);

        let mut change = inputs::describe_change(stored_inputs, present_inputs);
        // SFT gets its harness from its traces, so the comparison of its data has covered that.
        if stage == "rl" && change.is_none() {
            change = self.describe_harness_change(spec, step)?;
        }
        if let Some(change) = change {
            let folder = self.stage_folder();
            let hint = format!("undo that, change `run.dir`, or delete {}", folder.display());
            return Err(bad_input(format!("cannot resume {}: {change}", folder.display()), hint));
        }

        let planned_steps = spec.schedule.steps;
        if planned_steps < step {
            let message =
                format!("{stage} has taken {step} steps, and the config asks for {planned_steps}");
            let hint = format!("set `{stage}.steps` to {step} or more, or change `run.dir`");
            return Err(bad_input(message, hint));
        }

        if reread_inputs.is_some() {
            self.record_upgrade(step, "its files are read as this release reads them")?;
        }
        let uses_gspo = stage == "rl" && self.run.config.rl.loss == Loss::Gspo;
        let has_new_loss =
            stored.inputs.get(LOSS_VERSION_KEY) != present_inputs.get(LOSS_VERSION_KEY);
        if uses_gspo && has_new_loss {
            self.record_upgrade(step, "GSPO gives masked tokens no gradient")?;
        }
        Ok(())
    }

    /// How the harness, system prompts or tools have changed since the checkpoint at `step`.
    fn describe_harness_change(self, spec: &StageSpec, step: u64) -> Result<Option<String>> {
        let trained = Identity::read(&self.path(step).join("adapter"))?;
        let difference = trained
            .harness_difference(&spec.harness)
            .or_else(|| trained.preamble_differences(&spec.preambles).pop());
        Ok(difference.map(|difference| format!("its harness has changed: {difference}")))
    }

    /// Whether the config selects the same data as at `step`, from files that have not been
    /// modified since.
    fn has_same_files(self, step: u64) -> bool {
        self.selects_same_data(step) && self.files_predate_checkpoint(step)
    }

    fn selects_same_data(self, step: u64) -> bool {
        let Some(earlier) = config_at_step(self.run.dir(), self.stage, step) else { return false };
        let Ok(present) = self.run.config.to_file() else { return false };
        let Ok(defaults) = Config::default().to_file() else { return false };
        let earlier = json!(earlier);
        let present = json!(present);
        let defaults = json!(defaults);

        // A key that the earlier release did not know had its default value.
        let is_unchanged = |section: &str, key: &str| {
            let earlier_value = earlier[section].get(key).unwrap_or(&defaults[section][key]);
            *earlier_value == present[section][key]
        };
        let mut budget_keys = [&earlier, &present]
            .into_iter()
            .filter_map(|config| config["episode"].as_object())
            .flat_map(Map::keys);
        DATA_SELECTION_KEYS.iter().all(|key| is_unchanged(self.stage, key))
            && budget_keys.all(|key| is_unchanged("episode", key))
    }

    /// Whether the stage's data files and the model's config are no newer than the checkpoint.
    fn files_predate_checkpoint(self, step: u64) -> bool {
        let config = self.run.config;
        let mut sources: Vec<PathBuf> = if self.stage == "sft" {
            config.sft_data().into_iter().map(|data| data.source).collect()
        } else {
            config.tasks_of(self.stage).iter().map(|entry| entry.source.clone().into()).collect()
        };
        sources.push(self.run.model.folder.path.join("config.json"));

        let modified_at = |path: &Path| path.metadata().and_then(|file| file.modified()).ok();
        let saved_at = modified_at(&self.path(step).join(STATE));
        sources
            .iter()
            .flat_map(|source| data_files(source, &["txt", "traj"]).unwrap_or_default())
            .all(|file| modified_at(&file) <= saved_at)
    }

    /// Warns that the steps after `step` are trained differently, and stores that once.
    fn record_upgrade(self, step: u64, change: &str) -> Result<()> {
        let first_step = step + 1;
        self.run.progress.warn(format!(
            "{} was begun by an earlier release; from step {first_step} on, {change}",
            self.stage
        ));

        let path = self.stage_folder().join(UPGRADES);
        let line = json!({"from_step": first_step, "change": change});
        if !read_lines(&path)?.contains(&line) {
            self.run.open_log(&path)?.append(&line)?;
        }
        Ok(())
    }
}
