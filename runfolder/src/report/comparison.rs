//! Checkpoints side by side, in the order of training, whichever order they were scored in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};

use super::logs::entries;
use super::verdict::{self, difference};
use crate::difference::TaskScore;
use crate::layout::{OTHER_HARNESS, RESULT, STAGES, is_name, read_versioned};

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
            let name = folder.file_name().unwrap_or_default().to_string_lossy();
            if let Some((_, digest)) = name.rsplit_once(OTHER_HARNESS) {
                let checkpoint = result["checkpoint"].as_str().unwrap_or_default();
                result["checkpoint"] = format!("{checkpoint} under harness {digest}").into();
            }
            let settings = result["settings"].clone();
            let sets = result["sets"].as_array_mut().into_iter().flatten();
            for set in sets.filter_map(Value::as_object_mut) {
                set.insert("settings".into(), settings.clone());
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
    let shown = |table: &Vec<(&Value, &Value)>| json!({"label": table[0].1["label"], "rows": rows(table), "verdict": verdict::of_set(table)});
    tables.iter().map(shown).collect()
}

fn rows(table: &[(&Value, &Value)]) -> Value {
    let row = |(place, &(checkpoint, set)): (usize, &(&Value, &Value))| {
        let mut row = set.as_object().cloned().unwrap_or_default();
        let before = place.checked_sub(1).map(|place| table[place]);
        let versus = before.and_then(|(name, before)| difference(set, before, name));
        row.extend([("checkpoint".into(), checkpoint.clone()), ("versus".into(), json!(versus))]);
        let tasks = row.remove("task_scores").unwrap_or_default();
        let tasks = BTreeMap::<String, TaskScore>::deserialize(tasks).unwrap_or_default();
        // Results of earlier releases hold an interval that can reach past the rewards' bounds.
        if let Some(reward) = TaskScore::mean_reward(&Vec::from_iter(tasks.into_values())) {
            row.insert("reward".into(), json!(reward));
        }
        row
    };
    table.iter().enumerate().map(row).collect()
}
