//! Where evaluations are stored, and how they identify the model that they were made with.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Fingerprint, read_records};
use arc_envs::puzzles::harness_difference;
use serde_json::{Value, json};

use crate::folder::RunFolder;
use crate::identity::Identity;
use crate::layout::{OTHER_HARNESS, TEACHER, is_checkpoint_name};

impl RunFolder<'_> {
    /// The folder of a checkpoint's results, under `eval`.
    pub fn results_of(&self, checkpoint: &str) -> PathBuf {
        let name = if checkpoint == TEACHER {
            self.teacher_folder_name()
        } else if is_checkpoint_name(checkpoint) {
            checkpoint.replace('/', "-")
        } else {
            name_with_digest(checkpoint)
        };
        self.dir().join("eval").join(name)
    }

    /// The first teacher that a run evaluates gets the folder `teacher`. Any other gets its own.
    fn teacher_folder_name(&self) -> String {
        let teacher = self.config.teacher_name();
        let first_teacher = teacher_in(&self.dir().join("eval").join(TEACHER));
        if first_teacher.is_some_and(|first| first != teacher) {
            format!("{TEACHER}-{}", name_with_digest(teacher))
        } else {
            TEACHER.to_owned()
        }
    }

    /// As [`RunFolder::results_of`], unless the config's harness is neither the adapter's nor the
    /// run's. Such results get a folder of their own, so that they replace no others.
    pub fn results_under_harness(&self, checkpoint: &str, adapter: &Identity) -> PathBuf {
        let mut usual_harnesses = Vec::new();
        if let Ok(run_config) = arc_settings::load(&self.dir().join("config.toml"), &[]) {
            usual_harnesses.push(run_config.harness_record());
        }
        if !adapter.harness.is_null() {
            usual_harnesses.push(adapter.harness.clone());
        }

        let present = self.config.harness_record();
        let is_unusual = !usual_harnesses.is_empty()
            && usual_harnesses.iter().all(|usual| harness_difference(usual, &present).is_some());

        let mut folder = self.results_of(checkpoint);
        if is_unusual {
            let digest = Fingerprint::of([present.to_string()]);
            folder.as_mut_os_string().push(format!("{OTHER_HARNESS}{digest:.8}"));
        }
        folder
    }

    /// An id of the model that changes with its content, but not when it is moved or copied.
    ///
    /// `eval/models.jsonl` maps each stamp that the run has seen to the digest of the content, so
    /// the weights are read only for a new stamp. The id is the first stamp with the same digest.
    pub fn model_id(&self) -> Result<String> {
        let stamp = self.model.stamp()?;
        if self.model.folder.revision.is_some() {
            return Ok(stamp);
        }

        let path = self.dir().join("eval/models.jsonl");
        let mut log = self.open_log(&path)?;
        let mut known: Vec<Value> =
            read_records(&path)?.filter_map(|line| line.parse_strict().ok()).collect();

        let digest = if let Some(line) = known.iter().find(|line| line["stamp"] == stamp) {
            line["digest"].clone()
        } else {
            let digest = json!(self.model.digest()?);
            let line = json!({"stamp": stamp, "digest": digest});
            log.append_with_checksum(&line)?;
            known.push(line);
            digest
        };

        let first_sighting = known.iter().find(|line| line["digest"] == digest);
        let first_stamp = first_sighting.and_then(|line| line["stamp"].as_str());
        Ok(first_stamp.unwrap_or(&stamp).to_owned())
    }
}

/// A folder name for a path: its last meaningful part, and a digest of the whole. The digest is
/// needed because all runs give their checkpoints the same names.
fn name_with_digest(path: &str) -> String {
    let last_part = path.rsplit('/').find(|part| !matches!(*part, "" | "." | ".." | "adapter"));
    format!("{}-{:.8}", last_part.unwrap_or("adapter"), Fingerprint::of([path]))
}

/// The name of the teacher whose results are in `folder`, if any are.
fn teacher_in(folder: &Path) -> Option<String> {
    if let Some(reply) = last_line(&folder.join("teacher-replies.jsonl")) {
        return reply["model"].as_str().map(str::to_owned);
    }
    // The built-in search is the only teacher that leaves episodes but no replies.
    let has_episodes = last_line(&folder.join("episodes.jsonl")).is_some();
    has_episodes.then(|| "search".to_owned())
}

/// The last line of a log, or the line before it if a crash has left the last one half-written.
fn last_line(path: &Path) -> Option<Value> {
    let mut second_last = None;
    let mut last = None;
    for record in read_records(path).ok()? {
        second_last = last.replace(record);
    }
    [last, second_last].into_iter().flatten().find_map(|record| record.parse().ok())
}
