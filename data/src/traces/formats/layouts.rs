//! Records that hold a conversation in columns, and those that a table has padded. Each becomes
//! an ordinary record with `messages`.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::fields::{field, text_field};
use super::harmony::is_harmony;
use super::python_literal::unpacked;

/// Alpaca's, LLaMA-Factory's and ms-swift's names.
const QUERIES: [&str; 5] = ["instruction", "query", "question", "problem", "input"];
const REPLIES: [&str; 4] = ["output", "response", "solution", "chosen"];
/// Where prompt sets for RL keep what a reward compares with.
const TARGETS: [&str; 5] =
    ["reward_model", "ground_truth", "answer", "expected_answer", "responses_create_params"];

/// The messages of a record with a text in each column, and perhaps pairs of them as `history`.
pub(super) fn from_columns(record: &Value) -> Option<Value> {
    let (query, reply) = (text_field(record, &QUERIES)?, text_field(record, &REPLIES)?);
    if is_harmony(query) {
        return None;
    }
    // Alpaca's `input` goes on its `instruction`.
    let input = record["instruction"].as_str().and(record["input"].as_str());
    let query = [query, input.unwrap_or_default()].join("\n");
    let history = unpacked(&record["history"]);
    let earlier =
        history.as_array().into_iter().flatten().map(|pair| [pair[0].clone(), pair[1].clone()]);
    let last = [query.trim_matches('\n'), reply].map(Value::from);
    Some(earlier.chain([last]).flat_map(exchange).collect())
}

/// The two messages of ms-swift's `{"human": ..., "assistant": ...}`.
pub(super) fn from_pair(pair: &Value) -> Option<[Value; 2]> {
    Some(exchange(
        [field(pair, &["human", "user"])?, field(pair, &["assistant"])?].map(Value::clone),
    ))
}

fn exchange([query, reply]: [Value; 2]) -> [Value; 2] {
    [json!({"role": "user", "content": query}), json!({"role": "assistant", "content": reply})]
}

/// The key that shows a record without a reply to be a prompt for RL.
pub(super) fn target_key(record: &Value) -> Option<&'static str> {
    TARGETS.into_iter().find(|key| field(record, &[key]).is_some())
}

/// Arrow gives each object of a column the keys of all the others, as nulls. Reading Parquet
/// leaves nulls out, and so does this for a table that was exported as JSON.
pub(super) fn without_padding(record: &Value) -> Cow<'_, Value> {
    let lists = || record.as_object().into_iter().flatten().filter_map(|(_, list)| list.as_array());
    let is_padded = |entry: &Value| {
        let function = entry.get("function").unwrap_or(entry);
        let properties = function["parameters"]["properties"].as_object();
        properties.is_some_and(|properties| properties.values().any(Value::is_null))
            || (entry["role"] == "user" && entry.get("tool_calls").is_some_and(Value::is_null))
    };
    if !lists().flatten().any(is_padded) {
        return Cow::Borrowed(record);
    }
    let mut record = record.clone();
    remove_nulls(&mut record);
    Cow::Owned(record)
}

/// From every object in it.
pub fn remove_nulls(value: &mut Value) {
    match value {
        Value::Array(values) => values.iter_mut().for_each(remove_nulls),
        Value::Object(object) => {
            object.retain(|_, value| !value.is_null());
            object.values_mut().for_each(remove_nulls);
        }
        _ => {}
    }
}
