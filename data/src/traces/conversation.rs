use serde_json::{Map, Value};

use crate::files::parse_json;
use crate::traces::python_json::python_json;

/// The most text of one conversation that is tokenized: half a million tokens or more. A tokenizer
/// takes about 200 bytes of memory for each.
pub const MAX_TEXT_BYTES: usize = 2 << 20;
/// In the metadata: how many of the first turns belong to the prompt, as a few-shot prompt's examples do.
pub const GIVEN_TURNS: &str = "given_turns";

/// A conversation in one normal form, whichever format it came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// In order. The results that follow a turn stand in the order of its calls.
    pub messages: Vec<Message>,
    /// The tools on offer, as OpenAI function schemas in their own key order.
    pub tools: Vec<Value>,
    /// What is known about it, such as `task_id`, `teacher`, `reward` and `harness`.
    pub metadata: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    System(String),
    User(String),
    Assistant(Turn),
    Tool(ToolResult),
}

/// All that the model writes before it stops.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    /// Its thinking, without tags. Empty if there is none.
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// Its arguments, in the order in which they were written.
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    /// What the model is shown.
    pub content: String,
    /// Whether the source marks the call as failed. The model is not shown this.
    pub is_error: bool,
}

impl Turn {
    /// The size of its text and calls.
    pub fn bytes(&self) -> usize {
        let calls =
            self.calls.iter().map(|call| call.name.len() + python_json(&call.arguments).len());
        self.reasoning.len() + self.content.len() + calls.sum::<usize>()
    }
}

impl ToolResult {
    /// Tells the model why its call was not run.
    pub fn error(cause: &str) -> Self {
        Self { content: format!("Error: {cause}"), is_error: true }
    }
}

impl ToolCall {
    /// Reads `{"name": ..., "arguments": {...}}` strictly, or says what is wrong with it.
    pub fn from_json_text(text: &str) -> Result<Self, String> {
        let call = parse_json(text.trim().as_bytes())?;
        match (&call["name"], &call["arguments"]) {
            (Value::String(name), Value::Object(arguments)) => {
                Ok(Self { name: name.clone(), arguments: arguments.clone() })
            }
            _ => Err("a call needs a `name` and an object of `arguments`".to_owned()),
        }
    }
}

impl Conversation {
    pub fn turns(&self) -> impl DoubleEndedIterator<Item = &Turn> {
        self.messages.iter().filter_map(|message| match message {
            Message::Assistant(turn) => Some(turn),
            _ => None,
        })
    }

    /// How many of its first turns the model did not write.
    pub fn given_turns(&self) -> usize {
        self.metadata.get(GIVEN_TURNS).and_then(Value::as_u64).unwrap_or(0) as usize
    }

    /// The messages before the first turn that the model wrote, and those from there on.
    pub fn prompt_and_completion(&self) -> (&[Message], &[Message]) {
        let is_turn = |at: &usize| matches!(self.messages[*at], Message::Assistant(_));
        let first = (0..self.messages.len()).filter(is_turn).nth(self.given_turns());
        self.messages.split_at(first.unwrap_or(self.messages.len()))
    }

    /// The last turn, if it says something and calls no tool.
    pub fn answer(&self) -> Option<&Turn> {
        let last = self.turns().next_back();
        last.filter(|turn| turn.calls.is_empty() && !turn.content.trim().is_empty())
    }

    /// Whether it ends with an answer, in words or by `submit_grid`, or is known to have passed.
    pub fn is_answered(&self) -> bool {
        let last_call = self.turns().next_back().and_then(|turn| turn.calls.last());
        self.answer().is_some()
            || self.passed() == Some(true)
            || last_call.is_some_and(|call| call.name == "submit_grid")
    }

    /// Whether its metadata says that it failed: no reward, or for one of our episodes not all of it.
    pub fn has_failed(&self) -> bool {
        let reward = self.metadata.get("reward").and_then(Value::as_f64);
        let is_low =
            |reward| reward <= 0.0 || (reward < 1.0 && self.metadata.contains_key("ending"));
        self.passed().map_or(reward.is_some_and(is_low), |passed| !passed)
    }

    /// An environment whose rewards have a scale of their own records this.
    fn passed(&self) -> Option<bool> {
        self.metadata.get("passed")?.as_bool()
    }

    /// The task that the conversation is about, if its metadata says.
    pub fn task_id(&self) -> Option<String> {
        match self.metadata.get("task_id")? {
            Value::String(id) => Some(id.clone()),
            Value::Number(id) => Some(id.to_string()),
            _ => None,
        }
    }
}
