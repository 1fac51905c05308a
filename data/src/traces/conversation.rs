//! The normal form of a conversation. Every trace format is read into these types, and the rest of
//! the project works only with them.

use serde_json::{Map, Value};

use crate::files::parse_json;
use crate::traces::python_json::python_json;

/// The limit on the text of one conversation that is tokenized, which is half a million tokens or
/// more. A tokenizer takes about 200 bytes of memory for each token.
pub const MAX_TEXT_BYTES: usize = 2 << 20;

/// The metadata key that counts the leading assistant turns that belong to the prompt, such as the
/// examples of a few-shot prompt.
pub const GIVEN_TURNS: &str = "given_turns";

/// A conversation in one normal form, whichever format it came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conversation {
    /// The tool results that follow a turn are in the order of the turn's calls.
    pub messages: Vec<Message>,
    /// The available tools, as OpenAI function schemas with the source's key order.
    pub tools: Vec<Value>,
    /// Facts about the conversation, such as `task_id`, `teacher`, `reward` and `harness`.
    pub metadata: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    System(String),
    User(String),
    Assistant(Turn),
    Tool(ToolResult),
}

/// One assistant message: everything that the model writes before it stops.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    /// The model's thinking, without tags. Empty if the turn has no thinking.
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// The keys keep the order in which they were written.
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    /// The text that the model is shown.
    pub content: String,
    /// Whether the source marks the call as failed. The model is not shown this flag.
    pub is_error: bool,
}

impl Turn {
    /// The size of the turn's thinking, content and tool calls together.
    pub fn bytes(&self) -> usize {
        let call_bytes = |call: &ToolCall| call.name.len() + python_json(&call.arguments).len();
        self.reasoning.len() + self.content.len() + self.calls.iter().map(call_bytes).sum::<usize>()
    }
}

impl ToolResult {
    /// A result that tells the model why its call was not run.
    pub fn error(cause: &str) -> Self {
        Self { content: format!("Error: {cause}"), is_error: true }
    }
}

impl ToolCall {
    /// Reads `{"name": ..., "arguments": {...}}` strictly. The error says what is wrong with the
    /// text.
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
    /// The assistant's turns, in order.
    pub fn turns(&self) -> impl DoubleEndedIterator<Item = &Turn> {
        self.messages.iter().filter_map(|message| match message {
            Message::Assistant(turn) => Some(turn),
            _ => None,
        })
    }

    /// The number of leading assistant turns that belong to the prompt. The model did not write
    /// them.
    pub fn given_turns(&self) -> usize {
        self.metadata.get(GIVEN_TURNS).and_then(Value::as_u64).unwrap_or(0) as usize
    }

    /// Splits the messages just before the first turn that the model wrote.
    pub fn prompt_and_completion(&self) -> (&[Message], &[Message]) {
        let is_turn = |index: &usize| matches!(self.messages[*index], Message::Assistant(_));
        let completion_start = (0..self.messages.len()).filter(is_turn).nth(self.given_turns());
        self.messages.split_at(completion_start.unwrap_or(self.messages.len()))
    }

    /// The last turn, if that turn has text and calls no tool.
    pub fn answer(&self) -> Option<&Turn> {
        let last_turn = self.turns().next_back();
        last_turn.filter(|turn| turn.calls.is_empty() && !turn.content.trim().is_empty())
    }

    /// Whether the conversation ends with an answer, in words or by a call to `submit_grid`, or is
    /// recorded as passed.
    pub fn is_answered(&self) -> bool {
        let last_call = self.turns().next_back().and_then(|turn| turn.calls.last());
        self.answer().is_some()
            || self.passed() == Some(true)
            || last_call.is_some_and(|call| call.name == "submit_grid")
    }

    /// Whether the metadata records a failure. `passed` decides if it is present. Otherwise a
    /// reward of 0 or less is a failure, and for an episode that arc-train played, so is any reward
    /// below 1.
    pub fn has_failed(&self) -> bool {
        if let Some(passed) = self.passed() {
            return !passed;
        }
        let Some(reward) = self.metadata.get("reward").and_then(Value::as_f64) else {
            return false;
        };
        let is_own_episode = self.metadata.contains_key("ending");
        reward <= 0.0 || (reward < 1.0 && is_own_episode)
    }

    /// The `passed` flag, which an environment records if its rewards have a scale of their own.
    fn passed(&self) -> Option<bool> {
        self.metadata.get("passed")?.as_bool()
    }

    /// The id of the conversation's task, if the metadata has one.
    pub fn task_id(&self) -> Option<String> {
        match self.metadata.get("task_id")? {
            Value::String(id) => Some(id.clone()),
            Value::Number(id) => Some(id.to_string()),
            _ => None,
        }
    }
}
