//! Which settings made which steps: a stage's `configs/from-step-N.toml`, and the run's `config.toml`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_text, write_file};
use arc_settings::{Config, ConfigSource};
use toml::{Table, Value};

use crate::folder::RunFolder;
use crate::layout::{numbered, read_versioned};

/// Names the run that was last trained from this working directory.
const LATEST: &str = "runs/.latest";
/// In a run folder: the config file and the `--set`s of the command that last trained it.
const SOURCE: &str = "source.json";
/// Beside the stage's own section.
const OF_RL: [&str; 5] = ["optimizer", "episode", "sandbox", "env", "envs"];
const OF_SFT: [&str; 1] = ["optimizer"];

impl RunFolder<'_> {
    /// Records that this config makes the steps after `step`, if any are left.
    pub(crate) fn record_config(&self, stage: &str, step: u64, is_finished: bool) -> Result<()> {
        let (folder, latest) =
            (self.dir().join(stage).join("configs"), self.dir().join("config.toml"));
        let mut earlier = numbered(&folder, "from-step-", ".toml");
        while let Some((_, path)) = earlier.pop_if(|(first, _)| *first > step) {
            fs::remove_file(path)?;
        }
        // Format 1 has only `config.toml`.
        let last = earlier.last().map_or(&latest, |(_, path)| path);
        let last: Option<Table> = read_text(last).ok().and_then(|text| text.parse().ok());
        let (mut config, last) = (self.config.to_file()?, last.filter(|_| step > 0));
        let sections = if stage == "rl" { &OF_RL[..] } else { &OF_SFT };
        let sections = || sections.iter().copied().chain([stage]);
        // A key that a later release adds changes nothing of a finished stage, while it has its default.
        let unnamed = if is_finished { Config::default().to_file()? } else { Table::new() };
        let of_section = |last, name| changes(name, [last, &config, &unnamed]);
        let changes =
            last.iter().flat_map(|last| sections().flat_map(|name| of_section(last, name)));
        let changes = changes.collect::<Vec<_>>().join(", ");
        if !is_finished && (earlier.is_empty() || !changes.is_empty()) {
            let path = folder.join(format!("from-step-{:06}.toml", step + 1));
            self.config.write_privately(&path, &config.to_string())?;
        }
        if is_finished && !changes.is_empty() {
            self.progress.warn(format!("{stage} has finished, so nothing is trained with {changes}; raise its steps, or change `run.dir`"));
            config.extend(last.and_then(|mut last| Some((stage.to_owned(), last.remove(stage)?))));
        } else if !changes.is_empty() {
            self.progress.note(format!("{stage}: from step {} on, {changes}", step + 1));
        }
        self.config.write_privately(&latest, &config.to_string())?;
        let source = serde_json::to_string_pretty(&self.config.source)?;
        self.config.write_privately(&self.dir().join(SOURCE), &source)?;
        // Only a convenience, and the working directory may be read-only.
        let _ = write_file(Path::new(LATEST), format!("{}\n", self.dir().display()));
        Ok(())
    }

    /// The steps that RL was last asked to take, if it has been started.
    pub fn planned_rl_steps(&self) -> Option<u64> {
        let (_, config) = recorded(self.dir(), "rl", u64::MAX).pop()?;
        config.get("rl")?.get("steps")?.as_integer()?.try_into().ok()
    }
}

/// The config file and the `--set`s of the run that was last trained from this working directory.
/// If the run recorded none, or that file is gone, it is the run's own `config.toml`.
pub fn latest_config() -> Result<ConfigSource> {
    let run = read_text(Path::new(LATEST)).map_err(|_| {
        let hint = "name a config, or run `sft` first";
        bad_input("no run has been trained from this directory", hint)
    })?;
    let run = Path::new(run.trim_end_matches('\n'));
    let mut source = ConfigSource::default();
    if run.join(SOURCE).exists() {
        source = read_versioned(&run.join(SOURCE))?;
    }
    if !source.path.is_file() {
        source.path = run.join("config.toml");
        source.set.clear();
    }
    Ok(source)
}

/// The configs that made a stage's steps up to `last`, each with its first step.
pub(crate) fn recorded(dir: &Path, stage: &str, last: u64) -> Vec<(u64, Table)> {
    let mut files = numbered(&dir.join(stage).join("configs"), "from-step-", ".toml");
    if files.is_empty() {
        files.push((1, dir.join("config.toml")));
    }
    let read = |(first, path): (u64, PathBuf)| Some((first, read_text(&path).ok()?.parse().ok()?));
    files.into_iter().filter(|(first, _)| *first <= last).filter_map(read).collect()
}

/// From the first file to the second. A key that is new is not named if the third has its value.
fn changes(section: &str, files: [&Table; 3]) -> Vec<String> {
    let [before, after, unnamed] = files.map(|file| file.get(section).and_then(Value::as_table));
    // A section that a later release adds has not changed.
    let after = after.filter(|_| before.is_some());
    let keys: BTreeSet<&String> = before.into_iter().chain(after).flat_map(Table::keys).collect();
    let change = |key: &String| {
        let [then, now, usual] = [before, after, unnamed].map(|keys| keys?.get(key));
        // A switch that a later release adds is off, and a list is empty.
        let is_off = now.is_some_and(|now| {
            now.as_bool() == Some(false) || now.as_array().is_some_and(Vec::is_empty)
        });
        let is_new = then.is_none() && (now == usual || is_off);
        let [was, is] = [then, now].map(|value| value.map_or("unset".to_owned(), Value::to_string));
        (then != now && !is_new).then(|| format!("`{section}.{key}` = {is} (was {was})"))
    };
    keys.into_iter().filter_map(change).collect()
}
