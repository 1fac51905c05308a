//! The names of a run's files and checkpoints, and the version of their format.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use arc_data::files::{bad_input, read_text};
use arc_model::ADAPTER_CONFIG;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The version of everything in a run folder.
pub const FORMAT_VERSION: u64 = 1;
/// How an adapter was made. It lies beside peft's files, which ignore it.
pub const ADAPTER_RECORD: &str = "arc_train.json";
/// In a checkpoint's folder of results.
pub const RESULT: &str = "result.json";
/// The folder with a folder for each player of `play`.
pub const PLAY: &str = "play";
/// Stands for the config's teacher where a checkpoint is named.
pub const TEACHER: &str = "teacher";
/// Stands for RL's best checkpoint.
pub(crate) const BEST: &str = "best";
/// In a stage's folder: a line for each step.
pub(crate) const METRICS: &str = "metrics.jsonl";
/// Beside it: a line for each collapse.
pub(crate) const COLLAPSES: &str = "collapses.jsonl";
/// And one for each change that a later release has made to the stage.
pub(crate) const UPGRADES: &str = "upgrades.jsonl";
/// In a stage's folder: the puzzles that it trained on, as far as they are known.
pub(crate) const TRAINED_TASKS: &str = "tasks.jsonl";
/// Beside them: the keys of the rows that it trained on.
pub(crate) const TRAINED_ROWS: &str = "rows.json";
/// Beside them: the ids of the tasks that it left alone for `rl.validation`.
pub(crate) const HELD_OUT: &str = "held-out.json";
/// In a stage's folder: a copy of the adapter that it began with.
pub(crate) const START: &str = "start";
/// In a stage's folder while it has steps left.
pub(crate) const UNFINISHED: &str = "unfinished";
/// The training stages, in their order.
pub(crate) const STAGES: [&str; 2] = ["sft", "rl"];

pub(crate) fn name_of(stage: &str, step: u64) -> String {
    format!("{stage}/step-{step:06}")
}

/// In the name of a folder of results, before the digest of a harness that is not the run's.
pub(crate) const OTHER_HARNESS: &str = "-harness-";

/// Whether this is one of the run's own checkpoints, and not a path.
pub(crate) fn is_name(checkpoint: &str) -> bool {
    match checkpoint.split_once("/step-") {
        Some((stage, step)) => STAGES.contains(&stage) && step.parse::<u64>().is_ok(),
        None => checkpoint == "base" || STAGES.contains(&checkpoint),
    }
}

/// Where a name or a path says that an adapter is.
pub(crate) fn place_named(run: &Path, name: &str) -> PathBuf {
    if is_name(name) { run.join(name.replace('/', "/checkpoints/")) } else { name.into() }
}

/// The folder of that adapter, if it exists.
pub(crate) fn adapter_named(run: &Path, name: &str) -> Option<PathBuf> {
    let place = Some(place_named(run, name)).filter(|_| name != "base" && name != TEACHER)?;
    [place.join("adapter"), place].into_iter().find(|folder| folder.join(ADAPTER_CONFIG).is_file())
}

/// The steps and folders of a stage's checkpoints, oldest first.
pub(crate) fn checkpoints(stage: &Path) -> Vec<(u64, PathBuf)> {
    numbered(&stage.join("checkpoints"), "step-", "")
}

/// The entries whose names have a number between that start and end, in its order.
pub(crate) fn numbered(folder: &Path, start: &str, end: &str) -> Vec<(u64, PathBuf)> {
    let with_number = |entry: fs::DirEntry| {
        let number = entry.file_name().to_str()?.strip_prefix(start)?.strip_suffix(end)?.parse();
        Some((number.ok()?, entry.path()))
    };
    let mut found: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(with_number).collect();
    found.sort();
    found
}

/// Reads one of the run folder's JSON files, unless a later release wrote it.
pub fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_unless_damaged(path)?
}

/// The same for a file that can be done without. The inner error is damage, or a missing file. The
/// outer one is a later release, whose work must not be passed over or replaced.
pub fn read_unless_damaged<T: DeserializeOwned>(path: &Path) -> Result<Result<T>> {
    let damaged = |error| bad_input(format!("{}: {error}", path.display()), "restore the file");
    let stored = read_text(path).and_then(|text| text.parse::<Value>().map_err(damaged));
    let version = stored.as_ref().ok().and_then(|stored| stored["format_version"].as_u64());
    if version.is_some_and(|version| version > FORMAT_VERSION) {
        let message = format!("{} was written by a newer arc-train", path.display());
        return Err(bad_input(message, "upgrade arc-train"));
    }
    Ok(stored.and_then(|stored| serde_json::from_value(stored).map_err(damaged)))
}
