//! Checkpoints side by side, in the order of training, whichever order they were scored in.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::logs::entries;
use crate::difference::{Difference, TaskScore};
use crate::layout::{RESULT, STAGES, is_name, read_versioned};

/// Each checkpoint's folder of results, with its `result.json`, or null until it has one.
pub(super) fn results(run: &Path) -> Result<Vec<(PathBuf, Value)>> {
    let mut results = Vec::new();
    for folder in entries(&run.join("eval")) {
        if folder.join(RESULT).exists() {
            let mut result: Value = read_versioned(&folder.join(RESULT))?;
            if let Some(teacher) =
                result["model"].as_str().filter(|_| result["student"].is_string())
            {
                result["checkpoint"] = format!("teacher {teacher}").into();
            }
            results.push((folder, result));
        } else if folder.join("episodes.jsonl").exists() {
            results.push((folder, Value::Null));
        }
    }
    results.sort_by_key(|(_, result)| rank(result["checkpoint"].as_str().unwrap_or_default()));
    Ok(results)
}

/// `base`, each stage's steps and then the stage, and last whatever is not the run's own.
fn rank(checkpoint: &str) -> (bool, Option<usize>, u64) {
    let (stage, step) = checkpoint.split_once("/step-").unwrap_or((checkpoint, ""));
    let stage = STAGES.iter().position(|known| *known == stage);
    (!is_name(checkpoint), stage, step.parse().unwrap_or(u64::MAX))
}

/// A table for each set of tasks. Results on other tasks of the same label get their own.
pub(super) fn by_set(results: &[(PathBuf, Value)]) -> Value {
    let mut tables: Vec<Vec<(&Value, &Value)>> = Vec::new();
    for (_, result) in results {
        for set in result["sets"].as_array().into_iter().flatten() {
            let is_same = |table: &&mut Vec<(&Value, &Value)>| {
                ["label", "fingerprint", "max_calls"].iter().all(|key| table[0].1[key] == set[key])
            };
            match tables.iter_mut().find(is_same) {
                Some(table) => table.push((&result["checkpoint"], set)),
                None => tables.push(vec![(&result["checkpoint"], set)]),
            }
        }
    }
    tables.iter().map(|table| json!({"label": table[0].1["label"], "rows": rows(table)})).collect()
}

fn rows(table: &[(&Value, &Value)]) -> Value {
    let row = |(place, &(checkpoint, set)): (usize, &(&Value, &Value))| {
        let mut row = set.as_object().cloned().unwrap_or_default();
        let before = place.checked_sub(1).map(|place| table[place]);
        let versus = before.and_then(|(name, before)| difference(set, before, name));
        row.extend([("checkpoint".into(), checkpoint.clone()), ("versus".into(), json!(versus))]);
        row.remove("task_scores");
        row
    };
    table.iter().enumerate().map(row).collect()
}

fn difference(after: &Value, before: &Value, checkpoint: &Value) -> Option<Difference> {
    let score =
        |set: &Value, id| TaskScore::deserialize(&set["task_scores"][id]).unwrap_or_default();
    let ids = after["task_scores"].as_object()?.keys();
    let tasks: Vec<_> = ids.map(|id| (&id[..], score(after, id), score(before, id))).collect();
    Difference::paired(checkpoint.as_str()?, &tasks)
}
