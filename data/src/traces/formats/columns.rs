//! Converts a conversation that is stored in columns, such as Alpaca's `instruction` and `output`,
//! to a list of chat messages.

use serde_json::{Value, json};

use super::fields::{elements, field, text_field};
use super::harmony::is_harmony;
use super::python_literal::unpacked;

/// The columns of the user's text and of the reply, as Alpaca, LLaMA-Factory and ms-swift name
/// them.
const QUERY_COLUMNS: [&str; 5] = ["instruction", "query", "question", "problem", "input"];
const REPLY_COLUMNS: [&str; 4] = ["output", "response", "solution", "chosen"];

/// The messages of a record that has a query and a reply as text columns. Earlier `[query, reply]`
/// pairs may be listed under `history`.
pub(super) fn messages_from_columns(record: &Value) -> Option<Value> {
    let query = text_field(record, &QUERY_COLUMNS)?;
    let reply = text_field(record, &REPLY_COLUMNS)?;
    if is_harmony(query) {
        return None;
    }

    // Alpaca's `input` continues its `instruction`.
    let input = if record["instruction"].is_string() { record["input"].as_str() } else { None };
    let query = format!("{query}\n{}", input.unwrap_or_default());

    let mut messages = Vec::new();
    for pair in elements(&unpacked(&record["history"])) {
        messages.extend(user_and_assistant(&pair[0], &pair[1]));
    }
    messages.extend(user_and_assistant(&query.trim_matches('\n').into(), &reply.into()));
    Some(messages.into())
}

/// The two messages of ms-swift's `{"human": ..., "assistant": ...}`.
pub(super) fn messages_from_pair(pair: &Value) -> Option<[Value; 2]> {
    let query = field(pair, &["human", "user"])?;
    let reply = field(pair, &["assistant"])?;
    Some(user_and_assistant(query, reply))
}

fn user_and_assistant(query: &Value, reply: &Value) -> [Value; 2] {
    [json!({"role": "user", "content": query}), json!({"role": "assistant", "content": reply})]
}
