//! Joins neighbouring records that are parts of one record: a request and the response after it,
//! or the messages of a file that holds a single conversation. It also does the reverse, and splits
//! a record that is a list of records.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::files::{MAX_RECORD_BYTES, Place, Record};
use crate::traces::formats::{LogLine, SessionLog, Shape, shape_of, take_inspect_samples};
use crate::traces::trace::Rejection;

/// A record as it stands in its file.
pub(super) struct ParsedRecord {
    pub(super) place: Place,
    /// The size of the record's text, in bytes.
    pub(super) size: usize,
    /// [`Shape::Conversation`] if the record could not be parsed.
    shape: Shape,
    /// The record's JSON, or the parser's error.
    pub(super) value: Result<Value, String>,
}

impl ParsedRecord {
    pub(super) fn parse(record: Record) -> Self {
        let value = record.parse();
        let shape = value.as_ref().map_or(Shape::Conversation, shape_of);
        Self { size: record.size(), place: record.place, shape, value }
    }
}

/// One or more neighbouring records, joined into a value that can be read as a conversation.
pub(super) struct JoinedRecord {
    /// The place of the first record.
    pub(super) place: Place,
    /// The size of all the records together, in bytes.
    pub(super) size: usize,
    pub(super) shape: Shape,
    pub(super) value: Result<Value, Rejection>,
}

#[derive(Default)]
pub(super) struct Neighbours {
    /// The latest record. It is held back, because the next record may belong to it.
    held: Option<JoinedRecord>,
    /// The file of the latest record, and the state of reading that file as an agent's session log.
    session: Option<(Arc<Path>, SessionLog)>,
}

impl Neighbours {
    /// Takes the next record, and appends any joined records that are now complete to `finished`.
    pub(super) fn push(&mut self, record: ParsedRecord, finished: &mut Vec<JoinedRecord>) {
        let ParsedRecord { place, size, shape, value } = record;
        let mut value = match value {
            Ok(value) => value,
            Err(cause) => return self.push_unparsable(place, size, &cause, finished),
        };
        if let Some(samples) = take_inspect_samples(&mut value) {
            return self.push_conversations(place, size, Shape::Conversation, samples, finished);
        }

        match self.session_of(&place.path).read(value) {
            LogLine::Message(message) => self.push_message(place, size, message, finished),
            LogLine::Skipped => {}
            LogLine::Broken(rejection) => {
                // The placeholder makes sure that the held record is this file's conversation.
                self.push_message(place, size, Value::Null, finished);
                if let Some(held) = &mut self.held {
                    held.value = Err(rejection);
                }
            }
            LogLine::Other(value) => match shape {
                Shape::Message => self.push_message(place, size, value, finished),
                Shape::Response => self.push_response(place, size, value, finished),
                Shape::Conversation | Shape::Exchange => {
                    self.push_conversations(place, size, shape, value, finished);
                }
            },
        }
    }

    /// Releases the held record at the end of the input.
    pub(super) fn flush(&mut self, finished: &mut Vec<JoinedRecord>) {
        finished.extend(self.held.take());
    }

    /// The session log of `file`. Each file starts with a fresh state.
    fn session_of(&mut self, file: &Arc<Path>) -> &mut SessionLog {
        self.session.take_if(|(previous_file, _)| previous_file != file);
        let (_, session) =
            self.session.get_or_insert_with(|| (file.clone(), SessionLog::default()));
        session
    }

    /// Adds a message to the conversation that its file is building up, or starts that
    /// conversation.
    fn push_message(
        &mut self,
        place: Place,
        size: usize,
        message: Value,
        finished: &mut Vec<JoinedRecord>,
    ) {
        let Some(conversation) = self.held_in_same_file(&place, Shape::Message) else {
            let value = Ok(Value::Array(vec![message]));
            return self.hold(JoinedRecord { place, size, shape: Shape::Message, value }, finished);
        };

        conversation.size += size;
        if conversation.size > MAX_RECORD_BYTES {
            conversation.value =
                Err(Rejection::broken("the conversation is larger than a record may be"));
        } else if let Ok(Value::Array(messages)) = &mut conversation.value {
            messages.push(message);
        }
    }

    /// Attaches a response to the request just before it.
    fn push_response(
        &mut self,
        place: Place,
        size: usize,
        response: Value,
        finished: &mut Vec<JoinedRecord>,
    ) {
        let detail = match self.held_in_same_file(&place, Shape::Conversation) {
            Some(held) => {
                if let Ok(request) = &mut held.value {
                    attach_response(request, response);
                    held.shape = Shape::Exchange;
                    held.size += size;
                    return;
                }
                "a response whose request is broken"
            }
            None => "a response with no request before it",
        };
        let value = Err(Rejection::broken(detail));
        self.hold(JoinedRecord { place, size, shape: Shape::Response, value }, finished);
    }

    /// Takes a value that is a whole conversation or exchange, or a list of records such as one
    /// line of JSON Lines may hold.
    fn push_conversations(
        &mut self,
        place: Place,
        size: usize,
        shape: Shape,
        value: Value,
        finished: &mut Vec<JoinedRecord>,
    ) {
        match value {
            Value::Array(records) if is_list_of_records(&records) => {
                let mean_size = size / records.len();
                for value in records {
                    let record = ParsedRecord {
                        place: place.clone(),
                        size: mean_size,
                        shape: shape_of(&value),
                        value: Ok(value),
                    };
                    self.push(record, finished);
                }
            }
            value => self.hold(JoinedRecord { place, size, shape, value: Ok(value) }, finished),
        }
    }

    fn push_unparsable(
        &mut self,
        place: Place,
        size: usize,
        cause: &str,
        finished: &mut Vec<JoinedRecord>,
    ) {
        // A conversation that lacks one of its messages would be silently wrong, so it is rejected.
        if let Some(conversation) = self.held_in_same_file(&place, Shape::Message) {
            conversation.value = Err(Rejection::broken(format!("line {}: {cause}", place.line)));
            return;
        }
        let value = Err(Rejection::broken(cause));
        self.hold(JoinedRecord { place, size, shape: Shape::Conversation, value }, finished);
    }

    /// The held record, if it has `shape` and comes from the same file as `place`.
    fn held_in_same_file(&mut self, place: &Place, shape: Shape) -> Option<&mut JoinedRecord> {
        self.held.as_mut().filter(|held| held.place.path == place.path && held.shape == shape)
    }

    /// Holds `record` back, and releases the record that was held before.
    fn hold(&mut self, record: JoinedRecord, finished: &mut Vec<JoinedRecord>) {
        finished.extend(self.held.replace(record));
    }
}

/// Tells a list of records from a list of messages, by the first element.
fn is_list_of_records(list: &[Value]) -> bool {
    list.first().is_some_and(|first| !first.is_string() && shape_of(first) != Shape::Message)
}

/// Stores `response` under the request's `response` key. A request that is a bare list of messages
/// becomes an object first.
fn attach_response(request: &mut Value, mut response: Value) {
    if !request.is_object() {
        *request = Map::from_iter([("messages".to_owned(), request.take())]).into();
    }
    request["response"] = match response.get_mut("response") {
        Some(inner) => inner.take(),
        None => response,
    };
}
