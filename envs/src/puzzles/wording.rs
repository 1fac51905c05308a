//! The text of the harness's prompts and messages, from `prompts/`.

use std::sync::LazyLock;

use arc_rollout::{Ending, section};
use serde_json::{Value, json};

const PARTS: &str = include_str!("../../prompts/parts.md");
static TOOLS: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../prompts/tools.json")).expect("the schemas are JSON")
});

pub(crate) fn part(name: &str) -> &'static str {
    section(PARTS, name)
}

pub(crate) fn schema(name: &str) -> Value {
    json!({"type": "function", "function": TOOLS[name]})
}

pub(crate) fn rejected(fault: String) -> String {
    part("rejected").replace("{fault}", &fault)
}

/// Whether a user's message is that of `harness.check`, for a program that does not fit.
pub fn is_rejection(text: &str) -> bool {
    text.starts_with(&rejected(String::new()))
}

pub(crate) fn last_turn(answer: &str, limit: Ending) -> String {
    let what = if limit == Ending::OutOfCalls { "calls" } else { "tokens" };
    part(&format!("last turn for {answer}")).replace("{what}", what)
}
