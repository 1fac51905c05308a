//! Joins records that are halves or parts of one: a request and the response after it, or the
//! messages of a file that is a single conversation.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::files::{MAX_RECORD_BYTES, Place};
use crate::traces::formats::{LogLine, Session, Shape, samples_of, shape_of};
use crate::traces::trace::Rejection;

pub(super) struct Whole {
    pub(super) place: Place,
    pub(super) size: usize,
    pub(super) shape: Shape,
    pub(super) value: Result<Value, Rejection>,
}

#[derive(Default)]
pub(super) struct Neighbours {
    /// The last record, which the next may still belong to.
    held: Option<Whole>,
    /// Of the file that the last record was in.
    session: Option<(Arc<Path>, Session)>,
}

impl Neighbours {
    pub(super) fn push(
        &mut self,
        place: Place,
        size: usize,
        value: Result<(Shape, Value), String>,
        out: &mut Vec<Whole>,
    ) {
        let Ok((shape, mut value)) = value else { return self.join(place, size, value, out) };
        if let Some(samples) = samples_of(&mut value) {
            return self.join(place, size, Ok((Shape::Conversation, samples)), out);
        }
        self.session.take_if(|(path, _)| *path != place.path);
        let (_, session) =
            self.session.get_or_insert_with(|| (place.path.clone(), Session::default()));
        match session.read(value) {
            LogLine::Message(message) => self.join(place, size, Ok((Shape::Message, message)), out),
            LogLine::Other(value) => self.join(place, size, Ok((shape, value)), out),
            LogLine::Skipped => {}
            LogLine::Broken(rejection) => {
                self.join(place, size, Ok((Shape::Message, Value::Null)), out);
                if let Some(held) = &mut self.held {
                    held.value = Err(rejection);
                }
            }
        }
    }

    fn join(
        &mut self,
        place: Place,
        size: usize,
        value: Result<(Shape, Value), String>,
        out: &mut Vec<Whole>,
    ) {
        let held = self.held.as_mut().filter(|held| held.place.path == place.path);
        let (shape, value) = match (value, held) {
            (Ok((Shape::Message, message)), Some(held)) if held.shape == Shape::Message => {
                held.size += size;
                if held.size > MAX_RECORD_BYTES {
                    held.value =
                        Err(Rejection::broken("the conversation is larger than a record may be"));
                } else if let Ok(Value::Array(messages)) = &mut held.value {
                    messages.push(message);
                }
                return;
            }
            // Without one of its messages, a conversation would be wrong in silence.
            (Err(cause), Some(held)) if held.shape == Shape::Message => {
                held.value = Err(Rejection::broken(format!("line {}: {cause}", place.line)));
                return;
            }
            (Ok((Shape::Response, response)), Some(held)) if held.shape == Shape::Conversation => {
                if let Ok(request) = &mut held.value {
                    attach(request, response);
                    (held.shape, held.size) = (Shape::Exchange, held.size + size);
                    return;
                }
                (Shape::Response, Err(Rejection::broken("a response whose request is broken")))
            }
            (Ok((Shape::Response, _)), _) => {
                (Shape::Response, Err(Rejection::broken("a response with no request before it")))
            }
            (Ok((Shape::Message, message)), _) => (Shape::Message, Ok(vec![message].into())),
            // A list of records on one line of JSON Lines.
            (Ok((_, Value::Array(records))), _) if is_list_of_records(&records) => {
                let size = size / records.len();
                for record in records {
                    self.push(place.clone(), size, Ok((shape_of(&record), record)), out);
                }
                return;
            }
            (Ok((shape, value)), _) => (shape, Ok(value)),
            (Err(cause), _) => (Shape::Conversation, Err(Rejection::broken(cause))),
        };
        out.extend(self.held.replace(Whole { place, size, shape, value }));
    }

    pub(super) fn flush(&mut self, out: &mut Vec<Whole>) {
        out.extend(self.held.take());
    }
}

fn is_list_of_records(list: &[Value]) -> bool {
    list.first().is_some_and(|first| !first.is_string() && shape_of(first) != Shape::Message)
}

fn attach(request: &mut Value, mut response: Value) {
    if !request.is_object() {
        *request = Map::from_iter([("messages".to_owned(), request.take())]).into();
    }
    request["response"] = match response.get_mut("response") {
        Some(inner) => inner.take(),
        None => response,
    };
}
