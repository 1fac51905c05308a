//! The adapters that users name, and the copy of the one that a stage began with.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, copy_file, write_checksums, write_folder};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};

use crate::configs::recorded;
use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::layout::{
    BEST, METRICS, STAGES, START, TEACHER, UNFINISHED, adapter_named, checkpoints, is_name,
    name_of, place_named,
};
use crate::metrics::read_lines;
use crate::ratings::Ratings;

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
            Some(0) => match self.outdated_start("rl") {
                Some(kept) => kept.display().to_string(),
                None => self.config.rl.start_from.clone(),
            },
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
        let hint = match name {
            "base" => return Ok(None),
            "sft" | "rl" => format!("run `arc-train {name}` first"),
            _ if is_name(name) => {
                "checkpoints are pruned, but for `run.keep_checkpoints` and `run.keep_every`".into()
            }
            _ => "name base, sft, rl, best, or an adapter's or checkpoint's folder".into(),
        };
        let missing = || {
            bad_input(format!("{} holds no adapter", place_named(self.dir(), name).display()), hint)
        };
        adapter_named(self.dir(), name).map(Some).ok_or_else(missing)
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

    /// The kept copy of the adapter that a stage began with, if its `start_from` is the same name
    /// as then, and now stands for other weights or for none.
    pub fn outdated_start(&self, stage: &str) -> Option<PathBuf> {
        let name =
            self.first_start_from(stage).filter(|name| name == self.config.start_of(stage))?;
        let kept = self.dir().join(stage).join(START);
        let weights = |folder: &Path| fs::read(folder.join(ADAPTER_WEIGHTS)).ok();
        let present = adapter_named(self.dir(), &name).and_then(|folder| weights(&folder));
        (Some(weights(&kept)?) != present).then_some(kept)
    }

    /// Copies the adapter that a stage begins with, so that more training of it strands nothing.
    pub(crate) fn keep_start(&self, stage: &str, adapter: &Path) -> Result<()> {
        let identity = Identity::read(adapter)?;
        write_folder(&self.dir().join(stage).join(START), |folder| {
            for file in [ADAPTER_CONFIG, ADAPTER_WEIGHTS] {
                copy_file(&adapter.join(file), &folder.join(file))?;
            }
            // An adapter without a record keeps none, or it would be taken for this run's own.
            if identity.model.is_some() {
                identity.write(folder)?;
            }
            write_checksums(folder)
        })
    }

    /// The same for a stage that an earlier release began, which kept no copy.
    pub(crate) fn keep_missing_start(&self, stage: &str) -> Result<()> {
        let adapter =
            self.first_start_from(stage).and_then(|name| adapter_named(self.dir(), &name));
        let missing = adapter.filter(|_| !self.dir().join(stage).join(START).exists());
        missing.map_or(Ok(()), |adapter| self.keep_start(stage, &adapter))
    }

    /// `None` for a stage without checkpoints.
    fn first_start_from(&self, stage: &str) -> Option<String> {
        let (_, config) = recorded(self.dir(), stage, 1).pop().filter(|_| self.has_begun(stage))?;
        Some(config.get(stage)?.get("start_from")?.as_str()?.to_owned())
    }

    pub fn has_begun(&self, stage: &str) -> bool {
        has_begun(self.dir(), stage)
    }
}

/// The checkpoint that `submit` plays, once it is known to exist: the one that is named, or else
/// the run's last stage.
pub fn checkpoint_to_submit(run: &Path, named: Option<&str>) -> Result<String> {
    let exists = |name: &&str| adapter_named(run, name).is_some();
    let (found, place) = match named {
        Some(name @ ("base" | TEACHER)) => return Ok(name.to_owned()),
        Some(BEST) => {
            (Some(BEST).filter(|_| exists(&BEST) || has_begun(run, "rl")), run.join("rl"))
        }
        Some(name) => (Some(name).filter(exists), place_named(run, name)),
        None => (STAGES.into_iter().rfind(exists), run.to_owned()),
    };
    let hint = "check `run.dir` and --checkpoint; the base model plays only with --checkpoint base";
    found
        .map(str::to_owned)
        .ok_or_else(|| bad_input(format!("{} holds no adapter", place.display()), hint))
}

/// Whether that stage of the run has a checkpoint.
pub fn has_begun(run: &Path, stage: &str) -> bool {
    !checkpoints(&run.join(stage)).is_empty()
}

/// Whether it has taken all its steps, and published its adapter.
pub fn has_finished(run: &Path, stage: &str) -> bool {
    adapter_named(run, stage).is_some() && !run.join(stage).join(UNFINISHED).exists()
}
