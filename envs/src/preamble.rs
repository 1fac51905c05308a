//! The system prompt and the tool schemas that a model was really shown, whoever made its traces.
//!
//! An adapter stores the preambles that it was trained with, so that a job can warn when it is about
//! to use the adapter with a different one.

use arc_data::traces::{Conversation, Message, python_json};
use arc_rollout::tool_name;
use arc_sandbox::excerpt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How much of a system prompt a message shows.
const MAX_SHOWN_BYTES: usize = 160;

/// The part of a prompt that comes before the task.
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

    /// Says in words how this preamble differs from the nearest one in `trained`. `None` if `trained`
    /// is empty, or has this preamble.
    pub fn difference(&self, trained: &[Self]) -> Option<String> {
        let fewest = trained.iter().map(|other| self.differences(other)).min_by_key(Vec::len)?;
        (!fewest.is_empty()).then(|| fewest.join("; "))
    }

    /// One clause for each difference. "There" is the `trained` preamble, and "here" is this one.
    fn differences(&self, trained: &Self) -> Vec<String> {
        let mut clauses = Vec::new();
        if self.system != trained.system {
            let there = trained.quoted_system_prompt();
            let here = self.quoted_system_prompt();
            clauses.push(format!("the system prompt is {there} there and {here} here"));
        }
        clauses.extend(self.tool_differences(trained));
        clauses
    }

    fn tool_differences(&self, trained: &Self) -> Vec<String> {
        let mut clauses = Vec::new();
        for name in trained.tool_names() {
            if self.schema_text(name).is_none() {
                clauses.push(format!("the tool `{name}` is only there"));
            }
        }
        for name in self.tool_names() {
            if trained.schema_text(name).is_none() {
                clauses.push(format!("the tool `{name}` is only here"));
            }
        }
        for name in self.tool_names() {
            let trained_schema = trained.schema_text(name);
            if trained_schema.is_some() && trained_schema != self.schema_text(name) {
                clauses.push(format!("the tool `{name}` has another schema"));
            }
        }

        if clauses.is_empty() && python_json(&self.tools) != python_json(&trained.tools) {
            clauses.push("the tools are in another order".to_owned());
        }
        clauses
    }

    fn quoted_system_prompt(&self) -> String {
        match &self.system {
            Some(text) => python_json(&excerpt(text, MAX_SHOWN_BYTES)),
            None => "none".to_owned(),
        }
    }

    fn tool_names(&self) -> impl Iterator<Item = &str> {
        self.tools.iter().map(tool_name)
    }

    /// A tool's schema as the prompt writes it. Unlike JSON values, the text depends on key order.
    fn schema_text(&self, name: &str) -> Option<String> {
        self.tools.iter().find(|tool| tool_name(tool) == name).map(python_json)
    }
}
