//! Guesses whether a trace recovers from a failed attempt. A student learns to correct its mistakes
//! only from traces that do.

use arc_data::traces::{Conversation, Message, ToolResult};
use arc_envs::puzzles::is_rejection;
use serde_json::Value;

/// Lower-case text that marks a tool's result as a failure.
const SIGNS_OF_FAILURE: [&str; 7] =
    ["traceback (most", "error:", "errors:", "\"error\": \"", "exception:", "mismatch", "failed"];

/// Whether a trace has a setback, and still ends in an answer that is not known to be wrong. A setback
/// is a failed tool call that another call follows, or a program that the environment rejected.
pub(super) fn recovers(conversation: &Conversation) -> bool {
    let is_failure =
        |message: &Message| matches!(message, Message::Tool(result) if looks_failed(result));
    let is_call =
        |message: &Message| matches!(message, Message::Assistant(turn) if !turn.calls.is_empty());
    let is_rejected =
        |message: &Message| matches!(message, Message::User(text) if is_rejection(text));

    let messages = &conversation.messages;
    let tries_again = messages.iter().skip_while(|message| !is_failure(message)).any(is_call);
    let has_setback = tries_again || messages.iter().any(is_rejected);
    let is_wrong = conversation.metadata.get("reward").and_then(Value::as_f64) == Some(0.0);
    has_setback && conversation.is_answered() && !is_wrong
}

/// A guess from the text: an exception, an error message, or a check that printed `False`.
fn looks_failed(result: &ToolResult) -> bool {
    let lower_case = result.content.to_lowercase();
    let mut words = result.content.split(|character: char| !character.is_alphanumeric());
    result.is_error
        || SIGNS_OF_FAILURE.iter().any(|sign| lower_case.contains(sign))
        || words.any(|word| word == "False")
}
