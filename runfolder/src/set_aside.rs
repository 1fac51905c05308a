//! Moves what follows a step into a stage's `set-aside/`, so that going back deletes nothing.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use arc_data::files::copy_file;

use crate::checkpoints::Checkpoints;
use crate::layout::{METRICS, checkpoints, numbered};
use crate::metrics::read_lines;

impl Checkpoints<'_> {
    /// Moves the checkpoints after `step`, each with the metrics as they were.
    pub(crate) fn set_aside_after(&self, step: u64) -> Result<()> {
        let metrics = self.folder().join(METRICS);
        for (later, path) in checkpoints(&self.folder()).into_iter().filter(|(own, _)| *own > step)
        {
            let place = self.free_place(&format!("step-{later:06}"))?;
            move_to(&path, &place)?;
            if metrics.exists() {
                copy_file(&metrics, &place.join(METRICS))?;
            }
            self.run.progress.note(format!("step {later} is set aside in {}", place.display()));
        }
        Ok(())
    }

    /// Moves the episodes, configs and evaluations of the steps after `step`, and copies the metrics.
    pub(crate) fn set_aside_records_after(&self, step: u64) -> Result<()> {
        let (stage, metrics) = (self.folder(), self.folder().join(METRICS));
        let kinds = [
            (stage.join("episodes"), "step-".to_owned(), ".jsonl"),
            (stage.join("configs"), "from-step-".to_owned(), ".toml"),
            (self.run.dir().join("eval"), format!("{}-step-", self.stage), ""),
        ];
        let files = kinds.iter().flat_map(|(folder, start, end)| numbered(folder, start, end));
        let later: Vec<_> = files.filter(|(own, _)| *own > step).collect();
        let has_lines = read_lines(&metrics)?.iter().any(|line| line["step"].as_u64() > Some(step));
        if later.is_empty() && !has_lines {
            return Ok(());
        }
        let place = self.free_place(&format!("after-step-{step:06}"))?;
        fs::create_dir_all(&place).with_context(|| format!("cannot make {}", place.display()))?;
        if has_lines {
            copy_file(&metrics, &place.join(METRICS))?;
        }
        for (_, path) in later {
            let parts: Vec<_> = path.iter().rev().take(2).collect();
            move_to(&path, &place.join(parts[1]).join(parts[0]))?;
        }
        let note = format!("the records of later steps are set aside in {}", place.display());
        self.run.progress.note(note);
        Ok(())
    }

    fn free_place(&self, name: &str) -> Result<PathBuf> {
        let places = (1..).map(|copy| self.folder().join(format!("set-aside/{name}-{copy}")));
        places.into_iter().find(|place| !place.exists()).context("no name is free")
    }
}

fn move_to(from: &Path, to: &Path) -> Result<()> {
    let made = to.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::rename(from, to))
        .with_context(|| format!("cannot move {}", from.display()))
}
