//! Where evaluations are stored, and by what they know their model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{Fingerprint, Record, bad_input, read_records};
use arc_envs::puzzles::harness_difference;
use serde_json::json;

use crate::folder::{Lock, RunFolder};
use crate::identity::Identity;
use crate::layout::{OTHER_HARNESS, TEACHER, is_name};

impl RunFolder<'_> {
    /// Where a checkpoint's results are. A path becomes its last part and a digest, as runs number
    /// their checkpoints alike. So does the name of any teacher but the run's first.
    pub fn results_of(&self, checkpoint: &str) -> PathBuf {
        let (folder, teacher) = (self.dir().join("eval"), self.config.teacher_name());
        let with_digest = |path: &str| {
            let last = path.rsplit('/').find(|part| !matches!(*part, "" | "." | ".." | "adapter"));
            format!("{}-{:.8}", last.unwrap_or("adapter"), Fingerprint::of([path]))
        };
        folder.join(match checkpoint {
            TEACHER if teacher_in(&folder.join(TEACHER)).is_some_and(|first| first != teacher) => {
                format!("{TEACHER}-{}", with_digest(teacher))
            }
            _ if checkpoint == TEACHER || is_name(checkpoint) => checkpoint.replace('/', "-"),
            path => with_digest(path),
        })
    }

    /// The same, unless the config's harness is neither the adapter's nor the run's. Such results
    /// lie apart, so that they replace no others.
    pub fn results_under_harness(&self, checkpoint: &str, adapter: &Identity) -> PathBuf {
        let present = self.config.harness_record();
        let of_run = arc_settings::load(&self.dir().join("config.toml"), &[]).ok();
        let mut usual = Vec::from_iter(of_run.map(|config| config.harness_record()));
        usual.extend(Some(adapter.harness.clone()).filter(|harness| !harness.is_null()));
        let mut folder = self.results_of(checkpoint);
        if !usual.is_empty() && usual.iter().all(|it| harness_difference(it, &present).is_some()) {
            let digest = Fingerprint::of([present.to_string()]);
            folder.as_mut_os_string().push(format!("{OTHER_HARNESS}{digest:.8}"));
        }
        folder
    }

    /// Locks a checkpoint's folder under `kind`, which is named as that of its results.
    pub fn lock_beside_results(
        &self,
        (kind, checkpoint): (&str, &str),
        doing: &str,
    ) -> Result<(PathBuf, Lock)> {
        let results = self.results_of(checkpoint);
        let folder = self.dir().join(kind).join(results.file_name().unwrap_or_default());
        let busy =
            || bad_input(format!("another process is {doing} with {checkpoint}"), "wait for it");
        let lock = self.try_lock(&folder, doing)?.ok_or_else(busy)?;
        Ok((folder, lock))
    }

    /// Changes with the model's content, and not with its place. It is the first stamp under which
    /// the run met that content, so the weights are read only when their files are new.
    pub fn model_id(&self) -> Result<String> {
        let stamp = self.model.stamp()?;
        if self.model.folder.revision.is_some() {
            return Ok(stamp);
        }
        let path = self.dir().join("eval/models.jsonl");
        let mut log = self.open_log(&path)?;
        let mut known: Vec<_> = read_records(&path)?.flat_map(|line| line.parse_strict()).collect();
        if !known.iter().any(|line| line["stamp"] == stamp) {
            known.push(json!({"stamp": stamp, "digest": self.model.digest()?}));
            log.append_with_checksum(&known.last())?;
        }
        let digest = known.iter().find(|line| line["stamp"] == stamp).map(|line| &line["digest"]);
        let first = known.iter().find(|line| Some(&line["digest"]) == digest);
        Ok(first.and_then(|line| line["stamp"].as_str()).unwrap_or(&stamp).to_owned())
    }
}

/// The teacher that has played there. The search is the one that leaves no replies.
fn teacher_in(folder: &Path) -> Option<String> {
    let last_line = |name: &str| {
        let keep_two = |(_, last), next| (last, Some(next));
        let (before, last) = read_records(&folder.join(name)).ok()?.fold((None, None), keep_two);
        // A crash may have torn the very last.
        [last, before].into_iter().flatten().find_map(|line: Record| line.parse().ok())
    };
    match last_line("teacher-replies.jsonl") {
        Some(reply) => reply["model"].as_str().map(str::to_owned),
        None => last_line("episodes.jsonl").map(|_| "search".to_owned()),
    }
}
