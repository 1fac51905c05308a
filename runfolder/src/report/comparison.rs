//! Puts the scores of checkpoints side by side, in the order of training, whichever order they were
//! evaluated in.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::logs::visible_entries;
use super::verdict::{ScoredSet, paired_difference, verdict_on_set};
use crate::difference::TaskScore;
use crate::layout::{OTHER_HARNESS, RESULT, STAGES, is_checkpoint_name, read_versioned};

/// One folder under `eval`.
pub(super) struct Evaluation {
    pub(super) folder: PathBuf,
    /// The folder's `result.json`, or null if it has only episodes so far.
    pub(super) result: Value,
}

/// A run's evaluations, in the order of training.
pub(super) fn evaluations(run: &Path) -> Result<Vec<Evaluation>> {
    let mut evaluations = Vec::new();
    for folder in visible_entries(&run.join("eval")) {
        if folder.join(RESULT).exists() {
            let result = read_result(&folder)?;
            evaluations.push(Evaluation { folder, result });
        } else if folder.join("episodes.jsonl").exists() {
            evaluations.push(Evaluation { folder, result: Value::Null });
        }
    }

    evaluations.sort_by_key(|evaluation| {
        training_order(evaluation.result["checkpoint"].as_str().unwrap_or_default())
    });
    Ok(evaluations)
}

/// Reads a `result.json`, and prepares it for the page: `checkpoint` becomes the label to show, and
/// each set gets a copy of the evaluation's settings.
fn read_result(folder: &Path) -> Result<Value> {
    let mut result: Value = read_versioned(&folder.join(RESULT))?;

    // Only a teacher's result names a student.
    if result["student"].is_string()
        && let Some(teacher) = result["model"].as_str()
    {
        result["checkpoint"] = format!("teacher {teacher}").into();
    }
    let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
    if let Some((_, digest)) = folder_name.rsplit_once(OTHER_HARNESS) {
        let checkpoint = result["checkpoint"].as_str().unwrap_or_default();
        result["checkpoint"] = format!("{checkpoint} under harness {digest}").into();
    }

    let settings = result["settings"].clone();
    let sets = result["sets"].as_array_mut().into_iter().flatten();
    for set in sets.filter_map(Value::as_object_mut) {
        set.insert("settings".into(), settings.clone());
    }
    Ok(result)
}

/// A sort key. `base` comes first, then each stage's steps followed by the stage itself, and last
/// whatever is not the run's own.
fn training_order(checkpoint: &str) -> (bool, Option<usize>, u64) {
    let is_external = !is_checkpoint_name(checkpoint);
    let (stage, step) = checkpoint.split_once("/step-").unwrap_or((checkpoint, ""));
    let stage_index = STAGES.iter().position(|known| *known == stage);
    let step = step.parse().unwrap_or(u64::MAX);
    (is_external, stage_index, step)
}

/// A table for each set of tasks, with a row for each checkpoint and a verdict.
pub(super) fn tables_by_set(evaluations: &[Evaluation]) -> Value {
    let mut tables: Vec<Vec<ScoredSet>> = Vec::new();
    for Evaluation { result, .. } in evaluations {
        for scores in result["sets"].as_array().into_iter().flatten() {
            let scored = ScoredSet { checkpoint: &result["checkpoint"], scores };
            match tables.iter_mut().find(|table| is_same_set(table[0].scores, scores)) {
                Some(table) => table.push(scored),
                None => tables.push(vec![scored]),
            }
        }
    }
    tables.iter().map(|table| table_json(table)).collect()
}

/// An equal label is not enough: the tasks and the cap on tool calls must be equal too.
fn is_same_set(a: &Value, b: &Value) -> bool {
    ["label", "fingerprint", "max_calls"].iter().all(|key| a[key] == b[key])
}

fn table_json(table: &[ScoredSet]) -> Value {
    let mut rows = Vec::new();
    let mut previous = None;
    for &scored in table {
        rows.push(table_row(scored, previous));
        previous = Some(scored);
    }
    json!({"label": table[0].scores["label"], "rows": rows, "verdict": verdict_on_set(table)})
}

/// A checkpoint's scores, with their difference from the row above.
fn table_row(scored: ScoredSet, previous: Option<ScoredSet>) -> Map<String, Value> {
    let versus = previous.and_then(|previous| paired_difference(scored, previous));
    let mut row = scored.scores.as_object().cloned().unwrap_or_default();
    row.insert("checkpoint".into(), scored.checkpoint.clone());
    row.insert("versus".into(), json!(versus));

    // The reward is computed again, because earlier releases stored an interval that can reach past
    // the bounds of the rewards.
    let stored_scores = row.remove("task_scores").unwrap_or_default();
    let by_task = BTreeMap::<String, TaskScore>::deserialize(stored_scores).unwrap_or_default();
    let task_scores: Vec<TaskScore> = by_task.into_values().collect();
    if let Some(reward) = TaskScore::mean_reward(&task_scores) {
        row.insert("reward".into(), json!(reward));
    }
    row
}
