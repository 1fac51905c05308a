//! The JSON that a command and the Python API both give.

use arc_data::puzzles::Task;
use arc_masking::Tokens;
use arc_rewards::Attempt;
use serde_json::{Value, json};

pub(crate) fn masked(tokens: &Tokens) -> Value {
    let trained: Vec<u8> = tokens.trained().map(u8::from).collect();
    let spans = tokens
        .spans()
        .map(|(role, at)| json!({"role": role.name(), "start": at.start, "end": at.end}));
    let spans: Vec<_> = spans.collect();
    json!({"input_ids": tokens.ids(), "trained": trained, "spans": spans})
}

pub(crate) fn graded(attempt: &Attempt, task: &Task) -> Value {
    json!({
        "reward": attempt.reward(&task.answers),
        "train_fit": attempt.train_fit,
        "error": attempt.error,
        "predictions": attempt.predictions,
    })
}
