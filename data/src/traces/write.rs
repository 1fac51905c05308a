//! Writes conversations in arc-train's own trace format, as JSON Lines or Parquet. A record holds
//! OpenAI chat messages, with the tools and the metadata beside them.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use arrow_json::ReaderBuilder;
use arrow_schema::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use serde_json::{Map, Value, json};

use crate::files::{AtomicFile, bad_input};
use crate::traces::conversation::{Conversation, Message, ToolResult, Turn};
use crate::traces::python_json::python_json;

/// Stored in every record as `format_version`. The reader rejects records of a later version.
pub(crate) const FORMAT_VERSION: u64 = 1;

/// Rows are buffered until they make a Parquet row group of about this size.
const ROW_GROUP_BYTES: usize = 8 << 20;

/// The conversation as one record of arc-train's JSON Lines format.
///
/// A call's arguments are JSON text, as in OpenAI's API, and are spelled as a chat template would
/// spell them. Calls get new ids, numbered through the conversation, since sources reuse and omit
/// ids.
pub fn to_record(conversation: &Conversation) -> Value {
    // The numbers of the last turn's calls that have no result yet.
    let mut unanswered = 0..0;
    let mut messages = Vec::new();
    for message in &conversation.messages {
        messages.push(match message {
            Message::System(text) => json!({"role": "system", "content": text}),
            Message::User(text) => json!({"role": "user", "content": text}),
            Message::Assistant(turn) => {
                unanswered = unanswered.end..unanswered.end + turn.calls.len();
                assistant_message(turn, unanswered.clone())
            }
            Message::Tool(result) => tool_message(result, unanswered.next()),
        });
    }

    let mut record = Map::from_iter([("format_version".to_owned(), FORMAT_VERSION.into())]);
    record.extend(conversation.metadata.clone());
    record.insert("messages".to_owned(), messages.into());
    if !conversation.tools.is_empty() {
        record.insert("tools".to_owned(), conversation.tools.clone().into());
    }
    record.into()
}

fn assistant_message(turn: &Turn, call_numbers: Range<usize>) -> Value {
    let mut message = json!({
        "role": "assistant",
        "reasoning_content": turn.reasoning,
        "content": turn.content,
    });
    if !turn.calls.is_empty() {
        let calls = turn.calls.iter().zip(call_numbers).map(|(call, number)| {
            let function = json!({"name": call.name, "arguments": python_json(&call.arguments)});
            json!({"id": format!("call_{number}"), "type": "function", "function": function})
        });
        message["tool_calls"] = calls.collect();
    }
    message
}

/// `call_number` is `None` for a result that answers no call.
fn tool_message(result: &ToolResult, call_number: Option<usize>) -> Value {
    let mut message = json!({"role": "tool", "content": result.content});
    if let Some(number) = call_number {
        message["tool_call_id"] = format!("call_{number}").into();
    }
    if result.is_error {
        message["is_error"] = true.into();
    }
    message
}

/// Writes a file of traces. The file appears only when [`TraceWriter::finish`] is called.
pub struct TraceWriter(Sink);

enum Sink {
    Lines(AtomicFile),
    Parquet {
        writer: Box<ArrowWriter<AtomicFile>>,
        /// The rows of the next row group, as JSON text.
        rows: Vec<u8>,
    },
}

impl TraceWriter {
    /// The extension of `path` chooses the format: `.jsonl` or `.parquet`.
    pub fn create(path: &Path) -> Result<Self> {
        let extension =
            path.extension().map(|extension| extension.to_string_lossy().to_lowercase());
        let sink = match extension.as_deref() {
            Some("jsonl") => Sink::Lines(AtomicFile::create(path)?),
            Some("parquet") => {
                let options = WriterProperties::builder().set_compression(Compression::SNAPPY);
                let file = AtomicFile::create(path)?;
                let writer = ArrowWriter::try_new(file, parquet_schema(), Some(options.build()))?;
                Sink::Parquet { writer: Box::new(writer), rows: Vec::new() }
            }
            _ => {
                let message = format!("cannot tell which format {} should have", path.display());
                return Err(bad_input(message, "end its name in .jsonl or .parquet"));
            }
        };
        Ok(Self(sink))
    }

    pub fn write(&mut self, conversation: &Conversation) -> Result<()> {
        match &mut self.0 {
            Sink::Lines(file) => {
                file.write_all((to_record(conversation).to_string() + "\n").as_bytes())?;
            }
            Sink::Parquet { writer, rows } => {
                serde_json::to_writer(&mut *rows, &to_parquet_row(conversation))?;
                if rows.len() > ROW_GROUP_BYTES {
                    write_row_group(writer, &std::mem::take(rows))?;
                }
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        match self.0 {
            Sink::Lines(file) => file.commit(),
            Sink::Parquet { mut writer, rows } => {
                write_row_group(&mut writer, &rows)?;
                writer.into_inner()?.commit()
            }
        }
    }
}

/// One row of the Parquet table. Tools and metadata have no fixed shape, so they are stored as JSON
/// text. `task_id`, `teacher` and `reward` repeat parts of the metadata for people who query the
/// table.
fn to_parquet_row(conversation: &Conversation) -> Value {
    let metadata = &conversation.metadata;
    json!({
        "format_version": FORMAT_VERSION,
        "task_id": conversation.task_id(),
        "teacher": metadata.get("teacher").and_then(Value::as_str),
        "reward": metadata.get("reward").and_then(Value::as_f64),
        "messages": to_record(conversation)["messages"].take(),
        "tools": python_json(&conversation.tools),
        "metadata": python_json(metadata),
    })
}

fn parquet_schema() -> SchemaRef {
    let text = |name| Field::new(name, DataType::Utf8, true);
    let list = |name, fields: Vec<Field>| {
        Field::new_list(name, Field::new_struct("item", fields, true), true)
    };
    let function = Field::new_struct("function", vec![text("name"), text("arguments")], true);
    let message = vec![
        text("role"),
        text("reasoning_content"),
        text("content"),
        list("tool_calls", vec![text("id"), text("type"), function]),
        text("tool_call_id"),
        Field::new("is_error", DataType::Boolean, true),
    ];
    Arc::new(Schema::new(vec![
        Field::new("format_version", DataType::Int64, true),
        text("task_id"),
        text("teacher"),
        Field::new("reward", DataType::Float64, true),
        list("messages", message),
        text("tools"),
        text("metadata"),
    ]))
}

fn write_row_group(writer: &mut ArrowWriter<AtomicFile>, rows: &[u8]) -> Result<()> {
    for batch in ReaderBuilder::new(parquet_schema()).build(rows)? {
        writer.write(&batch?)?;
    }
    Ok(writer.flush()?)
}
