//! The names of a run's files and checkpoints, and the version of their format.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_text};
use arc_model::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The version of everything in a run folder.
pub const FORMAT_VERSION: u64 = 1;

/// The training stages, in their order.
pub(crate) const STAGES: [&str; 2] = ["sft", "rl"];
/// The checkpoint name that stands for the config's teacher.
pub const TEACHER: &str = "teacher";
/// The checkpoint name that stands for RL's best checkpoint.
pub(crate) const BEST: &str = "best";

/// In an adapter's folder: how the adapter was made. PEFT ignores this file.
pub const ADAPTER_RECORD: &str = "arc_train.json";
/// In the run folder: holds a folder for each player of `play`.
pub const PLAY: &str = "play";
/// In a checkpoint's folder of results: its scores.
pub const RESULT: &str = "result.json";
/// In the name of a folder of results: precedes the digest of a harness that is not the run's.
pub(crate) const OTHER_HARNESS: &str = "-harness-";

// The entries of a stage's folder.

/// One line for each step.
pub(crate) const METRICS: &str = "metrics.jsonl";
/// One line for each collapse of RL's reward.
pub(crate) const COLLAPSES: &str = "collapses.jsonl";
/// One line for each change that a later release has made to how the stage trains.
pub(crate) const UPGRADES: &str = "upgrades.jsonl";
/// The puzzles that the stage trained on, as far as they are known.
pub(crate) const TRAINED_TASKS: &str = "tasks.jsonl";
/// The keys of the dataset rows that the stage trained on.
pub(crate) const TRAINED_ROWS: &str = "rows.json";
/// The ids of the tasks that the stage holds out for `rl.validation`.
pub(crate) const HELD_OUT: &str = "held-out.json";
/// A copy of the adapter that the stage began with.
pub(crate) const START: &str = "start";
/// An empty file that exists while the stage has steps left.
pub(crate) const UNFINISHED: &str = "unfinished";

/// The name by which users refer to a checkpoint, such as `rl/step-000020`.
pub(crate) fn checkpoint_name(stage: &str, step: u64) -> String {
    format!("{stage}/step-{step:06}")
}

/// Whether `checkpoint` is `base`, a stage or a stage's step, as opposed to a path.
pub(crate) fn is_checkpoint_name(checkpoint: &str) -> bool {
    match checkpoint.split_once("/step-") {
        Some((stage, step)) => STAGES.contains(&stage) && step.parse::<u64>().is_ok(),
        None => checkpoint == "base" || STAGES.contains(&checkpoint),
    }
}

/// The folder that a checkpoint's name or path points to. It need not exist.
pub(crate) fn named_folder(run: &Path, name: &str) -> PathBuf {
    if is_checkpoint_name(name) {
        run.join(name.replace('/', "/checkpoints/"))
    } else {
        PathBuf::from(name)
    }
}

/// The folder with the adapter that a name or a path stands for, if that adapter exists.
pub(crate) fn existing_adapter(run: &Path, name: &str) -> Option<PathBuf> {
    if name == "base" || name == TEACHER {
        return None;
    }
    let folder = named_folder(run, name);
    let candidates = [folder.join("adapter"), folder];
    candidates.into_iter().find(|candidate| candidate.join(ADAPTER_CONFIG).is_file())
}

/// The bytes of an adapter's weights file, if it can be read.
pub(crate) fn adapter_weights(adapter: &Path) -> Option<Vec<u8>> {
    fs::read(adapter.join(ADAPTER_WEIGHTS)).ok()
}

/// A file or folder with a step number in its name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StepEntry {
    pub(crate) step: u64,
    pub(crate) path: PathBuf,
}

/// The entries of `folder` whose names are `prefix`, a number and `suffix`, sorted by the number.
pub(crate) fn step_entries(folder: &Path, prefix: &str, suffix: &str) -> Vec<StepEntry> {
    let parse = |entry: fs::DirEntry| {
        let name = entry.file_name();
        let number = name.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?;
        Some(StepEntry { step: number.parse().ok()?, path: entry.path() })
    };

    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let mut found: Vec<StepEntry> = entries.flatten().filter_map(parse).collect();
    found.sort();
    found
}

/// A stage's checkpoints, oldest first.
pub(crate) fn checkpoints_in(stage_folder: &Path) -> Vec<StepEntry> {
    step_entries(&stage_folder.join("checkpoints"), "step-", "")
}

/// The steps of a stage's checkpoints, oldest first.
pub(crate) fn checkpoint_steps(stage_folder: &Path) -> Vec<u64> {
    checkpoints_in(stage_folder).iter().map(|checkpoint| checkpoint.step).collect()
}

/// Whether a stage of the run has a checkpoint.
pub fn has_begun(run: &Path, stage: &str) -> bool {
    !checkpoints_in(&run.join(stage)).is_empty()
}

/// Whether a stage of the run has taken all its steps, and published its adapter.
pub fn has_finished(run: &Path, stage: &str) -> bool {
    existing_adapter(run, stage).is_some() && !run.join(stage).join(UNFINISHED).exists()
}

/// Reads one of the run folder's JSON files. A file in a later release's format is refused.
pub fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_unless_damaged(path)?
}

/// As [`read_versioned`], for a file that the caller can do without.
///
/// The inner error means that the file is damaged or missing. The outer error means that a later
/// release wrote it, and such a file must be neither skipped nor replaced.
pub fn read_unless_damaged<T: DeserializeOwned>(path: &Path) -> Result<Result<T>> {
    let damaged = |error| bad_input(format!("{}: {error}", path.display()), "restore the file");
    let stored = match read_text(path).and_then(|text| text.parse::<Value>().map_err(damaged)) {
        Ok(stored) => stored,
        Err(error) => return Ok(Err(error)),
    };

    if stored["format_version"].as_u64().is_some_and(|version| version > FORMAT_VERSION) {
        let message = format!("{} was written by a newer arc-train", path.display());
        return Err(bad_input(message, "upgrade arc-train"));
    }
    Ok(serde_json::from_value(stored).map_err(damaged))
}
