//! Reads the stored evaluation of another run, such as a larger model's, to compare this run with.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_runfolder::{RESULT, RunFolder, read_versioned};
use serde_json::Value;

use super::sets::EvalSet;
use crate::journal::Episodes;

/// Where a result is looked for below the path that the user gave, in order of preference.
const RESULT_FOLDERS: [&str; 4] = ["", "eval/rl", "eval/sft", "eval/base"];
const EVALUATE_FIRST: &str =
    "run `arc-train eval` on that run first, with the same `[eval]` and `episode.max_calls`";

pub(super) struct OtherRun {
    /// The model's and the checkpoint's name, for tables.
    pub(super) name: String,
    pub(super) episodes: Episodes,
}

/// `path` is a folder of results, or a run folder, whose last evaluated stage is then taken. Fails
/// unless the other run has an episode of every task in `sets`.
pub(super) fn read_other_run(
    path: &Path,
    sets: &[EvalSet],
    samples: usize,
    this_run: RunFolder,
) -> Result<OtherRun> {
    let candidates = RESULT_FOLDERS.map(|folder| path.join(folder));
    let Some(folder) = candidates.iter().find(|folder| folder.join(RESULT).is_file()) else {
        return Err(bad_input(format!("{} holds no evaluation", path.display()), EVALUATE_FIRST));
    };
    let result: Value = read_versioned(&folder.join(RESULT))?;
    let text_of = |key: &str| result[key].as_str().unwrap_or_default();
    let episodes = Episodes::read(folder, text_of("player"))?;

    let is_played = |key: &str| (0..samples).any(|sample| episodes.get(key, sample).is_some());
    for set in sets {
        let missing = set.keys.iter().filter(|key| !is_played(key)).count();
        if missing > 0 {
            let message =
                format!("{} has no episode of {missing} tasks of {}", folder.display(), set.label);
            return Err(bad_input(message, EVALUATE_FIRST));
        }
    }
    if result["seed"].as_u64().is_some_and(|seed| seed != this_run.seed()) {
        this_run.progress.warn(format!("{} was played with another `run.seed`", folder.display()));
    }

    // The last part of a hub id or a path.
    let model = text_of("model").trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    Ok(OtherRun { name: format!("{model} {}", text_of("checkpoint")), episodes })
}
