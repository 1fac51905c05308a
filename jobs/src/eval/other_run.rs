//! The stored evaluation of another run, such as one of a larger model, to compare with.

use std::path::Path;

use anyhow::Result;
use arc_data::files::bad_input;
use arc_runfolder::{RESULT, RunFolder, read_versioned};
use serde_json::Value;

use super::sets::Set;
use crate::journal::Episodes;

/// Its name in tables, and its episodes. `path` is a folder of results, or a run folder, of which
/// the last stage that has been evaluated is taken.
pub(super) fn read_other_run(
    path: &Path,
    sets: &[Set],
    samples: usize,
    own: RunFolder,
) -> Result<(String, Episodes)> {
    let hint =
        "run `arc-train eval` on that run first, with the same `[eval]` and `episode.max_calls`";
    let places = ["", "eval/rl", "eval/sft", "eval/base"].map(|place| path.join(place));
    let folder = places.iter().find(|place| place.join(RESULT).is_file());
    let folder =
        folder.ok_or_else(|| bad_input(format!("{} holds no evaluation", path.display()), hint))?;
    let result: Value = read_versioned(&folder.join(RESULT))?;
    let text = |key: &str| result[key].as_str().unwrap_or_default();
    let episodes = Episodes::read(folder, text("player"))?;
    for set in sets {
        let is_played =
            |key: &&String| (0..samples).any(|sample| episodes.get(key, sample).is_some());
        let missing = set.keys.len() - set.keys.iter().filter(is_played).count();
        if missing > 0 {
            let message =
                format!("{} has no episode of {missing} tasks of {}", folder.display(), set.label);
            return Err(bad_input(message, hint));
        }
    }
    if result["seed"].as_u64().is_some_and(|seed| seed != own.seed()) {
        own.progress.warn(format!("{} was played with another `run.seed`", folder.display()));
    }
    let model = text("model").trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    Ok((format!("{model} {}", text("checkpoint")), episodes))
}
