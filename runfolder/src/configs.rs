//! Records which settings made which steps. A stage has a `configs/from-step-N.toml` for each
//! change of its settings, and the run's `config.toml` is the config that last trained it.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;
use arc_data::files::{bad_input, read_text, write_file};
use arc_settings::{Config, ConfigSource};
use toml::{Table, Value};

use crate::folder::RunFolder;
use crate::layout::{StepEntry, read_versioned, step_entries};

/// Names the run that was last trained from this working directory.
const LATEST_RUN: &str = "runs/.latest";
/// In a run folder: the config file and the `--set`s of the command that last trained the run.
const SOURCE: &str = "source.json";

/// The sections in which a change is a change to the stage, in the order in which it is reported.
const SFT_SECTIONS: &[&str] = &["optimizer", "sft"];
const RL_SECTIONS: &[&str] = &["optimizer", "episode", "sandbox", "env", "envs", "rl"];

impl RunFolder<'_> {
    /// Records that this config makes the steps after `step`, and tells the user what has changed.
    pub(crate) fn record_config(&self, stage: &str, step: u64, is_finished: bool) -> Result<()> {
        // Any later steps will be taken again, so their records no longer hold.
        let mut records = config_files(self.dir(), stage);
        while let Some(outdated) = records.pop_if(|record| record.step > step) {
            fs::remove_file(outdated.path)?;
        }

        let previous = match records.last() {
            _ if step == 0 => None,
            Some(record) => read_table(&record.path),
            // Earlier releases wrote only `config.toml`.
            None => read_table(&self.dir().join("config.toml")),
        };
        let mut config = self.config.to_file()?;
        // A key that a later release adds changes nothing about a finished stage, as long as the
        // key has its default value.
        let defaults = if is_finished { Config::default().to_file()? } else { Table::new() };
        let changes = match &previous {
            Some(previous) => stage_changes(stage, previous, &config, &defaults).join(", "),
            None => String::new(),
        };
        let has_changed = !changes.is_empty();

        if !is_finished {
            let first_step = step + 1;
            if records.is_empty() || has_changed {
                let name = format!("configs/from-step-{first_step:06}.toml");
                let path = self.dir().join(stage).join(name);
                self.config.write_privately(&path, &config.to_string())?;
            }
            if has_changed {
                self.progress.note(format!("{stage}: from step {first_step} on, {changes}"));
            }
        } else if has_changed {
            self.progress.warn(format!(
                "{stage} has finished, so nothing is trained with {changes}; raise its steps, or \
                 change `run.dir`"
            ));
            // `config.toml` keeps the section that the stage was really trained with.
            if let Some(section) = previous.and_then(|mut previous| previous.remove(stage)) {
                config.insert(stage.to_owned(), section);
            }
        }

        self.record_as_latest(&config)
    }

    /// Writes what [`latest_config`] reads.
    fn record_as_latest(&self, config: &Table) -> Result<()> {
        self.config.write_privately(&self.dir().join("config.toml"), &config.to_string())?;
        let source = serde_json::to_string_pretty(&self.config.source)?;
        self.config.write_privately(&self.dir().join(SOURCE), &source)?;

        // This file is only a convenience, and the working directory may be read-only.
        let _ = write_file(Path::new(LATEST_RUN), format!("{}\n", self.dir().display()));
        Ok(())
    }

    /// The number of steps that RL was last asked to take, if it has been started.
    pub fn planned_rl_steps(&self) -> Option<u64> {
        let config = config_at_step(self.dir(), "rl", u64::MAX)?;
        let steps = config.get("rl")?.get("steps")?.as_integer()?;
        steps.try_into().ok()
    }
}

/// The config file and the `--set`s of the run that was last trained from this working directory.
/// If the run recorded none, or that file is gone, the run's own `config.toml` takes their place.
pub fn latest_config() -> Result<ConfigSource> {
    let Ok(latest_run) = read_text(Path::new(LATEST_RUN)) else {
        let hint = "name a config, or run `sft` first";
        return Err(bad_input("no run has been trained from this directory", hint));
    };
    let run = Path::new(latest_run.trim_end_matches('\n'));

    let source_file = run.join(SOURCE);
    let mut source =
        if source_file.exists() { read_versioned(&source_file)? } else { ConfigSource::default() };
    if !source.path.is_file() {
        source.path = run.join("config.toml");
        source.set.clear();
    }
    Ok(source)
}

/// A config that made a stage's steps from `first_step` on, until the next record.
pub(crate) struct RecordedConfig {
    pub(crate) first_step: u64,
    pub(crate) config: Table,
}

/// The configs that made a stage's steps up to `last_step`, in order. Unreadable ones are skipped.
pub(crate) fn recorded_configs(run: &Path, stage: &str, last_step: u64) -> Vec<RecordedConfig> {
    let mut files = config_files(run, stage);
    if files.is_empty() {
        // Earlier releases wrote only `config.toml`.
        files.push(StepEntry { step: 1, path: run.join("config.toml") });
    }

    let read = |file: StepEntry| {
        Some(RecordedConfig { first_step: file.step, config: read_table(&file.path)? })
    };
    files.into_iter().filter(|file| file.step <= last_step).filter_map(read).collect()
}

/// The config that made one step of a stage.
pub(crate) fn config_at_step(run: &Path, stage: &str, step: u64) -> Option<Table> {
    recorded_configs(run, stage, step).pop().map(|recorded| recorded.config)
}

fn config_files(run: &Path, stage: &str) -> Vec<StepEntry> {
    step_entries(&run.join(stage).join("configs"), "from-step-", ".toml")
}

pub(crate) fn read_table(path: &Path) -> Option<Table> {
    read_text(path).ok()?.parse().ok()
}

/// Describes each of a stage's settings that differs between two configs. A key that only `after`
/// has is left out if it is switched off, or has the value that it has in `defaults`.
fn stage_changes(stage: &str, before: &Table, after: &Table, defaults: &Table) -> Vec<String> {
    let sections = if stage == "rl" { RL_SECTIONS } else { SFT_SECTIONS };
    let mut changes = Vec::new();
    for &section in sections {
        // A section that a later release adds has not changed.
        let Some(old_section) = before.get(section).and_then(Value::as_table) else { continue };
        let new_section = after.get(section).and_then(Value::as_table);
        let default_section = defaults.get(section).and_then(Value::as_table);

        let mut keys: BTreeSet<&String> = old_section.keys().collect();
        keys.extend(new_section.into_iter().flat_map(Table::keys));
        for key in keys {
            let old = old_section.get(key);
            let new = new_section.and_then(|table| table.get(key));
            let default = default_section.and_then(|table| table.get(key));

            let is_unused_addition = old.is_none() && (new == default || new.is_some_and(is_off));
            if old != new && !is_unused_addition {
                changes.push(format!("`{section}.{key}` = {} (was {})", shown(new), shown(old)));
            }
        }
    }
    changes
}

/// Whether a value is `false` or an empty list.
fn is_off(value: &Value) -> bool {
    value.as_bool() == Some(false) || value.as_array().is_some_and(Vec::is_empty)
}

fn shown(value: Option<&Value>) -> String {
    value.map_or("unset".to_owned(), Value::to_string)
}
