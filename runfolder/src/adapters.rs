//! Finds the adapter that a user names: a stage, a stage's step, `best`, or a path.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::bad_input;

use crate::folder::RunFolder;
use crate::layout::{
    BEST, METRICS, STAGES, TEACHER, UNFINISHED, checkpoint_name, checkpoint_steps,
    existing_adapter, has_begun, is_checkpoint_name, named_folder,
};
use crate::metrics::read_lines;
use crate::ratings::Ratings;

impl RunFolder<'_> {
    /// Replaces `best` by the checkpoint that it stands for, unless a folder has that name. Any
    /// other name is returned as it is.
    pub fn resolve(&self, name: &str) -> Result<String> {
        if name == BEST && !Path::new(BEST).is_dir() {
            self.best_checkpoint()
        } else {
            Ok(name.to_owned())
        }
    }

    /// Chooses RL's best checkpoint, and tells the user what the choice rests on.
    fn best_checkpoint(&self) -> Result<String> {
        let stage_folder = self.dir().join("rl");
        let mut ratings = Ratings::default();
        for line in read_lines(&stage_folder.join(METRICS))? {
            ratings.note(&line);
        }
        let Some(best_step) = ratings.best(&checkpoint_steps(&stage_folder)) else {
            let hint = "run `arc-train rl` with `rl.validation`, or name another checkpoint";
            return Err(bad_input("no checkpoint of rl has been rated, so none is `best`", hint));
        };

        // Step 0 is the adapter that RL began with.
        let best = if best_step > 0 {
            checkpoint_name("rl", best_step)
        } else if let Some(copy) = self.outdated_start("rl") {
            copy.display().to_string()
        } else {
            self.config.rl.start_from.clone()
        };

        if let Some(reward) = ratings.held_out.get(&best_step) {
            self.progress.note(format!("best is {best}, with a held-out reward of {reward:.3}"));
        } else {
            self.progress.warn(format!(
                "best is {best} by the reward of one training step, which depends on the tasks \
                 that it drew; `rl.validation` holds some out"
            ));
        }
        Ok(best)
    }

    /// The adapter folder that a name or a path stands for. `base` has none.
    pub fn find_adapter(&self, name: &str) -> Result<Option<PathBuf>> {
        let name = self.resolve(name)?;
        if name == "base" {
            return Ok(None);
        }
        if let Some(adapter) = existing_adapter(self.dir(), &name) {
            return Ok(Some(adapter));
        }

        let hint = if STAGES.contains(&name.as_str()) {
            format!("run `arc-train {name}` first")
        } else if is_checkpoint_name(&name) {
            "checkpoints are pruned, but for `run.keep_checkpoints` and `run.keep_every`".to_owned()
        } else {
            "name base, sft, rl, best, or an adapter's or checkpoint's folder".to_owned()
        };
        let folder = named_folder(self.dir(), &name);
        Err(bad_input(format!("{} holds no adapter", folder.display()), hint))
    }

    /// Whether `name` stands for a checkpoint or an adapter's folder, as opposed to a model.
    pub fn names_checkpoint(&self, name: &str) -> bool {
        is_checkpoint_name(name) || existing_adapter(self.dir(), name).is_some()
    }

    /// As [`RunFolder::find_adapter`], but also accepts `teacher`, which has no adapter.
    pub fn adapter_of(&self, name: &str) -> Result<Option<PathBuf>> {
        if name == TEACHER { Ok(None) } else { self.find_adapter(name) }
    }

    /// Resolves `names`, and checks that they all exist. If there are none, the result is `base`
    /// and each stage that has an adapter.
    pub fn checkpoints_named(&self, names: &[String]) -> Result<Vec<String>> {
        if names.is_empty() {
            let defaults = ["base", "sft", "rl"].into_iter();
            let existing = defaults.filter(|name| self.find_adapter(name).is_ok());
            return Ok(existing.map(str::to_owned).collect());
        }

        let resolved = names.iter().map(|name| self.resolve(name)).collect::<Result<Vec<_>>>()?;
        for name in &resolved {
            self.adapter_of(name)?;
        }
        Ok(resolved)
    }

    /// Refuses the name of a stage that has steps left. Any other name passes.
    pub fn check_finished(&self, name: &str) -> Result<()> {
        let stage_folder = self.dir().join(name);
        if !STAGES.contains(&name) || !stage_folder.join(UNFINISHED).exists() {
            return Ok(());
        }

        let newest_step = checkpoint_steps(&stage_folder).pop().unwrap_or(0);
        let newest = checkpoint_name(name, newest_step);
        let hint =
            format!("run `arc-train {name}` to its end, or set `rl.start_from` to \"{newest}\"");
        Err(bad_input(format!("{name} is unfinished"), hint))
    }

    /// The last stage that has an adapter.
    pub fn last_stage(&self) -> Option<&'static str> {
        STAGES.into_iter().rfind(|stage| self.find_adapter(stage).is_ok())
    }
}

/// The checkpoint that `submit` plays: the one that is named, or else the run's last stage. It is
/// an error if that checkpoint does not exist.
pub fn checkpoint_to_submit(run: &Path, named: Option<&str>) -> Result<String> {
    let exists = |name: &str| existing_adapter(run, name).is_some();
    let no_adapter_in = |folder: &Path| {
        let hint =
            "check `run.dir` and --checkpoint; the base model plays only with --checkpoint base";
        bad_input(format!("{} holds no adapter", folder.display()), hint)
    };

    match named {
        Some(name @ ("base" | TEACHER)) => Ok(name.to_owned()),
        Some(name) if exists(name) => Ok(name.to_owned()),
        Some(BEST) if has_begun(run, "rl") => Ok(BEST.to_owned()),
        Some(BEST) => Err(no_adapter_in(&run.join("rl"))),
        Some(name) => Err(no_adapter_in(&named_folder(run, name))),
        None => {
            let last_stage = STAGES.into_iter().rfind(|stage| exists(stage));
            last_stage.map(str::to_owned).ok_or_else(|| no_adapter_in(run))
        }
    }
}
