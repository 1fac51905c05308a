//! The texts and tool schemas that a puzzle's harness shows a model, from `prompts/`.

use std::sync::LazyLock;

use arc_rollout::{Ending, section};
use serde_json::{Value, json};

use crate::harness::Answer;

const PARTS: &str = include_str!("../../prompts/parts.md");
static TOOLS: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../../prompts/tools.json")).expect("the schemas are JSON")
});

/// The text under the heading `name` in `prompts/parts.md`.
pub(crate) fn part(name: &str) -> &'static str {
    section(PARTS, name)
}

/// The entry `name` of `prompts/tools.json`, as a tool schema in OpenAI's format.
pub(crate) fn tool_schema(name: &str) -> Value {
    json!({"type": "function", "function": TOOLS[name]})
}

/// The user's message that sends a program back because of `fault`.
pub(crate) fn rejection_message(fault: String) -> String {
    part("rejected").replace("{fault}", &fault)
}

/// Whether a user's message is the one with which `harness.check` sends a program back.
pub fn is_rejection(text: &str) -> bool {
    text.starts_with(&rejection_message(String::new()))
}

/// Tells the model to answer at once, because its tokens or its tool calls are running out.
pub(crate) fn demand_for_answer(answer: Answer, limit: Ending) -> String {
    let resource = if limit == Ending::OutOfCalls { "calls" } else { "tokens" };
    part(&format!("last turn for {}", answer.name())).replace("{what}", resource)
}
