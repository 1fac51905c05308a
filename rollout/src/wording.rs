//! Every word that the harness says, from `prompts/`.

use serde_json::{Value, json};

const PARTS: &str = include_str!("../prompts/parts.md");
const TOOLS: &str = include_str!("../prompts/tools.json");

/// The text under that heading.
pub(crate) fn part(name: &str) -> &'static str {
    let text =
        PARTS.split("## ").find_map(|section| section.strip_prefix(name)?.strip_prefix('\n'));
    text.expect("parts.md has every heading that the code names").trim_end()
}

pub(crate) fn schema(name: &str) -> Value {
    let tools: Value = serde_json::from_str(TOOLS).expect("the schemas are JSON");
    json!({"type": "function", "function": tools[name]})
}
