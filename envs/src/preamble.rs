//! The system prompt and tool schemas that a model was really shown, whoever made its traces.

use arc_data::traces::{Conversation, Message, python_json};
use arc_rollout::tool_name;
use arc_sandbox::excerpt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preamble {
    system: Option<String>,
    tools: Vec<Value>,
}

impl Preamble {
    pub fn of(conversation: &Conversation) -> Self {
        let system = match conversation.messages.first() {
            Some(Message::System(text)) => Some(text.clone()),
            _ => None,
        };
        Self { system, tools: conversation.tools.clone() }
    }

    /// How it differs from the nearest of those that a model was trained on, unless it is among them.
    pub fn difference(&self, trained: &[Self]) -> Option<String> {
        let nearest = trained.iter().map(|there| self.differences(there)).min_by_key(Vec::len)?;
        (!nearest.is_empty()).then(|| nearest.join("; "))
    }

    fn differences(&self, there: &Self) -> Vec<String> {
        let quoted = |system: &Option<String>| {
            system.as_ref().map_or("none".to_owned(), |text| python_json(&excerpt(text, 160)))
        };
        let mut found = Vec::new();
        if self.system != there.system {
            let [there, here] = [there, self].map(|each| quoted(&each.system));
            found.push(format!("the system prompt is {there} there and {here} here"));
        }
        let before = found.len();
        for (place, (own, other)) in [("there", (there, self)), ("here", (self, there))] {
            let missing =
                own.tools.iter().map(tool_name).filter(|name| other.schema(name).is_none());
            found.extend(missing.map(|name| format!("the tool `{name}` is only {place}")));
        }
        for name in self.tools.iter().map(tool_name) {
            if there.schema(name).is_some_and(|schema| Some(schema) != self.schema(name)) {
                found.push(format!("the tool `{name}` has another schema"));
            }
        }
        if found.len() == before && python_json(&self.tools) != python_json(&there.tools) {
            found.push("the tools are in another order".to_owned());
        }
        found
    }

    /// As the prompt spells it.
    fn schema(&self, name: &str) -> Option<String> {
        self.tools.iter().find(|tool| tool_name(tool) == name).map(python_json)
    }
}
