//! What the page opens with: whether training helped, by how much, and which checkpoint is best.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::difference::{Difference, TaskScore};
use crate::layout::{checkpoint_name, checkpoint_steps, is_checkpoint_name};
use crate::ratings::Ratings;

/// One checkpoint's stored scores on one set of tasks.
#[derive(Clone, Copy)]
pub(super) struct ScoredSet<'a> {
    /// The checkpoint's name.
    pub(super) checkpoint: &'a Value,
    /// An entry of `sets` in `result.json`.
    pub(super) scores: &'a Value,
}

impl ScoredSet<'_> {
    /// Whether the checkpoint is the run's own, and no episode is missing from its scores.
    fn is_own_and_complete(&self) -> bool {
        let is_own = self.checkpoint.as_str().is_some_and(is_checkpoint_name);
        let failed_episodes = self.scores["failed"].as_u64().unwrap_or(0);
        is_own && failed_episodes == 0 && self.scores["pass_at_1"].is_number()
    }

    /// The mean reward, or pass@1 for a result without one.
    fn merit(&self) -> f64 {
        let mean_reward = self.scores["reward"]["mean"].as_f64();
        mean_reward.or(self.scores["pass_at_1"].as_f64()).unwrap_or_default()
    }

    fn task_score(&self, id: &str) -> TaskScore {
        TaskScore::deserialize(&self.scores["task_scores"][id]).unwrap_or_default()
    }
}

/// Compares the first and the last checkpoint of a table, which is in the order of training. Only
/// the run's own checkpoints count, and only complete scores under the last one's settings. Null if
/// fewer than two count.
pub(super) fn verdict_on_set(table: &[ScoredSet]) -> Value {
    let mut comparable: Vec<ScoredSet> =
        table.iter().copied().filter(ScoredSet::is_own_and_complete).collect();

    // Results of earlier releases name no settings, and are kept.
    let last_settings =
        comparable.iter().map(|set| &set.scores["settings"]).rfind(|settings| !settings.is_null());
    if let Some(last_settings) = last_settings {
        comparable.retain(|set| {
            let settings = &set.scores["settings"];
            settings.is_null() || settings == last_settings
        });
    }

    let [first, .., last] = comparable[..] else { return Value::Null };
    let highest = comparable.iter().max_by(|a, b| a.merit().total_cmp(&b.merit()));
    json!({
        "first": first.checkpoint,
        "last": last.checkpoint,
        "change": paired_difference(last, first),
        "highest": highest.map(|set| set.checkpoint),
    })
}

/// The checkpoint that `best` stands for, from RL's metrics. Null if none has been rated.
pub(super) fn best_of_rl(run: &Path, metrics: &[Value]) -> Value {
    let mut ratings = Ratings::default();
    for line in metrics {
        ratings.note(line);
    }

    let steps = checkpoint_steps(&run.join("rl"));
    let Some(best_step) = ratings.best(&steps) else { return Value::Null };
    json!({
        "checkpoint": (best_step > 0).then(|| checkpoint_name("rl", best_step)),
        "held_out": ratings.held_out.get(&best_step),
        "held_out_at_start": ratings.held_out.get(&0),
    })
}

/// The difference between two checkpoints' scores on the same set, paired by task.
pub(super) fn paired_difference(after: ScoredSet, before: ScoredSet) -> Option<Difference> {
    let task_ids = after.scores["task_scores"].as_object()?.keys();
    let pairs: Vec<_> =
        task_ids.map(|id| (id.as_str(), after.task_score(id), before.task_score(id))).collect();
    Difference::paired(before.checkpoint.as_str()?, &pairs)
}
