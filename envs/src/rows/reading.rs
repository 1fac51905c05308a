//! Reads rows from JSON, JSON Lines and Parquet.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use arc_data::files::{Fingerprint, bad_input, data_files, read_table};
use arc_data::traces::{Message, Turn, media_field, remove_nulls};
use serde_json::{Map, Value};

const ID_KEYS: [&str; 2] = ["id", "task_id"];
/// A prompt that starts with one of these has already been through a chat template.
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
const MAX_COLUMNS: usize = 1000;
const ROW_HINT: &str =
    "a row is an object, whose optional `prompt` is text or a list of `{role, content}`";

/// One row of a dataset.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// The field `id` or `task_id`. Without either, the source's name and the row's number in it.
    pub id: String,
    pub fields: Map<String, Value>,
    /// The messages of the field `prompt`. Empty if the row has no prompt.
    pub(crate) prompt: Vec<Message>,
    /// Whether the row comes from Parquet, which pads nested objects with nulls.
    is_padded: bool,
}

impl Row {
    /// Reads a row from a JSON object, or says what is wrong with it. A row without an id gets
    /// `fallback_id`.
    pub fn new(fallback_id: String, record: Value) -> Result<Self, String> {
        if let Some(key) = media_field(&record) {
            return Err(format!("it has `{key}`, and models are given only text"));
        }
        let Value::Object(fields) = record else { return Err("the row is no object".to_owned()) };

        let id = read_id(&fields).unwrap_or(fallback_id);
        let prompt = read_prompt(&fields)?;
        if prompt.last().is_some_and(is_assistant_turn) {
            return Err(
                "its `prompt` ends with the assistant's turn, and a turn cannot be continued"
                    .into(),
            );
        }
        Ok(Self { id, fields, prompt, is_padded: false })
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

fn read_id(fields: &Map<String, Value>) -> Option<String> {
    ID_KEYS.iter().find_map(|key| match fields.get(*key)? {
        Value::String(id) => Some(id.clone()),
        Value::Number(id) => Some(id.to_string()),
        _ => None,
    })
}

fn read_prompt(fields: &Map<String, Value>) -> Result<Vec<Message>, String> {
    match fields.get("prompt").unwrap_or(&Value::Null) {
        Value::Null => Ok(prompt_from_messages(fields).unwrap_or_default()),
        Value::String(text) if has_chat_markers(text) => {
            Err("its `prompt` has chat markers already, and would be wrapped again".to_owned())
        }
        Value::String(text) => Ok(vec![Message::User(text.clone())]),
        Value::Array(messages) => messages.iter().map(read_message).collect(),
        _ => Err("its `prompt` is neither text nor a list".to_owned()),
    }
}

/// The field `messages`, if it can serve as the prompt. Messages that include a reply of the assistant
/// are a trace, and not a prompt.
fn prompt_from_messages(fields: &Map<String, Value>) -> Option<Vec<Message>> {
    let records = fields.get("messages")?.as_array()?;
    let messages: Vec<Message> = records.iter().map(read_message).collect::<Result<_, _>>().ok()?;
    if messages.iter().any(is_assistant_turn) { None } else { Some(messages) }
}

fn has_chat_markers(text: &str) -> bool {
    CHAT_MARKERS.iter().any(|marker| text.trim_start().starts_with(marker))
}

fn is_assistant_turn(message: &Message) -> bool {
    matches!(message, Message::Assistant(_))
}

/// Reads `{role, content}`, where the content is text or a list of blocks of text.
fn read_message(message: &Value) -> Result<Message, String> {
    let text = match &message["content"] {
        Value::Array(blocks) => blocks.iter().map(|block| block["text"].as_str()).collect(),
        content => content.as_str().map(str::to_owned),
    };
    let text = text.ok_or("a message of its `prompt` has a `content` that is not text")?;

    let role = message["role"].as_str().unwrap_or_default().trim().to_lowercase();
    match role.as_str() {
        "system" | "developer" => Ok(Message::System(text)),
        "user" => Ok(Message::User(text)),
        "assistant" => {
            if message["tool_calls"].as_array().is_some_and(|calls| !calls.is_empty()) {
                return Err("its `prompt` has a tool call, and may have only words".to_owned());
            }
            let reasoning = message["reasoning_content"].as_str().unwrap_or_default().to_owned();
            Ok(Message::Assistant(Turn { reasoning, content: text, calls: Vec::new() }))
        }
        _ => Err(format!(
            "its `prompt` has the role {}, and may have only system, user and assistant",
            message["role"]
        )),
    }
}

/// The rows of a file, or of all files below a folder.
pub(super) fn read_rows(source: &Path) -> Result<Vec<Row>> {
    let source_name = source.file_prefix().unwrap_or_default().to_string_lossy();
    let mut rows = Vec::new();
    let mut place_of_id = HashMap::new();
    for file in data_files(source, &[])? {
        let (records, is_padded) = read_table(&file)?;
        for record in records {
            let place = &record.place;
            let fallback_id = format!("{source_name}-{}", rows.len() + 1);
            let row = record
                .parse()
                .and_then(|value| Row::new(fallback_id, value))
                .map_err(|cause| bad_input(format!("{place}: {cause}"), ROW_HINT))?;

            if let Some(first_place) = place_of_id.insert(row.id.clone(), place.clone()) {
                let message =
                    format!("row {} stands twice, at {first_place} and at {place}", row.id);
                return Err(bad_input(message, "remove one, or give it another id"));
            }
            rows.push(Row { is_padded, ..row });
        }
    }

    if rows.is_empty() {
        return Err(bad_input(format!("{} holds no rows", source.display()), ROW_HINT));
    }
    fill_missing_fields(&mut rows, source)?;
    Ok(rows)
}

/// Gives each row every field that any row has, with null where the field is missing. Parquet and the
/// `datasets` library do the same.
fn fill_missing_fields(rows: &mut [Row], source: &Path) -> Result<()> {
    let columns: BTreeSet<&String> = rows.iter().flat_map(|row| row.fields.keys()).collect();
    if columns.len() > MAX_COLUMNS {
        let message = format!("{} has more than {MAX_COLUMNS} different fields", source.display());
        return Err(bad_input(message, "put the fields that vary from row to row into an object"));
    }

    let columns: Vec<String> = columns.into_iter().cloned().collect();
    for row in rows {
        for column in &columns {
            row.fields.entry(column).or_insert(Value::Null);
        }
    }
    Ok(())
}
