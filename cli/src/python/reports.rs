//! The JSON reports that the commands and the Python API have in common.

use arc_data::puzzles::PuzzleTask;
use arc_masking::Tokens;
use arc_rewards::Attempt;
use serde_json::{Value, json};

/// One sample's tokens and loss mask, for `mask --json` and `Masker`.
pub(crate) fn masked(tokens: &Tokens) -> Value {
    let trained: Vec<u8> = tokens.trained().map(u8::from).collect();
    let spans: Vec<Value> = tokens
        .spans()
        .map(|(role, span)| json!({"role": role.name(), "start": span.start, "end": span.end}))
        .collect();
    json!({"input_ids": tokens.ids(), "trained": trained, "spans": spans})
}

/// One attempt's reward and predictions, for `grade --json` and `Sandbox`.
pub(crate) fn graded(attempt: &Attempt, task: &PuzzleTask) -> Value {
    json!({
        "reward": attempt.reward(&task.answers),
        "train_fit": attempt.train_fit,
        "error": attempt.error,
        "predictions": attempt.predictions,
    })
}
