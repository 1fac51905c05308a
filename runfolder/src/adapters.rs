//! The adapters that users name, and the record of how each was made.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_envs::Preamble;
use arc_files::{CHECKSUMS, bad_input, changed_files, write_checksums, write_json};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, Decoder};
use arc_rollout::harness_difference;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::folder::RunFolder;
use crate::layout::{
    ADAPTER_RECORD, BEST, FORMAT_VERSION, METRICS, STAGES, TEACHER, UNFINISHED, checkpoints,
    is_name, name_of, read_versioned,
};
use crate::metrics::read_lines;
use crate::ratings::Ratings;

/// What an adapter records of the episodes or traces that it was trained on.
pub struct Training {
    pub harness: Value,
    pub preambles: Vec<Preamble>,
}

/// An adapter of format 1, or of another trainer, records none.
pub(crate) fn preamble_differences(adapter: &Path, present: &[Preamble]) -> Result<Vec<String>> {
    let path = adapter.join(ADAPTER_RECORD);
    let record: Value = if path.exists() { read_versioned(&path)? } else { Value::Null };
    let trained = Vec::<Preamble>::deserialize(&record["preambles"]).unwrap_or_default();
    Ok(present.iter().filter_map(|preamble| preamble.difference(&trained)).collect())
}

impl RunFolder<'_> {
    /// The checkpoint that `best` stands for, unless a folder has that name. Other names stay.
    pub fn resolve(&self, name: &str) -> Result<String> {
        if name != BEST || Path::new(BEST).is_dir() {
            return Ok(name.to_owned());
        }
        let (stage, mut ratings) = (self.dir().join("rl"), Ratings::default());
        read_lines(&stage.join(METRICS))?.iter().for_each(|line| ratings.note(line));
        let steps: Vec<u64> = checkpoints(&stage).into_iter().map(|(step, _)| step).collect();
        let best = match ratings.best(&steps) {
            Some(0) => self.config.rl.start_from.clone(),
            Some(step) => name_of("rl", step),
            None => {
                let hint = "run `arc-train rl` with `rl.validation`, or name another checkpoint";
                return Err(bad_input(
                    "no checkpoint of rl has been rated, so none is `best`",
                    hint,
                ));
            }
        };
        match ratings.best(&steps).and_then(|step| ratings.held_out.get(&step)) {
            Some(reward) => {
                self.progress
                    .note(format!("best is {best}, with a held-out reward of {reward:.3}"));
            }
            None => self.progress.warn(format!(
                "best is {best} by the reward of one training step, which depends on the tasks \
                 that it drew; `rl.validation` holds some out"
            )),
        }
        Ok(best)
    }

    /// The adapter folder that a name or a path stands for. `base` has none.
    pub fn find_adapter(&self, name: &str) -> Result<Option<PathBuf>> {
        let name = &self.resolve(name)?[..];
        let (folder, hint) = match name {
            "base" => return Ok(None),
            "sft" | "rl" => (self.dir().join(name), format!("run `arc-train {name}` first")),
            _ if is_name(name) => (
                self.dir().join(name.replace('/', "/checkpoints/")),
                "checkpoints are pruned, but for `run.keep_checkpoints` and `run.keep_every`"
                    .to_owned(),
            ),
            path => (
                path.into(),
                "name base, sft, rl, best, or an adapter's or checkpoint's folder".to_owned(),
            ),
        };
        let places = [folder.join("adapter"), folder.clone()];
        let found = places.into_iter().find(|place| place.join(ADAPTER_CONFIG).is_file());
        found
            .map(Some)
            .ok_or_else(|| bad_input(format!("{} holds no adapter", folder.display()), hint))
    }

    /// As [`RunFolder::find_adapter`], but the teacher may be named, and has none.
    pub fn adapter_of(&self, name: &str) -> Result<Option<PathBuf>> {
        if name == TEACHER { Ok(None) } else { self.find_adapter(name) }
    }

    /// `names` if they all exist. Without any, the base and each stage that has an adapter.
    pub fn checkpoints_named(&self, names: &[String]) -> Result<Vec<String>> {
        let names = names.iter().map(|name| self.resolve(name)).collect::<Result<Vec<_>>>()?;
        names.iter().try_for_each(|name| self.adapter_of(name).map(drop))?;
        let existing =
            ["base", "sft", "rl"].into_iter().filter(|name| self.find_adapter(name).is_ok());
        Ok(if names.is_empty() { existing.map(Into::into).collect() } else { names })
    }

    /// Refuses the name of a stage that has steps left.
    pub fn check_finished(&self, name: &str) -> Result<()> {
        let folder = self.dir().join(name);
        if !STAGES.contains(&name) || !folder.join(UNFINISHED).exists() {
            return Ok(());
        }
        let newest = name_of(name, checkpoints(&folder).pop().map_or(0, |(step, _)| step));
        let hint =
            format!("run `arc-train {name}` to its end, or set `rl.start_from` to \"{newest}\"");
        Err(bad_input(format!("{name} is unfinished"), hint))
    }

    pub fn last_stage(&self) -> Option<&'static str> {
        STAGES.into_iter().rfind(|stage| self.find_adapter(stage).is_ok())
    }

    /// Warns as [`RunFolder::adapter_record`] does.
    pub fn load_adapter(&self, folder: &Path, decoder: &Decoder) -> Result<Adapter> {
        self.adapter_record(folder)?;
        Adapter::load(folder, decoder)
    }

    /// How an adapter was made. Warns if that was under another harness or on another base.
    pub fn adapter_record(&self, folder: &Path) -> Result<Value> {
        self.check_unchanged(folder)?;
        let path = folder.join(ADAPTER_RECORD);
        let record: Map<String, Value> =
            if path.exists() { read_versioned(&path)? } else { Map::new() };
        let record = Value::from(record);
        let recorded = Some(&record["harness"]).filter(|harness| !harness.is_null());
        if let Some(difference) =
            recorded.and_then(|harness| harness_difference(harness, &self.config.harness_record()))
        {
            let folder = folder.display();
            self.progress.warn(format!("{folder} was trained under another harness: {difference}"));
        }
        for (key, here) in self.model.variation().as_object().into_iter().flatten() {
            if let Some(there) = record["base"].get(key).filter(|there| *there != here) {
                let folder = folder.display();
                self.progress
                    .warn(format!("`model.{key}` is {here}, and was {there} for {folder}"));
            }
        }
        Ok(record)
    }

    /// Warns if an adapter was trained with another system prompt or other tools than these.
    pub fn check_preambles(&self, folder: &Path, present: &[Preamble]) -> Result<()> {
        for difference in preamble_differences(folder, present)? {
            self.progress.warn(format!(
                "{} was trained with another prompt: {difference}",
                folder.display()
            ));
        }
        Ok(())
    }

    /// Changed weights are refused. Another file gets a warning, as people edit peft's config.
    fn check_unchanged(&self, folder: &Path) -> Result<()> {
        let hint = format!(
            "run its stage's command again to restore it, or delete {} if you changed it yourself",
            folder.join(CHECKSUMS).display()
        );
        for file in changed_files(folder).map_err(|error| bad_input(format!("{error:#}"), &hint))? {
            let message = format!("{} does not match its checksum", file.display());
            if file.ends_with(ADAPTER_WEIGHTS) {
                return Err(bad_input(message, hint));
            }
            self.progress.warn(format!("{message}; {hint}"));
        }
        Ok(())
    }

    pub(crate) fn save_adapter(
        &self,
        adapter: &Adapter,
        Training { harness, preambles }: &Training,
        folder: &Path,
    ) -> Result<()> {
        adapter.save(folder, &self.model.name())?;
        let base = self.model.variation();
        let record = json!({"format_version": FORMAT_VERSION, "harness": harness, "preambles": preambles, "base": base});
        write_json(&folder.join(ADAPTER_RECORD), &record)?;
        write_checksums(folder)
    }
}
