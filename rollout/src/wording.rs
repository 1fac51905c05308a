//! Every word that the harness says, from `prompts/`.

use std::sync::LazyLock;

use serde_json::{Value, json};

const PARTS: &str = include_str!("../prompts/parts.md");
static TOOLS: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_str(include_str!("../prompts/tools.json")).expect("the schemas are JSON")
});

/// The text under that heading.
pub(crate) fn part(name: &str) -> &'static str {
    let text =
        PARTS.split("## ").find_map(|section| section.strip_prefix(name)?.strip_prefix('\n'));
    text.expect("parts.md has every heading that the code names").trim_end()
}

pub(crate) fn schema(name: &str) -> Value {
    json!({"type": "function", "function": TOOLS[name]})
}
