//! What the page opens with: whether training helped, by how much, and which checkpoint is best.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::difference::{Difference, TaskScore};
use crate::layout::{checkpoints, is_name, name_of};
use crate::ratings::Ratings;

/// From each checkpoint's name and scores on one set, in the order of training. Only the run's
/// own checkpoints count, and only complete scores under the last one's settings. Null with fewer
/// than two.
pub(super) fn of_set(table: &[(&Value, &Value)]) -> Value {
    let counts = |(checkpoint, set): &&(&Value, &Value)| {
        let is_complete = set["failed"].as_u64().unwrap_or(0) == 0;
        checkpoint.as_str().is_some_and(is_name) && is_complete && set["pass_at_1"].is_number()
    };
    let mut own: Vec<_> = table.iter().filter(counts).collect();
    // Results of earlier releases name no settings.
    if let Some(settings) = own.iter().map(|(_, set)| &set["settings"]).rfind(|it| !it.is_null()) {
        own.retain(|(_, set)| set["settings"].is_null() || set["settings"] == *settings);
    }
    let [(first_name, first), .., (last_name, last)] = own[..] else { return Value::Null };

    let merit = |set: &Value| {
        set["reward"]["mean"].as_f64().or(set["pass_at_1"].as_f64()).unwrap_or_default()
    };
    let highest = own.iter().max_by(|(_, a), (_, b)| merit(a).total_cmp(&merit(b)));
    json!({
        "first": first_name,
        "last": last_name,
        "change": difference(last, first, first_name),
        "highest": highest.map(|(name, _)| name),
    })
}

/// The checkpoint that `best` stands for, from RL's metrics. Null if none has been rated.
pub(super) fn best_of_rl(run: &Path, metrics: &[Value]) -> Value {
    let mut ratings = Ratings::default();
    metrics.iter().for_each(|line| ratings.note(line));
    let steps: Vec<u64> = checkpoints(&run.join("rl")).into_iter().map(|(step, _)| step).collect();
    let Some(best) = ratings.best(&steps) else { return Value::Null };
    json!({
        "checkpoint": (best > 0).then(|| name_of("rl", best)),
        "held_out": ratings.held_out.get(&best),
        "held_out_at_start": ratings.held_out.get(&0),
    })
}

/// Between two checkpoints' stored scores on one set. `checkpoint` is the name of the earlier.
pub(super) fn difference(after: &Value, before: &Value, checkpoint: &Value) -> Option<Difference> {
    let score =
        |set: &Value, id| TaskScore::deserialize(&set["task_scores"][id]).unwrap_or_default();
    let ids = after["task_scores"].as_object()?.keys();
    let tasks: Vec<_> = ids.map(|id| (&id[..], score(after, id), score(before, id))).collect();
    Difference::paired(checkpoint.as_str()?, &tasks)
}
