//! Reads rows from JSON, JSON Lines and Parquet.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, data_files, read_table};
use arc_data::traces::{Message, Turn, media_field, remove_nulls};
use serde_json::{Map, Value};

const ID_KEYS: [&str; 2] = ["id", "task_id"];
/// How a text starts that a chat template has been applied to.
const CHAT_MARKERS: [&str; 8] = [
    "<|im_start|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|start|>",
    "<bos>",
    "<|turn>",
    "<start_of_turn>",
    "<｜begin▁of▁sentence｜>",
];
const MOST_COLUMNS: usize = 1000;
const HINT: &str =
    "a row is an object, whose optional `prompt` is text or a list of `{role, content}`";

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// Its `id` or `task_id`, or else its source's name and its number there.
    pub id: String,
    pub fields: Map<String, Value>,
    /// Its `prompt`.
    pub(crate) prompt: Vec<Message>,

    /// Parquet pads its objects with nulls, which are then no part of its key.
    is_padded: bool,
}

impl Row {
    /// `fallback_id` serves if it has none.
    pub fn new(fallback_id: String, record: Value) -> Result<Self, String> {
        if let Some(key) = media_field(&record) {
            return Err(format!("it has `{key}`, and models are given only text"));
        }
        let Value::Object(fields) = record else { return Err("the row is no object".to_owned()) };
        let id = ID_KEYS.iter().find_map(|key| match fields.get(*key)? {
            Value::String(id) => Some(id.clone()),
            Value::Number(id) => Some(id.to_string()),
            _ => None,
        });
        let prompt = match fields.get("prompt").unwrap_or(&Value::Null) {
            // `messages` with a reply in them are a trace, and say nothing of the prompt.
            Value::Null => {
                let messages =
                    fields.get("messages").and_then(Value::as_array).into_iter().flatten();
                let messages: Result<Vec<_>, _> = messages.map(message).collect();
                messages.ok().filter(|all| !all.iter().any(is_turn)).unwrap_or_default()
            }
            Value::String(text)
                if CHAT_MARKERS.iter().any(|it| text.trim_start().starts_with(it)) =>
            {
                return Err(
                    "its `prompt` has chat markers already, and would be wrapped again".to_owned()
                );
            }
            Value::String(text) => vec![Message::User(text.clone())],
            Value::Array(messages) => messages.iter().map(message).collect::<Result<_, _>>()?,
            _ => return Err("its `prompt` is neither text nor a list".to_owned()),
        };
        if prompt.last().is_some_and(is_turn) {
            return Err(
                "its `prompt` ends with the assistant's turn, and none can be continued".into()
            );
        }
        Ok(Self { id: id.unwrap_or(fallback_id), fields, prompt, is_padded: false })
    }

    pub(super) fn key(&self) -> String {
        key_of_fields(self.fields.clone(), self.is_padded)
    }
}

/// A key that is the same for rows which differ only in their ids, their null fields and the order
/// of their keys. If a row `is_padded`, the nulls in its nested objects are ignored too.
pub(crate) fn key_of_fields(mut fields: Map<String, Value>, is_padded: bool) -> String {
    fields.retain(|key, value| !value.is_null() && !ID_KEYS.contains(&key.as_str()));
    let mut content = Value::from(fields);
    if is_padded {
        remove_nulls(&mut content);
    }
    content.sort_all_objects();
    Fingerprint::of([content.to_string()])
}

fn is_turn(message: &Message) -> bool {
    matches!(message, Message::Assistant(_))
}

fn message(message: &Value) -> Result<Message, String> {
    let text = match &message["content"] {
        Value::Array(blocks) => blocks.iter().map(|block| block["text"].as_str()).collect(),
        content => content.as_str().map(str::to_owned),
    };
    let text = text.ok_or("a message of its `prompt` has a `content` that is not text")?;
    match message["role"].as_str().map(|role| role.trim().to_lowercase()).as_deref() {
        Some("system" | "developer") => Ok(Message::System(text)),
        Some("user") => Ok(Message::User(text)),
        Some("assistant") if message["tool_calls"].as_array().is_some_and(|it| !it.is_empty()) => {
            Err("its `prompt` has a tool call, and may have only words".to_owned())
        }
        Some("assistant") => {
            let reasoning = message["reasoning_content"].as_str().unwrap_or_default().to_owned();
            Ok(Message::Assistant(Turn { reasoning, content: text, calls: Vec::new() }))
        }
        _ => Err(format!(
            "its `prompt` has the role {}, and may have only system, user and assistant",
            message["role"]
        )),
    }
}

/// The rows of a file, or of all files below a folder. Each gets every field that any has, with
/// null where it has none, as Parquet and the `datasets` library would give it.
pub(super) fn read_rows(source: &Path) -> Result<Vec<Row>> {
    let name = source.file_prefix().unwrap_or_default().to_string_lossy();
    let (mut rows, mut places, mut columns) = (Vec::new(), HashMap::new(), BTreeSet::new());
    for file in data_files(source, &[])? {
        let (records, is_padded) = read_table(&file)?;
        for record in records {
            let row =
                record.parse().and_then(|row| Row::new(format!("{name}-{}", rows.len() + 1), row));
            let row = row.map_err(|cause| bad_input(format!("{}: {cause}", record.place), HINT))?;
            if let Some(first) = places.insert(row.id.clone(), record.place.clone()) {
                let message =
                    format!("row {} stands twice, at {first} and at {}", row.id, record.place);
                return Err(bad_input(message, "remove one, or give it another id"));
            }
            columns.extend(row.fields.keys().cloned());
            rows.push(Row { is_padded, ..row });
        }
    }
    if rows.is_empty() {
        return Err(bad_input(format!("{} holds no rows", source.display()), HINT));
    }
    if columns.len() > MOST_COLUMNS {
        let message = format!("{} has more than {MOST_COLUMNS} different fields", source.display());
        return Err(bad_input(message, "put the fields that vary from row to row into an object"));
    }
    for row in &mut rows {
        for column in &columns {
            row.fields.entry(column).or_insert(Value::Null);
        }
    }
    Ok(rows)
}
